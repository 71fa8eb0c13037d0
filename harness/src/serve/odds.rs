//! Log-probabilities in OpenAI's two shapes. They are written token by token, since a long answer's
//! tree of JSON values would take hundreds of megabytes.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value, json};
use tokscope_engine::{Token, Tokenizer};

/// JSON has no infinity; OpenAI gives this for a token that is all but impossible.
const LEAST: f32 = -9999.0;

pub struct Odds {
    tokenizer: Tokenizer,
    is_chat: bool,
    entries: Vec<Entry>,
}

struct Entry {
    chosen: (u32, f32),
    likeliest: Vec<(u32, f32)>,
    offset: usize,
}

impl Odds {
    /// `characters` counts those of the choice's tokens so far.
    pub fn new(
        tokenizer: &Tokenizer,
        tokens: Vec<Token>,
        is_chat: bool,
        characters: &mut usize,
    ) -> Self {
        let entries = tokens.into_iter().filter_map(|token| {
            let (odds, offset) = (token.log_probabilities?, *characters);
            let starts_character = |byte: &u8| !(0x80..0xc0).contains(byte);
            *characters +=
                tokenizer.bytes_of(token.id).into_iter().filter(starts_character).count();
            Some(Entry { chosen: (token.id, odds.chosen), likeliest: odds.likeliest, offset })
        });
        Self { entries: entries.collect(), tokenizer: tokenizer.clone(), is_chat }
    }

    fn described(&self, &(token, value): &(u32, f32)) -> Value {
        let bytes = self.tokenizer.bytes_of(token);
        json!({"token": spelt(&bytes), "logprob": value.max(LEAST), "bytes": bytes})
    }

    fn named(&self, &(token, value): &(u32, f32)) -> (String, Value) {
        (spelt(&self.tokenizer.bytes_of(token)), json!(value.max(LEAST)))
    }
}

/// A part of a character is spelt as OpenAI spells it, so that different tokens stay different.
fn spelt(bytes: &[u8]) -> String {
    let escaped =
        || bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), String::from)
}

/// A list with one value for each entry.
struct Each<'a>(&'a Odds, fn(&Odds, &Entry) -> Value);

impl Serialize for Each<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.entries.iter().map(|entry| self.1(self.0, entry)))
    }
}

impl Serialize for Odds {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut object = to.serialize_map(None)?;
        let mut list = |key: &str, value| object.serialize_entry(key, &Each(self, value));
        if self.is_chat {
            list("content", |odds, entry| {
                let mut chosen = odds.described(&entry.chosen);
                chosen["top_logprobs"] =
                    entry.likeliest.iter().map(|it| odds.described(it)).collect();
                chosen
            })?;
        } else {
            list("tokens", |odds, entry| odds.named(&entry.chosen).0.into())?;
            list("token_logprobs", |_, entry| entry.chosen.1.max(LEAST).into())?;
            list("top_logprobs", |odds, entry| {
                Map::from_iter(
                    entry.likeliest.iter().chain([&entry.chosen]).map(|it| odds.named(it)),
                )
                .into()
            })?;
            list("text_offset", |_, entry| entry.offset.into())?;
        }
        object.end()
    }
}
