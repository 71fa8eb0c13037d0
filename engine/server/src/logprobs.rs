//! Log-probabilities in OpenAI's two shapes. They are written token by token, since a long answer's
//! tree of JSON values would take hundreds of megabytes.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value, json};
use tokscope_engine::{Token, Tokenizer};

/// JSON has no infinity; OpenAI gives this for a token that is all but impossible.
const MIN_LOGPROB: f32 = -9999.0;

pub struct Logprobs {
    tokenizer: Tokenizer,
    is_chat: bool,
    entries: Vec<Entry>,
}

struct Entry {
    chosen: (u32, f32),
    top: Vec<(u32, f32)>,
    offset: usize,
}

impl Logprobs {
    /// `characters` is the length of the choice's text so far, and grows by that of `tokens`.
    pub fn new(
        tokenizer: &Tokenizer,
        tokens: Vec<Token>,
        is_chat: bool,
        characters: &mut usize,
    ) -> Self {
        let entries = tokens.into_iter().filter_map(|token| {
            let logprobs = token.log_probabilities?;
            let offset = *characters;
            let starts_character = |byte: &u8| !(0x80..0xc0).contains(byte);
            *characters +=
                tokenizer.bytes_of(token.id).into_iter().filter(starts_character).count();
            Some(Entry { chosen: (token.id, logprobs.chosen), top: logprobs.likeliest, offset })
        });
        Self { entries: entries.collect(), tokenizer: tokenizer.clone(), is_chat }
    }

    fn described(&self, &(token, value): &(u32, f32)) -> Value {
        let bytes = self.tokenizer.bytes_of(token);
        json!({"token": spelt(&bytes), "logprob": value.max(MIN_LOGPROB), "bytes": bytes})
    }

    fn named(&self, &(token, value): &(u32, f32)) -> (String, Value) {
        (spelt(&self.tokenizer.bytes_of(token)), json!(value.max(MIN_LOGPROB)))
    }
}

/// A part of a character is spelt as OpenAI spells it, so that different tokens stay different.
fn spelt(bytes: &[u8]) -> String {
    let escaped =
        || bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), String::from)
}

/// A list with one value for each entry.
struct Each<'a>(&'a Logprobs, fn(&Logprobs, &Entry) -> Value);

impl Serialize for Each<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.entries.iter().map(|entry| self.1(self.0, entry)))
    }
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut object = to.serialize_map(None)?;
        let mut list = |key: &str, value| object.serialize_entry(key, &Each(self, value));
        if self.is_chat {
            list("content", |logprobs, entry| {
                let mut chosen = logprobs.described(&entry.chosen);
                chosen["top_logprobs"] =
                    entry.top.iter().map(|it| logprobs.described(it)).collect();
                chosen
            })?;
        } else {
            list("tokens", |logprobs, entry| logprobs.named(&entry.chosen).0.into())?;
            list("token_logprobs", |_, entry| entry.chosen.1.max(MIN_LOGPROB).into())?;
            list("top_logprobs", |logprobs, entry| {
                Map::from_iter(entry.top.iter().chain([&entry.chosen]).map(|it| logprobs.named(it)))
                    .into()
            })?;
            list("text_offset", |_, entry| entry.offset.into())?;
        }
        object.end()
    }
}
