//! F16 and BF16 weights, rounded to int16 as they are read, times int16 activations.
//!
//! A batch has a token in each lane, so the weights need no transposing. A few tokens have a row's
//! columns in the lanes instead. Either way an output adds its blocks' exact sums in order.

use std::array::from_fn;

use super::Pairs;
use super::gemm::Gemm;
use crate::format::tensor::Rows;
use crate::kernels::buffer::Aligned;
use crate::kernels::int16::{BLOCK, INPUT_LENGTH, TINY, WEIGHT_LENGTH};
use crate::kernels::isa::{Strided, TILE_TOKENS};
use crate::kernels::lanes::{Widen, unrolled};
use crate::kernels::prefetch::{
    LINE_BYTES, STORE_AHEAD_ROWS, STREAM_AHEAD_BYTES, STREAMS, prefetch, prefetch_row,
};
use crate::kernels::tile::Tile;

/// Adding this to a number below 2²² rounds it, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;
const PAIRS: usize = BLOCK / 2;
const BLOCK_BYTES: usize = 2 * BLOCK;
/// Up to this many tokens, which would leave a batch's lanes half empty, go row by row.
const FEW_TOKENS: usize = 4;
/// Rows that pass by while a block of a batch's activations stays in the level-1 cache.
const BATCH_ROWS: usize = 32;

/// In f64, where the order of the sum cannot matter to a scale.
#[inline(always)]
fn length(block: &[f32; BLOCK]) -> f64 {
    let mut sums = [0.0; 8];
    for values in block.as_chunks::<8>().0 {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum = f64::from(value).mul_add(f64::from(value), *sum);
        }
    }
    for half in [4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[half + lane];
        }
    }
    sums[0].sqrt()
}

#[inline(always)]
pub fn weight_exponents<L: Pairs, W: Widen>(lanes: L, row: &[u8], out: &mut [u8]) {
    const SMALLEST_STEP: f64 = 1.0 / (1u64 << 60) as f64;
    for (bytes, out) in row.as_chunks::<BLOCK_BYTES>().0.iter().zip(out) {
        let mut block = [0.0; BLOCK];
        for column in (0..BLOCK).step_by(L::COUNT) {
            // SAFETY: these columns lie in the block.
            let values = unsafe { W::load(lanes, bytes.as_ptr().cast::<W>().add(column)) };
            lanes.store(values, &mut block[column..]);
        }
        let amax = block.iter().fold(0, |amax, value| value.abs().to_bits().max(amax));
        let least_step = (f64::from(f32::from_bits(amax)) / f64::from(i16::MAX))
            .max(length(&block) / WEIGHT_LENGTH)
            .max(SMALLEST_STEP);
        let exponent = least_step.to_bits().div_ceil(1 << 52) + 127 - 1023;
        // An infinite step passes on what is not finite.
        *out = if f32::from_bits(amax).is_finite() { exponent as u8 } else { u8::MAX };
    }
}

#[inline(always)]
const fn step_of(exponent: u8) -> f32 {
    f32::from_bits((exponent as u32) << 23)
}

/// From memory a value reaches all lanes without taking a vector unit.
#[inline(always)]
fn inverse_step_of(exponent: u8) -> f32 {
    static INVERSES: [f32; 256] = {
        let mut inverses = [0.0; 256];
        let mut exponent = 0;
        while exponent < 254 {
            inverses[exponent as usize] = step_of(254 - exponent);
            exponent += 1;
        }
        inverses
    };
    INVERSES[usize::from(exponent)]
}

/// Vector `index` of a block's pairs, which join a column with the one a vector later.
///
/// # Safety
/// `block` holds [`BLOCK`] values, and `index` is below `PAIRS / L::COUNT`.
#[inline(always)]
unsafe fn rounded<L: Pairs, W: Widen>(
    lanes: L,
    block: *const W,
    index: usize,
    factor: f32,
) -> L::Vector {
    let (factor, rounder) = (lanes.splat(factor), lanes.splat(ROUNDER));
    // SAFETY: the caller's contract.
    let (first, second) = unsafe {
        let start = block.add(2 * index * L::COUNT);
        (W::load(lanes, start), W::load(lanes, start.add(L::COUNT)))
    };
    lanes.pair(lanes.mul_add(first, factor, rounder), lanes.mul_add(second, factor, rounder))
}

