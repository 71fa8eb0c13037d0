//! Vectors of thirty-two int16 values.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Zmm;
use crate::kernels::lanes::int16::Pairs;
use crate::kernels::lanes::intrinsics;

impl Pairs for Zmm {
    intrinsics! {
        fn add_products(sum: __m512, a: __m512, b: __m512) -> __m512 { in_place(sum, a, b) }

        fn pair(first: __m512, second: __m512) -> __m512 {
            cast(_mm512_mask_blend_epi16(0xaaaa_aaaa, cast(first), _mm512_slli_epi32::<16>(cast(second))))
        }

        fn widen_bytes(bytes: __m512) -> [__m512; 2] {
            let even = _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(cast(bytes)));
            cast([even, _mm512_srai_epi16::<8>(cast(bytes))])
        }

        fn look_up_nibbles(bytes: __m512, levels: [i8; 16]) -> [__m512; 2] {
            let (table, nibble) = (_mm512_broadcast_i32x4(cast(levels)), _mm512_set1_epi8(15));
            let low = _mm512_and_si512(cast(bytes), nibble);
            let high = _mm512_and_si512(_mm512_srli_epi16::<4>(cast(bytes)), nibble);
            cast([_mm512_shuffle_epi8(table, low), _mm512_shuffle_epi8(table, high)])
        }

        fn store_rounded(values: __m512, order: [u8; 16], out: &mut [f32]) {
            let codes = _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(values));
            out.copy_from_slice(&cast::<_, [f32; 8]>(_mm256_shuffle_epi8(codes, cast([order; 2]))));
        }

        fn to_floats(sums: __m512) -> __m512 { _mm512_cvtepi32_ps(cast(sums)) }

        fn total_each(sums: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d]: [__m512i; 4] = cast(sums);
            let ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            let all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64::<1>(all));
            let four = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256::<1>(half));
            cast(_mm_cvtepi32_ps(four))
        }
    }
}

/// Given the intrinsic, the compiler may split it into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
fn in_place(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
