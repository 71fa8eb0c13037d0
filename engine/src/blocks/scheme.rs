//! The form that all block formats share: small integer codes and the scales that apply to them.

use bytemuck::Pod;

use super::{Half, half_value};

/// Columns that share an activation scale, and the shortest block.
pub(crate) const GROUP: usize = 32;
const LONGEST_BLOCK: usize = 256;

/// How a block's codes become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scales {
    /// 32 weights: `scale × (code − zero)`.
    Flat,
    /// 256 weights in runs of 32: `scale × run_scale × code − min_scale × run_min`.
    Per32WithMin,
    /// 256 weights in runs of 16: `scale × run_scale × (code − zero)`.
    Per16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheme {
    /// Bits in a code. Codes of 8 bits are signed; shorter ones are not.
    pub bits: usize,
    /// The code that stands for 0.
    pub zero: i8,
    pub scales: Scales,
}

impl Scheme {
    /// Weights in a block.
    pub const fn len(self) -> usize {
        match self.scales {
            Scales::Flat => GROUP,
            Scales::Per32WithMin | Scales::Per16 => LONGEST_BLOCK,
        }
    }

    /// Weights that share a run scale.
    pub const fn run_len(self) -> usize {
        match self.scales {
            Scales::Flat | Scales::Per32WithMin => GROUP,
            Scales::Per16 => GROUP / 2,
        }
    }
}

/// One block with every bit field in a byte of its own.
#[derive(Clone)]
pub(crate) struct Unpacked {
    pub codes: [u8; LONGEST_BLOCK],
    pub scale: Half,
    pub min_scale: Half,
    pub run_scales: [i8; 16],
    pub run_mins: [u8; 16],
}

impl Default for Unpacked {
    /// Fields that a format lacks keep these neutral values.
    fn default() -> Self {
        Self {
            codes: [0; LONGEST_BLOCK],
            scale: [0; 2],
            min_scale: [0; 2],
            run_scales: [1; 16],
            run_mins: [0; 16],
        }
    }
}

impl Unpacked {
    #[inline(always)]
    pub fn weights(&self, scheme: Scheme, values: &mut [f32]) {
        let scale = half_value(self.scale);
        let has_min = scheme.scales == Scales::Per32WithMin;
        let min_scale = if has_min { half_value(self.min_scale) } else { 0.0 };
        let runs = values.chunks_exact_mut(scheme.run_len());
        for (run, (values, codes)) in runs.zip(self.codes.chunks(scheme.run_len())).enumerate() {
            let step = scale * f32::from(self.run_scales[run]);
            let min = min_scale * f32::from(self.run_mins[run]);
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = step * f32::from(code as i8 - scheme.zero) - min;
            }
        }
    }
}

/// A block as it lies in a GGUF file. All fields are bytes, so any address is aligned.
pub(crate) trait Block: Pod {
    const SCHEME: Scheme;

    fn unpack(&self, into: &mut Unpacked);

    fn quantize(values: &[f32]) -> Self;
}

pub(super) fn decode<B: Block>(bytes: &[u8], values: &mut [f32]) {
    let mut unpacked = Unpacked::default();
    let blocks: &[B] = bytemuck::cast_slice(bytes);
    for (block, values) in blocks.iter().zip(values.chunks_exact_mut(B::SCHEME.len())) {
        block.unpack(&mut unpacked);
        unpacked.weights(B::SCHEME, values);
    }
}

pub(super) fn encode<B: Block>(values: &[f32], bytes: &mut Vec<u8>) {
    for values in values.chunks_exact(B::SCHEME.len()) {
        bytes.extend_from_slice(bytemuck::bytes_of(&B::quantize(values)));
    }
}
