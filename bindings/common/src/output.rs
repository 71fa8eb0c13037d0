//! What generation gives. Each type serializes to the JSON that `docs/bindings.md` describes.

use serde::Serialize;
use serde_json::Value;
use tokscope_engine::{LogProbabilities, Tokenizer, ToolCall};

/// One generated token.
#[derive(Clone, Debug, Serialize)]
pub struct Chunk {
    /// Its id.
    pub token: u32,
    /// What it adds to [`Completion::text`]. It is whole characters, and may be empty.
    pub text: String,
    /// What it adds to [`Completion::reasoning`].
    pub reasoning: String,
    /// Present if the request has `logprobs`.
    pub logprob: Option<Logprob>,
}

/// A token's log-probability under the model, before any penalty, temperature or filter.
#[derive(Clone, Debug, Serialize)]
pub struct Logprob {
    /// The token's id.
    pub token: u32,
    /// Its own text. A special token gives its name, and part of a character U+FFFD.
    pub text: String,
    /// The natural logarithm. It is always finite, since JSON has no infinity.
    pub logprob: f32,
    /// The likeliest tokens at this place, in order.
    pub top: Vec<TopLogprob>,
}

/// One of the likeliest tokens. The fields are as in [`Logprob`].
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs)]
pub struct TopLogprob {
    pub token: u32,
    pub text: String,
    pub logprob: f32,
}

impl Logprob {
    pub(crate) fn new(token: u32, found: &LogProbabilities, tokenizer: &Tokenizer) -> Self {
        let entry = |(token, logprob): (u32, f32)| TopLogprob {
            token,
            text: String::from_utf8_lossy(&tokenizer.bytes_of(token)).into_owned(),
            logprob: logprob.max(f32::MIN),
        };
        let TopLogprob { token, text, logprob } = entry((token, found.chosen));
        Self { token, text, logprob, top: found.likeliest.iter().copied().map(entry).collect() }
    }
}

/// Why generation ended, in OpenAI's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// An end token, a stop string, or the end of a constraint.
    Stop,
    /// `max_tokens` or the context ran out, or a stop string cut a constrained answer.
    Length,
    /// The answer is whole, and has calls.
    ToolCalls,
    /// The caller stopped it.
    Cancelled,
}

/// The outcome of a request.
#[derive(Clone, Debug, Serialize)]
pub struct Completion {
    /// The continuation, or a chat's answer without its reasoning and calls.
    pub text: String,
    /// What a thinking model wrote before its answer.
    pub reasoning: String,
    /// The tools that it called.
    pub tool_calls: Vec<ToolCall>,
    /// All three as the assistant's turn, to add to `messages`.
    pub message: Value,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The generated ids, an end token included.
    pub tokens: Vec<u32>,
    /// The prompt's ids.
    pub prompt_tokens: Vec<u32>,
    /// One for each of `tokens`, if the request has `logprobs`.
    pub logprobs: Option<Vec<Logprob>>,
    /// One for each prompt token but the first, if the request has `prompt_logprobs`.
    pub prompt_logprobs: Option<Vec<Logprob>>,
    /// With this seed, the request gives the same tokens again.
    pub seed: u64,
    /// Prompt tokens that an earlier request had already computed.
    pub cached_tokens: usize,
    /// Prompt tokens a second, without the cached ones.
    pub prefill_tok_s: f64,
    /// Generated tokens a second, with the time that the caller took between them.
    pub decode_tok_s: f64,
}
