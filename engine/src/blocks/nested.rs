//! The K formats: 256 weights in runs, whose own scales are quantized too.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::fit::{self, Line, extreme, reciprocal};
use super::{Block, Half, Scales, Scheme, Unpacked, half_value, to_half};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4K {
    scale: Half,
    min_scale: Half,
    runs: SixBitPairs,
    /// Each 32 bytes hold one run in their low nibbles and the next in their high ones.
    nibbles: [[u8; 32]; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q6K {
    /// Per 128 weights: quarters 0 and 1 in the low nibbles, 2 and 3 in the high ones.
    nibbles: [[[u8; 32]; 2]; 2],
    /// Per 128 weights: the top two bits of each quarter, from the low bits up.
    top_bits: [[u8; 32]; 2],
    run_scales: [i8; 16],
    scale: Half,
}

/// Meant for activations, so rare in files: it is decoded on use and has no kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q8K {
    scale: [u8; 4],
    codes: [i8; Q8K::LEN],
    run_sums: [u8; 32],
}

const _: () =
    assert!(size_of::<Q4K>() == 144 && size_of::<Q6K>() == 210 && size_of::<Q8K>() == 292);

/// Eight scales and eight minimums of six bits. The first four of each fill the low bits of
/// `scales` and `mins`; the last four have a nibble in `rest` and their top bits above the first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SixBitPairs {
    scales: [u8; 4],
    mins: [u8; 4],
    rest: [u8; 4],
}

impl SixBitPairs {
    fn new(scales: [u8; 8], mins: [u8; 8]) -> Self {
        Self {
            scales: from_fn(|i| scales[i] | scales[i + 4] >> 4 << 6),
            mins: from_fn(|i| mins[i] | mins[i + 4] >> 4 << 6),
            rest: from_fn(|i| scales[i + 4] & 15 | mins[i + 4] << 4),
        }
    }

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        for i in 0..4 {
            into.run_scales[i] = (self.scales[i] & 63) as i8;
            into.run_mins[i] = self.mins[i] & 63;
            into.run_scales[i + 4] = (self.rest[i] & 15 | self.scales[i] >> 6 << 4) as i8;
            into.run_mins[i + 4] = self.rest[i] >> 4 | self.mins[i] >> 6 << 4;
        }
    }
}

impl Block for Q4K {
    const SCHEME: Scheme = Scheme { bits: 4, zero: 0, scales: Scales::Per32WithMin };

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        into.scale = self.scale;
        into.min_scale = self.min_scale;
        self.runs.unpack(into);
        for (codes, bytes) in into.codes.chunks_exact_mut(64).zip(&self.nibbles) {
            codes[..32].copy_from_slice(&bytes.map(|byte| byte & 15));
            codes[32..].copy_from_slice(&bytes.map(|byte| byte >> 4));
        }
    }

    fn quantize(values: &[f32]) -> Self {
        let runs = values.as_chunks::<32>().0;
        let lines: [Line; 8] = from_fn(|run| fit::with_min(&runs[run], 15.0));
        let (scale, scales) = six_bits(lines.map(|line| line.step));
        let (min_scale, mins) = six_bits(lines.map(|line| line.min));
        let codes: [[u8; 32]; 8] = from_fn(|run| {
            let step = half_value(scale) * f32::from(scales[run]);
            let min = half_value(min_scale) * f32::from(mins[run]);
            let inverse = reciprocal(step);
            runs[run].map(|value| fit::nearest((value + min) * inverse, 0.0, 15.0) as u8)
        });
        let nibbles = from_fn(|pair| from_fn(|i| codes[2 * pair][i] | codes[2 * pair + 1][i] << 4));
        Self { scale, min_scale, runs: SixBitPairs::new(scales, mins), nibbles }
    }
}

fn six_bits(values: [f32; 8]) -> (Half, [u8; 8]) {
    let unit = extreme(&values) / 63.0;
    (to_half(unit), values.map(|value| fit::nearest(value * reciprocal(unit), 0.0, 63.0) as u8))
}

impl Block for Q6K {
    const SCHEME: Scheme = Scheme { bits: 6, zero: 32, scales: Scales::Per16 };

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        into.scale = self.scale;
        into.run_scales = self.run_scales;
        for (group, codes) in into.codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let (half, quarter) = (group / 4, group % 4);
            let (low, top) = (&self.nibbles[half][quarter % 2], &self.top_bits[half]);
            *codes =
                from_fn(|i| low[i] >> (quarter / 2 * 4) & 15 | (top[i] >> (2 * quarter) & 3) << 4);
        }
    }

    fn quantize(values: &[f32]) -> Self {
        let runs = values.as_chunks::<16>().0;
        let steps: [f32; 16] = from_fn(|run| fit::symmetric(&runs[run], 32.0));
        let unit = extreme(&steps) / -128.0;
        let mut block = Self { scale: to_half(unit), ..Self::zeroed() };
        block.run_scales =
            steps.map(|step| fit::nearest(step * reciprocal(unit), -128.0, 127.0) as i8);
        for (at, value) in values.iter().enumerate() {
            let step = half_value(block.scale) * f32::from(block.run_scales[at / 16]);
            let code = (fit::nearest(value * reciprocal(step), -32.0, 31.0) + 32.0) as u8;
            let (half, quarter, i) = (at / 128, at / 32 % 4, at % 32);
            block.nibbles[half][quarter % 2][i] |= (code & 15) << (quarter / 2 * 4);
            block.top_bits[half][i] |= code >> 4 << (2 * quarter);
        }
        block
    }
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
