//! The ways in which engines round the input of a matmul.

use half::{bf16, f16};
use ndarray::ArrayViewMut1;
use tokscope_engine::DType;
use tokscope_trace::Precision;

use super::Site;
use super::fp8::Fp8Scale;

const INT16_BLOCK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    None,
    F16,
    BF16,
    /// Each `block` values share the scale `largest magnitude / 127`, kept in f16 or f32.
    Int8 {
        block: usize,
        half_scale: bool,
        /// The block's sum, which meets the weights' offset, is kept in f16 too.
        half_sum: bool,
    },
    /// Each 64 values get a Euclidean length of 32767, and the weights are rounded too.
    Int16,
    /// f32 with 10 bits after the point.
    Tf32(LastBit),
    /// e4m3, after scaling.
    Fp8(Fp8Scale),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastBit {
    TiesToEven,
    TiesAway,
    Truncated,
}

impl Rounding {
    /// What tokscope's integer kernels declare.
    pub const GROUPS_OF_32: Self = Self::Int8 { block: 32, half_scale: false, half_sum: false };
    pub const Q8_0: Self = Self::Int8 { block: 32, half_scale: true, half_sum: false };
    pub const Q8_1: Self = Self::Int8 { block: 32, half_scale: true, half_sum: true };
    pub const Q8_K: Self = Self::Int8 { block: 256, half_scale: false, half_sum: false };
    pub const WHOLE_ROW: Self =
        Self::Int8 { block: usize::MAX, half_scale: false, half_sum: false };

    pub const TF32: [Self; 3] = [
        Self::Tf32(LastBit::TiesToEven),
        Self::Tf32(LastBit::TiesAway),
        Self::Tf32(LastBit::Truncated),
    ];
    pub const FP8_UNSCALED: Self = Self::Fp8(Fp8Scale::NONE);

    /// The ways to scale this matmul's input to FP8.
    pub fn fp8(site: &Site<'_>) -> impl Iterator<Item = Self> + use<> {
        let peaks = site.token_blocks().map(|tokens| peak(&site.input(0, &tokens)));
        Fp8Scale::all(site.inputs[0].width, peaks.fold(0.0, f32::max)).into_iter().map(Self::Fp8)
    }

    /// What a producer of this precision may do before this matmul.
    pub fn candidates(precision: Precision, site: &Site<'_>) -> Vec<Self> {
        let weights = site.node.weights[0].dtype();
        match (precision, weights) {
            (Precision::Tf32, _) => Self::TF32.into_iter().chain([Self::None]).collect(),
            (Precision::Fp8, _) => Self::fp8(site).chain([Self::None]).collect(),
            (Precision::LlamaCpp, DType::F32) => vec![Self::None],
            (Precision::LlamaCpp, DType::F16) => vec![Self::F16, Self::None],
            (Precision::LlamaCpp, DType::BF16) => vec![Self::BF16, Self::None],
            (Precision::LlamaCpp, DType::Q4_1 | DType::Q5_1) => vec![Self::Q8_1, Self::None],
            (Precision::LlamaCpp, _) if weights.block_len() == 256 => vec![Self::Q8_K, Self::None],
            (Precision::LlamaCpp, _) => vec![Self::Q8_0, Self::None],
            (Precision::Int16, DType::F16 | DType::BF16) => vec![Self::Int16, Self::None],
            (Precision::Int8, _) => {
                let int8 = [Self::GROUPS_OF_32, Self::Q8_0, Self::Q8_K, Self::WHOLE_ROW];
                int8.into_iter().chain(Self::candidates(Precision::Int16, site)).collect()
            }
            _ => vec![Self::None],
        }
    }

