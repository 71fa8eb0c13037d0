//! Every kernel case, on every kernel set that this CPU can run.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::Criterion;
use tokscope_engine::measure::{ColdPool, KernelCase};
use tokscope_engine::{EngineOptions, Kernels};

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    let pool = ColdPool::default();
    for kernels in Kernels::available() {
        let mut options = EngineOptions::default();
        (options.kernels, options.threads) = (kernels, 2);
        for case in KernelCase::all(&pool) {
            // Made on first use, so that a filtered run is quick.
            let mut prepared = None;
            criterion.bench_function(&format!("{}/{}", kernels.name(), case.name()), |bencher| {
                let prepared = prepared.get_or_insert_with(|| case.prepare(&options).unwrap());
                bencher.iter_custom(|times| {
                    let started = Instant::now();
                    black_box(prepared.run(times));
                    started.elapsed()
                });
            });
        }
    }
    criterion.final_summary();
}
