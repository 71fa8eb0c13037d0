//! Turns a conversation into a prompt.
#![forbid(unsafe_code)]

mod built_in;
mod escape;
mod jinja;
mod json;
mod limits;
mod message;
mod sources;

use std::path::PathBuf;

use serde_json::{Map, Value};
use tokscope_base::error::{Error, InFile, Result};

use crate::text::markers::Markers;
use crate::text::tokenizer::{Tokenizer, within_limit};
use built_in::BuiltIn;
pub(crate) use escape::escape;
pub(crate) use json::spaced;
pub use message::Message;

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
    extras: Extras,
}

/// What few models have.
#[derive(Clone, Debug, Default)]
struct Extras {
    /// The template named `tool_use`.
    tool_source: Option<Source>,
    /// The `response_template`, and the file that holds it.
    response: Option<(Value, PathBuf)>,
    escapes_special_tokens: bool,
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
        let extras = Extras { tool_source: None, response: None, ..self.extras };
        Ok(Self { source, extras, variables: self.variables })
    }

    /// Whether this is one of ours, as it is for a model that has none of its own.
    pub fn is_built_in(&self) -> bool {
        matches!(self.source, Source::BuiltIn(_))
    }

    /// Gives the template a variable, such as Qwen3's `enable_thinking`.
    pub fn set(&mut self, name: &str, value: Value) {
        self.variables.insert(name.into(), value);
    }

    /// Has the names of special tokens in messages and tools encoded as plain text, so that only the
    /// template can start or end a turn. The default is the checkpoint's `sanitize_control_tokens`.
    pub fn escape_special_tokens(&mut self, escapes: bool) {
        self.extras.escapes_special_tokens = escapes;
    }

    pub(crate) fn escapes_special_tokens(&self) -> bool {
        self.extras.escapes_special_tokens
    }

    pub(crate) fn response_template(&self) -> Option<&(Value, PathBuf)> {
        self.extras.response.as_ref()
    }

    /// The template for a conversation with tools.
    pub(crate) fn for_tools(&self) -> Self {
        let source = self.extras.tool_source.as_ref().unwrap_or(&self.source).clone();
        Self { source, ..self.clone() }
    }

    #[doc(hidden)]
    pub fn source(&self) -> &str {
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
        self.render_turns(&Vec::from_iter(messages.iter().map(Message::turn)))
    }

    pub(crate) fn render_turns(&self, turns: &[Value]) -> Result<String> {
        let rendered = || jinja::render(self.source(), turns, &self.variables);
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
        let mut turns: Vec<_> = messages.iter().map(Message::turn).collect();
        if self.escapes_special_tokens() {
            let markers = Markers::new(tokenizer)?;
            turns.iter_mut().for_each(|turn| escape(turn, &markers));
        }
        self.encode_turns(&turns, tokenizer, limit)
    }

    /// The turns have been escaped, if they are to be.
    pub(crate) fn encode_turns(
        &self,
        turns: &[Value],
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Vec<u32>> {
        // Repeats of the beginning token are dropped below, so the text is read a little further.
        let most = limit.saturating_add(64);
        let text = self.render_turns(turns)?;
        let mut tokens = match self.escapes_special_tokens() {
            true => escape::encode(&text, tokenizer, most)?,
            false => tokenizer.encode_until(&text, false, most)?,
        };
        if tokens.len() > most {
            return within_limit(tokens, limit);
        }
        let added = tokenizer.first_token();
        let first = added.or_else(|| tokenizer.id_of(self.special_token("bos_token")?));
        tokens.splice(..0, added.filter(|_| self.is_built_in()));
        let repeats = tokens.iter().take_while(|&&token| Some(token) == first).count();
        tokens.drain(..repeats.saturating_sub(1));
        within_limit(tokens, limit)
    }

    /// The checkpoint's end token, and the token that ends a turn in a built-in format.
    #[doc(hidden)]
    pub fn stop_tokens(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
        let names = self.special_token("eos_token").into_iter().chain(self.built_in_stop());
        names.filter_map(|name| tokenizer.id_of(name))
    }

    /// What ends a turn in a built-in format.
    pub(crate) fn built_in_stop(&self) -> Option<&'static str> {
        match self.source {
            Source::BuiltIn(BuiltIn { stop, .. }) => Some(stop),
            Source::File(..) | Source::Foreign(..) => None,
        }
    }
}
