//! Every public item of both crates, as the release had it. This file has only to compile.
//!
//! Every public enum, and every struct with public fields, was `non_exhaustive`.

#![allow(dead_code, clippy::wrong_self_convention)]
// Were a method removed, its copy below would call itself.
#![deny(unconditional_recursion)]

use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::ControlFlow;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokscope::{Check, Failure, Precision, Report, Trace, TraceWriter, Verifier, diff};
use tokscope_engine::{
    Activation, ChatTemplate, Config, DType, Draft, Engine, EngineOptions, Error, Event, Experts,
    Family, Feed, Finish, GenerateOptions, Generation, Hook, Kernels, KvCache, KvType,
    LogProbabilities, Logits, Message, Model, Point, Prompt, Quant, RequestId, Result, Rope,
    RopeScaling, Rounding, Sampler, Sampling, Session, SessionOptions, StateSpace, Tensor,
    TextStream, Token, Tokenizer, Usage, Window, default_cache_dir,
};

trait Plain: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Plain for T {}

macro_rules! traits {
    ($($type:ty: [$($bounds:tt)*];)*) => {$(
        const _: () = {
            const fn implements<T: $($bounds)*>() {}
            implements::<$type>()
        };
    )*};
}

macro_rules! fields {
    ($type:ident { $($field:ident: $field_type:ty),* }) => {
        const _: fn(&mut $type) = |value| {
            $(let _: *mut $field_type = &raw mut value.$field;)*
        };
    };
}

/// Declares the methods again, each as a call of the real one.
macro_rules! methods {
    ($type:ident $(<$life:lifetime>)? {
        $(fn $name:ident $(<$own:lifetime>)? ($($argument:ident: $kind:ty),*) $(-> $output:ty)?;)*
    }) => {
        const _: () = {
            trait Released $(<$life>)?: Sized {
                $(fn $name $(<$own>)? ($($argument: $kind),*) $(-> $output)?;)*
            }
            impl $(<$life>)? Released $(<$life>)? for $type $(<$life>)? {
                $(fn $name $(<$own>)? ($($argument: $kind),*) $(-> $output)? {
                    $type::$name($($argument),*)
                })*
            }
        };
    };
}

macro_rules! variants {
    ($type:ident { $($variant:ident)* }) => {
        const _: &[$type] = &[$($type::$variant),*];
    };
}

traits! {
    DType: [Plain + Clone + Copy + Debug + PartialEq + Eq + Hash + PartialOrd + Ord + Display];
    ChatTemplate: [Plain + Clone + Debug];
    Message: [Plain + Clone + Debug + PartialEq + Eq + Serialize];
    Engine: [Send + Sync + Unpin + Debug];
    EngineOptions: [Send + Sync + Unpin + Clone + Debug + Default];
    Rounding: [Plain + Clone + Copy + Debug + PartialEq + Eq];
    Error: [Send + Sync + Unpin + Debug + std::error::Error + Display];
    Model: [Plain + Clone + Debug];
    Quant: [Plain + Clone + Copy + Debug + PartialEq + Eq + Hash + Display + FromStr<Err = Error>];
    Kernels: [Send + Sync + Unpin + Clone + Copy + Default + FromStr<Err = Error> + PartialEq + Eq + Debug];
    KvType: [Plain + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + Serialize + DeserializeOwned + Display + FromStr<Err = Error> + TryFrom<String, Error = Error> + Into<String>];
    Tensor: [Plain + Clone + Debug];
    KvCache: [Plain + Clone + Debug];
    Config: [Plain + Clone + Debug + PartialEq + Serialize];
    Experts: [Plain + Clone + Debug + PartialEq + Serialize];
    StateSpace: [Plain + Clone + Debug + PartialEq + Serialize];
    Window: [Plain + Clone + Debug + PartialEq + Serialize];
    Activation: [Plain + Clone + Copy + Debug + PartialEq + Eq];
    Family: [Plain + Clone + Copy + Debug + PartialEq + Eq + Serialize];
    Feed<'static>: [Send + Sync + Unpin + RefUnwindSafe + Debug];
    Logits: [Plain + Clone + Copy + Debug + PartialEq + Eq];
    Hook: [Plain + Clone + Copy + PartialEq + Eq + Hash + PartialOrd + Ord + Display + Debug + FromStr<Err = Error>];
    Point: [Plain + Clone + Copy + Debug + PartialEq + Eq + Hash + PartialOrd + Ord];
    Rope: [Plain + Clone + Debug + PartialEq + Serialize];
    RopeScaling: [Plain + Clone + Debug + PartialEq + Serialize];
    Sampler: [Plain + Clone + Debug];
    Sampling: [Plain + Clone + Debug + PartialEq + Default];
    Draft: [Plain + Clone + Debug];
    Event: [Send + Sync + Unpin + Debug];
    Finish: [Plain + Clone + Copy + Debug + PartialEq + Eq + Serialize];
    GenerateOptions: [Plain + Clone + Debug + Default];
    Generation: [Plain + Clone + Debug];
    LogProbabilities: [Plain + Clone + Debug + PartialEq];
    Prompt<'static>: [Plain + Clone + Copy + Debug + From<&'static str> + From<&'static [Message]> + From<&'static [u32]>];
    RequestId: [Plain + Clone + Copy + Debug + PartialEq + Eq + PartialOrd + Ord + Hash];
    Session: [Send + Sync + Unpin + Debug];
    SessionOptions: [Plain + Clone + Debug + Default];
    Token: [Plain + Clone + Debug + PartialEq];
    Usage: [Plain + Clone + Copy + Debug + PartialEq + Eq];
    TextStream: [Plain + Debug];
    Tokenizer: [Plain + Clone + Debug];
    Precision: [Plain + Clone + Copy + Debug + PartialEq + Eq + Display + FromStr<Err = String>];
    Trace: [Plain + Clone + Debug];
    TraceWriter: [Plain + Debug];
    Check: [Plain + Clone + Copy + Debug + PartialEq + Eq + Serialize];
    Failure: [Plain + Display + Clone + Debug + Serialize];
    Report: [Plain + Display + Clone + Debug + Serialize];
    Verifier<'static>: [Send + Sync + Unpin + Debug];
}

