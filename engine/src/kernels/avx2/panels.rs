//! Quantized weights times int8 activations.
//!
//! A group's codes are unpacked into eight registers once and used for every token of the tile.
//! Short codes sum their products in 16-bit lanes: the sums may wrap on the way, but once the zero
//! point is taken off, the true total of a sub-block fits, or else that of half a group.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{cast, cast_mut, pod_read_unaligned};

use super::Ymm;
use crate::format::blocks::{Block, CODEBOOK, Scales};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Group, Microkernel, Sums};
use crate::kernels::panel::{PANEL_ROWS, Plane, SCALES_BYTES, STEPS};

const LANES: usize = 8;
/// From this many tokens on, [`Flipped`] repays its making.
const MANY_TOKENS: usize = 24;

// All of this must be inlined, so that a lone token's sums stay in registers, and a function
// cannot both insist on that and enable CPU features. Hence the `unsafe` here and below.
impl Microkernel for Ymm {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        for (panel, group) in groups.into_iter().enumerate() {
            for half in 0..PANEL_ROWS / LANES {
                // SAFETY: `self` proves the features.
                unsafe {
                    let weights = Weights::load::<B>(group, half * LANES);
                    let is_batch = input.len() >= MANY_TOKENS;
                    let pairs = sums.iter_mut().zip(input);
                    let pairs = pairs.map(|(sums, input)| {
                        (&mut cast_mut::<_, [__m256; 2]>(&mut sums[panel])[half], input)
                    });
                    if B::SCHEME.fills_a_byte() && is_batch {
                        let flipped = Flipped::of(&weights.steps);
                        for (sum, input) in pairs {
                            *sum = weights.add_scaled::<B>(flipped.dot(input), input, *sum);
                        }
                    } else {
                        for (sum, input) in pairs {
                            *sum = weights.add_scaled::<B>(weights.dot::<B>(input), input, *sum);
                        }
                    }
                }
            }
        }
    }
}

/// Eight rows of one group, in registers. Fields that a format lacks are never computed.
struct Weights {
    steps: [__m256i; STEPS],
    scale: __m256,
    min: __m256,
    /// For sub-blocks of 16: each sub-block's scale in both 16-bit halves of a lane.
    sub_scales: [__m256i; 2],
    sub_mins: [__m256i; 2],
}

impl Weights {
    /// # Safety
    /// The CPU has AVX2 and F16C.
    #[inline(always)]
    unsafe fn load<B: Block>(group: Group<'_>, first_row: usize) -> Self {
        let (header, sub_scales) =
            (&group.header[2 * first_row..], group.sub_scales.get(first_row..).unwrap_or_default());
        let codes = &group.codes[4 * first_row..];
        // SAFETY: the caller's contract.
        unsafe {
            let mut steps = [_mm256_setzero_si256(); STEPS];
            for (index, step) in steps.iter_mut().enumerate() {
                *step = unpack_step::<B>(codes, index);
            }
            let mut weights = Self {
                steps,
                scale: halves(header),
                min: _mm256_setzero_ps(),
                sub_scales: [_mm256_set1_epi16(1); 2],
                sub_mins: [_mm256_setzero_si256(); 2],
            };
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
                    weights.sub_scales =
                        [doubled_bytes(sub_scales), doubled_bytes(&sub_scales[PANEL_ROWS..])];
                    if B::SCHEME.has_min {
                        let nibble = _mm256_set1_epi16(15);
                        for (scale, min) in weights.sub_scales.iter_mut().zip(&mut weights.sub_mins)
                        {
                            *min = _mm256_and_si256(_mm256_srli_epi16::<4>(*scale), nibble);
                            *scale = _mm256_and_si256(*scale, nibble);
                        }
                    }
                }
            }
            weights
        }
    }

    /// # Safety
    /// The CPU has AVX2.
    #[inline(always)]
    unsafe fn dot<B: Block>(&self, input: &Int8Group) -> __m256i {
        let fours: &[[i8; 4]; STEPS] = bytemuck::cast_ref(&input.codes);
        // SAFETY: the caller's contract.
        unsafe {
            let ones = _mm256_set1_epi16(1);
            let [first_sums, last_sums] = sub_block_sums(input);
            if B::SCHEME.fills_a_byte() {
                // The instruction wants one side unsigned, so the weights' signs change sides.
                let mut total = _mm256_setzero_si256();
                for (&step, &four) in self.steps.iter().zip(fours) {
                    let signed = _mm256_sign_epi8(_mm256_set1_epi32(cast(four)), step);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(step), signed);
                    total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, ones));
                }
                total
            } else if B::SCHEME.scales == Scales::Per16 || !B::SCHEME.has_short_sums() {
                let first = pair_dots::<B>(&self.steps[..4], &fours[..4], first_sums);
                let last = pair_dots::<B>(&self.steps[4..], &fours[4..], last_sums);
                weighted([first, last], self.sub_scales)
            } else {
                let pair_sums = _mm256_set1_epi32(input.correction);
                _mm256_madd_epi16(pair_dots::<B>(&self.steps, fours, pair_sums), ones)
            }
        }
    }

    /// # Safety
    /// The CPU has AVX2 and FMA.
    #[inline(always)]
    unsafe fn add_scaled<B: Block>(&self, dot: __m256i, input: &Int8Group, sum: __m256) -> __m256 {
        // SAFETY: the caller's contract.
        unsafe {
            let scale = _mm256_mul_ps(self.scale, _mm256_set1_ps(input.scale));
            let sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), scale, sum);
            match B::SCHEME.scales {
                _ if !B::SCHEME.has_min => sum,
                Scales::Flat | Scales::Per32 => {
                    _mm256_fnmadd_ps(self.min, _mm256_set1_ps(input.sum), sum)
                }
                Scales::Per16 => {
                    let mins = _mm256_cvtepi32_ps(weighted(sub_block_sums(input), self.sub_mins));
                    _mm256_fnmadd_ps(
                        _mm256_mul_ps(self.min, _mm256_broadcast_ss(&input.scale)),
                        mins,
                        sum,
                    )
                }
            }
        }
    }
}

