//! Models on disk: reading GGUF files and Hugging Face folders, and writing GGUF.
#![forbid(unsafe_code)]

mod checkpoint;
pub(crate) mod convert;
pub(crate) mod gguf;
mod gguf_config;
mod hf_config;
pub(crate) mod json;
mod names;
mod open;
pub(crate) mod recipe;
mod sniff;
mod stored;

pub use open::Model;
pub use sniff::describe as describe_unexpected;
