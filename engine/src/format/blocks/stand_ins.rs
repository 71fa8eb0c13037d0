//! Converts the types that have no kernel to *stand-ins*: types that have one.

use super::iq::{self, IqBlock};
use super::{DType, GROUP, Unpacked, half_value, minifloats, to_half};

/// The type whose kernels multiply some weights, and what converting to it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StandIn {
    /// It has a scheme.
    pub dtype: DType,
    /// Otherwise only the scales are rounded, to f16, and most already are one.
    pub rounds_codes: bool,
}

impl StandIn {
    /// Plain rounding of the decoded weights, for those that fit no type.
    pub(crate) const ROUNDED: Self = Self { dtype: DType::Q8_0, rounds_codes: true };

    pub(crate) fn keeping_codes(dtype: DType) -> Self {
        Self { dtype, rounds_codes: false }
    }

    /// That of a GGUF type.
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::MXFP4 => Some(Self::keeping_codes(DType::Q5_0)),
            DType::IQ3_S => Some(Self::keeping_codes(DType::Q5_K)),
            DType::IQ3_XXS => Some(Self::keeping_codes(DType::Q6_K)),
            DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => {
                Some(Self { dtype: DType::Q6_K, rounds_codes: true })
            }
            _ => None,
        }
    }

    /// Appends the conversion of whole blocks of a GGUF type.
    pub(crate) fn convert(self, from: DType, bytes: &[u8], out: &mut Vec<u8>) {
        if iq::block_bytes(from).is_none() {
            for (step, levels) in bytes.as_chunks().0.iter().map(minifloats::read_mxfp4) {
                self.push_levels(step, levels, out);
            }
            return;
        }
        for block in bytes.chunks_exact(from.block_bytes()).map(|it| IqBlock::read(from, it)) {
            let block = if self.dtype == DType::Q5_K { block.to_q5_k() } else { block.to_q6_k() };
            block.pack(self.dtype, out);
        }
    }

    /// Appends a block of Q4_0, Q5_0 or Q8_0, whose range holds `levels`.
    pub(crate) fn push_levels(self, step: f32, levels: [i8; GROUP], out: &mut Vec<u8>) {
        let zero = self.dtype.scheme().expect("a stand-in has a scheme").zero;
        let mut block = Unpacked { scale: to_half(step), ..Unpacked::default() };
        // The scale of a block of zeros may be anything, but infinity would make them NaN.
        if half_value(block.scale).is_infinite() && levels == [0; GROUP] {
            block.scale = [0; 2];
        }
        block.codes[..GROUP].copy_from_slice(&levels.map(|level| (level + zero) as u8));
        block.pack(self.dtype, out);
    }
}
