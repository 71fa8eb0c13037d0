//! One measurement: a model, a number of threads and a phase.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::measurement::{Method, Phase};
use super::solving::Solving;
use super::texts::Text;
use super::variant::Variant;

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
    pub solving: Option<Solving>,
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
