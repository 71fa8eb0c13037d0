//! One measurement: a model, a number of threads and a phase.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokscope_engine::{EngineOptions, Model};

use super::measurement::{Method, Phase};
use super::texts::Text;
use super::variant::Variant;
use crate::models;

/// The program and its buffers, roughly.
const OVERHEAD_BYTES: usize = 24 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cell {
    pub model: PathBuf,
    pub kernels: String,
    pub threads: usize,
    pub phase: Phase,
    pub tokens: usize,
    /// Tokens already in the cache.
    pub depth: usize,
    /// Requests that the server gets at once, each with a prompt of `depth` tokens.
    pub concurrency: Option<usize>,
    #[serde(flatten)]
    pub variant: Variant,
    #[serde(rename = "guessing")]
    pub speculation: Option<Speculation>,
    pub method: Method,
    /// Off only for the later turns of a contest.
    pub check: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Speculation {
    /// As `--draft` takes it.
    pub draft: String,
    pub text: Text,
}

/// The bytes that it takes to run without reading the weights from disk again and again.
pub fn memory_needed(
    model: &Model,
    draft: Option<&Model>,
    options: &EngineOptions,
    tokens: usize,
    sequences: usize,
) -> usize {
    let bytes = |model: &Model| {
        models::weight_bytes(model)
            + model.config().cache_bytes(options.kv_type, tokens) * sequences
    };
    bytes(model) + draft.map_or(0, bytes) + OVERHEAD_BYTES
}
