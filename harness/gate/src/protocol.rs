//! What the gate and the builds that it compares say to each other.
//!
//! The gate starts `PROGRAM sampling-protocol` and sends a [`Setup`], then any number of [`Ask`]s.
//! Each is one line of JSON, and so is each answer. Builds from any two revisions must understand
//! each other: a change that an older build would misread needs a new [`VERSION`].

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The program's last argument.
pub const COMMAND: &str = "sampling-protocol";
/// Of the protocol.
pub const VERSION: u64 = 1;

/// The gate's first line. Answered with a [`Catalogue`], whatever its version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The gate's [`VERSION`].
    pub protocol: u64,
    /// For the cases that use more than one.
    pub threads: usize,
    /// Whether the gate was given `--exact`.
    pub exact: bool,
    /// The gate's `--model`. tokscope then adds `given-model/prefill` and `given-model/decode`.
    pub model: Option<PathBuf>,
    /// The file that tokscope's cold cases read. Without one, a build makes its own.
    pub pool: Option<PathBuf>,
    /// Where the leading thread runs while it is timed.
    pub cpu: Option<usize>,
    /// The gate's `--device`, if that is a GPU. The gate then takes only a [`GPU_SET`], so a
    /// build that ignores this is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
}

/// Starts the name of a build's set of kernels for [`Setup::device`].
pub const GPU_SET: &str = "gpu";

/// What a build can run: every case with every set.
#[derive(Debug, Serialize, Deserialize)]
pub struct Catalogue {
    /// The build's [`VERSION`].
    pub protocol: u64,
    /// Shown in the report.
    pub commit: Option<String>,
    /// The kernel sets that this CPU can run, fastest first.
    pub sets: Vec<String>,
    /// In any order.
    pub cases: Vec<CaseInfo>,
    /// The GPU that [`Setup::device`] names. Shown in the report.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
}

/// One entry of a [`Catalogue`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseInfo {
    /// The same name must mean the same work in every build.
    pub name: String,
    /// Such a case gets longer samples, and runs only with the fastest set.
    #[serde(default)]
    pub threaded: bool,
    /// How far two outputs may lie apart: the length of their difference over the base's length.
    #[serde(default)]
    pub tolerance: f64,
}

/// Each of the gate's later lines.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Makes a case's inputs and runs it once. Answered with a list of numbers, in which a value
    /// that is not finite is `null`.
    Prepare {
        /// One of [`Catalogue::sets`].
        set: String,
        /// A [`CaseInfo::name`].
        case: String,
        /// Whether the list is the case's output, or empty.
        output: bool,
    },
    /// Runs the prepared case. Answered with [`Timed`].
    Time {
        /// Runs before the clock starts.
        warm: u64,
        /// Runs that are timed.
        times: u64,
        /// Where to go on reading the pool.
        position: usize,
    },
}

/// The answer to [`Ask::Time`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    /// The time of all runs, without the warm-up.
    pub nanoseconds: u64,
    /// Where reading the pool stopped.
    #[serde(default)]
    pub position: usize,
}