/// The tokens that the input has room for.
#[inline(always)]
fn padded<L: Pairs>(tokens: usize) -> usize {
    if tokens <= FEW_TOKENS { tokens } else { tokens.next_multiple_of(L::COUNT) }
}

/// All pairs and then all scales, `[block][token]`. A batch's pairs are `[block][pair][token]`.
#[inline(always)]
pub fn quantize_input<L: Pairs>(lanes: L, input: &[f32], columns: usize, out: &mut [f32]) {
    let tokens = input.len() / columns;
    let width = padded::<L>(tokens);
    let (pairs, scales) = out.split_at_mut(width * columns / 2);
    let blocks = pairs.chunks_exact_mut(width * PAIRS).zip(scales.chunks_exact_mut(width));
    for (block, (pairs, scales)) in blocks.enumerate() {
        scales[tokens..].fill(0.0);
        for (token, scale) in scales[..tokens].iter_mut().enumerate() {
            let values = &input[token * columns..].as_chunks::<BLOCK>().0[block];
            let length = length(values) as f32;
            let factor = if length < TINY { 0.0 } else { INPUT_LENGTH / length };
            *scale = if length < TINY { 0.0 } else { length / INPUT_LENGTH };
            let mut own = [0.0; PAIRS];
            for (index, own) in own.chunks_exact_mut(L::COUNT).enumerate() {
                // SAFETY: the values are a block, and `index` counts its vectors of pairs.
                lanes.store(unsafe { rounded(lanes, values.as_ptr(), index, factor) }, own);
            }
            if tokens <= FEW_TOKENS {
                pairs.as_chunks_mut().0[token] = own;
            } else {
                for (row, pair) in pairs.chunks_exact_mut(width).zip(own) {
                    row[token] = pair;
                }
            }
        }
    }
}

#[inline(always)]
pub fn matmul<L: Pairs, W: Widen>(
    lanes: L,
    rows: Rows<'_>,
    exponents: &[u8],
    input: &[f32],
    out: Tile<'_>,
) {
    let blocks = rows.get(0).len() / BLOCK_BYTES;
    let (pairs, scales) = input.split_at(padded::<L>(out.rows()) * blocks * PAIRS);
    let operands = Operands { rows, exponents, blocks, pairs, scales };
    match out.rows() {
        1 => operands.few_tokens::<L, W, 1>(lanes, out),
        2 => operands.few_tokens::<L, W, 2>(lanes, out),
        3 => operands.few_tokens::<L, W, 3>(lanes, out),
        FEW_TOKENS => operands.few_tokens::<L, W, FEW_TOKENS>(lanes, out),
        _ => operands.batch::<L, W>(lanes, out),
    }
}

struct Operands<'a> {
    rows: Rows<'a>,
    exponents: &'a [u8],
    blocks: usize,
    pairs: &'a [f32],
    scales: &'a [f32],
}

impl<'a> Operands<'a> {
    #[inline(always)]
    fn row(&self, row: usize) -> (&'a [[u8; BLOCK_BYTES]], &'a [u8]) {
        let blocks = &self.rows.get(row).as_chunks().0[..self.blocks];
        (blocks, &self.exponents[row * self.blocks..][..self.blocks])
    }