    /// Rounds one value to a float format.
    pub fn value(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::BF16 => bf16::from_f32(value as f32).to_f64(),
            Self::Tf32(last_bit) => {
                let bits = (value as f32).to_bits();
                let carry = match last_bit {
                    LastBit::TiesToEven => 0xfff + (bits >> 13 & 1),
                    LastBit::TiesAway => 0x1000,
                    LastBit::Truncated => 0,
                };
                f32::from_bits(bits.saturating_add(carry) & !0x1fff).into()
            }
            _ => value,
        }
    }

    pub fn apply(self, mut row: ArrayViewMut1<f64>) {
        if let Self::Fp8(scaling) = self {
            return scaling.round(row);
        }
        if self == Self::Int16 {
            for block in row.as_slice_mut().expect("rows are contiguous").chunks_mut(INT16_BLOCK) {
                let length = (length(block) as f32).max(1e-30);
                let (factor, scale) = (f64::from(32767.0 / length), f64::from(length / 32767.0));
                block.iter_mut().for_each(|it| *it = (*it * factor).round_ties_even() * scale);
            }
            return;
        }
        let Self::Int8 { block, half_scale, .. } = self else {
            return row.mapv_inplace(|value| self.value(value));
        };
        for block in row.as_slice_mut().expect("rows are contiguous").chunks_mut(block) {
            let peak = peak(&*block);
            let scale = if half_scale {
                Self::F16.value(f64::from(peak / 127.0))
            } else {
                f64::from(peak / 127.0)
            };
            let inverse = if peak > 1e-36 { 127.0 / peak } else { 0.0 };
            for value in block {
                *value = f64::from((*value as f32 * inverse).round_ties_even()) * scale;
            }
        }
    }

    /// Whether [`Self::apply_to_weights`] does anything.
    pub fn rounds_weights(self) -> bool {
        matches!(self, Self::Tf32(_) | Self::Int16)
    }

    pub fn apply_to_weights(self, mut row: ArrayViewMut1<f64>) {
        if let Self::Tf32(_) = self {
            self.apply(row);
        } else if self == Self::Int16 {
            for block in row.as_slice_mut().expect("rows are contiguous").chunks_mut(INT16_BLOCK) {
                let least = (f64::from(peak(&*block)) / 32767.0).max(length(block) / 65000.0);
                let step = least.log2().ceil().max(-60.0).exp2();
                block.iter_mut().for_each(|it| *it = (*it / step).round_ties_even() * step);
            }
        }
    }

    /// For each block of 32, its sum as Q8_1 stores it, less the sum of its rounded values.
    pub fn errors_of_sums(row: &[f64]) -> impl Iterator<Item = f64> {
        row.chunks(32).map(|block| {
            let (scale, inverse) = (peak(block) / 127.0, 127.0 / peak(block).max(1e-36));
            let codes: f32 =
                block.iter().map(|&value| (value as f32 * inverse).round_ties_even()).sum();
            Self::F16.value((scale * codes).into())
                - Self::F16.value(scale.into()) * f64::from(codes)
        })
    }

    /// Replaces each value by how differently another implementation could round it: a whole step
    /// if it lies within a relative `doubt` of a tie, and otherwise nothing.
    pub fn replace_by_doubts(self, mut row: ArrayViewMut1<f64>, doubt: f64) {
        let block = match self {
            Self::Int8 { block, .. } => block,
            Self::Fp8(scaling) => return scaling.replace_by_doubts(row),
            Self::Tf32(LastBit::TiesToEven | LastBit::TiesAway) => {
                let is_tie = |value: f64| (value as f32).to_bits() & 0x1fff == 0x1000;
                return row.mapv_inplace(|it| if is_tie(it) { it.abs() / 1024.0 } else { 0.0 });
            }
            _ => return row.fill(0.0),
        };
        for block in row.as_slice_mut().expect("rows are contiguous").chunks_mut(block) {
            let step = f64::from(peak(&*block)) / 127.0;
            for value in block {
                let steps = (*value / step).abs();
                *value = if (steps.fract() - 0.5).abs() <= doubt * steps { step } else { 0.0 };
            }
        }
    }
}

fn length(block: &[f64]) -> f64 {
    block.iter().map(|value| value * value).sum::<f64>().sqrt()
}

pub fn peak<'a>(block: impl IntoIterator<Item = &'a f64>) -> f32 {
    block.into_iter().fold(0.0, |peak: f64, value| peak.max(value.abs())) as f32
}

impl std::fmt::Display for Rounding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::None => f.write_str("f32"),
            Self::F16 => f.write_str("f16"),
            Self::BF16 => f.write_str("bf16"),
            Self::Int16 => f.write_str("int16 in blocks of 64"),
            Self::Tf32(LastBit::Truncated) => f.write_str("TF32, by truncation"),
            Self::Tf32(_) => f.write_str("TF32"),
            Self::FP8_UNSCALED => f.write_str("FP8 (e4m3)"),
            Self::Fp8(Fp8Scale::Tensor(_)) => {
                f.write_str("FP8 (e4m3) with one scale for the tensor")
            }
            Self::Fp8(Fp8Scale::Blocks(usize::MAX) | Fp8Scale::RowInBf16) => {
                f.write_str("FP8 (e4m3) with one scale for each token")
            }
            Self::Fp8(Fp8Scale::Blocks(block)) => write!(f, "FP8 (e4m3) in blocks of {block}"),
            Self::WHOLE_ROW => f.write_str("int8 with one scale for each token"),
            Self::Int8 { block, .. } => write!(f, "int8 in blocks of {block}"),
        }
    }
}
