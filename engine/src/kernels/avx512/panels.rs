//! Quantized weights times int8 activations.
//!
//! A panel is one vector wide. A group's codes are unpacked into eight registers once and used for
//! every token of the tile. The dot product wants unsigned weights, so every format with a zero
//! point is moved to a zero of 128, and each sum starts from the activations' correction.

use std::arch::x86_64::*;
use std::hint::black_box;

use bytemuck::{Zeroable, cast, cast_mut, pod_read_unaligned};

use super::Zmm;
use crate::blocks::{Block, GROUP, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Dots, Group, Sums};
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::{PANEL_ROWS, Plane, SCALES_BYTES, STEP_BYTES, STEPS};

/// Eight independent sums: enough to hide the dot product's latency.
pub(super) const PANELS: usize = 2;
const TOKENS: usize = 4;

// All of this must be inlined, so that a lone token's sums stay in registers, and a function
// cannot both insist on that and enable CPU features. Hence the `unsafe` here and below.
impl Dots for Zmm {
    #[inline(always)]
    fn add_products<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        let ((tiles, rest), (tile_sums, rest_sums)) =
            (input.as_chunks::<TOKENS>(), sums.as_chunks_mut::<TOKENS>());
        let mut weights = [Weights::zeroed(); PANELS];
        // SAFETY: `self` proves the features.
        unsafe {
            for (weights, group) in weights.iter_mut().zip(groups) {
                *weights = Weights::load::<B>(group);
            }
            for (input, sums) in tiles.iter().zip(tile_sums) {
                add_tile::<B, PANELS, TOKENS>(&weights, input, sums);
            }
            for (input, sums) in rest.iter().zip(rest_sums) {
                let (input, sums) = (std::array::from_ref(input), std::array::from_mut(sums));
                add_tile::<B, PANELS, 1>(&weights, input, sums);
            }
        }
    }
}

/// One group of a panel, in registers. Fields that a format lacks are never computed.
#[derive(Clone, Copy, Zeroable)]
struct Weights {
    steps: [__m512i; STEPS],
    /// For each run.
    scales: [__m512; 2],
    min: __m512,
}

impl Weights {
    /// # Safety
    /// The CPU has AVX-512 F and BW.
    #[inline(always)]
    unsafe fn load<B: Block>(Group { header, runs, codes }: Group<'_>) -> Self {
        let mut weights = Self::zeroed();
        // SAFETY: the caller's contract.
        unsafe {
            for (index, step) in weights.steps.iter_mut().enumerate() {
                *step = unpack_step::<B>(codes, index);
            }
            weights.scales[0] = halves(header);
            match B::SCHEME.scales {
                Scales::Flat => {}
                Scales::Per32WithMin => {
                    weights.scales[0] = times_bytes(halves(header), runs);
                    weights.min = times_bytes(halves(&header[SCALES_BYTES..]), &runs[PANEL_ROWS..]);
                }
                Scales::Per16 => {
                    weights.scales[0] = times_bytes(halves(header), runs);
                    weights.scales[1] = times_bytes(halves(header), &runs[PANEL_ROWS..]);
                }
            }
        }
        weights
    }
}

/// # Safety
/// The CPU has AVX-512 F and VNNI.
#[inline(always)]
unsafe fn add_tile<B: Block, const PANELS: usize, const N: usize>(
    weights: &[Weights; PANELS],
    input: &[Int8Group; N],
    sums: &mut [[Sums; PANELS]; N],
) {
    // SAFETY: the caller's contract.
    unsafe {
        add_run::<B, PANELS, N>(weights, input, sums, 0);
        if B::SCHEME.run_len() < GROUP {
            add_run::<B, PANELS, N>(weights, input, sums, 1);
        }
    }
}

