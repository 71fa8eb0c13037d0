//! The model inside the binary, and its PyTorch trace.

use std::path::PathBuf;

use anyhow::Result;
use tokscope_engine::internal::AtomicFile;
use tokscope_trace::Trace;

use crate::embedded::{Embedded, embed};
use crate::storage;

static MODEL: Embedded = embed!("model.gguf");
static TRACE: Embedded = embed!("trace.safetensors");

pub fn model() -> &'static [u8] {
    MODEL.bytes()
}

pub fn trace() -> Result<Trace> {
    Trace::from_bytes("the built-in reference", TRACE.bytes().into())
}

pub fn model_on_disk() -> Result<PathBuf> {
    written_out("models", "gguf", model())
}

pub fn trace_on_disk() -> Result<PathBuf> {
    written_out("references", "safetensors", TRACE.bytes())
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
