//! Text to tokens and back.
#![forbid(unsafe_code)]

pub(crate) mod export;
mod import;
mod splitters;
mod stream;

use std::path::Path;

use crate::error::{Error, Result};
use crate::files::gguf::value::Metadata;
use crate::files::json;
pub use stream::TextStream;

const FILE_NAME: &str = "tokenizer.json";
/// The GGUF key that holds a whole `tokenizer.json`.
const EMBEDDED_JSON: &str = "tokenizer.huggingface.json";

/// Turns text into token ids, and ids into text.
#[derive(Clone)]
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads a `tokenizer.json` file, or the one in a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        if !file.exists() {
            let problem = "this file is missing; download it, or name a tokenizer with --tokenizer";
            return Err(Error::file(&file, problem));
        }
        Ok(Self::new(json::read(&file)?))
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> std::result::Result<Self, String> {
        let with_fix = |problem| {
            format!("{problem}; name the model's tokenizer.json or hub id with --tokenizer")
        };
        import::read(metadata).map(Self::new).map_err(with_fix)
    }

    fn new(mut inner: tokenizers::Tokenizer) -> Self {
        // Some files keep their training settings, which would cut or pad a prompt.
        inner.with_padding(None);
        inner.with_truncation(None).expect("only a truncation that is set can be invalid");
        Self(inner)
    }

    /// The tokens of a whole text, with any beginning or end token that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_framed(text, true)
    }

    /// The tokens of a part of a text, with nothing added.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_framed(text, false)
    }

    fn encode_framed(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, framed);
        let failed = |cause| Error::Argument(format!("cannot tokenize the text: {cause}"));
        Ok(encoding.map_err(failed)?.get_ids().to_vec())
    }

    /// The text of some tokens. Special tokens and unknown ids give none.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let failed = |cause| Error::Argument(format!("cannot turn tokens into text: {cause}"));
        self.0.decode(tokens, true).map_err(failed)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.get_vocab_size(true))
    }
}

/// The values of `tokenizer.ggml.token_type`.
mod token_type {
    pub const NORMAL: i32 = 1;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
}
