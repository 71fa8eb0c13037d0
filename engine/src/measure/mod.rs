//! Pieces for benchmarks: what this machine can do at best, and a workload for every kernel.

mod cases;
mod ceilings;
mod cold;
#[cfg(feature = "gpu")]
mod gpu_cases;
mod gpu_ceilings;
mod inputs;
mod operations;
mod prepared;
mod whole_model;

pub use cases::KernelCase;
pub use ceilings::Ceilings;
pub use cold::ColdPool;
pub use gpu_ceilings::GpuCeilings;
pub use prepared::PreparedCase;
pub use whole_model::random_model;
#[cfg(all(test, feature = "gpu"))]
pub(crate) use whole_model::random_model_in;

/// So many bytes that reading them in turn finds none in a cache.
fn cold_bytes() -> usize {
    let size_of_level = |index| {
        let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
        std::fs::read_to_string(path).ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()
    };
    // Linux on small boards often does not say, and their caches are small.
    let unknown = if cfg!(target_os = "linux") { 0 } else { 48 << 10 };
    let largest = (0..5).filter_map(size_of_level).max().unwrap_or(unknown);
    (8 * (largest << 10)).clamp(64 << 20, 1 << 30)
}
