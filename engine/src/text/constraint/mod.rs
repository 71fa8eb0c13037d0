//! Constrained output: what may be written, and its compilation by llguidance.
#![forbid(unsafe_code)]

mod compiler;
mod formats;
pub(crate) mod json_scanner;
pub(crate) mod lark;
mod numbers;
mod one_of;
pub(crate) mod parse;
pub(crate) mod references;
pub(crate) mod schema;
mod terminals;
pub(crate) mod time_budget;
mod vocabulary;

use serde_json::Value;

pub use compiler::{Constraint, ConstraintCompiler};

/// What an answer must match, from its first character to its last.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grammar {
    /// Any JSON object.
    Json,
    /// JSON that is valid under this JSON Schema.
    JsonSchema(Value),
    /// A regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// A context-free grammar, in llguidance's dialect of Lark.
    Lark(String),
}
