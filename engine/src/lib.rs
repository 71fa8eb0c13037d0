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
//! [`Session::submit`] runs many requests together. [`Engine::step_with_hooks`] reads and replaces activations.

#[cfg(target_endian = "big")]
compile_error!("model files are read in place, which needs a little-endian CPU");

#[cfg(not(target_pointer_width = "64"))]
compile_error!(
    "tokscope maps whole models, which needs a 64-bit system; on a Raspberry Pi, install the 64-bit OS"
);

mod atomic_file;
mod blocks;
mod bytes;
mod chat;
mod checksum;
mod disk_cache;
mod engine;
mod error;
mod files;
mod kernels;
#[doc(hidden)]
pub mod measure;
mod model;
mod panel_store;
mod partial;
mod sampler;
mod session;
mod tokenizer;

pub use blocks::DType;
pub use chat::{ChatTemplate, Message};
pub use disk_cache::default_cache_dir;
pub use engine::{Engine, EngineOptions, Rounding};
pub use error::{Error, Result};
pub use files::Model;
pub use files::recipe::Quant;
pub use kernels::Kernels;
pub use kernels::kv::KvType;
pub use kernels::tensor::Tensor;
pub use model::cache::KvCache;
pub use model::config::{Config, Experts, StateSpace, Window};
pub use model::family::{Activation, Family};
pub use model::feed::{Feed, Logits};
pub use model::hook::{Hook, Point};
pub use model::rope::{Rope, RopeScaling};
pub use sampler::{Sampler, Sampling};
pub use session::{
    Draft, Event, Finish, GenerateOptions, Generation, LogProbabilities, Prompt, RequestId,
    Session, SessionOptions, Token, Usage,
};
pub use tokenizer::{TextStream, Tokenizer};

/// Helpers that the `tokscope` command shares. Like `measure`, they are no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::atomic_file::AtomicFile;
    pub use crate::bytes::{Bytes, Mapping};
    pub use crate::checksum::{Checksum, Memo};
    pub use crate::files::gguf::header::check_gguf_header;
    pub use crate::files::{check_tensor_name, describe_unexpected};
    pub use crate::partial::Partial;
    pub use crate::tokenizer::{Encoder, TokenizerSupport, vocabulary_difference};
}
