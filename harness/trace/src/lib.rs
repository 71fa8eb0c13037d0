//! Traces: the activations of one sequence, hook by hook.
//!
//! An engine needs only this crate to write a trace with [`TraceWriter`], or to make one in memory
//! with [`TraceBuilder`]. The `tokscope` command, or the `tokscope-verify` crate, then judges it.
//! The hidden items serve those two, and may change in any version.

mod builder;
#[doc(hidden)]
pub mod dump;
#[doc(hidden)]
pub mod foreign;
mod format;
mod inputs;
mod known;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod needs;
mod npy;
mod npz;
#[doc(hidden)]
pub mod order;
mod precision;
mod reader;
mod safetensors_file;
mod sequence;
#[doc(hidden)]
pub mod table;
mod trace;
#[doc(hidden)]
pub mod unmatched;
#[doc(hidden)]
pub mod view;
mod writer;

pub use builder::TraceBuilder;
pub use precision::Precision;
#[doc(hidden)]
pub use sequence::Sequence;
pub use tokscope_base::{Hook, Point};
pub use trace::Trace;
pub use writer::TraceWriter;
