//! Three ways to multiply int8 values. Each type proves that the CPU has its instruction.

use std::arch::aarch64::*;
use std::arch::asm;
use std::hint::black_box;

use bytemuck::{Zeroable, cast};

use super::weights::{Weights, correction};
use crate::format::blocks::Block;
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::STEPS;

/// The integer dot products of eight rows with one token, over one sub-block of a group.
pub trait DotProduct: Copy {
    fn dot<B: Block>(
        self,
        rows: &[Weights; 2],
        input: &Int8Group,
        sub_block: usize,
    ) -> [int32x4_t; 2];
}

#[inline(always)]
fn in_sub_block<B: Block>(step: usize, sub_block: usize) -> bool {
    4 * step / B::SCHEME.sub_block_len() == sub_block
}

/// Widening multiplies into 16-bit lanes, for Cortex-A53 and A72.
///
/// A lane holds its share of a whole sub-block of short codes, and for most formats so do two lanes
/// added. It holds only two products of 8-bit levels.
#[derive(Clone, Copy)]
pub struct Plain;

impl DotProduct for Plain {
    #[inline(always)]
    fn dot<B: Block>(
        self,
        rows: &[Weights; 2],
        input: &Int8Group,
        sub_block: usize,
    ) -> [int32x4_t; 2] {
        let (mut narrow, mut wide) = ([[int16x8_t::zeroed(); 2]; 2], [[int32x4_t::zeroed(); 2]; 2]);
        let narrow_steps = if B::SCHEME.fills_a_byte() { 2 } else { B::SCHEME.sub_block_len() / 4 };
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe {
            unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                if in_sub_block::<B>(step, sub_block) {
                    let four: int8x16_t = cast([input.codes.as_chunks::<4>().0[step]; 4]);
                    unrolled!(vector in [0, 1] {
                        let is_first = step.is_multiple_of(narrow_steps);
                        let so_far = (!is_first).then_some(narrow[vector]);
                        narrow[vector] = widening_mul_add(so_far, rows[vector].steps[step], four);
                        if B::SCHEME.fills_a_byte() && !is_first {
                            let ([low, high], [wide_low, wide_high]) = (narrow[vector], wide[vector]);
                            wide[vector] = [vpadalq_s16(wide_low, low), vpadalq_s16(wide_high, high)];
                        }
                    });
                }
            });
            let mut dots = [correction::<B>(input, sub_block); 2];
            unrolled!(vector in [0, 1] {
                let [low, high] = narrow[vector];
                dots[vector] = if B::SCHEME.fills_a_byte() {
                    vpaddq_s32(wide[vector][0], wide[vector][1])
                } else if B::SCHEME.has_short_sums() {
                    vpadalq_s16(dots[vector], vpaddq_s16(low, high))
                } else {
                    vaddq_s32(dots[vector], vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
                };
            });
            dots
        }
    }
}

/// Adds the products of both halves to the sums so far. Given the intrinsics, the compiler moves
/// each upper half into a register of its own, and runs out of them.
#[inline(always)]
fn widening_mul_add(so_far: Option<[int16x8_t; 2]>, a: int8x16_t, b: int8x16_t) -> [int16x8_t; 2] {
    let (low, high);
    // SAFETY: the instructions touch only these registers.
    unsafe {
        match so_far {
            None => asm!(
                "smull {0:v}.8h, {2:v}.8b, {3:v}.8b", "smull2 {1:v}.8h, {2:v}.16b, {3:v}.16b",
                out(vreg) low, lateout(vreg) high, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            ),
            Some([first, last]) => asm!(
                "smlal {0:v}.8h, {2:v}.8b, {3:v}.8b", "smlal2 {1:v}.8h, {2:v}.16b, {3:v}.16b",
                inout(vreg) first => low, inout(vreg) last => high, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            ),
        }
    }
    [low, high]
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
}

impl DotProduct for Dotprod {
    #[inline(always)]
    fn dot<B: Block>(
        self,
        rows: &[Weights; 2],
        input: &Int8Group,
        sub_block: usize,
    ) -> [int32x4_t; 2] {
        let codes: [int8x16_t; 2] = cast(input.codes);
        let mut dots = [correction::<B>(input, sub_block); 2];
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            if in_sub_block::<B>(step, sub_block) {
                unrolled!(vector in [0, 1] {
                    let (sum, weights) = (dots[vector], rows[vector].steps[step]);
                    // SAFETY: `self` proves the feature.
                    dots[vector] = unsafe {
                        match step % 4 {
                            0 => sdot::<0>(sum, weights, codes[step / 4]),
                            1 => sdot::<1>(sum, weights, codes[step / 4]),
                            2 => sdot::<2>(sum, weights, codes[step / 4]),
                            _ => sdot::<3>(sum, weights, codes[step / 4]),
                        }
                    };
                });
            }
        });
        dots
    }
}

/// The product of two 2 × 8 matrices, for Cortex-A710, Apple M2 and later.
#[derive(Clone, Copy)]
pub struct I8mm(pub Dotprod);

/// For each eight columns, the first two rows and the last two.
pub type PairedRows = [[int8x16_t; 2]; STEPS / 2];

impl I8mm {
    #[inline]
    #[target_feature(enable = "neon,dotprod,i8mm")]
    pub fn new() -> Self {
        Self(Dotprod::new())
    }

    #[inline(always)]
    pub fn pair_rows(rows: &Weights) -> PairedRows {
        let mut paired = PairedRows::zeroed();
        unrolled!(eight in [0, 1, 2, 3] {
            let (first, last) = (cast(rows.steps[2 * eight]), cast(rows.steps[2 * eight + 1]));
            // SAFETY: every 64-bit ARM CPU has NEON.
            paired[eight] = unsafe { cast([vzip1q_s32(first, last), vzip2q_s32(first, last)]) };
        });
        paired
    }

    /// Each token's dot products with four rows over one sub-block, added to its start.
    #[inline(always)]
    pub fn dot_pair<B: Block>(
        self,
        rows: &PairedRows,
        tokens: [&Int8Group; 2],
        sub_block: usize,
        starts: [int32x4_t; 2],
    ) -> [int32x4_t; 2] {
        let codes: [[[i8; 8]; 4]; 2] = [cast(tokens[0].codes), cast(tokens[1].codes)];
        // SAFETY: `self` proves the feature.
        unsafe {
            let mut squares = [cast(vzip1q_s64(cast(starts[0]), cast(starts[1]))); 2];
            unrolled!(eight in [0, 1, 2, 3] {
                if in_sub_block::<B>(2 * eight, sub_block) {
                    let both = cast([codes[0][eight], codes[1][eight]]);
                    squares[0] = smmla(squares[0], both, rows[eight][0]);
                    squares[1] = smmla(squares[1], both, rows[eight][1]);
                }
            });
            let (first, last) = (cast(squares[0]), cast(squares[1]));
            cast([vzip1q_s64(first, last), vzip2q_s64(first, last)])
        }
    }
}

// The intrinsics for these two instructions are not stable.

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: u8>(mut sum: int32x4_t, rows: int8x16_t, fours: int8x16_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum, in(vreg) rows, in(vreg) fours, const LANE,
            options(pure, nomem, nostack, preserves_flags),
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
