//! From what the user asked for to the engine's options.

use anyhow::{Result, ensure};
use tokscope_engine::{EngineOptions, KvType};

/// The engine's defaults, but for what was asked.
pub fn engine_options(
    threads: Option<usize>,
    kernels: Option<&str>,
    exact: bool,
) -> Result<EngineOptions> {
    let mut options = EngineOptions::default();
    options.threads = threads.unwrap_or(options.threads);
    options.kernels = kernels.map_or(Ok(options.kernels), str::parse)?;
    options.exact = exact;
    Ok(options)
}

/// Sets the threads of the work that runs outside an engine. Call it before any such work.
pub fn limit_threads(threads: Option<usize>) -> Result<()> {
    let Some(threads) = threads else { return Ok(()) };
    Ok(rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?)
}

/// The type of cache that was asked for, or else the usual one.
pub fn kv_type(chosen: Option<KvType>, exact: bool) -> Result<KvType> {
    let usual = if exact { KvType::F32 } else { KvType::default() };
    let kv_type = chosen.unwrap_or(usual);
    ensure!(
        !exact || kv_type == usual,
        "exact mode keeps the KV cache in f32, not {kv_type}; ask for only one of the two"
    );
    Ok(kv_type)
}
