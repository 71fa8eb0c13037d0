//! Tells why a model's tokenizer cannot be read.

use super::{EMBEDDED_JSON, FILE_NAME, folder, import};
use crate::files::{Model, Origin};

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
    /// That of the model's own files.
    pub fn of(model: &Model) -> Self {
        let metadata = match model.origin() {
            Origin::Gguf(metadata) => metadata,
            Origin::Folder(folder) => {
                return match folder::vocabulary_file(folder) {
                    None => Self::Absent,
                    Some(file) if file.ends_with(FILE_NAME) => Self::Implemented,
                    Some(_) => Self::Doubtful,
                };
            }
        };
        let tokens = metadata.strings("tokenizer.ggml.tokens").ok().flatten().unwrap_or_default();
        match metadata.text("tokenizer.ggml.model").ok().flatten() {
            _ if metadata.0.contains_key(EMBEDDED_JSON) => Self::Implemented,
            None | Some("none" | "no_vocab") => Self::Absent,
            Some("llama") => Self::Implemented,
            Some("gpt2") if import::splitter(metadata, &tokens).is_ok() => Self::Implemented,
            Some(_) => Self::Doubtful,
        }
    }
}
