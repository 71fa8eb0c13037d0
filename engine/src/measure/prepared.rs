//! A case that is ready to be timed.

use crate::kernels::buffer::Buffer;

type Runs = Box<dyn FnMut(u64, &mut Buffer)>;

/// A [`KernelCase`](super::KernelCase) whose inputs are made.
pub struct PreparedCase {
    runs: Runs,
    out: Buffer,
}

impl PreparedCase {
    pub(super) fn new(runs: impl FnMut(u64, &mut Buffer) + 'static) -> Self {
        Self { runs: Box::new(runs), out: Buffer::default() }
    }

    /// Runs the kernel `times` times, and returns its output.
    pub fn run(&mut self, times: u64) -> &[f32] {
        (self.runs)(times, &mut self.out);
        &self.out
    }
}
