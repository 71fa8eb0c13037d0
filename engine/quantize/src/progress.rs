//! How far a job has come.

/// A part of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Measuring what each tensor costs.
    Measuring,
    /// Collecting an importance matrix.
    Collecting,
    /// Fitting the matrices to a text.
    Calibrating,
    /// Rounding and writing what is left.
    Writing,
}

/// What a job's callback is told.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The part that is running.
    pub phase: Phase,
    /// The share of it that is done, from 0 to 1.
    pub done: f64,
}

pub struct Meter<'a> {
    callback: &'a mut dyn FnMut(Progress),
    phase: Phase,
    done: usize,
    total: usize,
}

impl<'a> Meter<'a> {
    pub fn new(callback: &'a mut dyn FnMut(Progress)) -> Self {
        Self { callback, phase: Phase::Writing, done: 0, total: 1 }
    }

    pub fn start(&mut self, phase: Phase, total: usize) {
        (self.phase, self.done, self.total) = (phase, 0, total.max(1));
        self.advance(0);
    }

    pub fn advance(&mut self, work: usize) {
        self.done += work;
        (self.callback)(Progress { phase: self.phase, done: self.done as f64 / self.total as f64 });
    }
}
