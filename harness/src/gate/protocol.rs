//! What the gate and the builds that it compares say to each other.
//!
//! The gate starts `BUILD sampling-protocol` and sends a [`Setup`], then any number of [`Ask`]s.
//! Each is one line of JSON, and so is each answer. Builds from any two revisions must understand
//! each other: a change that an older build would misread needs a new [`VERSION`].

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const COMMAND: &str = "sampling-protocol";
pub const VERSION: u64 = 1;
/// Callgrind counts the instructions inside the function of this name.
pub const SAMPLED_FUNCTION: &str = "*::sampled_runs";

/// Answered with a [`Catalogue`], whatever its version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub protocol: u64,
    /// For the cases that use more than one.
    pub threads: usize,
    pub exact: bool,
    /// Adds the cases `given-model/prefill` and `given-model/decode`.
    pub model: Option<PathBuf>,
    /// The file that cold cases read. Without one, a build makes its own.
    pub pool: Option<PathBuf>,
    /// Where the leading thread runs while it is timed.
    pub cpu: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Catalogue {
    pub protocol: u64,
    pub commit: Option<String>,
    /// The kernel sets that this CPU can run, fastest first.
    pub sets: Vec<String>,
    pub cases: Vec<CaseInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseInfo {
    pub name: String,
    pub threaded: bool,
    pub tolerance: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Makes a case's inputs and runs it once. Answered with the output if that is wanted, else
    /// with an empty list. A value that is not finite is `null`.
    Prepare { set: String, case: String, output: bool },
    /// Runs the prepared case `warm` times, then `times` more, going on from `position` in the pool.
    Time { warm: u64, times: u64, position: usize },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    /// The time of all runs, without the warm-up.
    pub nanoseconds: u64,
    pub position: usize,
}
