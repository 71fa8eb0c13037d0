//! The products of attention. Each output is one chain of fused multiply-adds, in order.

use std::arch::x86_64::*;

use super::vector::{LANES, Widen};
use crate::kernels::isa::{Mix, Strided};

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn mix<T: Widen>(mut mix: Mix<'_, T>) {
    while mix.out.rows() > 0 {
        let out = mix.out.take_rows(6);
        let rows = out.rows();
        let band = Mix { left: mix.left, right: mix.right, depth: mix.depth, out };
        // Fewer rows leave registers for more columns.
        match rows {
            1 => mix_band::<T, 1, 8>(band),
            2 => mix_band::<T, 2, 4>(band),
            3 => mix_band::<T, 3, 4>(band),
            4 => mix_band::<T, 4, 2>(band),
            5 => mix_band::<T, 5, 2>(band),
            _ => mix_band::<T, 6, 2>(band),
        }
        mix.left.values = mix.left.values.get(rows * mix.left.stride..).unwrap_or_default();
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn mix_band<T: Widen, const ROWS: usize, const VECTORS: usize>(mut band: Mix<'_, T>) {
    let columns = band.out.columns();
    let mut column = 0;
    while column + VECTORS * LANES <= columns {
        mix_tile::<T, ROWS, VECTORS>(&mut band, column);
        column += VECTORS * LANES;
    }
    while column + LANES <= columns {
        mix_tile::<T, ROWS, 1>(&mut band, column);
        column += LANES;
    }
    let Mix { left, right, depth, mut out } = band;
    for column in column..columns {
        for row in 0..ROWS {
            let sum = &mut out.row(row)[column];
            for k in 0..depth {
                let value = right.values[k * right.stride + column].widen();
                *sum = left.values[row * left.stride + k].mul_add(value, *sum);
            }
        }
    }
}

fn holds<T>(matrix: Strided<'_, T>, rows: usize, columns: usize) -> bool {
    rows == 0 || (rows - 1) * matrix.stride + columns <= matrix.values.len()
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn mix_tile<T: Widen, const ROWS: usize, const VECTORS: usize>(
    band: &mut Mix<'_, T>,
    column: usize,
) {
    let (left, right, depth) = (band.left, band.right, band.depth);
    assert!(holds(left, ROWS, depth) && holds(right, depth, column + VECTORS * LANES));
    let mut sums = [[_mm256_setzero_ps(); VECTORS]; ROWS];
    for (row, sums) in sums.iter_mut().enumerate() {
        let out = band.out.row(row)[column..][..VECTORS * LANES].as_chunks::<LANES>().0;
        for (sum, out) in sums.iter_mut().zip(out) {
            *sum = bytemuck::cast(*out);
        }
    }
    for k in 0..depth {
        let mut values = [_mm256_setzero_ps(); VECTORS];
        for (vector, value) in values.iter_mut().enumerate() {
            let at = k * right.stride + column + vector * LANES;
            // SAFETY: `right` was checked to hold these columns of `depth` rows.
            *value = unsafe { T::load(right.values.as_ptr().add(at)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `left` was checked to hold `ROWS` rows of `depth` columns.
            let factor =
                _mm256_set1_ps(unsafe { *left.values.get_unchecked(row * left.stride + k) });
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = _mm256_fmadd_ps(factor, value, *sum);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        let out = band.out.row(row)[column..][..VECTORS * LANES].as_chunks_mut::<LANES>().0;
        for (sum, out) in sums.iter().zip(out) {
            *out = bytemuck::cast(*sum);
        }
    }
}
