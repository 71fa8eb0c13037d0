//! LLM inference for CPUs and small boards, with a hook after every operation.
//!
//! Load a model and generate:
//!
//! ```
//! use std::ops::ControlFlow;
//! use tokscope_engine::{Engine, EngineOptions, GenerateOptions, Model, Session, SessionOptions};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
//! let model = Model::open(path)?;
//! let engine = Engine::new(&model, &EngineOptions::default())?;
//! let mut session = Session::new(engine, model.tokenizer()?, &SessionOptions::default())?;
//!
//! let mut options = GenerateOptions::default();
//! options.max_tokens = 20;
//! let generation = session.generate("Once upon a time", &options, |token| {
//!     print!("{}", token.text);
//!     ControlFlow::Continue(())
//! })?;
//! println!("\n{:.0} tokens a second", generation.decode_tok_s());
//! assert_eq!(generation.tokens.len(), 20);
//! # Ok::<(), tokscope_engine::Error>(())
//! ```
//!
//! Or go step by step, with your own cache and sampler:
//!
//! ```
//! use tokscope_engine::{Engine, EngineOptions, Model, Sampler, Sampling};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
//! let model = Model::open(path)?;
//! let tokenizer = model.tokenizer()?;
//! let mut engine = Engine::new(&model, &EngineOptions::default())?;
//! let mut cache = engine.new_cache();
//! let mut sampler = Sampler::new(&Sampling::greedy())?;
//!
//! let mut tokens = tokenizer.encode("Once upon")?;
//! for _ in 0..2 {
//!     let unseen = &tokens[cache.len()..];
//!     let logits = engine.forward(&mut cache, unseen)?;
//!     tokens.push(sampler.sample(logits)?);
//! }
//! assert_eq!(tokenizer.decode(&tokens)?, "Once upon a time");
//! # Ok::<(), tokscope_engine::Error>(())
//! ```
//!
//! [`Session::submit`] runs many requests together. A [`ConstraintCompiler`] holds an answer to a
//! schema, and a [`ChatFormat`] adds tools and reasoning.
//! [`Model::graph`] lists a model's operations, and
//! [`Engine::step_with_taps`] and [`Session::generate_with_taps`] read and replace their outputs.

#[cfg(target_endian = "big")]
compile_error!("model files are read in place, which needs a little-endian CPU");

#[cfg(not(target_pointer_width = "64"))]
compile_error!(
    "tokscope maps whole models, which needs a 64-bit system; on a Raspberry Pi, install the 64-bit OS"
);

// Each module uses only those above it.
mod format;

mod graph;
mod text;

mod arch;
mod kernels;

mod model;

mod backend;

mod engine;
mod sampler;

#[doc(hidden)]
pub mod measure;
mod session;

pub use arch::config::{Config, Experts, StateSpace, Window};
pub use arch::{Activation, Family};
pub use backend::cache::KvCache;
pub use backend::feed::{Feed, Logits};
pub use backend::taps::{Row, Tap, TapResult};
pub use engine::{Engine, EngineOptions, Rounding};
pub use format::blocks::DType;
pub use format::tensor::Tensor;
pub use graph::{Graph, Node, NodeId, Rope, RopeScaling};
pub use kernels::Kernels;
pub use kernels::device::{Adapter, Device};
pub use kernels::kv::KvType;
pub use model::Model;
pub use model::recipe::Quant;
pub use sampler::{Sampler, Sampling};
pub use session::{
    Draft, Event, Finish, GenerateOptions, Generation, LogProbabilities, Pooling, Prompt,
    RequestId, Session, SessionOptions, Token, Usage,
};
pub use text::chat::{ChatTemplate, Message};
pub use text::chat_format::{Chat, ChatFormat};
pub use text::constraint::{Constraint, ConstraintCompiler, Grammar};
pub use text::tokenizer::{TextStream, Tokenizer};
pub use text::tools::{Part, Tool, ToolCall, ToolChoice};
pub use tokscope_base::{Error, Hook, Point, Result, default_cache_dir};

/// What tokscope's other crates share. Like `measure`, it is no part of the API: [`Op`](internal::Op)
/// gains variants, so that the verifier's matches on it fail to compile until they handle them.
#[doc(hidden)]
pub mod internal {
    pub use tokscope_base::atomic_file::AtomicFile;
    pub use tokscope_base::bytes::{Bytes, Mapping};
    pub use tokscope_base::checksum::{Checksum, Memo};
    pub use tokscope_base::partial::Partial;

    pub use crate::arch::tensors::Slot;
    pub use crate::backend::Timing;
    pub use crate::backend::cpu::stages::{Activations, StageRunner};
    pub use crate::backend::taps::Wanted;
    pub use crate::engine::ranks::{
        Batch, Cluster, Held, Move, PoolPlacement, Portion, RankHook, Ranks, Seat, Serving, Spread,
        Ticket, View, Workers,
    };
    pub use crate::engine::rounding::rounding_at;
    pub use crate::format::adapter_config::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig};
    pub use crate::format::blocks::{CODEBOOK, Scales, Scheme, StandIn, Unpacked};
    pub use crate::format::imatrix::{ImatrixFile, Importance};
    pub use crate::format::packed::is_packed;
    pub use crate::format::sniff::describe as describe_unexpected;
    pub use crate::format::unsupported::check_tensor_name;
    pub use crate::graph::{
        Attention, Builder, Compression, Factor, Function, Indexer, Lora, Mamba3, Matrices, Op,
        Operand, Placement, Routing, Rule, Scoring, Sinkhorn, SparseAttention, State, Stretch,
        head_size, operand_of,
    };
    pub use crate::kernels::buffer::Buffer;
    pub use crate::kernels::device::replaced_shaders;
    pub use crate::kernels::gemm::{GEMM_BLOCK, Matrix, Update};
    pub use crate::kernels::kv::coded_space::CodedSpace;
    pub use crate::kernels::math::{Math, Processor, SerialMath};
    pub use crate::kernels::rope::Rotations;
    pub use crate::kernels::rowwise::Rowwise;
    pub use crate::kernels::tile::Tile;
    pub use crate::model::HfPlace;
    pub use crate::model::conversion::{Conversion, FileTensor, GgufOutput, Part};
    pub use crate::model::header::check_gguf_header;
    pub use crate::model::recipe::fitting;
    pub use crate::sampler::ranking::log_sum_exp;
    pub use crate::text::tokenizer::{Encoder, TokenizerSupport, vocabulary_difference};
}
