//! Four rows of a panel's group, unpacked into registers.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::vector::widen_halves;
use crate::format::blocks::{Block, CODEBOOK, Scales};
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
    /// For each sub-block.
    scales: [float32x4_t; 2],
    mins: [float32x4_t; 2],
}

impl Weights {
    #[inline(always)]
    pub fn load<B: Block>(
        Group { header, sub_scales, codes }: Group<'_>,
        first_row: usize,
    ) -> Self {
        let mut weights = Self::zeroed();
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            weights.steps[step] = unpack_step::<B>(&codes[4 * first_row..], step);
        });
        let scale = halves(&header[2 * first_row..]);
        let min =
            if B::SCHEME.has_min { halves(&header[SCALES_BYTES + 2 * first_row..]) } else { scale };
        match B::SCHEME.scales {
            Scales::Flat => (weights.scales[0], weights.mins[0]) = (scale, min),
            Scales::Per32 => {
                weights.scales[0] = times_bytes(scale, four_bytes(sub_scales, first_row));
                if B::SCHEME.has_min {
                    weights.mins[0] =
                        times_bytes(min, four_bytes(sub_scales, PANEL_ROWS + first_row));
                }
            }
            Scales::Per16 => {
                unrolled!(sub_block in [0, 1] {
                    let mut bytes = four_bytes(sub_scales, sub_block * PANEL_ROWS + first_row);
                    if B::SCHEME.has_min {
                        weights.mins[sub_block] = times_bytes(min, bytes >> 4 & 0x0f0f_0f0f);
                        bytes &= 0x0f0f_0f0f;
                    }
                    weights.scales[sub_block] = times_bytes(scale, bytes);
                });
            }
        }
        weights
    }

    /// Adds one sub-block's integer dot products to `sum`.
    #[inline(always)]
    pub fn add_sub_block<B: Block>(
        &self,
        sum: &mut float32x4_t,
        sub_block: usize,
        dots: int32x4_t,
        input: &Int8Group,
    ) {
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe {
            let scale = vmulq_n_f32(self.scales[sub_block], input.scale);
            *sum = vfmaq_f32(*sum, vcvtq_f32_s32(dots), scale);
            if B::SCHEME.has_min {
                let input_sum = match B::SCHEME.scales {
                    Scales::Per16 => code_sum::<B>(input, sub_block) as f32 * input.scale,
                    _ => input.sum,
                };
                *sum = vfmsq_n_f32(*sum, self.mins[sub_block], input_sum);
            }
        }
    }
}

/// What a sub-block's dot products start from, to take off a zero point that the codes still have.
#[inline(always)]
pub fn correction<B: Block>(input: &Int8Group, sub_block: usize) -> int32x4_t {
    let codes =
        if const { B::SCHEME.planes().1.is_some() } { 0 } else { code_sum::<B>(input, sub_block) };
    cast([codes.wrapping_mul(-i32::from(B::SCHEME.zero)); ROWS])
}

#[inline(always)]
fn code_sum<B: Block>(input: &Int8Group, sub_block: usize) -> i32 {
    match (B::SCHEME.scales, sub_block) {
        (Scales::Per16, 0) => input.first_correction,
        (Scales::Per16, _) => input.correction.wrapping_sub(input.first_correction),
        _ => input.correction,
    }
}

#[inline(always)]
fn unpack_step<B: Block>(codes: &[u8], step: usize) -> int8x16_t {
    let (low, high) = const { B::SCHEME.planes() };
    let (packed, shift) = plane_bytes(codes, low, step);
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        let Some(high) = high else {
            let code = vandq_u8(vshlq_u8(packed, vdupq_n_s8(-shift)), vdupq_n_u8(low.mask()));
            return if B::SCHEME.has_codebook {
                vqtbl1q_s8(cast(CODEBOOK), code)
            } else {
                cast(code)
            };
        };
        // With its top bit flipped and sign-extended, a code has lost its zero point.
        let (high_bytes, high_shift) = plane_bytes(codes, high, step);
        let top = if B::SCHEME.has_min {
            vandq_u8(vshlq_u8(high_bytes, vdupq_n_s8(4 - high_shift)), vdupq_n_u8(0x10))
        } else if high.width == 1 {
            spread_bit(vmvnq_u8(high_bytes), vdupq_n_u8(1 << high_shift))
        } else {
            let flipped = cast(veorq_u8(high_bytes, vdupq_n_u8(0b1010_1010)));
            cast(vshrq_n_s8::<2>(vshlq_s8(flipped, vdupq_n_s8(6 - high_shift))))
        };
        cast(match shift {
            _ if low.width == 2 => {
                vbslq_u8(vdupq_n_u8(3), vshlq_u8(packed, vdupq_n_s8(-shift)), top)
            }
            0 if high.width == 1 && !B::SCHEME.has_min => vsliq_n_u8::<4>(packed, top),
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
fn four_bytes(bytes: &[u8], at: usize) -> u32 {
    pod_read_unaligned(&bytes[at..][..ROWS])
}

#[inline(always)]
fn times_bytes(scales: float32x4_t, bytes: u32) -> float32x4_t {
    let four = cast([bytes; 2]);
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe { vmulq_f32(scales, vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(four))))) }
}
