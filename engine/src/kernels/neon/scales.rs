//! The float half of the integer kernels: scales a sub-block's dot products and adds them up.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::dot::{Dots, code_sum};
use super::order::{in_order, pin};
use super::vector::widen_halves;
use super::weights::ROWS;
use crate::format::blocks::{Block, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::Group;
use crate::kernels::panel::{PANEL_ROWS, SCALES_BYTES};

/// One sub-block's factors for some rows. Those that a format lacks are never computed.
#[derive(Clone, Copy, Zeroable)]
pub struct RowScales<const VECTORS: usize> {
    scales: [float32x4_t; VECTORS],
    mins: [float32x4_t; VECTORS],
}

impl<const VECTORS: usize> RowScales<VECTORS> {
    #[inline(always)]
    pub fn load<B: Block>(group: Group<'_>, first_row: usize, sub_block: usize) -> Self {
        let Group { header, sub_scales, .. } = group;
        let mut scales = halves(&header[2 * first_row..]);
        let mut mins = scales;
        if B::SCHEME.has_min {
            mins = halves(&header[SCALES_BYTES + 2 * first_row..]);
        }
        if B::SCHEME.scales != Scales::Flat {
            let bytes = |at| pod_read_unaligned(&sub_scales[at * PANEL_ROWS..][..PANEL_ROWS]);
            let own: uint8x16_t = bytes(sub_block);
            // SAFETY: every 64-bit ARM CPU has NEON.
            let (for_scales, for_mins) = unsafe {
                match (B::SCHEME.has_min, B::SCHEME.scales) {
                    (false, _) => (own, own),
                    (true, Scales::Per16) => (vandq_u8(own, vdupq_n_u8(15)), vshrq_n_u8::<4>(own)),
                    (true, _) => (own, bytes(1)),
                }
            };
            scales = times_bytes(scales, cast(for_scales), first_row);
            if B::SCHEME.has_min {
                mins = times_bytes(mins, cast(for_mins), first_row);
            }
        }
        if B::SCHEME.has_min {
            // Or each would be made just before its use.
            mins = mins.map(pin);
        }
        Self { scales, mins }
    }

    /// The sums, which are laid out as the dot products are, with those added.
    #[inline(always)]
    pub fn add<B: Block>(
        &self,
        dots: Dots,
        tokens: &[Int8Group],
        sub_block: usize,
        sums: [float32x4_t; 4],
    ) -> [float32x4_t; 4] {
        let mut input_sums = [0.0; 2];
        for (sum, token) in input_sums.iter_mut().zip(tokens) {
            *sum = match B::SCHEME.scales {
                Scales::Per16 => code_sum::<B>(token, sub_block) as f32 * token.scale,
                _ => token.sum,
            };
        }
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe {
            let scales: [_; 4] =
                in_order(|at| vmulq_n_f32(self.scales[at % VECTORS], tokens[at / VECTORS].scale));
            let dots = dots.map(pin);
            let sums = in_order(|at| vfmaq_f32(sums[at], dots[at], scales[at]));
            if !B::SCHEME.has_min {
                return sums;
            }
            in_order(|at| vfmsq_n_f32(sums[at], self.mins[at % VECTORS], input_sums[at / VECTORS]))
        }
    }
}

#[inline(always)]
fn halves<const VECTORS: usize>(bytes: &[u8]) -> [float32x4_t; VECTORS] {
    pod_read_unaligned::<[uint16x4_t; VECTORS]>(&bytes[..2 * ROWS * VECTORS]).map(widen_halves)
}

/// There is a byte for each row of the panel.
#[inline(always)]
fn times_bytes<const VECTORS: usize>(
    scales: [float32x4_t; VECTORS],
    bytes: int8x16_t,
    first_row: usize,
) -> [float32x4_t; VECTORS] {
    // SAFETY: every 64-bit ARM CPU has NEON.
    unsafe {
        let shorts: [int16x4_t; 4] = cast([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]);
        let words: [_; VECTORS] = in_order(|at| vmovl_s16(shorts[first_row / ROWS + at]));
        let floats: [_; VECTORS] = in_order(|at| vcvtq_f32_s32(words[at]));
        in_order(|at| vmulq_f32(scales[at], floats[at]))
    }
}
