//! Models on disk: reading GGUF files and Hugging Face folders, and writing GGUF.
#![forbid(unsafe_code)]

mod checkpoint;
pub(crate) mod convert;
pub(crate) mod gguf;
mod gguf_blocks;
mod gguf_config;
mod gguf_neutral;
mod gguf_rope;
mod gguf_vendors;
mod gguf_window;
mod hf_blocks;
mod hf_config;
mod hf_defaults;
mod hf_rope;
mod hf_unsupported;
pub(crate) mod json;
mod names;
mod open;
pub(crate) mod recipe;
mod sniff;
mod stable_hash;
pub(crate) mod stop_tokens;
mod stored;
mod weight_files;

pub use hf_unsupported::check_tensor_name;
pub use open::Model;
pub(crate) use open::Origin;
pub use sniff::describe as describe_unexpected;

fn unimplemented(key: &str, value: impl std::fmt::Display) -> String {
    format!(
        "`{key}` is {:.60}, a setting that is not implemented; ignoring it would give wrong results",
        value.to_string()
    )
}
