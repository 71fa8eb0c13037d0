//! What is asked of a session, and what comes back.

use std::time::Duration;

use tokscope_base::{Error, Result};

use crate::sampler::Sampling;
use crate::text::chat::{ChatTemplate, Message};
use crate::text::chat_format::{Chat, ChatFormat};
use crate::text::constraint::Constraint;
use crate::text::response::parser::Reading;
use crate::text::tokenizer::Tokenizer;
use crate::text::tools::Part;

/// What to continue. Text, messages and tokens each convert into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A text, which gets any beginning token that the tokenizer adds.
    Text(&'a str),
    /// A conversation, which the chat template frames.
    Messages(&'a [Message]),
    /// Tokens, as they are.
    Tokens(&'a [u32]),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a [Message]> for Prompt<'a> {
    fn from(messages: &'a [Message]) -> Self {
        Self::Messages(messages)
    }
}

impl<'a> From<&'a [u32]> for Prompt<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self::Tokens(tokens)
    }
}

/// What to generate. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. The default is 256.
    pub max_tokens: usize,
    /// How each token is picked.
    pub sampling: Sampling,
    /// Go on past the model's end tokens.
    pub ignore_eos: bool,
    /// End tokens besides the model's own.
    pub end_tokens: Vec<u32>,
    /// Generation ends when the text holds one of these, and the text ends before it. The names
    /// of special tokens count as text here, though they are never shown.
    pub stop: Vec<String>,
    /// Give each token its log-probability, and those of this many of the likeliest tokens.
    pub log_probabilities: Option<usize>,
    /// The same for the prompt's tokens. The whole prompt is then computed, whatever is cached.
    pub prompt_log_probabilities: Option<usize>,
    /// What the text must match. No end token comes before it does, and generation ends when it
    /// allows nothing more.
    pub constraint: Option<Constraint>,
    /// Set by [`ChatFormat::apply`].
    pub(crate) reading: Option<Reading>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            sampling: Sampling::default(),
            ignore_eos: false,
            end_tokens: Vec::new(),
            stop: Vec::new(),
            log_probabilities: None,
            prompt_log_probabilities: None,
            constraint: None,
            reading: None,
        }
    }
}

impl GenerateOptions {
    /// Refuses a setting that is out of range, as a session would.
    pub fn check(&self) -> Result<()> {
        if self.stop.iter().any(String::is_empty) {
            return Err(Error::Argument("a stop string is empty; expected some text".into()));
        }
        self.sampling.check()
    }
}

impl ChatTemplate {
    /// Makes generation stop at the end of a turn in this format.
    pub fn add_stops(&self, tokenizer: &Tokenizer, options: &mut GenerateOptions) {
        let end = self.special_token("eos_token").and_then(|text| tokenizer.id_of(text));
        options.end_tokens.extend(end);
        if let Some(stop) = self.built_in_stop() {
            match tokenizer.id_of(stop) {
                Some(token) => options.end_tokens.push(token),
                // A constraint says itself where the text ends.
                None if options.constraint.is_some() => {}
                None => options.stop.push(stop.to_string()),
            }
        }
    }
}

impl ChatFormat {
    /// Makes generation stop at the end of the turn, follow the chat's tools and grammar, and give
    /// its reasoning, content and calls as separate [`Part`]s. `prompt` is what
    /// [`encode`](Self::encode) gave. Compiling may take as long as
    /// [`ConstraintCompiler::compile`](crate::ConstraintCompiler::compile).
    pub fn apply(&self, chat: &Chat, prompt: &[u32], options: &mut GenerateOptions) -> Result<()> {
        let (reading, constraint) = self.plan(chat, prompt)?;
        options.constraint = constraint;
        options.reading = Some(reading);
        self.template.add_stops(&self.tokenizer, options);
        Ok(())
    }
}

/// Names a request within its session. Later requests have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// What a step did for a request.
#[derive(Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "callers match on the generation itself")]
pub enum Event {
    /// Its prompt has been read, and [has these](Generation::prompt_log_probabilities). Only a request
    /// that asks for them gets this event, before any token.
    Prompt(Vec<LogProbabilities>),
    /// It got a token. With a draft or a constraint, one step may bring several.
    Token(Token),
    /// It is over, and has left the session.
    Finished(Result<Generation>),
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The token's index in the vocabulary.
    pub id: u32,
    /// The text that it completes: empty for a special token, part of a character, or what may
    /// be the start of a stop string. The last token brings whatever was held back.
    pub text: String,
    /// The same text without its markup. It is all content, unless [`ChatFormat::apply`] was used.
    pub parts: Vec<Part>,
    /// Present if [`GenerateOptions::log_probabilities`] is set.
    pub log_probabilities: Option<LogProbabilities>,
}

/// Natural logarithms of the model's own probabilities, before any penalty, temperature or filter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbabilities {
    /// The logprob of the token that was sampled.
    pub chosen: f32,
    /// The top tokens with their logprobs, the likeliest first.
    pub likeliest: Vec<(u32, f32)>,
}

/// Why generation stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote an end token, or all that its constraint allows.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// `max_tokens` were generated.
    MaxTokens,
    /// The model's context has no room for another token.
    ContextFull,
    /// The caller asked to stop.
    Cancelled,
}

/// The outcome of a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The prompt's tokens.
    pub prompt_tokens: Vec<u32>,
    /// How many prompt tokens were already in the cache.
    pub cached_tokens: usize,
    /// The generated tokens, an end token included.
    pub tokens: Vec<u32>,
    /// The text of the generated tokens.
    pub text: String,
    /// All the tokens' [`parts`](Token::parts), as the assistant's turn.
    pub message: Message,
    /// If they were asked for: one for each prompt token but the first.
    pub prompt_log_probabilities: Vec<LogProbabilities>,
    /// From [`Session::submit_embedding`](crate::Session::submit_embedding), with a length of 1.
    pub embedding: Option<Vec<f32>>,
    /// Why it stopped.
    pub finish: Finish,
    /// Draft tokens that were proposed.
    pub drafted_tokens: usize,
    /// Draft tokens that were accepted, each of which saved a pass.
    pub accepted_tokens: usize,
    /// From its submission until it had a place in the batch.
    pub queue_time: Duration,
    /// From then to the prompt's logits.
    pub prefill_time: Duration,
    /// From then to the end, with sampling, detokenizing and the callback.
    pub decode_time: Duration,
}

impl Generation {
    /// Prompt tokens a second, without those that were cached.
    pub fn prefill_tok_s(&self) -> f64 {
        (self.prompt_tokens.len() - self.cached_tokens) as f64 / self.prefill_time.as_secs_f64()
    }

    /// Generated tokens a second. The first is not counted, since prefill computed it; with no
    /// other, this is 0.
    pub fn decode_tok_s(&self) -> f64 {
        match self.tokens.len() {
            0 | 1 => 0.0,
            count => (count - 1) as f64 / self.decode_time.as_secs_f64(),
        }
    }
}
