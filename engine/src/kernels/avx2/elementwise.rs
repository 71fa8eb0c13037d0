//! Operations on one token's row: rounding, normalisation and the exponentials.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::vector::{LANES, padded, store_first, sum_lanes};
use crate::blocks::GROUP;
use crate::kernels::isa::Int8Group;
use crate::kernels::scalar::inverse_rms;

#[target_feature(enable = "avx2,fma")]
pub(super) fn round_to_int8(values: &[f32], out: &mut [Int8Group], stride: usize) {
    for (values, out) in values.as_chunks::<GROUP>().0.iter().zip(out.iter_mut().step_by(stride)) {
        let vectors: [__m256; 4] = cast(*values);
        // Compared as integers, NaN is the largest magnitude, so it is passed on.
        let mut peaks = _mm256_setzero_si256();
        for vector in vectors {
            let magnitude = _mm256_and_si256(cast(vector), _mm256_set1_epi32(i32::MAX));
            peaks = _mm256_max_epi32(peaks, magnitude);
        }
        let peak = cast::<_, [i32; LANES]>(peaks).into_iter().fold(0, i32::max);
        let (scale, inverse) = Int8Group::scale_and_inverse(cast(peak));
        let round = |vector| _mm256_cvtps_epi32(_mm256_mul_ps(vector, _mm256_set1_ps(inverse)));
        let shuffled = _mm256_packs_epi16(
            _mm256_packs_epi32(round(vectors[0]), round(vectors[1])),
            _mm256_packs_epi32(round(vectors[2]), round(vectors[3])),
        );
        let codes =
            _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        let mut sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
        sums = _mm256_add_epi16(sums, _mm256_bsrli_epi128::<8>(sums));
        sums = _mm256_add_epi16(sums, _mm256_bsrli_epi128::<4>(sums));
        let [first, _, _, _, last, ..]: [[i16; 2]; LANES] = cast(sums);
        let pair_sums = [first[0] + last[0], first[1] + last[1]];
        let sum = scale * f32::from(pair_sums[0] + pair_sums[1]);
        *out = Int8Group { codes: cast(codes), scale, sum, pair_sums, first_pair_sums: first };
    }
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn rms_norm(input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let (whole, rest) = input.as_chunks::<16>();
    let mut sums = [_mm256_setzero_pd(); 4];
    for values in whole {
        for (sum, four) in sums.iter_mut().zip(cast::<_, [__m128; 4]>(*values)) {
            let wide = _mm256_cvtps_pd(four);
            *sum = _mm256_fmadd_pd(wide, wide, *sum);
        }
    }
    let sum = _mm256_add_pd(_mm256_add_pd(sums[0], sums[1]), _mm256_add_pd(sums[2], sums[3]));
    let rest = rest.iter().map(|&value| f64::from(value).powi(2));
    let squares = cast::<_, [f64; 4]>(sum).into_iter().chain(rest).sum();
    let factor = inverse_rms(squares, input.len(), epsilon);
    for ((out, value), weight) in out.iter_mut().zip(input).zip(weight) {
        *out = value * factor * weight;
    }
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn swiglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
    let apply = |gate: __m256, up: __m256| {
        let decay = exp(_mm256_sub_ps(_mm256_setzero_ps(), gate));
        _mm256_mul_ps(_mm256_div_ps(gate, _mm256_add_ps(_mm256_set1_ps(1.0), decay)), up)
    };
    let ((gate, gate_rest), (up, up_rest)) = (gate.as_chunks::<LANES>(), up.as_chunks::<LANES>());
    let (out, out_rest) = out.as_chunks_mut::<LANES>();
    for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
        *out = cast(apply(cast(*gate), cast(*up)));
    }
    if !out_rest.is_empty() {
        store_first::<LANES>(cast(apply(padded(gate_rest, 0.0), padded(up_rest, 0.0))), out_rest);
    }
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn exponentiate(scores: &mut [f32]) -> (f32, f32) {
    let (whole, rest) = scores.as_chunks_mut::<LANES>();
    let last = if rest.is_empty() {
        _mm256_set1_ps(f32::NEG_INFINITY)
    } else {
        padded(rest, f32::NEG_INFINITY)
    };
    let peaks = whole.iter().fold(last, |peaks, scores| _mm256_max_ps(cast(*scores), peaks));
    let peak = cast::<_, [f32; LANES]>(peaks).into_iter().fold(f32::NEG_INFINITY, f32::max);
    let shift = _mm256_set1_ps(peak);
    let mut sums = _mm256_setzero_ps();
    for scores in whole {
        let weights = exp(_mm256_sub_ps(cast(*scores), shift));
        sums = _mm256_add_ps(sums, weights);
        *scores = cast(weights);
    }
    if !rest.is_empty() {
        let weights = exp(_mm256_sub_ps(last, shift));
        sums = _mm256_add_ps(sums, weights);
        store_first::<LANES>(cast(weights), rest);
    }
    (peak, sum_lanes(sums))
}

/// `e^x` to about one unit in the last place, for `x` up to 88, where it levels off.
///
/// It is zero below −64: such weights change no f32 sum, and products of smaller ones would be
/// subnormal, which some CPUs take a hundred times longer over.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn exp(x: __m256) -> __m256 {
    // ln 2 in two parts, so that `x − n ln 2` loses nothing.
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let splat = |value| _mm256_set1_ps(value);
    let negligible = _mm256_cmp_ps::<_CMP_LT_OQ>(x, splat(-64.0));
    // In this operand order, `min` and `max` pass NaN on.
    let x = _mm256_max_ps(splat(-64.0), _mm256_min_ps(splat(88.0), x));
    let power = _mm256_cvtps_epi32(_mm256_mul_ps(x, splat(std::f32::consts::LOG2_E)));
    let n = _mm256_cvtepi32_ps(power);
    let rest = _mm256_fnmadd_ps(n, splat(LN_2_LOW), _mm256_fnmadd_ps(n, splat(LN_2_HIGH), x));
    let mut series = splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = _mm256_fmadd_ps(series, rest, splat(coefficient));
    }
    let two_to_n = _mm256_slli_epi32::<23>(_mm256_add_epi32(power, _mm256_set1_epi32(127)));
    _mm256_andnot_ps(negligible, _mm256_mul_ps(series, _mm256_castsi256_ps(two_to_n)))
}