    #[inline(always)]
    fn few_tokens<L: Pairs, W: Widen, const TOKENS: usize>(&self, lanes: L, mut out: Tile<'_>) {
        let pairs = &self.pairs.as_chunks::<PAIRS>().0.as_chunks::<TOKENS>().0[..self.blocks];
        let scales = &self.scales.as_chunks::<TOKENS>().0[..self.blocks];
        let stream_len = out.columns().div_ceil(STREAMS);
        for first in 0..stream_len {
            // Past the end, the last row runs again.
            let numbers: [_; STREAMS] =
                from_fn(|it| (first + it * stream_len).min(out.columns() - 1));
            let rows = [
                self.row(numbers[0]),
                self.row(numbers[1]),
                self.row(numbers[2]),
                self.row(numbers[3]),
            ];
            let mut sums = [[0.0f32; STREAMS]; TOKENS];
            for block in 0..self.blocks {
                let mut dots = [[lanes.zero(); STREAMS]; TOKENS];
                let (mut steps, mut factors) = ([0.0; STREAMS], [0.0; STREAMS]);
                let mut weights = [std::ptr::null(); STREAMS];
                unrolled!(stream in [0, 1, 2, 3] {
                    let (blocks, exponents) = rows[stream];
                    weights[stream] = blocks[block].as_ptr();
                    prefetch(weights[stream].wrapping_add(STREAM_AHEAD_BYTES));
                    prefetch(weights[stream].wrapping_add(STREAM_AHEAD_BYTES + LINE_BYTES));
                    steps[stream] = step_of(exponents[block]);
                    factors[stream] = inverse_step_of(exponents[block]);
                });
                for index in 0..PAIRS / L::COUNT {
                    unrolled!(stream in [0, 1, 2, 3] {
                        // SAFETY: the weights are a block, and `index` counts its vectors of pairs.
                        let weights = unsafe {
                            rounded::<L, W>(lanes, weights[stream].cast(), index, factors[stream])
                        };
                        for (dots, pairs) in dots.iter_mut().zip(&pairs[block]) {
                            let pairs = lanes.load(&pairs[index * L::COUNT..]);
                            dots[stream] = lanes.add_products(dots[stream], weights, pairs);
                        }
                    });
                }
                for token in 0..TOKENS {
                    let totals = lanes.total_each(dots[token]);
                    for stream in 0..STREAMS {
                        let scale = steps[stream] * scales[block][token];
                        sums[token][stream] = totals[stream].mul_add(scale, sums[token][stream]);
                    }
                }
            }
            for (token, sums) in sums.iter().enumerate() {
                for (&row, &sum) in numbers.iter().zip(sums) {
                    out.row(token)[row] = sum;
                }
            }
        }
    }

    #[inline(always)]
    fn batch<L: Pairs, W: Widen>(&self, lanes: L, mut out: Tile<'_>) {
        let width = padded::<L>(out.rows());
        let mut left = Aligned([0.0; BATCH_ROWS * PAIRS]);
        let mut steps = [0.0; BATCH_ROWS];
        for first in (0..out.columns()).step_by(BATCH_ROWS) {
            let mut out = out.take_columns(BATCH_ROWS);
            let mut rows = [self.row(first); BATCH_ROWS];
            let rows = &mut rows[..out.columns()];
            (first..).zip(&mut *rows).for_each(|(number, row)| *row = self.row(number));
            let mut sums = Aligned([0.0; BATCH_ROWS * TILE_TOKENS]);
            let sums = &mut sums.0[..rows.len() * width];
            for block in 0..self.blocks {
                let outputs = left.0.as_chunks_mut::<PAIRS>().0.iter_mut().zip(&mut steps);
                for ((weights, exponents), (left, step)) in rows.iter().zip(outputs) {
                    let weights = weights[block].as_ptr();
                    // The next rows come from memory, and the next block from the level-2 cache.
                    for ahead in [BATCH_ROWS * self.blocks * BLOCK_BYTES, BLOCK_BYTES] {
                        prefetch(weights.wrapping_add(ahead));
                        prefetch(weights.wrapping_add(ahead + LINE_BYTES));
                    }
                    *step = step_of(exponents[block]);
                    let factor = inverse_step_of(exponents[block]);
                    for (index, left) in left.chunks_exact_mut(L::COUNT).enumerate() {
                        // SAFETY: the weights are a block, and `index` counts its vectors of pairs.
                        lanes.store(
                            unsafe { rounded::<L, W>(lanes, weights.cast(), index, factor) },
                            left,
                        );
                    }
                }
                let gemm = Gemm {
                    left: Strided { values: &left.0, stride: PAIRS },
                    right: Strided { values: &self.pairs[block * PAIRS * width..], stride: width },
                    depth: PAIRS,
                    row_scales: &steps,
                    column_scales: &self.scales[block * width..],
                };
                for token in (block..out.rows()).step_by(self.blocks) {
                    prefetch_row(&mut out, token);
                }
                gemm.add_to(lanes, &mut Tile::new(sums, width));
            }
            for token in 0..out.rows() {
                prefetch_row(&mut out, token + STORE_AHEAD_ROWS);
                for (out, sums) in out.row(token).iter_mut().zip(sums.chunks_exact(width)) {
                    *out = sums[token];
                }
            }
        }
    }
}