fields!(Message { role: String, content: String });
fields!(EngineOptions {
    threads: usize, kernels: Kernels, exact: bool, kv_type: KvType, cache_dir: Option<PathBuf>
});
fields!(Config {
    family: Family, vocab_size: usize, hidden_size: usize, ffn_size: usize, layers: usize,
    heads: usize, kv_heads: usize, head_dim: usize, context_length: usize, norm_epsilon: f32,
    rope: Rope, window: Option<Window>, attention_scale: f32, score_cap: Option<f32>,
    logit_cap: Option<f32>, experts: Option<Experts>, state_space: Option<StateSpace>
});
fields!(Experts {
    count: usize, used: usize, ffn_size: usize, normalises: bool, layers: Vec<usize>
});
fields!(StateSpace {
    inner_size: usize, state_size: usize, conv_size: usize, step_rank: usize, layers: Vec<usize>
});
fields!(Window {
    tokens: usize, layers: Vec<usize>, rope: Rope
});
fields!(Rope { base: f32, channels: usize, scaling: RopeScaling, amplitude: f32 });
fields!(Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    repetition_window: usize,
    presence_penalty: f32,
    frequency_penalty: f32,
    seed: u64
});
fields!(GenerateOptions {
    max_tokens: usize, sampling: Sampling, ignore_eos: bool, end_tokens: Vec<u32>,
    stop: Vec<String>, log_probabilities: Option<usize>
});
fields!(Generation {
    prompt_tokens: Vec<u32>, cached_tokens: usize, tokens: Vec<u32>, text: String, finish: Finish,
    drafted_tokens: usize, accepted_tokens: usize, queue_time: Duration, prefill_time: Duration,
    decode_time: Duration
});
fields!(LogProbabilities {
    chosen: f32, likeliest: Vec<(u32, f32)>
});
fields!(SessionOptions {
    context: Option<usize>, cache_bytes: Option<usize>, max_batch: usize,
    step_tokens: Option<usize>, template: Option<ChatTemplate>, draft: Option<Draft>,
    draft_tokens: Option<usize>
});
fields!(Token {
    id: u32, text: String, log_probabilities: Option<LogProbabilities>
});
fields!(Usage {
    running: usize,
    waiting: usize,
    used_pages: usize,
    cached_pages: usize,
    page_limit: usize,
    page_bytes: usize,
    preemptions: u64
});
fields!(Failure {
    hook: String, token: usize, error: f64, limit: f64, cause: Option<String>, check: Option<Check>,
    detail: String
});

