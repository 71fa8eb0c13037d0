//! Formats with super-blocks of 256 weights, cut into sub-blocks, whose own scales are quantized
//! too.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::fields::{Fields, SixBitPairs};
use super::flat::Nibbles;
use super::{Block, GROUP, Half, Scales, Scheme, Unpacked};

/// What is added to a signed six-bit scale to store it.
const SCALE_BIAS: i8 = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q2K {
    /// A scale in the low nibble and a minimum in the high one.
    sub_scales: [u8; 16],
    codes: [u8; 64],
    scale: Half,
    min_scale: Half,
}

impl Block for Q2K {
    const SCHEME: Scheme = Scheme::with_min(2, Scales::Per16);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        (into.scale, into.min_scale) = (self.scale, self.min_scale);
        into.sub_scales = self.sub_scales.map(|byte| (byte & 15) as i8);
        into.sub_mins = self.sub_scales.map(|byte| byte >> 4);
        Fields::<2, 32>::read(&self.codes, 0, &mut into.codes);
    }

    fn pack(from: &Unpacked) -> Self {
        Self {
            sub_scales: from_fn(|sub_block| {
                from.sub_scales[sub_block] as u8 | from.sub_mins[sub_block] << 4
            }),
            codes: Fields::<2, 32>::of(&from.codes, 0),
            scale: from.scale,
            min_scale: from.min_scale,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q3K {
    top_bits: [u8; 32],
    low_bits: [u8; 64],
    scale_nibbles: [u8; 8],
    scale_top_bits: [u8; 4],
    scale: Half,
}

impl Block for Q3K {
    const SCHEME: Scheme = Scheme::centred(3, Scales::Per16);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        let mut scales = [0; 16];
        Fields::<4, 8>::read(&self.scale_nibbles, 0, &mut scales);
        Fields::<2, 4>::read(&self.scale_top_bits, 4, &mut scales);
        (into.scale, into.sub_scales) = (self.scale, scales.map(|it| it as i8 - SCALE_BIAS));
        Fields::<2, 32>::read(&self.low_bits, 0, &mut into.codes);
        Fields::<1, 32>::read(&self.top_bits, 2, &mut into.codes);
    }

    fn pack(from: &Unpacked) -> Self {
        let scales = from.sub_scales.map(|scale| (scale + SCALE_BIAS) as u8);
        Self {
            top_bits: Fields::<1, 32>::of(&from.codes, 2),
            low_bits: Fields::<2, 32>::of(&from.codes, 0),
            scale_nibbles: Fields::<4, 8>::of(&scales, 0),
            scale_top_bits: Fields::<2, 4>::of(&scales, 4),
            scale: from.scale,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4K {
    scale: Half,
    min_scale: Half,
    sub_scales: SixBitPairs,
    nibbles: [u8; 128],
}

impl Block for Q4K {
    const SCHEME: Scheme = Scheme::with_min(4, Scales::Per32);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        (into.scale, into.min_scale) = (self.scale, self.min_scale);
        self.sub_scales.unpack(into);
        Fields::<4, 32>::read(&self.nibbles, 0, &mut into.codes);
    }

    fn pack(from: &Unpacked) -> Self {
        let (sub_scales, nibbles) = (SixBitPairs::of(from), Fields::<4, 32>::of(&from.codes, 0));
        Self { scale: from.scale, min_scale: from.min_scale, sub_scales, nibbles }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q5K {
    scale: Half,
    min_scale: Half,
    sub_scales: SixBitPairs,
    top_bits: [u8; 32],
    nibbles: [u8; 128],
}

impl Block for Q5K {
    const SCHEME: Scheme = Scheme::with_min(5, Scales::Per32);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        let Self { scale, min_scale, sub_scales, nibbles, .. } = *self;
        Q4K { scale, min_scale, sub_scales, nibbles }.unpack(into);
        Fields::<1, 32>::read(&self.top_bits, 4, &mut into.codes);
    }

    fn pack(from: &Unpacked) -> Self {
        let Q4K { scale, min_scale, sub_scales, nibbles } = Q4K::pack(from);
        Self {
            scale,
            min_scale,
            sub_scales,
            top_bits: Fields::<1, 32>::of(&from.codes, 4),
            nibbles,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q6K {
    nibbles: [u8; 128],
    top_bits: [u8; 64],
    sub_scales: [i8; 16],
    scale: Half,
}

impl Block for Q6K {
    const SCHEME: Scheme = Scheme::centred(6, Scales::Per16);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        (into.scale, into.sub_scales) = (self.scale, self.sub_scales);
        Fields::<4, 64>::read(&self.nibbles, 0, &mut into.codes);
        Fields::<2, 32>::read(&self.top_bits, 4, &mut into.codes);
    }

    fn pack(from: &Unpacked) -> Self {
        Self {
            nibbles: Fields::<4, 64>::of(&from.codes, 0),
            top_bits: Fields::<2, 32>::of(&from.codes, 4),
            sub_scales: from.sub_scales,
            scale: from.scale,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq4Xs {
    scale: Half,
    scale_top_bits: [u8; 2],
    scale_nibbles: [u8; 4],
    sub_blocks: [Nibbles; 8],
}

impl Block for Iq4Xs {
    const SCHEME: Scheme = Scheme::with_codebook(Scales::Per32);

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        let mut scales = [0; 16];
        Fields::<4, 1>::read(&self.scale_nibbles, 0, &mut scales);
        Fields::<2, 1>::read(&self.scale_top_bits, 4, &mut scales);
        (into.scale, into.sub_scales) = (self.scale, scales.map(|it| it as i8 - SCALE_BIAS));
        self.sub_blocks
            .iter()
            .zip(into.codes.chunks_mut(GROUP))
            .for_each(|(sub_block, codes)| sub_block.unpack(codes));
    }

    fn pack(from: &Unpacked) -> Self {
        let scales = from.sub_scales.map(|scale| (scale + SCALE_BIAS) as u8);
        Self {
            scale: from.scale,
            scale_top_bits: Fields::<2, 1>::of(&scales, 4),
            scale_nibbles: Fields::<4, 1>::of(&scales, 0),
            sub_blocks: from_fn(|sub_block| Nibbles::of(&from.codes[sub_block * GROUP..])),
        }
    }
}

/// Meant for activations, so rare in files: it is decoded on use and has no kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q8K {
    scale: [u8; 4],
    codes: [i8; Q8K::LEN],
    sub_block_sums: [u8; 32],
}

impl Q8K {
    pub const LEN: usize = 256;

    pub fn decode(bytes: &[u8], values: &mut [f32]) {
        let blocks: &[Self] = bytemuck::cast_slice(bytes);
        for (block, values) in blocks.iter().zip(values.as_chunks_mut().0) {
            let scale = f32::from_le_bytes(block.scale);
            *values = block.codes.map(|code| scale * f32::from(code));
        }
    }
}

const _: () = {
    assert!(size_of::<Q2K>() == 84 && size_of::<Q3K>() == 110 && size_of::<Q4K>() == 144);
    assert!(size_of::<Q5K>() == 176 && size_of::<Q6K>() == 210 && size_of::<Q8K>() == 292);
    assert!(size_of::<Iq4Xs>() == 136);
};
