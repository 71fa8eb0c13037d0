//! A request under way.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::json;
use tokscope_bindings::{Chunk, Progress};

use crate::errors::{BusyError, raised};
use crate::interrupts::{Interrupts, raise_kept};

/// What Python gets from a stream: a tuple or a string.
#[derive(IntoPyObject)]
enum Next {
    /// Only its log-probabilities are JSON. A pass leaves the caches cold, so parsing costs 50 µs.
    Chunk(u32, String, String, Option<String>),
    /// As JSON.
    Completion(String),
}

#[pyclass(frozen, module = "tokscope._native")]
pub struct Stream {
    /// `None` once it has ended.
    inner: Mutex<Option<tokscope_bindings::Stream>>,
    is_cancelled: AtomicBool,
}

impl Stream {
    pub fn new(stream: tokscope_bindings::Stream) -> Self {
        Self { inner: Mutex::new(Some(stream)), is_cancelled: AtomicBool::new(false) }
    }
}

#[pymethods]
impl Stream {
    /// Returns the next chunk, or else the completion; after its end, `None`.
    /// With `to_end` it skips the chunks. An exception cancels the request.
    fn advance(&self, py: Python<'_>, to_end: bool) -> PyResult<Option<Next>> {
        py.detach(|| {
            let in_use = || BusyError::new_err("the stream is already being read");
            let mut slot = self.inner.try_lock().ok_or_else(in_use)?;
            let Some(mut stream) = slot.take() else { return Ok(None) };
            let mut interrupts = Interrupts::from_now();
            while !self.is_cancelled.load(Relaxed) {
                let progress = stream.poll();
                raise_kept()?;
                match progress.map_err(raised)? {
                    Progress::Done(completion) => {
                        return Ok(Some(Next::Completion(json!(completion).to_string())));
                    }
                    Progress::Chunk(Chunk { token, text, reasoning, logprob }) if !to_end => {
                        *slot = Some(stream);
                        let logprob = logprob.map(|it| json!(it).to_string());
                        return Ok(Some(Next::Chunk(token, text, reasoning, logprob)));
                    }
                    _ => interrupts.check()?,
                }
            }
            Ok(Some(Next::Completion(json!(stream.cancel()).to_string())))
        })
    }

    /// Returns the completion, unless the stream has ended or another call is reading it. That call
    /// then gets it.
    fn cancel(&self, py: Python<'_>) -> Option<String> {
        self.is_cancelled.store(true, Relaxed);
        py.detach(|| {
            // The lock is released before the wait for the model.
            let stream = self.inner.try_lock()?.take()?;
            Some(json!(stream.cancel()).to_string())
        })
    }
}
