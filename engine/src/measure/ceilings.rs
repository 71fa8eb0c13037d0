//! The limits that no kernel can pass.

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokscope_base::Result;

use super::cold_bytes;
use crate::kernels::Kernels;
use crate::kernels::thread_pool::ThreadPool;

/// Each limit is its best trial. They take turns, so that a busy moment spoils none of them.
const TURNS: usize = 5;
const TURN_TIME: Duration = Duration::from_millis(60);
const ROUNDS: usize = 20_000;

/// The most that some threads of this machine can do in a second.
///
/// ```
/// use tokscope_engine::{Kernels, measure::Ceilings};
///
/// let ceilings = Ceilings::measure(Kernels::default(), 1)?;
/// assert!(ceilings.read_bytes_per_s > 0.0);
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Ceilings {
    /// Bytes read from main memory.
    pub read_bytes_per_s: f64,
    /// Multiply-adds of f32 values in registers.
    pub f32_macs_per_s: f64,
    /// Multiply-adds of int8 values in registers.
    pub int8_macs_per_s: f64,
    /// Half of that, in a kernel set that has int16 dot products: they take the same time as int8
    /// ones, on half as many values.
    #[serde(default)]
    pub int16_macs_per_s: Option<f64>,
}

impl Ceilings {
    /// Measures with the instructions of a kernel set. It takes about a second, and eight times
    /// the largest cache in memory (64 MiB to 1 GiB).
    pub fn measure(Kernels(isa): Kernels, threads: usize) -> Result<Self> {
        let thread_pool = ThreadPool::new(threads)?;
        let memory = vec![1u8; cold_bytes()];
        let pieces: Vec<_> = memory.chunks(memory.len() / (32 * threads)).collect();
        let read = |piece: usize| {
            black_box(isa.read_through(pieces[piece]));
            pieces[piece].len()
        };
        let mut best = [0.0f64; 3];
        for _ in 0..TURNS {
            let rates = [
                best_rate(&thread_pool, pieces.len(), read),
                best_rate(&thread_pool, 32 * threads, |_| isa.spin_f32(ROUNDS)),
                best_rate(&thread_pool, 32 * threads, |_| isa.spin_int8(ROUNDS)),
            ];
            best = std::array::from_fn(|limit| best[limit].max(rates[limit]));
        }
        let [read_bytes_per_s, f32_macs_per_s, int8_macs_per_s] = best;
        let int16_macs_per_s = isa.int16().map(|_| int8_macs_per_s / 2.0);
        Ok(Self { read_bytes_per_s, f32_macs_per_s, int8_macs_per_s, int16_macs_per_s })
    }
}

/// `task` returns how much it did.
fn best_rate(thread_pool: &ThreadPool, tasks: usize, task: impl Fn(usize) -> usize + Sync) -> f64 {
    thread_pool.scope(|workers| {
        let first_started = Instant::now();
        let mut best = 0.0f64;
        while first_started.elapsed() < TURN_TIME || best == 0.0 {
            let started = Instant::now();
            let done = AtomicUsize::new(0);
            workers.for_each(0..tasks, |index| _ = done.fetch_add(task(index), Relaxed));
            best = best.max(done.into_inner() as f64 / started.elapsed().as_secs_f64());
        }
        best
    })
}
