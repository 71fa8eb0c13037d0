//! The ways to multiply int8 values. Each type proves that the CPU has its instruction.

use std::arch::aarch64::*;
use std::arch::asm;
use std::hint::black_box;

use bytemuck::{Zeroable, cast};

use super::order::pin;
use super::weights::{Levels, ROWS, excess, unpack};
use crate::format::blocks::{Block, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::unrolled;

/// Sixteen rows' dot products with one token, or eight rows' with one token and then with another.
/// They are exact. Four independent vectors keep an in-order core busy.
pub type Dots = [float32x4_t; 4];

/// 1.5 × 2²³. Adding an integer within ±2²² to its bits adds as much to its value, so sums that
/// start from it become floats by a subtraction. The big cores can convert on only one pipe.
const BIAS: f32 = 12_582_912.0;

/// Integer dot products over one sub-block of a group.
pub trait DotProduct: Copy {
    /// Fewer tokens than this do not repay arranging the weights.
    const FEWEST_PAIRED: usize = 2;

    /// For a whole panel. Each code is unpacked just before its only use.
    fn one_token<B: Block>(self, codes: &[u8], token: &Int8Group, sub_block: usize) -> Dots;

    /// Puts four steps of four rows in the order that `two_tokens` takes.
    fn arrange(steps: [int8x16_t; 4]) -> [int8x16_t; 4];

    /// For half a panel.
    fn two_tokens<B: Block>(
        self,
        rows: &[Levels; 2],
        tokens: &[Int8Group; 2],
        sub_block: usize,
    ) -> Dots;
}

#[inline(always)]
pub fn in_sub_block<B: Block>(column: usize, sub_block: usize) -> bool {
    column / B::SCHEME.sub_block_len() == sub_block
}

/// What dot products with unpacked bytes start from, to take their excess off.
#[inline(always)]
pub fn correction<B: Block>(token: &Int8Group, sub_block: usize) -> i32 {
    code_sum::<B>(token, sub_block).wrapping_mul(-i32::from(excess::<B>()))
}

#[inline(always)]
pub fn code_sum<B: Block>(token: &Int8Group, sub_block: usize) -> i32 {
    match (B::SCHEME.scales, sub_block) {
        (Scales::Per16, 0) => token.first_correction,
        (Scales::Per16, _) => token.correction.wrapping_sub(token.first_correction),
        _ => token.correction,
    }
}

#[inline(always)]
fn biased(start: i32) -> [int32x4_t; 4] {
    [cast([BIAS.to_bits().wrapping_add_signed(start); ROWS]); 4]
}

#[inline(always)]
fn unbiased(sums: [int32x4_t; 4]) -> Dots {
    // SAFETY: every 64-bit ARM CPU has NEON.
    sums.map(|sum| unsafe { vsubq_f32(cast(sum), vdupq_n_f32(BIAS)) })
}

/// The four-way dot product, for Cortex-A55, A76 and later.
#[derive(Clone, Copy)]
pub struct Dotprod(());

impl Dotprod {
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    pub fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn add_step(
        self,
        sum: int32x4_t,
        rows: int8x16_t,
        token: &Int8Group,
        step: usize,
    ) -> int32x4_t {
        let fours = cast::<_, [int8x16_t; 2]>(token.codes)[step / 4];
        // SAFETY: `self` proves the feature.
        unsafe {
            match step % 4 {
                0 => sdot::<0>(sum, rows, fours),
                1 => sdot::<1>(sum, rows, fours),
                2 => sdot::<2>(sum, rows, fours),
                _ => sdot::<3>(sum, rows, fours),
            }
        }
    }
}

impl DotProduct for Dotprod {
    #[inline(always)]
    fn one_token<B: Block>(self, codes: &[u8], token: &Int8Group, sub_block: usize) -> Dots {
        let mut dots = biased(correction::<B>(token, sub_block));
        unrolled!(pair in [0, 1, 2, 3] {
            if in_sub_block::<B>(8 * pair, sub_block) {
                let steps = unpack::<B, 4>(codes, pair);
                unrolled!(odd in [1, 0] {
                    for (sum, rows) in dots.iter_mut().zip(steps[odd]) {
                        *sum = self.add_step(*sum, rows, token, 2 * pair + odd);
                    }
                });
            }
        });
        unbiased(dots)
    }

    #[inline(always)]
    fn arrange(steps: [int8x16_t; 4]) -> [int8x16_t; 4] {
        steps
    }

    #[inline(always)]
    fn two_tokens<B: Block>(
        self,
        rows: &[Levels; 2],
        tokens: &[Int8Group; 2],
        sub_block: usize,
    ) -> Dots {
        let mut dots = biased(0);
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            if in_sub_block::<B>(4 * step, sub_block) {
                for (at, sum) in dots.iter_mut().enumerate() {
                    let weights = rows[step / 4][at % 2][step % 4];
                    *sum = self.add_step(*sum, weights, &tokens[at / 2], step);
                }
            }
        });
        unbiased(dots)
    }
}

