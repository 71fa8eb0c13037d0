//! How weights are stored: float types and GGUF's block formats.
#![forbid(unsafe_code)]

mod fields;
mod fit;
mod flat;
mod quantize;
mod scheme;
mod super_blocks;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(crate) use fit::nearest;
pub(crate) use flat::{Iq4Nl, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
pub(crate) use scheme::{Block, GROUP};
pub use scheme::{CODEBOOK, Scales, Scheme, Unpacked};
use super_blocks::Q8K;
pub(crate) use super_blocks::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};

/// The storage type of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types, missing_docs)]
#[non_exhaustive]
pub enum DType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_K,
    IQ4_NL,
    IQ4_XS,
}

/// Evaluates `$body` with `$B` naming the [`Block`] of `$dtype`, or `$other` if it has none.
macro_rules! with_block {
    ($dtype:expr, $B:ident => $body:expr, _ => $other:expr) => {
        $crate::format::blocks::with_block!(@arms $dtype, $B, $body, $other,
            Q4_0 Q4_0, Q4_1 Q4_1, Q5_0 Q5_0, Q5_1 Q5_1, Q8_0 Q8_0, Q2_K Q2K, Q3_K Q3K, Q4_K Q4K,
            Q5_K Q5K, Q6_K Q6K, IQ4_NL Iq4Nl, IQ4_XS Iq4Xs)
    };
    (@arms $dtype:expr, $B:ident, $body:expr, $other:expr, $($variant:ident $block:ident),*) => {
        match $dtype {
            $($crate::format::blocks::DType::$variant => {
                type $B = $crate::format::blocks::$block;
                $body
            })*
            _ => $other,
        }
    };
}
pub(crate) use with_block;

impl DType {
    #[doc(hidden)]
    pub const ALL: [Self; 16] = {
        use DType::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K,
            IQ4_NL, IQ4_XS,
        ]
    };

    /// Weights in one block; 1 for the float types.
    pub fn block_len(self) -> usize {
        with_block!(self, B => B::SCHEME.len(), _ => if self == Self::Q8_K { Q8K::LEN } else { 1 })
    }

    /// Bytes in one block.
    pub fn block_bytes(self) -> usize {
        with_block!(self, B => size_of::<B>(), _ => match self {
            Self::Q8_K => size_of::<Q8K>(),
            Self::F32 => 4,
            _ => 2,
        })
    }

    /// Bits in one weight, not counting its share of any scales.
    pub fn bits(self) -> usize {
        self.scheme().map_or(self.block_bytes() / self.block_len() * 8, |scheme| scheme.bits)
    }

    /// Bytes that `len` weights take. `len` is a multiple of the block length.
    pub(crate) fn bytes_for(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    pub(crate) fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// The integer form that the fast kernels multiply, for types that have one.
    #[doc(hidden)]
    pub fn scheme(self) -> Option<Scheme> {
        with_block!(self, B => Some(B::SCHEME), _ => None)
    }

    /// Decodes whole blocks. `bytes` need not be aligned.
    ///
    /// # Panics
    /// If `bytes` does not hold exactly `values.len()` weights.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len() * self.block_len(), values.len() * self.block_bytes());
        with_block!(self, B => scheme::decode::<B>(bytes, values), _ => match self {
            Self::Q8_K => Q8K::decode(bytes, values),
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
                Ok(halves) => halves.convert_to_f32_slice(values),
                Err(_) => widen(bytes, values, half_value),
            },
            _ => widen(bytes, values, |pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16)),
        })
    }

    /// Appends the encoding of whole blocks of finite values.
    pub(crate) fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        with_block!(self, B => scheme::encode::<B>(values, bytes), _ => match self {
            Self::F32 => bytes.extend_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => bytes.extend(values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes())),
            Self::BF16 => bytes.extend(values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes())),
            _ => unreachable!("no recipe writes {self}"),
        })
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A little-endian f16 as it lies in a file, free of alignment.
pub(crate) type Half = [u8; 2];

pub(crate) fn half_value(half: Half) -> f32 {
    // The software conversion: `to_f32` would ask the CPU for its features on every call.
    f16::from_le_bytes(half).to_f32_const()
}

fn to_half(value: f32) -> Half {
    f16::from_f32_const(value).to_le_bytes()
}

fn widen(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; 2]) -> f32) {
    for (value, pair) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*pair);
    }
}
