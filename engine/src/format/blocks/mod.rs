//! How weights are stored: float types and GGUF's block formats.
#![forbid(unsafe_code)]

mod codebooks;
mod fields;
mod fit;
mod flat;
mod iq;
mod minifloats;
mod quantize;
mod scheme;
mod stand_ins;
mod super_blocks;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(crate) use fit::nearest;
pub(crate) use flat::{Iq4Nl, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use iq::IqBlock;
pub(crate) use minifloats::{DOUBLED_E2M1, e8m0};
pub(crate) use scheme::{Block, GROUP};
pub use scheme::{CODEBOOK, Scales, Scheme, Unpacked};
pub use stand_ins::StandIn;
use super_blocks::Q8K;
pub(crate) use super_blocks::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};

/// The storage type of a tensor.
///
/// Those from `F8_E4M3` on are the codes of a quantized checkpoint, whose scales and zero points are
/// other tensors. As bytes they are one code each; [`Tensor::read_row`](crate::Tensor::read_row)
/// gives the weights.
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
    MXFP4,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    F8_E4M3,
    F8_E5M2,
    F4_E2M1,
    INT2,
    INT3,
    INT4,
    INT8,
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
    /// The types that need no stand-in.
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
        with_block!(self, B => B::SCHEME.len(), _ => match self {
            Self::Q8_K => Q8K::LEN,
            Self::MXFP4 => GROUP,
            _ if iq::block_bytes(self).is_some() => iq::LEN,
            _ => 1,
        })
    }

    /// Bytes in one block.
    pub fn block_bytes(self) -> usize {
        with_block!(self, B => size_of::<B>(), _ => match self {
            Self::Q8_K => size_of::<Q8K>(),
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::MXFP4 => minifloats::MXFP4_BYTES,
            _ => iq::block_bytes(self).unwrap_or(1),
        })
    }

    /// Bits in one weight, not counting its share of any scales.
    pub fn bits(self) -> usize {
        match self {
            Self::IQ2_XXS | Self::IQ2_XS | Self::IQ2_S | Self::INT2 => 2,
            Self::IQ3_XXS | Self::IQ3_S | Self::INT3 => 3,
            Self::MXFP4 | Self::F4_E2M1 | Self::INT4 => 4,
            _ => self.scheme().map_or(self.block_bytes() / self.block_len() * 8, |it| it.bits),
        }
    }

    /// Bytes that `len` weights take. `len` is a multiple of the block length.
    pub(crate) fn bytes_for(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    /// Whether it is F32, F16 or BF16, which need no scales.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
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
            Self::BF16 => widen(bytes, values, |pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16)),
            Self::MXFP4 => minifloats::decode_mxfp4(bytes, values),
            Self::F8_E4M3 => widen(bytes, values, |[code]| minifloats::E4M3[usize::from(code)]),
            Self::F8_E5M2 => widen(bytes, values, |[code]| minifloats::e5m2(code)),
            Self::F4_E2M1 => widen(bytes, values, |[code]| minifloats::e2m1(code)),
            Self::INT2 | Self::INT3 | Self::INT4 | Self::INT8 => widen(bytes, values, |[code]| code.into()),
            _ => {
                let blocks = bytes.chunks_exact(self.block_bytes()).zip(values.chunks_mut(iq::LEN));
                blocks.for_each(|(block, values)| IqBlock::read(self, block).decode(values));
            }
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

fn widen<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    for (value, stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*stored);
    }
}