/// The product of two 2 × 8 matrices, for Cortex-A710, Apple M2 and later.
#[derive(Clone, Copy)]
pub struct I8mm(Dotprod);

impl I8mm {
    #[inline]
    #[target_feature(enable = "neon,dotprod,i8mm")]
    pub fn new() -> Self {
        Self(Dotprod::new())
    }
}

impl DotProduct for I8mm {
    /// The matrix instruction takes two tokens, so one is left to the dot product.
    #[inline(always)]
    fn one_token<B: Block>(self, codes: &[u8], token: &Int8Group, sub_block: usize) -> Dots {
        self.0.one_token::<B>(codes, token, sub_block)
    }

    /// For each eight columns, the first two rows and the last two.
    #[inline(always)]
    fn arrange(steps: [int8x16_t; 4]) -> [int8x16_t; 4] {
        let [a, b, c, d]: [int32x4_t; 4] = cast(steps);
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe { cast([vzip1q_s32(a, b), vzip2q_s32(a, b), vzip1q_s32(c, d), vzip2q_s32(c, d)]) }
    }

    #[inline(always)]
    fn two_tokens<B: Block>(
        self,
        rows: &[Levels; 2],
        tokens: &[Int8Group; 2],
        sub_block: usize,
    ) -> Dots {
        let codes: [[[i8; 8]; 4]; 2] = [cast(tokens[0].codes), cast(tokens[1].codes)];
        // Each has both tokens' dot products with two rows.
        let mut squares = biased(0);
        // SAFETY: `self` proves the feature.
        unsafe {
            unrolled!(eight in [0, 1, 2, 3] {
                if in_sub_block::<B>(8 * eight, sub_block) {
                    let both = cast([codes[0][eight], codes[1][eight]]);
                    for (at, square) in squares.iter_mut().enumerate() {
                        let weights = rows[eight / 2][at / 2][eight % 2 * 2 + at % 2];
                        *square = smmla(*square, both, weights);
                    }
                }
            });
            let [a, b, c, d]: [int64x2_t; 4] = cast(squares);
            // Taken first, so that the first token's halves can overwrite the squares.
            let [last_low, last_high] = [pin(vzip2q_s64(a, b)), pin(vzip2q_s64(c, d))];
            unbiased(cast([vzip1q_s64(a, b), vzip1q_s64(c, d), last_low, last_high]))
        }
    }
}

// The intrinsics for these two instructions are not stable. `sdot` is not `pure`, so that it stays
// between the steps of unpacking.

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: u8>(mut sum: int32x4_t, rows: int8x16_t, fours: int8x16_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum, in(vreg) rows, in(vreg) fours, const LANE,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sum: int32x4_t, left: int8x16_t, right: int8x16_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) left, in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Nothing but one instruction, which does `each` multiply-adds. Returns how many were done.
#[inline(always)]
fn spin<V: Zeroable + Copy>(rounds: usize, each: usize, step: impl Fn(V) -> V) -> usize {
    let mut totals = black_box([V::zeroed(); 16]);
    for _ in 0..rounds {
        totals.iter_mut().for_each(|total| *total = step(*total));
    }
    rounds * each * black_box(totals).len()
}

#[target_feature(enable = "neon")]
pub fn spin_plain(rounds: usize) -> usize {
    // A constant product would be computed once, outside the loop.
    spin(rounds, 8, |total: int16x8_t| vmlal_high_s8(total, cast(total), vdupq_n_s8(3)))
}

#[target_feature(enable = "neon,dotprod")]
pub fn spin_dotprod(rounds: usize) -> usize {
    spin(rounds, 16, |total| sdot::<0>(total, vdupq_n_s8(1), vdupq_n_s8(1)))
}

#[target_feature(enable = "neon,i8mm")]
pub fn spin_i8mm(rounds: usize) -> usize {
    spin(rounds, 32, |total| smmla(total, vdupq_n_s8(1), vdupq_n_s8(1)))
}
