//! Quantized weights times int8 activations.
//!
//! A group's codes are unpacked into eight registers once and used for every token of the tile.
//! Short codes sum their products in 16-bit lanes: the sums may wrap on the way, but once the zero
//! point is taken off, the true total of a group fits, or else that of half a group.
//!
//! A batch advances four sums in turn. One after another, they fill the CPU's scheduler with
//! additions that wait for each other, and take a fifth longer.

use std::arch::x86_64::*;
use std::hint::black_box;

use bytemuck::{cast, cast_mut};

use super::Ymm;
use super::int16::add_products;
use super::quantize::{GROUP_ZERO, SUB_BLOCK_ZERO};
use super::weights::{LANES, Weights};
use crate::format::blocks::{Block, Scales, Scheme};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{self, Group, Microkernel, Sums};
use crate::kernels::lanes::unrolled;
use crate::kernels::panel::STEPS;
use crate::kernels::tile::Tile;

/// Panels that share each read of the activations from the level-2 cache.
const PANELS: usize = 2;
/// From this many tokens on, [`Flipped`] repays its making.
const MANY_TOKENS: usize = 12;

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn matmul<B: Block>(lanes: Ymm, panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
    match out.rows() {
        1 => panels::matvec_in_streams::<_, B>(LoneToken(lanes), panels, input, out),
        _ => panels::matmul_batch::<_, B, PANELS>(Batch(lanes), panels, input, out),
    }
}

#[derive(Clone, Copy)]
struct LoneToken(Ymm);

#[derive(Clone, Copy)]
struct Batch(Ymm);

// All of this must be inlined, so that a lone token's sums stay in registers, and a function
// cannot both insist on that and enable CPU features. Hence the `unsafe` here and below.
impl Microkernel for LoneToken {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        unrolled!(vector in [0, 1, 2, 3, 4, 5, 6, 7] {
            if vector < 2 * PANELS {
                // SAFETY: `self` proves the features.
                unsafe {
                    let weights = Weights::load::<B>(groups[vector / 2], vector % 2 * LANES);
                    let dot = lone_dot::<B>(&weights, &input[0]);
                    weights.add_scaled::<B>(dot, &input[0], vector_of(&mut sums[0], vector));
                }
            }
        });
    }
}

impl Microkernel for Batch {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        for vector in 0..2 * PANELS {
            // SAFETY: `self` proves the features.
            unsafe {
                let weights = Weights::load::<B>(groups[vector / 2], vector % 2 * LANES);
                let done = match B::SCHEME.fills_a_byte() {
                    true if input.len() < MANY_TOKENS => 0,
                    true => add_tiles::<B, PANELS, 4>(&weights, input, sums, vector),
                    false if is_halved(B::SCHEME) => {
                        add_tiles::<B, PANELS, 2>(&weights, input, sums, vector)
                    }
                    false => add_tiles::<B, PANELS, 4>(&weights, input, sums, vector),
                };
                if done < input.len() {
                    // Unpacking again leaves the tiles all the registers.
                    let weights =
                        Weights::load::<B>(black_box(groups[vector / 2]), vector % 2 * LANES);
                    for (input, sums) in input.iter().zip(&mut *sums).skip(done) {
                        let dot = lone_dot::<B>(&weights, input);
                        weights.add_scaled::<B>(dot, input, vector_of(sums, vector));
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn vector_of<const PANELS: usize>(sums: &mut [Sums; PANELS], vector: usize) -> &mut __m256 {
    &mut cast_mut::<_, [__m256; 2]>(&mut sums[vector / 2])[vector % 2]
}

/// Whether each half of a group has a 16-bit sum of its own.
const fn is_halved(scheme: Scheme) -> bool {
    matches!(scheme.scales, Scales::Per16) || !scheme.has_short_sums()
}

/// The zero point that the activations' corrections are for.
const fn corrected_zero(scheme: Scheme) -> i8 {
    if is_halved(scheme) { SUB_BLOCK_ZERO } else { GROUP_ZERO }
}

/// What the 16-bit sums of a group's halves start from. Only a halved group has a second.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn corrections<B: Block>(input: &Int8Group) -> [__m256i; 2] {
    let [first, last] = match is_halved(B::SCHEME) {
        _ if B::SCHEME.has_min => [0, 0],
        true => [input.first_correction, input.last_correction],
        false => [input.correction, 0],
    };
    // SAFETY: the caller's contract.
    unsafe { [_mm256_set1_epi32(first), _mm256_set1_epi32(last)] }
}

/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn widened<B: Block>(weights: &Weights, [first, last]: [__m256i; 2]) -> __m256i {
    // SAFETY: the caller's contract.
    unsafe {
        let first = _mm256_madd_epi16(first, weights.sub_scales[0]);
        match is_halved(B::SCHEME) {
            true => _mm256_add_epi32(first, _mm256_madd_epi16(last, weights.sub_scales[1])),
            false => first,
        }
    }
}

/// Four activations in every lane.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn four(input: &Int8Group, step: usize) -> __m256i {
    // SAFETY: the caller's contract.
    unsafe { _mm256_set1_epi32(cast(input.codes.as_chunks::<4>().0[step])) }
}

/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn lone_dot<B: Block>(weights: &Weights, input: &Int8Group) -> __m256i {
    // SAFETY: the caller's contract.
    unsafe {
        if B::SCHEME.fills_a_byte() {
            let mut total = _mm256_setzero_si256();
            unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                // The instruction wants one side unsigned, so the weights' signs change sides.
                let signed = _mm256_sign_epi8(four(input, step), weights.steps[step]);
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights.steps[step]), signed);
                total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            });
            return total;
        }
        let ratio = corrected_zero(B::SCHEME) / B::SCHEME.zero.max(1);
        let shift = _mm_cvtsi32_si128(ratio.ilog2() as i32);
        let [first, last] = corrections::<B>(input);
        let mut totals = [_mm256_sra_epi16(first, shift), _mm256_sra_epi16(last, shift)];
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            let total = &mut totals[usize::from(is_halved(B::SCHEME) && step >= STEPS / 2)];
            add_pairs(total, weights.steps[step], four(input, step));
        });
        widened::<B>(weights, totals)
    }
}