methods!(DType {
    fn block_len(self: Self) -> usize;
    fn block_bytes(self: Self) -> usize;
    fn bits(self: Self) -> usize;
    fn decode(self: Self, bytes: &[u8], values: &mut [f32]);
});
methods!(ChatTemplate {
    fn open(path: impl AsRef<Path>) -> Result<Self>;
    fn replaced_by(self: Self, name_or_file: &str, tokenizer: &Tokenizer) -> Result<Self>;
    fn is_built_in(self: &Self) -> bool;
    fn set(self: &mut Self, name: &str, value: Value);
    fn render(self: &Self, messages: &[Message]) -> Result<String>;
    fn encode(self: &Self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<u32>>;
    fn add_stops(self: &Self, tokenizer: &Tokenizer, options: &mut GenerateOptions);
});
methods!(Message {
    fn new(role: impl Into<String>, content: impl Into<String>) -> Self;
});
methods!(Engine {
    fn new(model: &Model, options: &EngineOptions) -> Result<Self>;
    fn model(self: &Self) -> &Model;
    fn options(self: &Self) -> &EngineOptions;
    fn prefill_chunk(self: &Self) -> usize;
    fn rounding(self: &Self, hook: Hook) -> Rounding;
    fn warnings(self: &Self) -> &[String];
    fn new_cache(self: &Self) -> KvCache;
    fn forward(self: &mut Self, cache: &mut KvCache, tokens: &[u32]) -> Result<&[f32]>;
    fn step(self: &mut Self, feeds: &mut [Feed<'_>]) -> Result<&[f32]>;
    fn step_with_hooks(
        self: &mut Self, feeds: &mut [Feed<'_>], hooks: impl FnMut(Hook, &mut [f32])
    ) -> Result<&[f32]>;
});
methods!(Model {
    fn quant_label(self: &Self) -> String;
    fn write_gguf(
        self: &Self, quant: Quant, path: &Path, progress: impl FnMut(usize, usize)
    ) -> Result<Vec<String>>;
    fn open(path: impl AsRef<Path>) -> Result<Self>;
    fn from_gguf_bytes(name: &str, bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self>;
    fn config(self: &Self) -> &Config;
    fn stop_tokens(self: &Self) -> &[u32];
    fn tokenizer(self: &Self) -> Result<Tokenizer>;
    fn chat_template(self: &Self) -> Result<ChatTemplate>;
    fn tensors(self: &Self) -> impl Iterator<Item = &Tensor>;
    fn weight(self: &Self, hook: Hook) -> Option<&Tensor>;
    fn weights(self: &Self, hook: Hook) -> impl Iterator<Item = &Tensor>;
    fn bias(self: &Self, hook: Hook) -> Option<&Tensor>;
    fn files(self: &Self) -> impl Iterator<Item = &Path>;
    fn folder(self: &Self) -> Option<&Path>;
    fn content_id(self: &Self, cache_dir: Option<&Path>) -> String;
});
methods!(Quant {
    fn all() -> impl Iterator<Item = Self>;
});
methods!(Kernels {
    fn available() -> Vec<Self>;
    fn name(self: Self) -> &'static str;
});
methods!(KvType {
    fn all() -> impl Iterator<Item = Self>;
    fn is_compressed(self: Self) -> bool;
    fn round(self: Self, heads: &mut [f32], head_dim: usize);
});
methods!(Tensor {
    fn name(self: &Self) -> &str;
    fn dtype(self: &Self) -> DType;
    fn rows(self: &Self) -> usize;
    fn columns(self: &Self) -> usize;
    fn size_bytes(self: &Self) -> usize;
    fn read_row(self: &Self, row: usize, values: &mut [f32]);
    fn to_vec(self: &Self) -> Vec<f32>;
    fn row(self: &Self, row: usize) -> &[u8];
});
methods!(KvCache {
    fn len(self: &Self) -> usize;
    fn tokens(self: &Self) -> &[u32];
    fn is_empty(self: &Self) -> bool;
    fn limit(self: &Self) -> usize;
    fn with_limit(self: Self, limit: usize) -> Self;
    fn reaching(self: Self, reach: usize) -> Self;
    fn truncate(self: &mut Self, len: usize);
});
methods!(Config {
    fn of_folder(folder: &Path) -> Result<Self>;
    fn kv_bytes_per_token(self: &Self, kv_type: KvType) -> usize;
    fn state_bytes(self: &Self) -> usize;
    fn cache_bytes(self: &Self, kv_type: KvType, tokens: usize) -> usize;
    fn hooks(self: &Self) -> Vec<Hook>;
    fn has(self: &Self, hook: Hook) -> bool;
    fn attention_layers(self: &Self) -> usize;
    fn window_at(self: &Self, layer: usize) -> Option<&Window>;
    fn embedding_scale(self: &Self) -> f32;
    fn width(self: &Self, point: Point) -> usize;
});
methods!(Family {
    fn name(self: Self) -> String;
    fn activation(self: Self) -> Activation;
    fn interleaves_heads(self: Self) -> bool;
});
methods!(Feed<'a> {
    fn new(cache: &'a mut KvCache, tokens: &'a [u32]) -> Self;
    fn logits(self: Self, logits: Logits) -> Self;
    fn positions(self: Self, positions: &'a [u32]) -> Self;
});
methods!(Hook {
    fn layer(self: Self) -> Option<usize>;
    fn point(self: Self) -> Point;
});
methods!(Point {
    fn name(self: Self) -> &'static str;
    fn is_in_layer(self: Self) -> bool;
    fn is_product(self: Self) -> bool;
    fn is_norm(self: Self) -> bool;
    fn is_per_expert(self: Self) -> bool;
    fn at(self: Self, layer: usize) -> Hook;
});
methods!(Sampler {
    fn new(settings: &Sampling) -> Result<Self>;
    fn note_prompt(self: &mut Self, tokens: &[u32]);
    fn sample(self: &mut Self, logits: &[f32]) -> Result<u32>;
});
methods!(Sampling {
    fn greedy() -> Self;
});
methods!(GenerateOptions {
    fn check(self: &Self) -> Result<()>;
});
methods!(Generation {
    fn prefill_tok_s(self: &Self) -> f64;
    fn decode_tok_s(self: &Self) -> f64;
});
methods!(Session {
    fn new(engine: Engine, tokenizer: Tokenizer, options: &SessionOptions) -> Result<Self>;
    fn engine(self: &Self) -> &Engine;
    fn context(self: &Self) -> usize;
    fn max_batch(self: &Self) -> usize;
    fn generate<'p>(
        self: &mut Self, prompt: impl Into<Prompt<'p>>, options: &GenerateOptions, on_token: impl FnMut(&Token) -> ControlFlow<()>
    ) -> Result<Generation>;
    fn submit<'p>(
        self: &mut Self, prompt: impl Into<Prompt<'p>>, options: &GenerateOptions
    ) -> Result<RequestId>;
    fn step(self: &mut Self) -> Vec<(RequestId, Event)>;
    fn cancel(self: &mut Self, id: RequestId) -> Option<Generation>;
    fn is_idle(self: &Self) -> bool;
    fn usage(self: &Self) -> Usage;
});
methods!(TextStream {
    fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self>;
    fn push(self: &mut Self, token: u32) -> Result<String>;
    fn held_back(self: &Self) -> Result<String>;
});
methods!(Tokenizer {
    fn open(path: impl AsRef<Path>) -> Result<Self>;
    fn encode(self: &Self, text: &str) -> Result<Vec<u32>>;
    fn encode_plain(self: &Self, text: &str) -> Result<Vec<u32>>;
    fn decode(self: &Self, tokens: &[u32]) -> Result<String>;
    fn bytes_of(self: &Self, token: u32) -> Vec<u8>;
    fn id_of(self: &Self, spelling: &str) -> Option<u32>;
    fn first_token(self: &Self) -> Option<u32>;
});
methods!(Trace {
    fn open(path: impl AsRef<Path>) -> anyhow::Result<Self>;
    fn tokens(self: &Self) -> &[u32];
    fn hooks(self: &Self) -> impl Iterator<Item = Hook>;
    fn row(self: &Self, hook: Hook, token: usize) -> Option<Vec<f32>>;
    fn with_precision(self: Self, precision: Precision) -> Self;
    fn precision(self: &Self) -> anyhow::Result<Precision>;
});
methods!(TraceWriter {
    fn create(path: impl AsRef<Path>, tokens: &[u32], precision: Precision) -> anyhow::Result<Self>;
    fn set_positions(self: &mut Self, positions: &[u32]) -> anyhow::Result<()>;
    fn set_metadata(self: &mut Self, key: &str, value: &str);
    fn append(self: &mut Self, hook: Hook, width: usize, rows: &[f32]) -> anyhow::Result<()>;
    fn finish(self: Self) -> anyhow::Result<()>;
});
methods!(Report {
    fn passed(self: &Self) -> bool;
    fn failures(self: &Self) -> &[Failure];
});
methods!(Verifier<'a> {
    fn new(model: &'a Model) -> Self;
    fn options(self: Self, options: EngineOptions) -> Self;
    fn base(self: Self, base: &'a Model) -> Self;
    fn expected_tokens(self: Self, tokens: Vec<u32>) -> Self;
    fn assert_passes(self: &Self, trace: &Trace);
    fn check(self: &Self, trace: &Trace) -> anyhow::Result<Report>;
});

variants!(DType {
    F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ4_NL IQ4_XS
});
variants!(Quant {
    F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K
    IQ4_NL IQ4_XS
});
variants!(KvType {
    F32 F16 Q8_0 Tq4 Tq3 Tq2 Tq1 Tq4Ip Tq3Ip Tq2Ip Tq1Ip
});
variants!(Activation {
    Silu Gelu
});
variants!(Family {
    Llama Qwen2 Qwen3 Phi3 Gemma Gemma2 Gemma3 Qwen3Moe Mamba Jamba
});
variants!(Logits {
    None Last All
});
variants!(Point {
    Embed AttnNorm Q K V QNorm KNorm QRope KRope Attn AttnOut AttnOutNorm SsmIn SsmGate SsmConv
    SsmDtLow SsmB SsmC SsmDtNorm SsmBNorm SsmCNorm SsmDt SsmScan SsmOut ResidMid FfnNorm FfnGate
    FfnUp FfnAct Router Experts ExpertWeights ExpertGate ExpertUp ExpertAct ExpertOut FfnOut
    FfnOutNorm ResidPost FinalNorm Logits
});
variants!(Finish {
    EndToken StopString MaxTokens ContextFull Cancelled
});
variants!(Precision {
    F64 F32 F16 BF16 Int8 F16Cache LlamaCpp
});
variants!(Check {
    Reference Kernel
});

const _: [Hook; 3] = [Hook::EMBED, Hook::FINAL_NORM, Hook::LOGITS];
const _: fn() -> PathBuf = default_cache_dir;
const _: fn(&Trace, &Trace, Option<f64>) -> anyhow::Result<Report> = diff;
const _: fn(Result<u8>) -> std::result::Result<u8, Error> = |result| result;
const _: fn(tokscope::engine::Model) -> Model = |model| model;
const _: fn() -> std::process::ExitCode = tokscope::cli::main;

// The variants that hold values could be built outside the crate, so they cannot gain a field.

const _: [Rounding; 3] = [Rounding::None, Rounding::Int8Input, Rounding::Cache(KvType::F16)];

fn errors(path: PathBuf, cause: std::io::Error, problem: String, count: usize) -> [Error; 4] {
    [
        Error::Io { path: path.clone(), cause },
        Error::File { path, problem: problem.clone() },
        Error::Argument(problem),
        Error::ContextFull { needed: count, limit: count },
    ]
}

fn scalings(factor: f32, factors: Vec<f32>, original_context: usize) -> [RopeScaling; 5] {
    [
        RopeScaling::None,
        RopeScaling::Linear(factor),
        RopeScaling::Divided(factors.clone()),
        RopeScaling::Yarn {
            factor,
            original_context,
            beta_fast: factor,
            beta_slow: factor,
            truncate: true,
        },
        RopeScaling::LongRope { original_context, short: factors.clone(), long: factors },
    ]
}

fn drafts(model: Model) -> [Draft; 2] {
    [Draft::Lookup, Draft::Model(model)]
}

fn events(token: Token, outcome: Result<Generation>) -> [Event; 2] {
    [Event::Token(token), Event::Finished(outcome)]
}

fn prompts<'a>(text: &'a str, messages: &'a [Message], tokens: &'a [u32]) -> [[Prompt<'a>; 3]; 2] {
    [
        [Prompt::Text(text), Prompt::Messages(messages), Prompt::Tokens(tokens)],
        [text.into(), messages.into(), tokens.into()],
    ]
}
