//! Loads, stores and reductions that the AVX2 kernels share.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};
use half::{bf16, f16};

pub(super) const LANES: usize = 8;

/// A stored float type that widens to f32 without loss.
pub(super) trait Widen: Pod {
    /// # Safety
    /// The CPU has AVX2 and F16C, and eight values are readable at `from`, aligned or not.
    unsafe fn load(from: *const Self) -> __m256;

    fn widen(self) -> f32;
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> __m256 {
        // SAFETY: the caller's contract.
        unsafe { _mm256_loadu_ps(from) }
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> __m256 {
        // SAFETY: the caller's contract.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    fn widen(self) -> f32 {
        self.to_f32_const()
    }
}

impl Widen for bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> __m256 {
        // One shuffle moves each value to the top of its lane; widening and shifting takes two.
        const TO_TOP: [[i8; 4]; LANES] = {
            let mut order = [[-1; 4]; LANES];
            let mut lane = 0;
            while lane < LANES {
                order[lane] = [-1, -1, 2 * lane as i8, 2 * lane as i8 + 1];
                lane += 1;
            }
            order
        };
        // SAFETY: the caller's contract.
        unsafe {
            let both_halves = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(both_halves, cast(TO_TOP)))
        }
    }

    fn widen(self) -> f32 {
        self.to_f32_const()
    }
}

/// Up to eight values, followed by `fill`.
#[inline]
pub(super) fn padded(values: &[f32], fill: f32) -> __m256 {
    let mut lanes = [fill; LANES];
    lanes[..values.len()].copy_from_slice(values);
    cast(lanes)
}

/// Stores as many lanes as `out` holds.
#[inline]
pub(super) fn store_first<const N: usize>(lanes: [f32; N], out: &mut [f32]) {
    match <&mut [f32; N]>::try_from(&mut *out) {
        Ok(whole) => *whole = lanes,
        Err(_) => out.copy_from_slice(&lanes[..out.len()]),
    }
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn sum_lanes(vector: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

/// Asks for the cache line `distance` bytes past `from`, which need not exist.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn prefetch<T>(from: *const T, distance: usize) {
    _mm_prefetch::<_MM_HINT_T0>(from.cast::<i8>().wrapping_add(distance));
}
