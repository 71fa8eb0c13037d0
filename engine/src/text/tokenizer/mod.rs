//! Text to tokens and back.
#![forbid(unsafe_code)]

pub(crate) mod export;
mod folder;
mod gemma4;
mod import;
mod keys;
mod outline;
mod pieces;
mod sentencepiece;
pub(crate) mod settings;
pub(crate) mod special_ids;
mod splitters;
pub(crate) mod stop_tokens;
mod stream;
mod support;
mod tekken;
mod vocabulary;
mod windows;

use std::path::Path;
use std::sync::Arc;

use tokscope_base::error::{Error, InFile, Result};

use crate::format::gguf::value::Metadata;
use crate::format::{gguf, json};
pub use stream::TextStream;
pub use support::TokenizerSupport;
pub use vocabulary::vocabulary_difference;
pub use windows::Encoder;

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
    /// Reads the tokenizer in a GGUF file, a Hugging Face folder or a JSON file.
    ///
    /// A folder has `tokenizer.json`, or else `tokenizer.model`, `tekken.json`, or `vocab.json` and
    /// `merges.txt`. Tokens that only its `tokenizer_config.json` and the like list are added, as
    /// in transformers. Naming one of the first four files stands for its folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let named = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        let file = match named.parent().filter(|_| named.ends_with(FILE_NAME)) {
            Some(folder) => folder::vocabulary_file(folder),
            None => named.exists().then(|| named.clone()),
        };
        let problem = "this file is missing; download it, or name another tokenizer";
        let file = file.ok_or_else(|| Error::file(&named, problem))?;
        if let Some(metadata) = gguf::reader::metadata_of(&file)? {
            return Self::from_gguf(&metadata).in_file(&file);
        }
        Ok(Self(Inner::library(match folder::is_part(&file) {
            true => folder::read(&file)?,
            false => json::read_with(&file, json::TOKENIZER_BYTES, outline::parse)?,
        })))
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> std::result::Result<Self, String> {
        let with_fix =
            |problem| format!("{problem}; name the model's tokenizer.json or hub id instead");
        import::read(metadata).map(Self).map_err(with_fix)
    }

    /// The tokens of a whole text, with any beginning or end token that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// The tokens of [`encode`](Self::encode), or [`Error::ContextFull`] if there are more than
    /// `limit`. It stops reading soon after the limit, so a huge text is refused quickly.
    pub fn encode_within(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        within_limit(self.encode_until(text, true, limit)?, limit)
    }

    /// The tokens of a part of a text, with nothing added.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_until(text, false, usize::MAX)
    }

    /// All the tokens, or a start of them that is longer than `limit`.
    pub(crate) fn encode_until(&self, text: &str, framed: bool, limit: usize) -> Result<Vec<u32>> {
        if text.len() <= windows::SHORT_TEXT {
            return self.encode_at_once(text, framed);
        }
        let [mut tokens, closing] = if framed { self.frame()? } else { Default::default() };
        let mut encoder = Encoder::new(self);
        let mut rest = text;
        while !rest.is_empty() {
            let (part, after) = rest.split_at(rest.floor_char_boundary(1 << 14));
            encoder.push(part, &mut tokens)?;
            if tokens.len() > limit {
                return Ok(tokens);
            }
            rest = after;
        }
        encoder.finish(&mut tokens)?;
        tokens.extend(closing);
        Ok(tokens)
    }

    /// The tokens that go before every text, and those that go after it.
    fn frame(&self) -> Result<[Vec<u32>; 2]> {
        const TEXT: u32 = u32::MAX;
        match &self.0 {
            Inner::Pieces(pieces) => {
                Ok([pieces.framing.first, pieces.framing.last].map(Vec::from_iter))
            }
            Inner::Library(library) => {
                let text = vec![tokenizers::Token::new(TEXT, "a".into(), (0, 1))];
                let framed = library
                    .post_process(tokenizers::Encoding::from_tokens(text, 0), None, true)
                    .map_err(not_encoded)?;
                let mut parts = framed.get_ids().split(|&token| token == TEXT);
                Ok([parts.next(), parts.next()].map(|part| part.unwrap_or_default().to_vec()))
            }
        }
    }

    fn encode_at_once(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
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
        tokens.map_err(not_encoded)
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
        let spelling = self.spelling(token).unwrap_or_default();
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

    /// [`bytes_of`](Self::bytes_of), but nothing for a token that can be no part of a text.
    pub(crate) fn text_bytes_of(&self, token: u32) -> Vec<u8> {
        let is_unused =
            matches!(&self.0, Inner::Pieces(it) if it.kind(token) == Some(token_type::UNUSED));
        let bytes = self.bytes_of(token);
        // UTF-8 has no such bytes.
        if is_unused || bytes.iter().any(|&byte| byte > 0xf4) { Vec::new() } else { bytes }
    }

    /// One more than the largest id.
    pub(crate) fn id_limit(&self) -> u32 {
        match &self.0 {
            Inner::Library(library) => {
                library.get_vocab(true).into_values().max().map_or(0, |id| id + 1)
            }
            Inner::Pieces(pieces) => pieces.len() as u32,
        }
    }

    /// The tokens that are never cut or joined: each one's id and name, and whether it is special.
    pub(crate) fn added_tokens(&self) -> Vec<(u32, String, bool)> {
        use token_type::{CONTROL, UNKNOWN, USER_DEFINED};
        let mut ids: Vec<_> = match &self.0 {
            Inner::Library(library) => library.get_added_tokens_decoder().into_keys().collect(),
            Inner::Pieces(pieces) => (0..self.id_limit())
                .filter(|&id| matches!(pieces.kind(id), Some(CONTROL | UNKNOWN | USER_DEFINED)))
                .collect(),
        };
        ids.sort_unstable();
        let described = |id| Some((id, self.spelling(id)?, self.special_name(id).is_some()));
        ids.into_iter().filter_map(described).collect()
    }

    fn spelling(&self, token: u32) -> Option<String> {
        match &self.0 {
            Inner::Library(library) => library.id_to_token(token),
            Inner::Pieces(pieces) => pieces.spelling(token).map(String::from),
        }
    }

    /// The name of a special token, which [`decode`](Self::decode) leaves out.
    pub(crate) fn special_name(&self, token: u32) -> Option<String> {
        self.spelling(token).filter(|name| match &self.0 {
            Inner::Library(library) => library.get_added_vocabulary().is_special_token(name),
            Inner::Pieces(pieces) => {
                matches!(pieces.kind(token), Some(token_type::CONTROL | token_type::UNKNOWN))
            }
        })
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

pub(crate) fn within_limit(tokens: Vec<u32>, limit: usize) -> Result<Vec<u32>> {
    match tokens.len() {
        needed if needed > limit => Err(Error::ContextFull { needed, limit }),
        _ => Ok(tokens),
    }
}

fn not_encoded(cause: impl std::fmt::Display) -> Error {
    Error::Argument(format!("cannot tokenize the text: {cause}"))
}

/// A byte-level vocabulary spells visible bytes as Latin-1, and numbers the rest from U+0100.
fn byte_spelt_as(character: char) -> Option<u8> {
    let mut invisible = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(character).ok().or_else(|| invisible.nth(character as usize - 0x100))
}

/// The character that stands for each byte.
fn byte_spellings() -> [char; 256] {
    let mut spellings = ['\0'; 256];
    // A byte's stand-in comes after its Latin-1 character, and replaces it.
    for character in '\0'..'\u{200}' {
        if let Some(byte) = byte_spelt_as(character) {
            spellings[usize::from(byte)] = character;
        }
    }
    spellings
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
