//! Keeps a report from replacing a file that it did not write.

pub mod folder;
mod kind;
mod unlisted;
