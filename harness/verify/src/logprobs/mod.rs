//! Judges an engine by its outputs alone: logits, log-probabilities, or the tokens that it chose.
//!
//! The engine's own tokens are replayed through a [`LogitSource`], once exactly and a few times
//! with the rounding of the declared precision. `docs/servers.md` derives the limits.

mod causes;
mod dump;
mod engine;
mod judge;
mod limits;
mod observed;
mod outputs;
mod reader;
mod replay;
pub mod server;
mod source;

pub use dump::{judge_continuation, judge_outputs};
pub use engine::EngineSource;
pub(crate) use judge::{WIDEST_LIMIT, hook_result};
pub(crate) use observed::{Scale, Values, log_sum_exp};
pub use outputs::Outputs;
pub(crate) use reader::Reader;
pub use source::{LogitSource, Query, Visit};
