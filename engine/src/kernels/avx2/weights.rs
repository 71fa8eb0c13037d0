//! Eight rows of a panel's group, unpacked into registers.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use crate::format::blocks::{Block, CODEBOOK, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::Group;
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::{PANEL_ROWS, Plane, SCALES_BYTES, STEPS};

pub const LANES: usize = 8;

/// Fields that a format lacks are never computed.
pub struct Weights {
    pub steps: [__m256i; STEPS],
    /// For sub-blocks of 16, each one's scale in both 16-bit halves of a lane. Otherwise ones.
    pub sub_scales: [__m256i; 2],
    /// The first sub-block's in the low half of a lane, and the second's in the high half.
    sub_mins: __m256i,
    scale: __m256,
    min: __m256,
}

impl Weights {
    /// # Safety
    /// The CPU has AVX2 and F16C.
    #[inline(always)]
    pub unsafe fn load<B: Block>(group: Group<'_>, first_row: usize) -> Self {
        let header = &group.header[2 * first_row..];
        let sub_scales = group.sub_scales.get(first_row..).unwrap_or_default();
        let codes = &group.codes[4 * first_row..];
        // SAFETY: the caller's contract.
        unsafe {
            let mut weights = Self {
                steps: [_mm256_setzero_si256(); STEPS],
                sub_scales: [_mm256_set1_epi16(1); 2],
                sub_mins: _mm256_setzero_si256(),
                scale: halves(header),
                min: _mm256_setzero_ps(),
            };
            unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                weights.steps[step] = unpack_step::<B>(codes, step);
            });
            if B::SCHEME.has_min {
                weights.min = halves(&header[SCALES_BYTES..]);
            }
            match B::SCHEME.scales {
                Scales::Flat => {}
                Scales::Per32 => {
                    weights.scale = times_bytes(weights.scale, sub_scales);
                    if B::SCHEME.has_min {
                        weights.min = times_bytes(weights.min, &sub_scales[PANEL_ROWS..]);
                    }
                }
                Scales::Per16 => {
                    let first = doubled_bytes(sub_scales);
                    let last = doubled_bytes(&sub_scales[PANEL_ROWS..]);
                    weights.sub_scales = [first, last];
                    if B::SCHEME.has_min {
                        let nibble = _mm256_set1_epi16(15);
                        let both = _mm256_blend_epi16::<0xaa>(first, last);
                        weights.sub_mins = _mm256_and_si256(_mm256_srli_epi16::<4>(both), nibble);
                        weights.sub_scales =
                            [_mm256_and_si256(first, nibble), _mm256_and_si256(last, nibble)];
                    }
                }
            }
            weights
        }
    }

    /// # Safety
    /// The CPU has AVX2 and FMA.
    #[inline(always)]
    pub unsafe fn add_scaled<B: Block>(&self, dot: __m256i, input: &Int8Group, sum: &mut __m256) {
        // SAFETY: the caller's contract.
        unsafe {
            let input_scale = _mm256_set1_ps(input.scale);
            let scale = _mm256_mul_ps(self.scale, input_scale);
            let scaled = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), scale, *sum);
            *sum = match B::SCHEME.scales {
                _ if !B::SCHEME.has_min => scaled,
                Scales::Flat | Scales::Per32 => {
                    _mm256_fnmadd_ps(self.min, _mm256_set1_ps(input.sum), scaled)
                }
                Scales::Per16 => {
                    let sums = _mm256_set1_epi32(cast(input.sub_block_sums));
                    let mins = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, self.sub_mins));
                    _mm256_fnmadd_ps(_mm256_mul_ps(self.min, input_scale), mins, scaled)
                }
            };
        }
    }
}

/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn unpack_step<B: Block>(codes: &[u8], step: usize) -> __m256i {
    // SAFETY: the caller's contract.
    unsafe {
        match const { B::SCHEME.planes() } {
            (only, None) if B::SCHEME.has_codebook => {
                _mm256_shuffle_epi8(cast([CODEBOOK; 2]), plane_bits(codes, only, step))
            }
            (only, None) => plane_bits(codes, only, step),
            (low, Some(high)) => {
                _mm256_or_si256(plane_bits(codes, low, step), plane_bits(codes, high, step))
            }
        }
    }
}

/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn plane_bits(codes: &[u8], plane: Plane, step: usize) -> __m256i {
    let (offset, shift) = plane.place(step);
    let packed: __m256i = pod_read_unaligned(&codes[offset..][..4 * LANES]);
    // SAFETY: the caller's contract.
    unsafe {
        let distance = _mm_cvtsi32_si128(shift.abs_diff(plane.low_bit) as i32);
        let moved = if shift > plane.low_bit {
            _mm256_srl_epi16(packed, distance)
        } else {
            _mm256_sll_epi16(packed, distance)
        };
        _mm256_and_si256(moved, _mm256_set1_epi8((plane.mask() << plane.low_bit) as i8))
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn halves(bytes: &[u8]) -> __m256 {
    _mm256_cvtph_ps(pod_read_unaligned(&bytes[..2 * LANES]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn times_bytes(scales: __m256, bytes: &[u8]) -> __m256 {
    let eight = _mm_cvtsi64_si128(pod_read_unaligned(&bytes[..LANES]));
    _mm256_mul_ps(scales, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(eight)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn doubled_bytes(bytes: &[u8]) -> __m256i {
    let eight = _mm_cvtsi64_si128(pod_read_unaligned(&bytes[..LANES]));
    _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(eight, eight))
}
