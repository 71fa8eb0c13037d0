//! Checks an LLM engine against PyTorch operation by operation, and measures its speed.
//!
//! This is the library behind the `tokscope` command. Its public part reads, writes and compares
//! traces, so that another engine's tests can use it.

mod bench;
mod board;
#[doc(hidden)]
pub mod cli;
mod console;
mod diff;
mod eval;
mod gate;
mod models;
mod outputs;
mod reference;
mod report;
mod sensors;
mod serve;
mod settings;
mod shutdown;
mod statistics;
mod storage;
mod trace;
mod verdict;
mod verify;
mod worker;

pub use diff::diff;
pub use tokscope_engine as engine;
pub use trace::{Precision, Trace, TraceWriter};
pub use verdict::{Check, Failure, Report};
pub use verify::Verifier;

/// The items in their order, each once.
fn distinct<T: Eq + std::hash::Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    indexmap::IndexSet::<T>::from_iter(items).into_iter().collect()
}

/// The engine's defaults, but for what was asked.
fn engine_options(
    threads: Option<usize>,
    kernels: Option<&str>,
    exact: bool,
) -> anyhow::Result<engine::EngineOptions> {
    let mut options = engine::EngineOptions::default();
    options.threads = threads.unwrap_or(options.threads);
    options.kernels = kernels.map_or(Ok(options.kernels), str::parse)?;
    options.exact = exact;
    Ok(options)
}

/// The type of cache that was asked for, or else the usual one.
fn kv_type(chosen: Option<engine::KvType>, exact: bool) -> anyhow::Result<engine::KvType> {
    let usual = if exact { engine::KvType::F32 } else { engine::KvType::default() };
    let kv_type = chosen.unwrap_or(usual);
    anyhow::ensure!(
        !exact || kv_type == usual,
        "exact mode keeps the KV cache in f32, not {kv_type}; ask for only one of the two"
    );
    Ok(kv_type)
}
