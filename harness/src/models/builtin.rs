//! The model inside the binary, and its PyTorch trace.

use std::path::PathBuf;

use anyhow::Result;
use tokscope_engine::internal::AtomicFile;

use crate::storage;
use tokscope_trace::Trace;

pub static MODEL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded/model.gguf"));
static TRACE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded/trace.safetensors"));

pub fn trace() -> Result<Trace> {
    Trace::from_bytes("the built-in reference", TRACE.into())
}

pub fn model_on_disk() -> Result<PathBuf> {
    written_out("models", "gguf", MODEL)
}

pub fn trace_on_disk() -> Result<PathBuf> {
    written_out("references", "safetensors", TRACE)
}

/// Writes a file of the binary into the cache, for other programs.
fn written_out(folder: &str, ending: &str, bytes: &[u8]) -> Result<PathBuf> {
    let id = xxhash_rust::xxh3::xxh3_128(bytes);
    let path = storage::cached_path(&format!("{folder}/{id:032x}.{ending}"))?;
    if !std::fs::read(&path).is_ok_and(|found| found == bytes) {
        AtomicFile::write(&path, bytes)?;
    }
    Ok(path)
}
