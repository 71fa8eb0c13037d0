//! Quantized weights times int8 activations.
//!
//! A panel is one vector wide. A group's codes are unpacked into eight registers once and used for
//! every token of the tile. The dot product wants unsigned weights, so every format without a
//! minimum is moved to a zero of 128, and each sum starts from the activations' correction.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::sync::LazyLock;

use bytemuck::{Zeroable, cast, cast_mut, pod_read_unaligned};

use super::Zmm;
use crate::format::blocks::{Block, CODEBOOK, GROUP, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{self, Group, Microkernel, Sums};
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::{PANEL_ROWS, Plane, SCALES_BYTES, STEP_BYTES, STEPS};
use crate::kernels::tile::Tile;

/// Eight independent sums: enough to hide the dot product's latency.
const PANELS: usize = 2;
const TOKENS: usize = 4;

/// AMD's family 26 reads one stream faster than several. No Intel CPU has that number.
static IS_ZEN_5: LazyLock<bool> = LazyLock::new(|| {
    let version = __cpuid(1).eax;
    (version >> 8 & 0xf) + (version >> 20 & 0xff) == 26
});

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
pub(super) fn matmul<B: Block>(lanes: Zmm, panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
    match out.rows() {
        1 if !*IS_ZEN_5 => panels::matvec_in_streams::<_, B>(lanes, panels, input, out),
        _ => panels::matmul::<_, B, PANELS>(lanes, panels, input, out),
    }
}

// All of this must be inlined, so that a lone token's sums stay in registers, and a function
// cannot both insist on that and enable CPU features. Hence the `unsafe` here and below.
impl Microkernel for Zmm {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        let ((tiles, rest), (tile_sums, rest_sums)) =
            (input.as_chunks::<TOKENS>(), sums.as_chunks_mut::<TOKENS>());
        let ((pairs, rest), (pair_sums, rest_sums)) =
            (rest.as_chunks::<2>(), rest_sums.as_chunks_mut::<2>());
        let mut weights = [Weights::zeroed(); PANELS];
        // SAFETY: `self` proves the features.
        unsafe {
            for (weights, group) in weights.iter_mut().zip(groups) {
                *weights = Weights::load::<B>(group);
            }
            for (input, sums) in tiles.iter().zip(tile_sums) {
                add_tile::<B, PANELS, TOKENS>(&weights, input, sums);
            }
            for (input, sums) in pairs.iter().zip(pair_sums) {
                add_tile::<B, PANELS, 2>(&weights, input, sums);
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
    /// For each sub-block.
    scales: [__m512; 2],
    mins: [__m512; 2],
}

impl Weights {
    /// # Safety
    /// The CPU has AVX-512 F and BW.
    #[inline(always)]
    unsafe fn load<B: Block>(Group { header, sub_scales, codes }: Group<'_>) -> Self {
        let mut weights = Self::zeroed();
        // SAFETY: the caller's contract.
        unsafe {
            for (index, step) in weights.steps.iter_mut().enumerate() {
                *step = unpack_step::<B>(codes, index);
            }
            let scale = halves(header);
            let min = if B::SCHEME.has_min { halves(&header[SCALES_BYTES..]) } else { scale };
            match B::SCHEME.scales {
                Scales::Flat => (weights.scales[0], weights.mins[0]) = (scale, min),
                Scales::Per32 => {
                    weights.scales[0] = times(scale, widened(sub_scales));
                    if B::SCHEME.has_min {
                        weights.mins[0] = times(min, widened(&sub_scales[PANEL_ROWS..]));
                    }
                }
                Scales::Per16 => {
                    unrolled!(sub_block in [0, 1] {
                        let mut bytes = widened(&sub_scales[sub_block * PANEL_ROWS..]);
                        if B::SCHEME.has_min {
                            let nibble = _mm512_set1_epi32(15);
                            let high = _mm512_and_si512(_mm512_srli_epi32::<4>(bytes), nibble);
                            weights.mins[sub_block] = times(min, high);
                            bytes = _mm512_and_si512(bytes, nibble);
                        }
                        weights.scales[sub_block] = times(scale, bytes);
                    });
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
        add_sub_block::<B, PANELS, N>(weights, input, sums, 0);
        if B::SCHEME.sub_block_len() < GROUP {
            add_sub_block::<B, PANELS, N>(weights, input, sums, 1);
        }
    }
}

/// # Safety
/// The CPU has AVX-512 F and VNNI.
#[inline(always)]
unsafe fn add_sub_block<B: Block, const PANELS: usize, const N: usize>(
    weights: &[Weights; PANELS],
    input: &[Int8Group; N],
    sums: &mut [[Sums; PANELS]; N],
    sub_block: usize,
) {
    let (scheme, sub_blocks) = (B::SCHEME, GROUP / B::SCHEME.sub_block_len());
    // SAFETY: the caller's contract.
    unsafe {
        let mut totals = [[_mm512_setzero_si512(); PANELS]; N];
        for (totals, input) in totals.iter_mut().zip(input) {
            let correction = if scheme.has_min { 0 } else { correction::<B>(input, sub_block) };
            *totals = [_mm512_set1_epi32(correction); PANELS];
        }
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            if step * sub_blocks / STEPS == sub_block {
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
                let scale = _mm512_mul_ps(weights.scales[sub_block], _mm512_set1_ps(input.scale));
                *sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(total), scale, *sum);
                if scheme.has_min {
                    let input_sum = match sub_blocks {
                        1 => input.sum,
                        _ => (correction::<B>(input, sub_block) / -128) as f32 * input.scale,
                    };
                    *sum =
                        _mm512_fnmadd_ps(weights.mins[sub_block], _mm512_set1_ps(input_sum), *sum);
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
            _ if B::SCHEME.has_min => code,
            _ if B::SCHEME.has_codebook => _mm512_shuffle_epi8(
                _mm512_xor_si512(cast([CODEBOOK; 4]), _mm512_set1_epi8(i8::MIN)),
                code,
            ),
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

/// −128 times the sum of a sub-block's activations.
#[inline(always)]
fn correction<B: Block>(input: &Int8Group, sub_block: usize) -> i32 {
    match (B::SCHEME.scales, sub_block) {
        (Scales::Per16, 0) => input.first_correction,
        (Scales::Per16, _) => input.correction.wrapping_sub(input.first_correction),
        _ => input.correction,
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
fn widened(bytes: &[u8]) -> __m512i {
    _mm512_cvtepi8_epi32(pod_read_unaligned(&bytes[..PANEL_ROWS]))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn times(scales: __m512, factors: __m512i) -> __m512 {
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
