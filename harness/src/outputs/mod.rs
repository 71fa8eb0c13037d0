//! Keeps a command from replacing what it reads, or what it did not write.

pub mod folder;
pub mod inputs;
mod unlisted;
