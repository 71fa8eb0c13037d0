//! Vectors of four floats.

use std::arch::aarch64::*;

use bytemuck::cast;
use half::{bf16, f16};

use crate::kernels::lanes::{Lanes, intrinsics};

/// Every 64-bit ARM CPU has NEON, so this proves nothing.
#[derive(Clone, Copy)]
pub struct Quad;

impl Lanes for Quad {
    type Vector = float32x4_t;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> float32x4_t {
        // SAFETY: the caller's contract.
        widen_halves(unsafe { from.cast::<uint16x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const bf16) -> float32x4_t {
        // SAFETY: the caller's contract.
        unsafe { cast(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned())) }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vminq_f32(a, b) }
        fn low_bits_to_exponent(bits: float32x4_t) -> float32x4_t { cast(vshlq_n_u32::<23>(cast(bits))) }
        fn largest(vector: float32x4_t) -> f32 { vmaxvq_f32(vector) }

        fn zero_below(value: float32x4_t, test: float32x4_t, limit: f32) -> float32x4_t {
            cast(vbicq_u32(cast(value), vcltq_f32(test, vdupq_n_f32(limit))))
        }

        fn sum_each(vectors: [float32x4_t; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            cast(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
    }
}

/// Conversion from f16 is part of plain NEON, unlike arithmetic on it.
#[inline(always)]
pub(super) fn widen_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}
