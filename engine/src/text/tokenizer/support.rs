//! Tells why a model's tokenizer cannot be read.

use std::path::Path;

use super::{EMBEDDED_JSON, FILE_NAME, folder, gemma4, import};
use crate::format::gguf::value::Metadata;

/// What is known of a model's tokenizer before it is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerSupport {
    /// The model has none.
    Absent,
    /// It may be of a kind that is not implemented.
    Doubtful,
    /// Its kind is implemented, so one that cannot be read is damaged.
    Implemented,
}

impl TokenizerSupport {
    pub(crate) fn of_folder(folder: &Path) -> Self {
        match folder::vocabulary_file(folder) {
            None => Self::Absent,
            Some(file) if file.ends_with(FILE_NAME) => Self::Implemented,
            Some(_) => Self::Doubtful,
        }
    }

    pub(crate) fn of_gguf(metadata: &Metadata) -> Self {
        let tokens = metadata.strings("tokenizer.ggml.tokens").ok().flatten().unwrap_or_default();
        match metadata.text("tokenizer.ggml.model").ok().flatten() {
            _ if metadata.0.contains_key(EMBEDDED_JSON) => Self::Implemented,
            None | Some("none" | "no_vocab") => Self::Absent,
            Some("llama" | gemma4::KIND) => Self::Implemented,
            Some("gpt2") if import::splitter(metadata, &tokens).is_ok() => Self::Implemented,
            Some(_) => Self::Doubtful,
        }
    }
}
