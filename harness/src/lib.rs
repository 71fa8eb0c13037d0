//! Checks an LLM engine against PyTorch operation by operation, and measures its speed.
//!
//! This is the library behind the `tokscope` command. Its public part reads, writes and compares
//! traces, so that another engine's tests can use it.
#![forbid(unsafe_code)]

mod bench;
#[doc(hidden)]
pub mod cli;
mod console;
mod diff;
mod eval;
mod models;
mod reference;
mod report;
mod statistics;
mod storage;
mod trace;
mod verdict;
mod verify;

pub use diff::diff;
pub use tokscope_engine as engine;
pub use trace::{Precision, Trace, TraceWriter};
pub use verdict::{Check, Failure, Report};
pub use verify::Verifier;