/// # Safety
/// The CPU has AVX-512 F and VNNI.
#[inline(always)]
unsafe fn add_run<B: Block, const PANELS: usize, const N: usize>(
    weights: &[Weights; PANELS],
    input: &[Int8Group; N],
    sums: &mut [[Sums; PANELS]; N],
    run: usize,
) {
    let (scheme, runs) = (B::SCHEME, GROUP / B::SCHEME.run_len());
    // SAFETY: the caller's contract.
    unsafe {
        let mut totals = [[_mm512_setzero_si512(); PANELS]; N];
        for (totals, input) in totals.iter_mut().zip(input) {
            let correction = match (runs, run) {
                _ if scheme.zero == 0 && scheme.bits < 8 => 0,
                (1, _) => input.correction,
                (_, 0) => input.first_correction,
                _ => input.correction.wrapping_sub(input.first_correction),
            };
            *totals = [_mm512_set1_epi32(correction); PANELS];
        }
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            if step * runs / STEPS == run {
                for (totals, input) in totals.iter_mut().zip(input) {
                    let four = _mm512_set1_epi32(cast(input.codes.as_chunks::<4>().0[step]));
                    for (total, weights) in totals.iter_mut().zip(weights) {
                        *total = dot_in_order(*total, weights.steps[step], four);
                    }
                }
            }
        });
        for ((sums, totals), input) in sums.iter_mut().zip(totals).zip(input) {
            for ((sum, total), weights) in sums.iter_mut().zip(totals).zip(weights) {
                let sum: &mut __m512 = cast_mut(sum);
                let scale = _mm512_mul_ps(weights.scales[run], _mm512_set1_ps(input.scale));
                *sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(total), scale, *sum);
                if scheme.scales == Scales::Per32WithMin {
                    *sum = _mm512_fnmadd_ps(weights.min, _mm512_set1_ps(input.sum), *sum);
                }
            }
        }
    }
}

/// # Safety
/// The CPU has AVX-512 F and BW.
#[inline(always)]
unsafe fn unpack_step<B: Block>(codes: &[u8], step: usize) -> __m512i {
    // SAFETY: the caller's contract.
    unsafe {
        let code = match const { B::SCHEME.planes() } {
            (only, None) => plane_bits(codes, only, step),
            (low, Some(high)) => {
                _mm512_or_si512(plane_bits(codes, low, step), plane_bits(codes, high, step))
            }
        };
        match B::SCHEME.zero {
            0 if B::SCHEME.bits < 8 => code,
            zero => _mm512_add_epi8(code, _mm512_set1_epi8(i8::MIN.wrapping_sub(zero))),
        }
    }
}

/// # Safety
/// The CPU has AVX-512 F and BW.
#[inline(always)]
unsafe fn plane_bits(codes: &[u8], plane: Plane, step: usize) -> __m512i {
    let (offset, shift) = plane.place(step);
    let packed: __m512i = pod_read_unaligned(&codes[offset..][..STEP_BYTES]);
    // SAFETY: the caller's contract.
    unsafe {
        let distance = _mm512_set1_epi32(plane.low_bit.wrapping_sub(shift) as i32);
        let mask = _mm512_set1_epi8((plane.mask() << plane.low_bit) as i8);
        _mm512_and_si512(_mm512_rolv_epi32(packed, distance), mask)
    }
}

/// Given the intrinsic, the compiler reorders a tile's chains until they spill.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
fn dot_in_order(mut total: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpbusd {}, {}, {}", inout(zmm_reg) total, in(zmm_reg) unsigned, in(zmm_reg) signed,
            options(nomem, nostack, preserves_flags),
        );
    }
    total
}

#[inline]
#[target_feature(enable = "avx512f")]
fn halves(bytes: &[u8]) -> __m512 {
    _mm512_cvtph_ps(pod_read_unaligned(&bytes[..SCALES_BYTES]))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn times_bytes(scales: __m512, bytes: &[u8]) -> __m512 {
    let factors = _mm512_cvtepi8_epi32(pod_read_unaligned(&bytes[..PANEL_ROWS]));
    _mm512_mul_ps(scales, _mm512_cvtepi32_ps(factors))
}

/// Nothing but dot products. Returns the number of multiply-adds done.
#[target_feature(enable = "avx512f,avx512vnni")]
pub(super) fn spin(rounds: usize) -> usize {
    let (codes, mut totals) = black_box((_mm512_set1_epi8(1), [_mm512_setzero_si512(); 12]));
    for _ in 0..rounds {
        for total in &mut totals {
            *total = _mm512_dpbusd_epi32(*total, codes, codes);
        }
    }
    rounds * size_of_val(&black_box(totals))
}
