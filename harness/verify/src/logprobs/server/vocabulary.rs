//! Finds the ids of tokens that a server gives only as text.

use std::cell::OnceCell;
use std::collections::HashMap;

use tokscope_engine::Tokenizer;

use super::answer::Piece;
use crate::logprobs::observed::Choice;

/// Longer than any token.
const LONGEST_TOKEN: usize = 128;

pub struct Vocabulary<'a> {
    tokenizer: &'a Tokenizer,
    size: usize,
    /// Made only for a server that gives no ids.
    index: OnceCell<Index>,
}

#[derive(Default)]
struct Index {
    by_bytes: HashMap<Vec<u8>, u32>,
    /// Special tokens, which an answer's text leaves out.
    silent: Vec<u32>,
}

impl<'a> Vocabulary<'a> {
    pub fn new(tokenizer: &'a Tokenizer, size: usize) -> Self {
        Self { tokenizer, size, index: OnceCell::new() }
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            for id in 0..self.size as u32 {
                let bytes = self.tokenizer.bytes_of(id);
                if bytes.len() > 1 && self.is_silent(id) {
                    index.silent.push(id);
                }
                // SentencePiece has each letter again as a byte, which models do not write.
                let is_fallback = matches!(bytes[..], [byte] if self.tokenizer.id_of(&format!("<0x{byte:02X}>")) == Some(id));
                let is_spare = is_fallback && index.by_bytes.contains_key(&bytes);
                if !bytes.is_empty() && !is_spare {
                    index.by_bytes.insert(bytes, id);
                }
            }
            index
        })
    }

    fn is_silent(&self, id: u32) -> bool {
        self.tokenizer.decode(&[id; 2]).is_ok_and(|text| text.is_empty())
    }

    /// `None` unless the piece is exactly one known token.
    pub fn id_of(&self, piece: &Piece) -> Option<u32> {
        let bytes = bytes_of(piece);
        match stated_id(piece) {
            // llama-server joins the tokens of one character, under the id of the last.
            Some(id) => ((id as usize) < self.size && !self.is_joined(id, bytes)).then_some(id),
            None => {
                let by_bytes = self.index().by_bytes.get(&bytes?).copied();
                by_bytes.or_else(|| {
                    self.tokenizer.id_of(&piece.text).filter(|&id| (id as usize) < self.size)
                })
            }
        }
    }

    fn is_joined(&self, id: u32, bytes: Option<Vec<u8>>) -> bool {
        let own = self.tokenizer.bytes_of(id);
        bytes.is_some_and(|bytes| {
            bytes.len() > own.len() && bytes.ends_with(&own) && str::from_utf8(&own).is_err()
        })
    }

    /// Whether a piece of plain text is no token, or not the one that its id names.
    pub fn contradicts(&self, piece: &Piece) -> bool {
        let Some(bytes) = bytes_of(piece).filter(|bytes| bytes.is_ascii()) else { return false };
        match (piece.id, self.id_of(piece)) {
            (_, None) => true,
            (Some(_), Some(id)) => {
                self.tokenizer.bytes_of(id).trim_ascii() != bytes.trim_ascii()
                    && self.tokenizer.id_of(&piece.text) != Some(id)
            }
            (None, Some(_)) => false,
        }
    }

    /// The tokens of a generated text as the tokenizer would cut it, each with the other tokens
    /// that the text could have gone on with there.
    pub fn cut(&self, text: &str) -> Vec<Choice> {
        let text = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let (index, mut rest) = (self.index(), text.as_bytes());
        let mut choices = Vec::new();
        for token in self.continuation(text) {
            let bytes = self.tokenizer.bytes_of(token);
            let Some(after) =
                rest.strip_prefix(&bytes[..]).filter(|_| (token as usize) < self.size)
            else {
                break;
            };
            // Servers trim the white space at the start of an answer.
            let trimmed: &[&str] =
                if choices.is_empty() { &["", " ", "\n", "\n\n"] } else { &[""] };
            let mut alternatives = index.silent.clone();
            for start in trimmed {
                let text = [start.as_bytes(), &rest[..rest.len().min(LONGEST_TOKEN)]].concat();
                alternatives
                    .extend((1..=text.len()).filter_map(|len| index.by_bytes.get(&text[..len])));
            }
            alternatives.retain(|other| *other != token);
            choices.push(Choice { token, alternatives });
            rest = after;
        }
        // The end of the text may have been trimmed too.
        choices.pop();
        choices
    }

    /// Encodes text that follows other text, and so gets no space put before it.
    fn continuation(&self, text: &str) -> Vec<u32> {
        let encode = |text: &str| self.tokenizer.encode_plain(text).unwrap_or_default();
        let spells_text = |tokens: &[u32]| {
            tokens.iter().flat_map(|&token| self.tokenizer.bytes_of(token)).eq(text.bytes())
        };
        let (plain, after_line) = (encode(text), encode(&format!("\n{text}")));
        match after_line.strip_prefix(&encode("\n")[..]) {
            Some(tokens) if !spells_text(&plain) => tokens.to_vec(),
            _ => plain,
        }
    }
}

/// vLLM can spell a token as its id.
fn stated_id(piece: &Piece) -> Option<u32> {
    piece.id.or_else(|| piece.text.strip_prefix("token_id:")?.parse().ok())
}

/// `None` if the server's text has lost them, as for part of a character.
fn bytes_of(piece: &Piece) -> Option<Vec<u8>> {
    let escaped = |text: &str| {
        let digits = text.strip_prefix("bytes:\\x")?.split("\\x");
        digits.map(|digits| u8::from_str_radix(digits, 16).ok()).collect()
    };
    let bytes = piece.bytes.clone().or_else(|| escaped(&piece.text));
    let bytes = bytes.unwrap_or_else(|| piece.text.clone().into());
    let is_lost = bytes.is_empty()
        || bytes.starts_with(b"token_id:")
        || str::from_utf8(&bytes).is_ok_and(|text| text.contains(char::REPLACEMENT_CHARACTER));
    (!is_lost).then_some(bytes)
}