/// Returns the number of tokens done.
///
/// # Safety
/// The CPU has AVX2 and FMA.
#[inline(always)]
unsafe fn add_tiles<B: Block, const PANELS: usize, const TOKENS: usize>(
    weights: &Weights,
    input: &[Int8Group],
    sums: &mut [[Sums; PANELS]],
    vector: usize,
) -> usize {
    let tiles = input.as_chunks::<TOKENS>().0;
    // SAFETY: the caller's contract.
    unsafe {
        let flipped = Flipped::of(&weights.steps);
        let mut steps = weights.steps;
        if !B::SCHEME.has_min {
            let offset = _mm256_set1_epi8(corrected_zero(B::SCHEME) - B::SCHEME.zero);
            for step in &mut steps {
                *step = _mm256_add_epi8(*step, offset);
            }
        }
        for (input, sums) in tiles.iter().zip(sums.as_chunks_mut::<TOKENS>().0) {
            let dots = match B::SCHEME.fills_a_byte() {
                true => flipped.dots(input),
                false => short_dots::<B, TOKENS>(weights, &steps, input),
            };
            for token in 0..TOKENS {
                let sum = vector_of(&mut sums[token], vector);
                weights.add_scaled::<B>(dots[token], &input[token], sum);
            }
        }
    }
    tiles.len() * TOKENS
}

/// `steps` have the zero point that the corrections are for.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn short_dots<B: Block, const TOKENS: usize>(
    weights: &Weights,
    steps: &[__m256i; STEPS],
    input: &[Int8Group; TOKENS],
) -> [__m256i; TOKENS] {
    // SAFETY: the caller's contract.
    unsafe {
        let mut totals = [[_mm256_setzero_si256(); 2]; TOKENS];
        unrolled!(step in [0, 4, 1, 5, 2, 6, 3, 7] {
            let half = usize::from(is_halved(B::SCHEME) && step >= STEPS / 2);
            for token in 0..TOKENS {
                let (total, four) = (&mut totals[token][half], four(&input[token], step));
                if step != half * STEPS / 2 {
                    add_pairs(total, steps[step], four);
                } else {
                    let pairs = _mm256_maddubs_epi16(steps[step], four);
                    *total = _mm256_add_epi16(pairs, corrections::<B>(&input[token])[half]);
                }
            }
        });
        let mut dots = [_mm256_setzero_si256(); TOKENS];
        for token in 0..TOKENS {
            dots[token] = widened::<B>(weights, totals[token]);
        }
        dots
    }
}

/// Given the intrinsics, the compiler puts each sum's additions together again.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_pairs(total: &mut __m256i, unsigned: __m256i, signed: __m256i) {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpaddw {0}, {0}, {1}",
            inout(ymm_reg) *total, in(ymm_reg) _mm256_maddubs_epi16(unsigned, signed),
            options(nomem, nostack, preserves_flags),
        );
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
    unsafe fn dots<const TOKENS: usize>(&self, input: &[Int8Group; TOKENS]) -> [__m256i; TOKENS] {
        let mut totals = [self.shortfall; TOKENS];
        unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
            for token in 0..TOKENS {
                // SAFETY: the caller's contract.
                unsafe {
                    let signed = _mm256_xor_si256(four(&input[token], step), self.masks[step]);
                    let pairs = _mm256_maddubs_epi16(self.magnitudes[step], signed);
                    totals[token] = add_products(totals[token], pairs, _mm256_set1_epi16(1));
                }
            }
        });
        totals
    }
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
