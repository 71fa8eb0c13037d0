//! Reads an answer's reasoning, content and tool calls from its tokens.
#![forbid(unsafe_code)]

pub(crate) mod call_reader;
pub(crate) mod call_syntax;
pub(crate) mod delimiter;
pub(crate) mod parser;
pub(crate) mod regions;
pub(crate) mod template;
