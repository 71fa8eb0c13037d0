//! Unpacks a group's codes into bytes. A vector holds one step of four rows.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::order::in_order;
use crate::format::blocks::{Block, CODEBOOK};
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::Plane;

/// In one vector.
pub const ROWS: usize = 4;

/// Sixteen columns of eight rows: four steps for each of two vectors.
pub type Levels = [[int8x16_t; 4]; 2];

/// How far a byte from [`unpack`] is above the weight's level. A single high bit is unpacked as a
/// sign, which takes half of the codes' range off.
pub const fn excess<B: Block>() -> i8 {
    match B::SCHEME.planes().1 {
        Some(Plane { width: 1, low_bit }) => B::SCHEME.zero - (1 << low_bit),
        _ => B::SCHEME.zero,
    }
}

/// Steps `2 * pair` and `2 * pair + 1`, for the rows at which `codes` starts. The odd step is ready
/// first, so that the even one can overwrite the bytes that they share.
#[inline(always)]
pub fn unpack<B: Block, const VECTORS: usize>(
    codes: &[u8],
    pair: usize,
) -> [[int8x16_t; VECTORS]; 2] {
    let (low, high) = const { B::SCHEME.planes() };
    let mut steps = [[uint8x16_t::zeroed(); VECTORS]; 2];
    let mut tops = steps;
    unrolled!(odd in [1, 0] {
        steps[odd] = plane_bytes(codes, low, 2 * pair + odd);
    });
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        unrolled!(odd in [1, 0] {
            if let Some(high) = high {
                tops[odd] = top_bits(codes, high, 2 * pair + odd);
            }
            // Bits in the middle of a byte go to its bottom.
            let shift = low.place(2 * pair + odd).1;
            if shift > 0 && shift + low.width < 8 {
                steps[odd] = in_order(|at| vshlq_u8(steps[odd][at], vdupq_n_s8(-(shift as i8))));
            }
        });
        unrolled!(odd in [1, 0] {
            let (packed, tops, mask) = (steps[odd], tops[odd], vdupq_n_u8(low.mask()));
            steps[odd] = match (high, low.width, low.place(2 * pair + odd).1) {
                (None, 8, _) => packed,
                (None, 4, 4) => in_order(|at| vshrq_n_u8::<4>(packed[at])),
                (None, 2, 6) => in_order(|at| vshrq_n_u8::<6>(packed[at])),
                (None, ..) => in_order(|at| vandq_u8(packed[at], mask)),
                (_, 4, 4) => in_order(|at| vsriq_n_u8::<4>(tops[at], packed[at])),
                (_, 4, _) => in_order(|at| vsliq_n_u8::<4>(packed[at], tops[at])),
                (_, _, 6) => in_order(|at| vsriq_n_u8::<6>(tops[at], packed[at])),
                // The next pair needs these bytes too.
                (_, _, 0) => in_order(|at| vbslq_u8(mask, packed[at], tops[at])),
                _ => in_order(|at| vsliq_n_u8::<2>(packed[at], tops[at])),
            };
        });
        if B::SCHEME.has_codebook {
            unrolled!(odd in [1, 0] {
                steps[odd] = in_order(|at| vqtbl1q_u8(cast(CODEBOOK), steps[odd][at]));
            });
        }
    }
    cast(steps)
}

/// The first or the last sixteen columns. Taking the excess off here, once, saves correcting every
/// token's dot products.
#[inline(always)]
pub fn levels<B: Block>(codes: &[u8], sixteen: usize) -> Levels {
    let mut levels = Levels::zeroed();
    unrolled!(pair in [0, 1] {
        let steps = unpack::<B, 2>(codes, 2 * sixteen + pair);
        for (odd, step) in steps.iter().enumerate() {
            for (levels, bytes) in levels.iter_mut().zip(step) {
                // SAFETY: every 64-bit ARM CPU has NEON.
                levels[2 * pair + odd] = unsafe { vsubq_s8(*bytes, vdupq_n_s8(excess::<B>())) };
            }
        }
    });
    levels
}

/// A step's bits of the high plane, where the instruction that joins them to the low bits takes
/// them from.
#[inline(always)]
fn top_bits<const VECTORS: usize>(codes: &[u8], high: Plane, step: usize) -> [uint8x16_t; VECTORS] {
    let bytes = plane_bytes::<VECTORS>(codes, high, step);
    let shift = high.place(step).1 as i8;
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        if high.width == 1 {
            return in_order(|at| spread_bit(vmvnq_u8(bytes[at]), vdupq_n_u8(1 << shift)));
        }
        let every_other = vdupq_n_u8(0b0011_0011 << (shift & 2));
        let up = vdupq_n_s8(if step.is_multiple_of(2) { 0 } else { 4 } - shift);
        in_order(|at| vshlq_u8(shared_and(bytes[at], every_other), up))
    }
}

/// All ones in each byte that has the bit. The compiler makes two instructions of the intrinsic.
#[inline(always)]
fn spread_bit(bytes: uint8x16_t, bit: uint8x16_t) -> uint8x16_t {
    let spread;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "cmtst {:v}.16b, {:v}.16b, {:v}.16b", lateout(vreg) spread, in(vreg) bytes, in(vreg) bit,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    spread
}

/// One `and` for two steps. Given the intrinsic, the compiler masks each after its own shift.
#[inline(always)]
fn shared_and(bytes: uint8x16_t, mask: uint8x16_t) -> uint8x16_t {
    let masked;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "and {:v}.16b, {:v}.16b, {:v}.16b", lateout(vreg) masked, in(vreg) bytes, in(vreg) mask,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    masked
}

#[inline(always)]
fn plane_bytes<const VECTORS: usize>(
    codes: &[u8],
    plane: Plane,
    step: usize,
) -> [uint8x16_t; VECTORS] {
    pod_read_unaligned(&codes[plane.place(step).0..][..4 * ROWS * VECTORS])
}
