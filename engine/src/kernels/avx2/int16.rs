//! Vectors of sixteen int16 values.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Ymm;
use crate::kernels::lanes::int16::Pairs;
use crate::kernels::lanes::intrinsics;

impl Pairs for Ymm {
    intrinsics! {
        fn add_products(sum: __m256, a: __m256, b: __m256) -> __m256 {
            cast(add_products(cast(sum), cast(a), cast(b)))
        }

        fn pair(first: __m256, second: __m256) -> __m256 {
            cast(_mm256_blend_epi16::<0xaa>(cast(first), _mm256_slli_epi32::<16>(cast(second))))
        }

        fn widen_bytes(bytes: __m256) -> [__m256; 2] {
            let even = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(cast(bytes)));
            cast([even, _mm256_srai_epi16::<8>(cast(bytes))])
        }

        fn look_up_nibbles(bytes: __m256, levels: [i8; 16]) -> [__m256; 2] {
            let (table, nibble) = (_mm256_broadcastsi128_si256(cast(levels)), _mm256_set1_epi8(15));
            let low = _mm256_and_si256(cast(bytes), nibble);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(cast(bytes)), nibble);
            cast([_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)])
        }

        fn store_rounded(values: __m256, order: [u8; 16], out: &mut [f32]) {
            let [low, high]: [__m128i; 2] = cast(_mm256_cvtps_epi32(values));
            out.copy_from_slice(&cast::<_, [f32; 4]>(_mm_shuffle_epi8(_mm_packs_epi32(low, high), cast(order))));
        }

        fn to_floats(sums: __m256) -> __m256 { _mm256_cvtepi32_ps(cast(sums)) }

        fn total_each(sums: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d]: [__m256i; 4] = cast(sums);
            let ab = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let cd = _mm256_add_epi32(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            let all = _mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
            let four = _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all));
            cast(_mm_cvtepi32_ps(four))
        }
    }
}

/// Adds the products of each lane's two pairs. Given the intrinsics, the compiler reorders a tile's
/// sums until they spill.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn add_products(mut total: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpaddd {0}, {0}, {1}", inout(ymm_reg) total, in(ymm_reg) _mm256_madd_epi16(a, b),
            options(nomem, nostack, preserves_flags),
        );
    }
    total
}
