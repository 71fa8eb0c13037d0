//! Int8 dot products by widening multiplies into 16-bit lanes, for Cortex-A53 and A72.
//!
//! A vector of 16-bit sums serves two rows, with four lanes for each. A lane holds its share of a
//! whole sub-block of short codes, and for most formats so do two lanes added. It holds only two
//! products of 8-bit levels.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Zeroable, cast};

use super::dot::{DotProduct, Dots, correction, in_sub_block};
use super::order::{in_order, pin};
use super::weights::{Levels, ROWS, unpack};
use crate::format::blocks::Block;
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::unrolled;

#[derive(Clone, Copy)]
pub struct Plain;

impl DotProduct for Plain {
    const FEWEST_PAIRED: usize = 4;

    #[inline(always)]
    fn one_token<B: Block>(self, codes: &[u8], token: &Int8Group, sub_block: usize) -> Dots {
        let (mut narrow, mut wide) = ([int16x8_t::zeroed(); 8], [int32x4_t::zeroed(); 8]);
        unrolled!(pair in [0, 1, 2, 3] {
            if in_sub_block::<B>(8 * pair, sub_block) {
                let fours = repeated_steps(token, pair);
                let steps = unpack::<B, 4>(codes, pair);
                let starts = B::SCHEME.fills_a_byte()
                    || (8 * pair).is_multiple_of(B::SCHEME.sub_block_len());
                unrolled!(odd in [1, 0] {
                    for (at, sum) in narrow.iter_mut().enumerate() {
                        let so_far = (!starts || odd == 0).then_some(*sum);
                        *sum = mul_add(so_far, steps[odd][at / 2], fours[odd], at % 2);
                    }
                });
                if B::SCHEME.fills_a_byte() {
                    wide = widen(wide, &narrow);
                }
            }
        });
        let dots = match B::SCHEME.fills_a_byte() {
            true => fold_wide(wide),
            // Up to five bits are at most 16 in magnitude when unpacked.
            false => fold_narrow(narrow, B::SCHEME.bits <= 5),
        };
        let correction = cast([correction::<B>(token, sub_block); ROWS]);
        // SAFETY: every 64-bit ARM CPU has NEON.
        to_floats(dots.map(|dots| unsafe { vaddq_s32(dots, correction) }))
    }

    /// Two rows `u` and `v` become the vectors `[u0 v1 u2 v3]` and `[u1 v0 u3 v2]` of their steps.
    /// These meet the activations in [`both_orders`], so no activation has to be repeated.
    #[inline(always)]
    fn arrange(steps: [int8x16_t; 4]) -> [int8x16_t; 4] {
        let [a, b, c, d]: [int64x2_t; 4] = cast(steps);
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe {
            // Pinned, or the compiler merges the shuffles into slower ones.
            let by_turns = |even: int64x2_t, odd: int64x2_t| {
                let even = cast(pin(even));
                let odd = pin(vrev64q_s32(cast(pin(odd))));
                [vtrn1q_s32(even, odd), vtrn2q_s32(odd, even)]
            };
            cast([
                by_turns(vzip1q_s64(a, c), vzip1q_s64(b, d)),
                by_turns(vzip2q_s64(a, c), vzip2q_s64(b, d)),
            ])
        }
    }

    #[inline(always)]
    fn two_tokens<B: Block>(
        self,
        rows: &[Levels; 2],
        tokens: &[Int8Group; 2],
        sub_block: usize,
    ) -> Dots {
        if B::SCHEME.fills_a_byte() {
            return to_floats(two_tokens_in_turn(rows, tokens));
        }
        let mut narrow = [int16x8_t::zeroed(); 8];
        unrolled!(sixteen in [0, 1] {
            if in_sub_block::<B>(16 * sixteen, sub_block) {
                let inputs = [both_orders(&tokens[0], sixteen), both_orders(&tokens[1], sixteen)];
                let weights = rows[sixteen].as_flattened();
                let starts = (16 * sixteen).is_multiple_of(B::SCHEME.sub_block_len());
                // Where much float work follows, the first token ends early, so that an A72 can
                // start on it while it multiplies for the second.
                let staggered = B::SCHEME.has_min && !starts;
                // A turn is one token, one half of the vectors, and one order of the steps.
                unrolled!(turn in [0, 1, 2, 3, 4, 5, 6, 7] {
                    let turn = if staggered { [0, 1, 2, 3, 4, 6, 5, 7][turn] } else { turn };
                    let (order, half, token) = (turn / 4, turn / 2 % 2, turn % 2);
                    for (at, sum) in narrow[4 * token..][..4].iter_mut().enumerate() {
                        let so_far = (!starts || turn > 1).then_some(*sum);
                        *sum = mul_add(so_far, weights[2 * at + order], inputs[token][order], half);
                    }
                });
            }
        });
        to_floats(fold_narrow(narrow, B::SCHEME.has_short_sums()))
    }
}

