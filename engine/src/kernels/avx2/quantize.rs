//! Quantizes activations to int8. A correction is two 16-bit sums: of the first two codes of every
//! four, and of the last two. They are multiplied by minus a zero point.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::format::blocks::GROUP;
use crate::kernels::isa::Int8Group;

/// The zero point that a whole group's correction takes off, and that of half a group's.
pub(super) const GROUP_ZERO: i8 = 16;
pub(super) const SUB_BLOCK_ZERO: i8 = 32;

#[target_feature(enable = "avx2,fma")]
pub(super) fn quantize_activations(values: &[f32], out: &mut [Int8Group], stride: usize) {
    for (values, out) in values.as_chunks::<GROUP>().0.iter().zip(out.iter_mut().step_by(stride)) {
        let vectors: [__m256; 4] = cast(*values);
        // Compared as integers, NaN is the largest magnitude, so it is passed on.
        let mut amaxes = _mm256_setzero_si256();
        for vector in vectors {
            let magnitude = _mm256_and_si256(cast(vector), _mm256_set1_epi32(i32::MAX));
            amaxes = _mm256_max_epi32(amaxes, magnitude);
        }
        let amax = cast::<_, [i32; 8]>(amaxes).into_iter().fold(0, i32::max);
        let (scale, inverse) = Int8Group::scale_and_inverse(cast(amax));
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
        let [first, _, _, _, last, ..]: [[i16; 2]; 8] = cast(sums);
        let all = [first[0] + last[0], first[1] + last[1]];
        // Only a group of NaNs, whose codes are −128, wraps.
        let correction =
            |sums: [i16; 2], zero: i8| cast(sums.map(|sum| sum.wrapping_mul((-zero).into())));
        *out = Int8Group {
            codes: cast(codes),
            scale,
            sum: scale * f32::from(all[0] + all[1]),
            correction: correction(all, GROUP_ZERO),
            first_correction: correction(first, SUB_BLOCK_ZERO),
            last_correction: correction(last, SUB_BLOCK_ZERO),
            sub_block_sums: [first[0] + first[1], last[0] + last[1]],
        };
    }
}
