//! Four rows of a panel's group, unpacked into registers.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::vector::widen_halves;
use crate::blocks::{Block, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::Group;
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::{PANEL_ROWS, Plane, SCALES_BYTES, STEPS};

pub const ROWS: usize = 4;

/// Fields that a format lacks are never computed.
#[derive(Clone, Copy, Zeroable)]
pub struct Weights {
    /// Codes of two planes have lost their zero point; the others still have it.
    pub steps: [int8x16_t; STEPS],
    /// For each run.
    scales: [float32x4_t; 2],
    min: float32x4_t,
}

impl Weights {
    #[inline(always)]
    pub fn load<B: Block>(Group { header, runs, codes }: Group<'_>, first_row: usize) -> Self {
        let mut weights = Self::zeroed();
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            weights.steps[step] = unpack_step::<B>(&codes[4 * first_row..], step);
        });
        let scale = halves(&header[2 * first_row..]);
        match B::SCHEME.scales {
            Scales::Flat => weights.scales[0] = scale,
            Scales::Per32WithMin => {
                let min_scale = halves(&header[SCALES_BYTES + 2 * first_row..]);
                weights.scales[0] = times_bytes(scale, &runs[first_row..]);
                weights.min = times_bytes(min_scale, &runs[PANEL_ROWS + first_row..]);
            }
            Scales::Per16 => {
                weights.scales[0] = times_bytes(scale, &runs[first_row..]);
                weights.scales[1] = times_bytes(scale, &runs[PANEL_ROWS + first_row..]);
            }
        }
        weights
    }

    /// Adds one run's integer products to `sum`.
    #[inline(always)]
    pub fn add_run<B: Block>(
        &self,
        sum: &mut float32x4_t,
        run: usize,
        products: int32x4_t,
        input: &Int8Group,
    ) {
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe {
            let scale = vmulq_n_f32(self.scales[run], input.scale);
            *sum = vfmaq_f32(*sum, vcvtq_f32_s32(products), scale);
            if B::SCHEME.scales == Scales::Per32WithMin {
                *sum = vfmsq_n_f32(*sum, self.min, input.sum);
            }
        }
    }
}

/// What a run's products start from, to take off a zero point that the codes still have.
#[inline(always)]
pub fn correction<B: Block>(input: &Int8Group, run: usize) -> int32x4_t {
    let codes = match (B::SCHEME.scales, run) {
        _ if const { B::SCHEME.planes().1.is_some() } => 0,
        (Scales::Per16, 0) => input.first_correction,
        (Scales::Per16, _) => input.correction.wrapping_sub(input.first_correction),
        _ => input.correction,
    };
    cast([codes.wrapping_mul(-i32::from(B::SCHEME.zero)); ROWS])
}

#[inline(always)]
fn unpack_step<B: Block>(codes: &[u8], step: usize) -> int8x16_t {
    let (low, high) = const { B::SCHEME.planes() };
    let (packed, shift) = plane_bytes(codes, low, step);
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        let Some(high) = high else {
            let moved = vshlq_u8(packed, vdupq_n_s8(-shift));
            return cast(vandq_u8(moved, vdupq_n_u8(low.mask())));
        };
        debug_assert!(low.width == 4 && B::SCHEME.zero == 1 << (B::SCHEME.bits - 1));
        // With its top bit flipped and sign-extended, a code has lost its zero point.
        let (high_bytes, high_shift) = plane_bytes(codes, high, step);
        let top = if high.width == 1 {
            spread_bit(vmvnq_u8(high_bytes), vdupq_n_u8(1 << high_shift))
        } else {
            let flipped = cast(veorq_u8(high_bytes, vdupq_n_u8(0b1010_1010)));
            cast(vshrq_n_s8::<2>(vshlq_s8(flipped, vdupq_n_s8(6 - high_shift))))
        };
        cast(match shift {
            0 if high.width == 1 => vsliq_n_u8::<4>(packed, top),
            0 => vbslq_u8(vdupq_n_u8(0x0f), packed, top),
            _ => vsriq_n_u8::<4>(top, packed),
        })
    }
}

/// All ones in each byte that has the bit. The compiler makes two instructions of the intrinsic.
#[inline(always)]
fn spread_bit(bytes: uint8x16_t, bit: uint8x16_t) -> uint8x16_t {
    let spread;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "cmtst {:v}.16b, {:v}.16b, {:v}.16b", lateout(vreg) spread, in(vreg) bytes, in(vreg) bit,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    spread
}

#[inline(always)]
fn plane_bytes(codes: &[u8], plane: Plane, step: usize) -> (uint8x16_t, i8) {
    let (offset, shift) = plane.place(step);
    (pod_read_unaligned(&codes[offset..][..4 * ROWS]), shift as i8)
}

#[inline(always)]
fn halves(bytes: &[u8]) -> float32x4_t {
    widen_halves(pod_read_unaligned(&bytes[..2 * ROWS]))
}

#[inline(always)]
fn times_bytes(scales: float32x4_t, bytes: &[u8]) -> float32x4_t {
    let four = cast([pod_read_unaligned::<u32>(&bytes[..ROWS]); 2]);
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe { vmulq_f32(scales, vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(four))))) }
}
