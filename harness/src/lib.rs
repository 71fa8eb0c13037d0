//! Checks an LLM engine against PyTorch operation by operation, and measures its speed.
//!
//! This is the library behind the `tokscope` command. Its public part reads, writes and compares
//! traces, so that another engine's tests can use it.

// The modules are in layers. Each uses only those that are listed before it.

// Text and numbers.
mod compute;
mod console;
mod statistics;

mod digits;
mod table;

// Files.
mod embedded;
mod inputs;

mod outputs;
mod storage;

mod lines;
mod settings;

// Processes, and the machine that they run on.
mod allocator;
mod host;
mod linux;
mod shutdown;

mod process;
mod python;

mod sensors;

// Models, and what is computed from them.
mod models;

mod eval;
mod pytorch;
mod reference;
mod tasks;
mod verdict;

// Machines that run jobs, and what is installed on them.
mod board;
mod cluster;

mod bundle;

// Servers.
mod api;
mod server_check;

// Measurements.
mod bench;
mod gate;

// What follows from them.
mod predict;

mod advice;

// Tables, plots and pages.
mod report;

// The command, and the process that it starts for a job.
mod worker;

#[doc(hidden)]
pub mod cli;

pub use tokscope_engine as engine;
pub use tokscope_hub as hub;
pub use tokscope_ingest as ingest;
pub use tokscope_quantize as quantize;
pub use tokscope_reason as reason;
pub use tokscope_server as server;
pub use tokscope_trace::{Precision, Trace, TraceBuilder, TraceWriter};
pub use tokscope_train as train;
pub use tokscope_verify::{
    Check, Failure, HookResult, LayerLoss, Quantization, Report, Score, Status, TensorLoss,
    Verifier, diff,
};
