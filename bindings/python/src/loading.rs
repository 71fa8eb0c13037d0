//! Loads a model on a thread of its own, so that Ctrl-C is answered even while a download stalls.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokscope::cli::hosted::hub_options;
use tokscope_bindings::{Error, Event, Llm, LoadOptions};

use crate::errors::{InternalError, raised};
use crate::interrupts::INTERVAL;

/// Warnings that Python has not been given yet.
pub type Warnings = Arc<Mutex<Vec<String>>>;

pub fn load(py: Python<'_>, name: String, options: LoadOptions) -> PyResult<(Llm, Warnings)> {
    let warnings = Warnings::default();
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let mut hub = hub_options();
    // Converting may install PyTorch, which a constructor should not.
    hub.convert_pickles = None;
    let (show, kept, stops) = (hub.on_event.take(), warnings.clone(), is_abandoned.clone());
    hub.on_event = Some(Arc::new(move |event| match event {
        Event::Warning(text) => kept.lock().push(text.into()),
        // Unwinding ends the download or quantization as an error would, and prints nothing.
        Event::Progress { .. } if stops.load(Relaxed) => resume_unwind(Box::new(())),
        _ => show.iter().for_each(|show| show(event)),
    }));

    let (sender, receiver) = channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(Error::catch(|| Llm::open(&name, &options, hub))).is_ok())?;
    let loaded = py.detach(move || {
        loop {
            match receiver.recv_timeout(INTERVAL) {
                Ok(outcome) => return outcome.map_err(raised),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(cause) => return Err(InternalError::new_err(cause.to_string())),
            }
        }
    });
    is_abandoned.store(loaded.is_err(), Relaxed);
    Ok((loaded?, warnings))
}
