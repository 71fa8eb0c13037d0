//! Quantizes activations to int8. The corrections are −128 times the sum of the codes.

use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast};

use crate::format::blocks::GROUP;
use crate::kernels::isa::Int8Group;

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
pub(super) fn quantize_activations(values: &[f32], out: &mut [Int8Group], stride: usize) {
    for (values, out) in values.as_chunks::<GROUP>().0.iter().zip(out.iter_mut().step_by(stride)) {
        let halves: [__m512; 2] = cast(*values);
        // Compared as integers, NaN is the largest magnitude, so it is passed on.
        let [first, last] = halves.map(|half| cast(_mm512_abs_ps(half)));
        let amax = _mm512_reduce_max_epi32(_mm512_max_epi32(first, last));
        let (scale, inverse) = Int8Group::scale_and_inverse(cast(amax));
        let codes: __m256i = cast(halves.map(|half| {
            _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(_mm512_mul_ps(half, _mm512_set1_ps(inverse))))
        }));
        // Flipping the top bit adds 128, which makes the codes fit the unsigned sum.
        let flipped = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
        let eights: [i64; 4] = cast(_mm256_sad_epu8(flipped, _mm256_setzero_si256()));
        let first = (eights[0] + eights[1]) as i32 - 16 * 128;
        let all = first + (eights[2] + eights[3]) as i32 - 16 * 128;
        *out = Int8Group {
            codes: cast(codes),
            scale,
            sum: scale * all as f32,
            correction: -128 * all,
            first_correction: -128 * first,
            ..Int8Group::zeroed()
        };
    }
}