/// `two_tokens` for 8-bit levels. The registers hold the 16-bit and 32-bit sums of only one token.
#[inline(always)]
#[expect(unused_assignments, reason = "nothing follows the last inputs")]
fn two_tokens_in_turn(rows: &[Levels; 2], tokens: &[Int8Group; 2]) -> [int32x4_t; 4] {
    let mut dots = [[int32x4_t::zeroed(); 2]; 2];
    let mut inputs = both_orders(&tokens[0], 0);
    unrolled!(token in [0, 1] {
        let (mut narrow, mut wide) = ([int16x8_t::zeroed(); 8], [int32x4_t::zeroed(); 4]);
        unrolled!(sixteen in [0, 1] {
            let weights = rows[sixteen].as_flattened();
            unrolled!(half in [0, 1] {
                for (at, sum) in narrow.iter_mut().enumerate() {
                    let so_far = (half > 0).then_some(*sum);
                    let order = at / 4;
                    *sum = mul_add(so_far, weights[at % 4 * 2 + order], inputs[order], half);
                }
            });
            // The next inputs are made early, so that they are ready in time.
            if let Some(next) = tokens.get(token + sixteen) {
                inputs = both_orders(next, 1 - sixteen);
                inputs[0] = pin(inputs[0]);
            }
            wide = widen(wide, &narrow[..4]);
            inputs[1] = pin(inputs[1]);
            wide = widen(wide, &narrow[4..]);
        });
        dots[token] = fold_wide(wide);
    });
    cast(dots)
}

/// Adds pairs of 16-bit lanes to the 32-bit ones.
#[inline(always)]
fn widen<const N: usize>(wide: [int32x4_t; N], narrow: &[int16x8_t]) -> [int32x4_t; N] {
    // SAFETY: every 64-bit ARM CPU has NEON.
    in_order(|at| unsafe { vpadalq_s16(wide[at], pin(narrow[at])) })
}

/// Adds each row's four lanes. If `is_short`, two lanes added still fit 16 bits.
#[inline(always)]
fn fold_narrow(narrow: [int16x8_t; 8], is_short: bool) -> [int32x4_t; 4] {
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        if !is_short {
            return fold_wide::<8, 4>(in_order(|at| vpaddlq_s16(narrow[at])));
        }
        let added: [_; 4] = in_order(|at| vpaddq_s16(narrow[2 * at], narrow[2 * at + 1]));
        in_order(|at| vpaddlq_s16(added[at]))
    }
}

/// Adds each row's two lanes.
#[inline(always)]
fn fold_wide<const TWICE: usize, const N: usize>(wide: [int32x4_t; TWICE]) -> [int32x4_t; N] {
    // SAFETY: every 64-bit ARM CPU has NEON.
    in_order(|at| unsafe { vpaddq_s32(wide[2 * at], wide[2 * at + 1]) })
}

#[inline(always)]
fn to_floats(dots: [int32x4_t; 4]) -> Dots {
    // SAFETY: every 64-bit ARM CPU has NEON.
    dots.map(|dots| unsafe { vcvtq_f32_s32(dots) })
}

/// For each step of a pair, its four activations, once for each row of a vector.
#[inline(always)]
fn repeated_steps(token: &Int8Group, pair: usize) -> [int8x16_t; 2] {
    // SAFETY: the slice has the eight bytes, and the codes are aligned as the group's `i32`s are.
    let both = unsafe { vld2q_dup_s32(token.codes[8 * pair..][..8].as_ptr().cast()) };
    cast([both.0, both.1])
}

/// Sixteen activations as they lie, and with neighbouring steps swapped.
#[inline(always)]
fn both_orders(token: &Int8Group, sixteen: usize) -> [int8x16_t; 2] {
    let steps = cast::<_, [int32x4_t; 2]>(token.codes)[sixteen];
    // SAFETY: every 64-bit ARM CPU has NEON.
    cast([steps, unsafe { vrev64q_s32(steps) }])
}

/// Adds the products of the low or the high half to the sums so far. Given the intrinsics, the
/// compiler moves each high half into a register of its own, and runs out of them.
#[inline(always)]
fn mul_add(so_far: Option<int16x8_t>, a: int8x16_t, b: int8x16_t, half: usize) -> int16x8_t {
    let sum;
    macro_rules! multiply {
        ($instruction:literal, $($sum:tt)*) => {
            asm!(
                $instruction, $($sum)*, in(vreg) a, in(vreg) b,
                options(nomem, nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the instructions touch only these registers.
    unsafe {
        match (so_far, half) {
            (None, 0) => multiply!("smull {:v}.8h, {:v}.8b, {:v}.8b", lateout(vreg) sum),
            (None, _) => multiply!("smull2 {:v}.8h, {:v}.16b, {:v}.16b", lateout(vreg) sum),
            (Some(old), 0) => multiply!("smlal {:v}.8h, {:v}.8b, {:v}.8b", inout(vreg) old => sum),
            (Some(old), _) => {
                multiply!("smlal2 {:v}.8h, {:v}.16b, {:v}.16b", inout(vreg) old => sum)
            }
        }
    }
    sum
}
