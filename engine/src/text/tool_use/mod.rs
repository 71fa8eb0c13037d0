//! Fits tools, calls and results to a chat template, with a generic format for what it lacks.
#![forbid(unsafe_code)]

mod generic;
mod probe;
mod sample_calls;

pub(crate) use probe::ToolStyle;