/// Whole-byte weights as magnitudes and masks. Flipping an activation's bits negates it but for 1,
/// and unlike a true negation does not take the multipliers' ports.
struct Flipped {
    magnitudes: [__m256i; STEPS],
    masks: [__m256i; STEPS],
    /// What those 1s come to: the magnitudes of the negative weights.
    shortfall: __m256i,
}

impl Flipped {
    /// # Safety
    /// The CPU has AVX2.
    #[inline(always)]
    unsafe fn of(steps: &[__m256i; STEPS]) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            let (mut magnitudes, mut masks, mut negated) = (*steps, *steps, _mm256_setzero_si256());
            for (magnitude, mask) in magnitudes.iter_mut().zip(&mut masks) {
                *magnitude = _mm256_abs_epi8(*magnitude);
                *mask = _mm256_cmpgt_epi8(_mm256_setzero_si256(), *mask);
                negated = _mm256_add_epi16(negated, _mm256_maddubs_epi16(*magnitude, *mask));
            }
            Self { magnitudes, masks, shortfall: _mm256_madd_epi16(negated, _mm256_set1_epi16(-1)) }
        }
    }

    /// # Safety
    /// The CPU has AVX2.
    #[inline(always)]
    unsafe fn dot(&self, input: &Int8Group) -> __m256i {
        let (fours, mut total): (&[i32; STEPS], _) =
            (bytemuck::cast_ref(&input.codes), self.shortfall);
        for ((&magnitude, &mask), &four) in self.magnitudes.iter().zip(&self.masks).zip(fours) {
            // SAFETY: the caller's contract.
            unsafe {
                let pairs = _mm256_maddubs_epi16(
                    magnitude,
                    _mm256_xor_si256(_mm256_set1_epi32(four), mask),
                );
                total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
        total
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn sub_block_sums(input: &Int8Group) -> [__m256i; 2] {
    let first = _mm256_set1_epi32(input.first_correction);
    [first, _mm256_sub_epi16(_mm256_set1_epi32(input.correction), first)]
}

/// Two 16-bit sums of `(code − zero) × activation` for each row.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn pair_dots<B: Block>(steps: &[__m256i], fours: &[[i8; 4]], sums: __m256i) -> __m256i {
    // SAFETY: the caller's contract.
    unsafe {
        let mut total = _mm256_mullo_epi16(sums, _mm256_set1_epi16(-i16::from(B::SCHEME.zero)));
        for (&step, &four) in steps.iter().zip(fours) {
            let pairs = _mm256_maddubs_epi16(step, _mm256_set1_epi32(cast(four)));
            total = _mm256_add_epi16(total, pairs);
        }
        total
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
    let eight = _mm_cvtsi64_si128(i64::from_le_bytes(from_fn(|i| bytes[i])));
    _mm256_mul_ps(scales, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(eight)))
}

/// Two sub-blocks' 16-bit sums, each times its factor.
#[inline]
#[target_feature(enable = "avx2")]
fn weighted(sums: [__m256i; 2], factors: [__m256i; 2]) -> __m256i {
    _mm256_add_epi32(_mm256_madd_epi16(sums[0], factors[0]), _mm256_madd_epi16(sums[1], factors[1]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn doubled_bytes(bytes: &[u8]) -> __m256i {
    let eight = _mm_cvtsi64_si128(i64::from_le_bytes(from_fn(|i| bytes[i])));
    _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(eight, eight))
}

/// Nothing but the multiplication and the 16-bit sum. Returns the number of multiply-adds done.
#[target_feature(enable = "avx2")]
pub(super) fn spin(rounds: usize) -> usize {
    let (codes, mut totals) = black_box((_mm256_set1_epi8(1), [_mm256_setzero_si256(); 14]));
    for _ in 0..rounds {
        for total in &mut totals {
            *total = _mm256_add_epi16(*total, _mm256_maddubs_epi16(*total, codes));
        }
    }
    rounds * size_of_val(&black_box(totals))
}
