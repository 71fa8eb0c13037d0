//! Which operations round their inputs, and to what.

use super::EngineOptions;
use crate::graph::{Node, Op};
use crate::kernels::device::Device;
use crate::kernels::int16;
use crate::kernels::kv::{KvShape, KvType, integers};
use crate::kernels::matmul::quantizes_input;

/// What an operation rounds before it computes. The rest of its arithmetic is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// Nothing.
    None,
    /// Each 32 input values `x` with largest magnitude `m` become
    /// `round(x × (127 / m)) × (m / 127)`, computed in f32 with ties to even.
    Int8Input,
    /// Keys and values become what [`KvType::round`] makes of them.
    Cache(KvType),
    /// Each 64 input values `x` with Euclidean length `n` become
    /// `round(x × (32767 / n)) × (n / 32767)`. Each 64 weights are rounded to multiples of the
    /// smallest power of two that leaves none above 32767 of them, and their length at most 65000.
    Int16,
    /// The cache's rounding, with any codebook rounded to 127ths of its largest level. Each query is
    /// rounded to 32767ths of its largest magnitude. So are its weights for each 64 tokens, once
    /// they are multiplied by the values' scales.
    Int16Cache(KvType),
}

pub(super) fn kv_type(options: &EngineOptions) -> KvType {
    if options.exact { KvType::F32 } else { options.kv_type }
}

/// Whoever finds f16 keys too coarse would find int16 matmuls so too.
pub(super) fn may_use_int16(options: &EngineOptions) -> bool {
    kv_type(options) != KvType::F32
}

/// `has_int16` says whether the kernels have int16 dot products, for they may be another machine's.
pub fn rounding_at(node: &Node, options: &EngineOptions, has_int16: bool) -> Rounding {
    rounding_on(options.device, node, options, has_int16)
}

/// A GPU's kernels round nothing but the keys and values that they store.
pub(super) fn rounding_on(
    device: Device,
    node: &Node,
    options: &EngineOptions,
    has_int16: bool,
) -> Rounding {
    let has_int16 = has_int16 && device == Device::Cpu;
    let uses_int16 = has_int16 && may_use_int16(options);
    if let Op::Attention(it) = node.op {
        let shape = KvShape { heads: it.kv_heads, key_dim: it.key_dim, value_dim: it.value_dim };
        match kv_type(options) {
            KvType::F32 => Rounding::None,
            kv_type if uses_int16 && !it.is_latent && integers::suits(kv_type, shape) => {
                Rounding::Int16Cache(kv_type)
            }
            kv_type => Rounding::Cache(kv_type),
        }
    } else if !node.op.is_matmul() || device != Device::Cpu {
        Rounding::None
    } else if quantizes_input(&node.weights[0], options.exact) {
        Rounding::Int8Input
    } else if uses_int16 && int16::suits(&node.weights[0]) {
        Rounding::Int16
    } else {
        Rounding::None
    }
}
