//! The arithmetic: kernel sets, and the code that spreads their work over the thread pool.

pub(crate) mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod buffer;
pub(crate) mod device;
pub(crate) mod gemm;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod int16;
pub(crate) mod isa;
mod job_queue;
pub(crate) mod kv;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod lanes;
pub(crate) mod linear_attention;
pub(crate) mod lora;
pub(crate) mod math;
pub(crate) mod matmul;
pub(crate) mod moe;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod page_counter;
pub(crate) mod panel;
pub(crate) mod prefetch;
pub(crate) mod recurrence;
pub(crate) mod rope;
pub(crate) mod rowwise;
mod scalar;
pub(crate) mod sparse_attention;
pub(crate) mod states;
pub(crate) mod streams;
#[cfg(test)]
mod tests;
pub(crate) mod thread_pool;
pub(crate) mod tile;
mod unpack;

use tokscope_base::Error;

use int16::Int16Kernels;
use isa::Isa;
use job_queue::Workers;

/// A set of kernels that this CPU can run. The default is the fastest.
///
/// ```
/// use tokscope_engine::Kernels;
///
/// let portable: Kernels = "scalar".parse()?;
/// assert!(Kernels::available().contains(&portable));
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Kernels(pub(crate) &'static dyn Isa);

impl Kernels {
    /// Every set that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let sets: [Option<&'static dyn Isa>; _] = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect(),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect(),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::i8mm(),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::dotprod(),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::plain(),
            Some(&scalar::Scalar),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// The name that selects this set.
    pub fn name(self) -> &'static str {
        self.0.name()
    }
}

impl Default for Kernels {
    fn default() -> Self {
        Self::available()[0]
    }
}

impl std::str::FromStr for Kernels {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let sets = Self::available();
        sets.iter().copied().find(|set| set.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = sets.iter().map(|set| set.name()).collect();
            let names = names.join(", ");
            Error::Argument(format!(
                "no kernel set `{name}` runs on this CPU; choose from: {names}"
            ))
        })
    }
}

impl PartialEq for Kernels {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Kernels {}

impl std::fmt::Debug for Kernels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// What every operation of one pass runs on.
#[derive(Clone, Copy)]
pub(crate) struct Compute<'a> {
    pub isa: &'static dyn Isa,
    pub workers: &'a Workers<'a>,
    /// Keep activations in f32 for quantized weights too.
    pub exact: bool,
    /// The set's int16 kernels, if it has any and they may be used.
    pub int16: Option<&'static dyn Int16Kernels>,
}

impl<'a> Compute<'a> {
    pub fn new(Kernels(isa): Kernels, workers: &'a Workers<'a>, exact: bool) -> Self {
        Self { isa, workers, exact, int16: isa.int16().filter(|_| !exact) }
    }

    /// Calls `run` with the index and the contents of each row of `out`.
    pub fn for_rows(self, out: &mut [f32], width: usize, run: impl Fn(usize, &mut [f32]) + Sync) {
        // Less than this is done sooner than it is handed to another thread.
        const TASK_VALUES: usize = 8192;
        let rows = TASK_VALUES.div_ceil(width);
        let run_task = |(task, out): (usize, &mut [f32])| {
            (task * rows..).zip(out.chunks_exact_mut(width)).for_each(|(row, out)| run(row, out));
        };
        if out.len() <= rows * width {
            return run_task((0, out));
        }
        self.workers.for_each(out.chunks_mut(rows * width).enumerate(), run_task);
    }
}
