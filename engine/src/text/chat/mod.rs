//! Turns a conversation into a prompt.
#![forbid(unsafe_code)]

mod built_in;
mod jinja;
mod json;
mod limits;
mod sources;

use std::path::PathBuf;

use serde_json::{Map, Value};
use tokscope_base::error::{Error, InFile, Result};

use crate::text::tokenizer::{Tokenizer, fitting};
use built_in::BuiltIn;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A Jinja template and the special tokens that it names. It renders as transformers does.
///
/// ```
/// use tokscope_engine::{Message, Model};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
/// let template = Model::open(path)?.chat_template()?;
/// assert_eq!(template.render(&[Message::new("user", "Hello")])?, "User: Hello\nAssistant:");
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Source,
    variables: Map<String, Value>,
}

#[derive(Clone, Debug)]
enum Source {
    BuiltIn(&'static BuiltIn),
    /// The text, and the file that holds it.
    File(String, PathBuf),
    /// The name of a format that is built into llama.cpp, and the file that gives only that.
    Foreign(String, PathBuf),
}

impl ChatTemplate {
    /// The same special tokens with another template: `smollm`, `llama`, `default`, a Jinja file,
    /// a `tokenizer_config.json`, or a folder with either.
    ///
    /// `llama` is Llama 3's format if the tokenizer has its markers, and otherwise Llama 2's.
    pub fn replaced_by(self, name_or_file: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let source = match built_in::named(name_or_file, tokenizer) {
            Some(found) => Source::BuiltIn(found),
            None => sources::named_file(name_or_file.as_ref())?,
        };
        Ok(Self { source, ..self })
    }

    /// Whether this is one of ours, as it is for a model that has none of its own.
    pub fn is_built_in(&self) -> bool {
        matches!(self.source, Source::BuiltIn(_))
    }

    /// Gives the template a variable, such as Qwen3's `enable_thinking`.
    pub fn set(&mut self, name: &str, value: Value) {
        self.variables.insert(name.into(), value);
    }

    pub(crate) fn source(&self) -> &str {
        match &self.source {
            Source::BuiltIn(built_in) => built_in.text,
            Source::File(text, _) | Source::Foreign(text, _) => text,
        }
    }

    pub(crate) fn special_token(&self, name: &str) -> Option<&str> {
        self.variables.get(name)?.as_str()
    }

    /// The conversation, and the start of the assistant's next turn.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let rendered = || jinja::render(self.source(), messages, &self.variables);
        match &self.source {
            Source::BuiltIn(_) => rendered().map_err(Error::Argument),
            Source::File(_, path) => rendered().in_file(path),
            Source::Foreign(name, path) => Err(Error::file(
                path,
                format!(
                    "found the name {name:.60?} in place of a chat template; give the template itself"
                ),
            )),
        }
    }

    /// The tokens of [`render`](Self::render), which never start with two beginning tokens.
    ///
    /// As in transformers, a template from a file writes any beginning token itself.
    pub fn encode(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        self.encode_within(messages, tokenizer, usize::MAX)
    }

    /// The tokens of [`encode`](Self::encode), or [`Error::ContextFull`] if there are more than
    /// `limit`. As in [`Tokenizer::encode_within`], a huge conversation is refused quickly.
    pub fn encode_within(
        &self,
        messages: &[Message],
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Vec<u32>> {
        // Repeats of the beginning token are dropped below, so the text is read a little further.
        let most = limit.saturating_add(64);
        let mut tokens = tokenizer.encode_until(&self.render(messages)?, false, most)?;
        if tokens.len() > most {
            return fitting(tokens, limit);
        }
        let added = tokenizer.first_token();
        let first = added.or_else(|| tokenizer.id_of(self.special_token("bos_token")?));
        tokens.splice(..0, added.filter(|_| self.is_built_in()));
        let repeats = tokens.iter().take_while(|&&token| Some(token) == first).count();
        tokens.drain(..repeats.saturating_sub(1));
        fitting(tokens, limit)
    }

    /// What ends a turn in a built-in format.
    pub(crate) fn built_in_stop(&self) -> Option<&'static str> {
        match self.source {
            Source::BuiltIn(BuiltIn { stop, .. }) => Some(stop),
            Source::File(..) | Source::Foreign(..) => None,
        }
    }
}
