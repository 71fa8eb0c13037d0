//! A case that is ready to be timed.

use std::time::Duration;

use tokscope_base::Result;

use crate::kernels::buffer::Buffer;

type Runs = Box<dyn FnMut(u64, &mut Buffer) -> Result<Option<Duration>>>;

/// A [`KernelCase`](super::KernelCase) whose inputs are made.
pub struct PreparedCase {
    runs: Runs,
    out: Buffer,
}

impl PreparedCase {
    pub(super) fn new(mut runs: impl FnMut(u64, &mut Buffer) + 'static) -> Self {
        Self::timing_itself(move |times, out| {
            runs(times, out);
            Ok(None)
        })
    }

    /// For a case that a GPU can fail, or time.
    pub(super) fn timing_itself(
        runs: impl FnMut(u64, &mut Buffer) -> Result<Option<Duration>> + 'static,
    ) -> Self {
        Self { runs: Box::new(runs), out: Buffer::default() }
    }

    /// Runs the kernel `times` times, and returns its output.
    ///
    /// # Panics
    /// If a GPU fails.
    pub fn run(&mut self, times: u64) -> &[f32] {
        self.try_run(times).expect("only a GPU can fail").0
    }

    /// The same, with the kernel's time if a GPU has measured that.
    pub fn try_run(&mut self, times: u64) -> Result<(&[f32], Option<Duration>)> {
        let time = (self.runs)(times, &mut self.out)?;
        Ok((&self.out, time))
    }
}
