//! Model families: their settings and tensor names in each format, and the graphs that they build.
//!
//! Each family is one file in `families/`. The rest of this module is what they share.
#![forbid(unsafe_code)]

pub(crate) mod config;
mod families;
pub(crate) mod gguf;
pub(crate) mod hf;
mod layers;
mod middle;
mod mixture;
pub(crate) mod tensors;
mod views;

use serde_json::Value;

use crate::format::stored::StoredTensors;
use crate::graph::{Builder, Function};
use config::Config;
pub use families::Family;
use gguf::{GgufReader, GgufWriter, Keys};
use hf::HfReader;
use tensors::Tensors;

/// A message about a setting. The caller adds the file's name.
type Result<T> = std::result::Result<T, String>;

/// All that is particular to one family.
pub(crate) struct Architecture {
    /// The value of `general.architecture` in GGUF.
    pub name: &'static str,
    /// The values of `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// The settings that a `model_type` has in transformers unless `config.json` says otherwise.
    /// It has an optional setting, such as a window or a bias, only if it has a default for it.
    pub hf_defaults: fn(&str) -> Value,
    /// Other names of settings, and the usual ones, which they override.
    pub hf_aliases: &'static [(&'static str, &'static str)],
    pub read_hf: fn(&HfReader) -> Result<Config>,
    /// Supplies the keys that some converters leave out.
    pub complete_gguf: fn(&mut Keys<'_>, &StoredTensors) -> Result<()>,
    pub read_gguf: fn(&mut GgufReader<'_>) -> Result<Config>,
    pub write_gguf: fn(&mut GgufWriter<'_>, &Config),
    pub tensors: Tensors,
    /// That of the feed-forward blocks, unless a model's settings name another.
    pub activation: Function,
    /// The forward pass.
    pub build: fn(&mut Builder, &Config),
}

/// The function that a feed-forward block applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Activation {
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// GELU by the error function.
    GeluErf,
    /// The square of ReLU.
    ReluSquared,
}

impl Family {
    /// The value of `general.architecture` in GGUF.
    pub fn name(self) -> String {
        self.architecture().name.into()
    }

    /// The usual one of the feed-forward blocks.
    pub fn activation(self) -> Activation {
        match self.architecture().activation {
            Function::Silu => Activation::Silu,
            Function::ReluSquared => Activation::ReluSquared,
            Function::Sigmoid | Function::Identity => unreachable!("only gates have these"),
            Function::GeluTanh => Activation::Gelu,
            Function::GeluErf => Activation::GeluErf,
        }
    }

    /// Whether GGUF files, and llama.cpp's activations, interleave the halves of Q's and K's heads.
    pub fn interleaves_heads(self) -> bool {
        self.architecture().tensors.gguf_interleaves_heads
    }
}
