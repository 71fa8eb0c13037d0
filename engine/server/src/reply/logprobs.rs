//! Log-probabilities in OpenAI's two shapes. They are written token by token, since a long answer's
//! tree of JSON values would take hundreds of megabytes.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value, json};
use tokscope_engine::{LogProbabilities, Token, Tokenizer};

/// JSON has no infinity; OpenAI gives this for a token that is all but impossible.
const MIN_LOGPROB: f32 = -9999.0;

pub struct Logprobs {
    tokenizer: Tokenizer,
    is_chat: bool,
    entries: Vec<Entry>,
}

struct Entry {
    token: u32,
    /// `None` for a prompt's first token.
    values: Option<LogProbabilities>,
    offset: usize,
}

impl Logprobs {
    pub fn new(tokenizer: &Tokenizer, is_chat: bool) -> Self {
        Self { entries: Vec::new(), tokenizer: tokenizer.clone(), is_chat }
    }

    /// It comes first. Returns the characters in `text`.
    pub fn add_prompt(
        &mut self,
        text: &str,
        tokens: &[u32],
        values: Vec<LogProbabilities>,
    ) -> usize {
        let mut spelt = 0;
        for (&token, values) in
            tokens.iter().zip([None].into_iter().chain(values.into_iter().map(Some)))
        {
            self.add(token, values, &mut spelt);
        }
        // The tokenizer may have put a beginning token or a space before the text.
        let characters = text.chars().count();
        let added = spelt.saturating_sub(characters);
        self.entries.iter_mut().for_each(|entry| entry.offset = entry.offset.saturating_sub(added));
        characters
    }

    /// `characters` is the length of the choice's text so far, and grows by that of `tokens`.
    pub fn add_tokens(&mut self, tokens: Vec<Token>, characters: &mut usize) {
        tokens
            .into_iter()
            .for_each(|token| self.add(token.id, token.log_probabilities, characters));
    }

    fn add(&mut self, token: u32, values: Option<LogProbabilities>, characters: &mut usize) {
        self.entries.push(Entry { token, values, offset: *characters });
        let starts_character = |byte: &u8| !(0x80..0xc0).contains(byte);
        *characters += self.tokenizer.bytes_of(token).into_iter().filter(starts_character).count();
    }

    fn name(&self, token: u32) -> String {
        spelt(&self.tokenizer.bytes_of(token))
    }
}

/// One token's entry in a chat or a response.
pub fn in_full(tokenizer: &Tokenizer, token: u32, values: &LogProbabilities) -> Value {
    let described = |&(token, value): &(u32, f32)| {
        let bytes = tokenizer.bytes_of(token);
        json!({"token": spelt(&bytes), "logprob": value.max(MIN_LOGPROB), "bytes": bytes})
    };
    let mut chosen = described(&(token, values.chosen));
    chosen["top_logprobs"] = values.likeliest.iter().map(described).collect();
    chosen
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
            list("content", |logprobs, Entry { token, values, .. }| {
                values.as_ref().map(|values| in_full(&logprobs.tokenizer, *token, values)).into()
            })?;
            object.serialize_entry("refusal", &Value::Null)?;
        } else {
            list("tokens", |logprobs, entry| logprobs.name(entry.token).into())?;
            list("token_logprobs", |_, entry| {
                entry.values.as_ref().map(|values| values.chosen.max(MIN_LOGPROB)).into()
            })?;
            list("top_logprobs", |logprobs, Entry { token, values, .. }| {
                let Some(values) = values else { return Value::Null };
                let all = values.likeliest.iter().copied().chain([(*token, values.chosen)]);
                let named =
                    all.map(|(token, value)| (logprobs.name(token), value.max(MIN_LOGPROB).into()));
                Map::from_iter(named).into()
            })?;
            list("text_offset", |_, entry| entry.offset.into())?;
        }
        object.end()
    }
}
