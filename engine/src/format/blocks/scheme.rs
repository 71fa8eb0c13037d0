//! The form that all block formats share: small integer codes and the scales that apply to them.

use bytemuck::Pod;

use super::{DType, Half, half_value, quantize, with_block};

/// Columns that share an activation scale, and the shortest block.
pub(crate) const GROUP: usize = 32;
const LONGEST_BLOCK: usize = 256;

/// What the codes of the IQ4 formats stand for.
pub const CODEBOOK: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Blocks of 32 weights, which are one sub-block.
    Flat,
    /// Blocks of 256 weights, in sub-blocks of 32.
    Per32,
    /// Blocks of 256 weights, in sub-blocks of 16.
    Per16,
}

/// A weight is `scale × sub_scale × level − min_scale × sub_min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Scheme {
    /// Bits in a code. Codes of 8 bits are signed; shorter ones are not.
    pub bits: usize,
    /// The code whose level is 0.
    pub zero: i8,
    pub scales: Scales,
    pub has_min: bool,
    /// The levels are those of [`CODEBOOK`].
    pub has_codebook: bool,
}

#[allow(missing_docs, clippy::len_without_is_empty)]
impl Scheme {
    pub const fn centred(bits: usize, scales: Scales) -> Self {
        let zero = if bits == 8 { 0 } else { 1 << (bits - 1) };
        Self { bits, zero, scales, has_min: false, has_codebook: false }
    }

    pub const fn with_min(bits: usize, scales: Scales) -> Self {
        Self { bits, zero: 0, scales, has_min: true, has_codebook: false }
    }

    pub const fn with_codebook(scales: Scales) -> Self {
        Self { bits: 4, zero: 0, scales, has_min: false, has_codebook: true }
    }

    /// Weights in a block.
    pub const fn len(self) -> usize {
        match self.scales {
            Scales::Flat => GROUP,
            Scales::Per32 | Scales::Per16 => LONGEST_BLOCK,
        }
    }

    /// Weights that share a sub-block scale.
    pub const fn sub_block_len(self) -> usize {
        match self.scales {
            Scales::Flat | Scales::Per32 => GROUP,
            Scales::Per16 => GROUP / 2,
        }
    }

    /// The least and the greatest scale of a sub-block. Its minimum goes from 0 to the greatest.
    pub fn sub_scale_range(self) -> (f32, f32) {
        match (self.has_min, self.bits) {
            _ if self.scales == Scales::Flat => (0.0, 1.0),
            (true, 2) => (0.0, 15.0),
            (true, _) => (0.0, 63.0),
            (false, 6) => (-128.0, 127.0),
            (false, _) => (-32.0, 31.0),
        }
    }

    #[inline(always)]
    pub fn level(self, code: u8) -> i8 {
        if self.has_codebook { CODEBOOK[usize::from(code & 15)] } else { code as i8 - self.zero }
    }

    /// Whether the levels need all of an `i8`.
    pub const fn fills_a_byte(self) -> bool {
        self.bits == 8 || self.has_codebook
    }

    /// Whether half of a sub-block's products with int8 values always fit an `i16`.
    pub const fn has_short_sums(self) -> bool {
        let largest = if self.has_min { (1 << self.bits) - 1 } else { self.zero as usize };
        !self.fills_a_byte() && self.sub_block_len() / 2 * largest * 127 <= i16::MAX as usize
    }
}

/// One block with every bit field in a byte of its own.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Unpacked {
    pub codes: [u8; LONGEST_BLOCK],
    pub scale: Half,
    pub min_scale: Half,
    pub sub_scales: [i8; 16],
    pub sub_mins: [u8; 16],
}

impl Default for Unpacked {
    /// Fields that a format lacks keep these neutral values.
    fn default() -> Self {
        Self {
            codes: [0; LONGEST_BLOCK],
            scale: [0; 2],
            min_scale: [0; 2],
            sub_scales: [1; 16],
            sub_mins: [1; 16],
        }
    }
}

impl Unpacked {
    /// Appends the block as a file of this type has it.
    pub fn pack(&self, dtype: DType, bytes: &mut Vec<u8>) {
        with_block!(dtype, B => bytes.extend_from_slice(bytemuck::bytes_of(&B::pack(self))),
            _ => panic!("{dtype} has no such blocks"));
    }

    #[inline(always)]
    pub(crate) fn weights(&self, scheme: Scheme, values: &mut [f32]) {
        let scale = half_value(self.scale);
        let min_scale = if scheme.has_min { half_value(self.min_scale) } else { 0.0 };
        let sub_blocks = values.chunks_exact_mut(scheme.sub_block_len());
        for (sub_block, (values, codes)) in
            sub_blocks.zip(self.codes.chunks(scheme.sub_block_len())).enumerate()
        {
            let step = scale * f32::from(self.sub_scales[sub_block]);
            let min = min_scale * f32::from(self.sub_mins[sub_block]);
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = step * f32::from(scheme.level(code)) - min;
            }
        }
    }
}

/// A block as it lies in a GGUF file. All fields are bytes, so any address is aligned.
pub(crate) trait Block: Pod {
    const SCHEME: Scheme;

    fn unpack(&self, into: &mut Unpacked);

    /// The reverse of `unpack`.
    fn pack(from: &Unpacked) -> Self;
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
        bytes.extend_from_slice(bytemuck::bytes_of(&B::pack(&quantize::block(B::SCHEME, values))));
    }
}
