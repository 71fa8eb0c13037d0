//! Ctrl-C, for work that runs without the GIL.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Taking the GIL from a busy thread costs 5 ms, so it is done seldom.
pub const INTERVAL: Duration = Duration::from_millis(100);

thread_local!(static KEPT: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Ctrl-C that lands in a hook is meant for this thread's call, whoever's request the hook is of.
pub fn keep(interrupt: PyErr) {
    KEPT.set(Some(interrupt));
}

/// Call it after anything that may have run a hook, before looking at its outcome.
pub fn raise_kept() -> PyResult<()> {
    KEPT.take().map_or(Ok(()), Err)
}

pub struct Interrupts {
    last_check: Instant,
}

impl Interrupts {
    pub fn from_now() -> Self {
        Self { last_check: Instant::now() }
    }

    /// Runs Python's signal handlers if they are due, and returns what they raise.
    pub fn check(&mut self) -> PyResult<()> {
        if self.last_check.elapsed() >= INTERVAL {
            Python::attach(|py| py.check_signals())?;
            self.last_check = Instant::now();
        }
        Ok(())
    }
}
