//! Text to tokens and back.
#![forbid(unsafe_code)]

pub(crate) mod export;
mod import;
mod outline;
mod pieces;
mod splitters;
mod stream;

use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, InFile, Result};
use crate::files::gguf::value::Metadata;
use crate::files::{gguf, json};
pub use stream::TextStream;

const FILE_NAME: &str = "tokenizer.json";
/// The GGUF key that holds a whole `tokenizer.json`.
const EMBEDDED_JSON: &str = "tokenizer.huggingface.json";

/// Turns text into token ids, and ids into text.
#[derive(Clone)]
pub struct Tokenizer(Inner);

#[derive(Clone)]
enum Inner {
    Library(Arc<tokenizers::Tokenizer>),
    Pieces(Arc<pieces::Pieces>),
}

impl Inner {
    fn library(mut tokenizer: tokenizers::Tokenizer) -> Self {
        // Some files keep their training settings, which would cut or pad a prompt.
        tokenizer.with_padding(None);
        tokenizer.with_truncation(None).expect("only a truncation that is set can be invalid");
        Self::Library(tokenizer.into())
    }
}

impl Tokenizer {
    /// Reads a `tokenizer.json` file, the one in a folder, or the tokenizer in a GGUF file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        if !file.exists() {
            let problem = "this file is missing; download it, or name a tokenizer with --tokenizer";
            return Err(Error::file(&file, problem));
        }
        if let Some(metadata) = gguf::reader::metadata_of(&file)? {
            return Self::from_gguf(&metadata).in_file(&file);
        }
        Ok(Self(Inner::library(json::read_with(&file, json::TOKENIZER_BYTES, outline::parse)?)))
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> std::result::Result<Self, String> {
        let with_fix = |problem| {
            format!("{problem}; name the model's tokenizer.json or hub id with --tokenizer")
        };
        import::read(metadata).map(Self).map_err(with_fix)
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
        let tokens = match &self.0 {
            Inner::Library(library) => library
                .encode_fast(text, framed)
                .map(|it| it.get_ids().to_vec())
                .map_err(|cause| cause.to_string()),
            Inner::Pieces(pieces) => pieces.encode(text).map(|tokens| {
                let [first, last] =
                    [pieces.framing.first, pieces.framing.last].map(|id| id.filter(|_| framed));
                first.into_iter().chain(tokens).chain(last).collect()
            }),
        };
        tokens.map_err(|cause| Error::Argument(format!("cannot tokenize the text: {cause}")))
    }

    /// The text of some tokens. Special tokens and unknown ids give none.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let failed = |cause| Error::Argument(format!("cannot turn tokens into text: {cause}"));
        match &self.0 {
            Inner::Library(library) => library.decode(tokens, true).map_err(failed),
            Inner::Pieces(pieces) => Ok(pieces.decode(tokens)),
        }
    }

    /// What one token adds to a text, which may be part of a character. A special token gives its name.
    pub fn bytes_of(&self, token: u32) -> Vec<u8> {
        let spelling = match &self.0 {
            Inner::Library(library) => library.id_to_token(token),
            Inner::Pieces(pieces) => pieces.spelling(token).map(String::from),
        };
        let spelling = spelling.unwrap_or_default();
        // Said twice, since a text's first token may lose its space.
        let [once, twice] =
            [1, 2].map(|count| self.decode(&[token; 2][..count]).unwrap_or_default());
        let bytes = match twice.strip_prefix(&once) {
            Some("") => None,
            Some(text) if !text.contains(char::REPLACEMENT_CHARACTER) => Some(text.into()),
            _ => pieces::byte_of(&spelling)
                .map(|byte| vec![byte])
                .or_else(|| spelling.chars().map(byte_spelt_as).collect()),
        };
        bytes.unwrap_or_else(|| spelling.into())
    }

    /// The token that the vocabulary spells exactly so, such as `<|im_end|>`.
    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        match &self.0 {
            Inner::Library(library) => library.token_to_id(spelling),
            Inner::Pieces(pieces) => pieces.id(spelling),
        }
    }

    /// The token that [`encode`](Self::encode) puts before every text, if there is one.
    pub fn first_token(&self) -> Option<u32> {
        let (framed, plain) = (self.encode("a").ok()?, self.encode_plain("a").ok()?);
        framed.first().copied().filter(|_| !framed.starts_with(&plain) || plain.is_empty())
    }
}

/// A byte-level vocabulary spells visible bytes as Latin-1, and numbers the rest from U+0100.
fn byte_spelt_as(character: char) -> Option<u8> {
    let mut invisible = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(character).ok().or_else(|| invisible.nth(character as usize - 0x100))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let len = match &self.0 {
            Inner::Library(library) => library.get_vocab_size(true),
            Inner::Pieces(pieces) => pieces.len(),
        };
        write!(f, "Tokenizer({len} tokens)")
    }
}

/// The values of `tokenizer.ggml.token_type`.
mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}
