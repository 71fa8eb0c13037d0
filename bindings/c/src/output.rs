//! What generation gives.

use std::ffi::c_char;

use serde_json::json;
use tokscope_bindings::{Chunk, FinishReason};

use crate::owned::Owned;
use crate::status::guard_drop;

/// One generated token. It is valid until the callback returns.
#[repr(C)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// What it adds to the completion's text. It is whole characters, and may be empty.
    pub text: *const c_char,
    /// The bytes in `text`, which a model can write a NUL into.
    pub text_length: usize,
    /// The whole chunk as JSON, with any reasoning and logprobs.
    pub json: *const c_char,
}

/// Why generation ended.
#[repr(C)]
pub enum Finish {
    /// An end token, a stop string, or the end of a constraint.
    Stop = 0,
    /// "max_tokens" or the context ran out, or a stop string cut a constrained answer.
    Length = 1,
    /// The answer is whole, and its JSON has calls.
    ToolCalls = 2,
    /// The token callback or tokscope_request_cancel stopped it.
    Cancelled = 3,
}

/// The outcome of a request.
#[repr(C)]
pub struct Completion {
    /// The continuation, or a chat's answer without its reasoning and calls.
    pub text: *const c_char,
    /// The bytes in `text`, which a model can write a NUL into.
    pub text_length: usize,
    /// Why it ended.
    pub finish_reason: Finish,
    /// The generated ids, an end token included.
    pub tokens: *const u32,
    /// The length of `tokens`.
    pub token_count: usize,
    /// The tokens in the prompt.
    pub prompt_token_count: usize,
    /// The whole completion as JSON, with any reasoning, calls and logprobs, the seed and speeds.
    pub json: *const c_char,
}

impl Token {
    pub fn new(chunk: &Chunk) -> Owned<Self> {
        Owned::new(|storage| Self {
            id: chunk.token,
            text: storage.text(&chunk.text),
            text_length: chunk.text.len(),
            json: storage.text(&json!(chunk).to_string()),
        })
    }
}

impl Completion {
    pub fn new(completion: &tokscope_bindings::Completion) -> Owned<Self> {
        Owned::new(|storage| Self {
            text: storage.text(&completion.text),
            text_length: completion.text.len(),
            finish_reason: match completion.finish_reason {
                FinishReason::Stop => Finish::Stop,
                FinishReason::Length => Finish::Length,
                FinishReason::ToolCalls => Finish::ToolCalls,
                FinishReason::Cancelled => Finish::Cancelled,
            },
            tokens: storage.array(completion.tokens.clone()),
            token_count: completion.tokens.len(),
            prompt_token_count: completion.prompt_tokens.len(),
            json: storage.text(&json!(completion).to_string()),
        })
    }
}

/// Frees the result of tokscope_generate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_completion_free(completion: *mut Completion) {
    // SAFETY: the header asks for a result of this type, which is freed once.
    guard_drop(unsafe { Owned::from_raw(completion) });
}
