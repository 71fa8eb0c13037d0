//! The matmuls of attention. Each output is one chain of fused multiply-adds, in order.

use super::{Lanes, Widen, loads_at_once};
use crate::kernels::isa::{Gemm, Strided};
use crate::kernels::prefetch::{LINE_BYTES, prefetch};

const MOST_ROWS: usize = 6;

#[inline(always)]
pub fn gemm<L: Lanes, T: Widen>(lanes: L, mut gemm: Gemm<'_, T>) {
    while gemm.out.rows() > 0 {
        let band = Gemm { out: gemm.out.take_rows(MOST_ROWS), ..gemm };
        let rows = band.out.rows();
        match rows {
            1 => gemm_band::<L, T, 1>(lanes, band),
            2 => gemm_band::<L, T, 2>(lanes, band),
            3 => gemm_band::<L, T, 3>(lanes, band),
            4 => gemm_band::<L, T, 4>(lanes, band),
            5 => gemm_band::<L, T, 5>(lanes, band),
            _ => gemm_band::<L, T, MOST_ROWS>(lanes, band),
        }
        gemm.left.values = gemm.left.values.get(rows * gemm.left.stride..).unwrap_or_default();
    }
}

/// Covers the columns with the widest tiles whose sums fit three quarters of the registers.
#[inline(always)]
fn gemm_band<L: Lanes, T: Widen, const ROWS: usize>(lanes: L, mut band: Gemm<'_, T>) {
    let mut column = 0;
    gemm_tiles::<L, T, ROWS, 8>(lanes, &mut band, &mut column);
    gemm_tiles::<L, T, ROWS, 4>(lanes, &mut band, &mut column);
    gemm_tiles::<L, T, ROWS, 2>(lanes, &mut band, &mut column);
    gemm_tiles::<L, T, ROWS, 1>(lanes, &mut band, &mut column);
    let Gemm { left, right, depth, mut out, .. } = band;
    for column in column..out.columns() {
        for row in 0..ROWS {
            let sum = &mut out.row(row)[column];
            for k in 0..depth {
                let value = right.values[k * right.stride + column].widen();
                *sum = left.values[row * left.stride + k].mul_add(value, *sum);
            }
        }
    }
}

#[inline(always)]
fn gemm_tiles<L: Lanes, T: Widen, const ROWS: usize, const VECTORS: usize>(
    lanes: L,
    band: &mut Gemm<'_, T>,
    column: &mut usize,
) {
    if 4 * ROWS * VECTORS > 3 * L::REGISTERS {
        return;
    }
    while *column + VECTORS * L::COUNT <= band.out.columns() {
        gemm_tile::<L, T, ROWS, VECTORS>(lanes, band, *column);
        *column += VECTORS * L::COUNT;
    }
}

fn holds<T>(matrix: Strided<'_, T>, rows: usize, columns: usize) -> bool {
    rows == 0 || (rows - 1) * matrix.stride + columns <= matrix.values.len()
}

#[inline(always)]
fn gemm_tile<L: Lanes, T: Widen, const ROWS: usize, const VECTORS: usize>(
    lanes: L,
    band: &mut Gemm<'_, T>,
    column: usize,
) {
    let (left, right, depth, width) = (band.left, band.right, band.depth, VECTORS * L::COUNT);
    assert!(holds(left, ROWS, depth) && holds(right, depth, column + width));
    let mut sums = [[lanes.zero(); VECTORS]; ROWS];
    for (row, sums) in sums.iter_mut().enumerate() {
        let out = &band.out.row(row)[column..][..width];
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = lanes.load(&out[vector * L::COUNT..]);
        }
    }
    for k in 0..depth {
        let at = k * right.stride + column;
        for line in 0..(width * size_of::<T>()).div_ceil(LINE_BYTES) {
            let upcoming = band.upcoming.as_ptr().wrapping_add(at).cast::<u8>();
            prefetch(upcoming.wrapping_add(line * LINE_BYTES));
        }
        // SAFETY: `left` was checked to hold `ROWS` rows of `depth` columns.
        let factor = |row: usize| unsafe { *left.values.get_unchecked(row * left.stride + k) };
        let right = right.values.as_ptr().wrapping_add(at);
        // Only the shorter side of the tile has room in the registers.
        if ROWS < VECTORS {
            let mut factors = [lanes.zero(); ROWS];
            for (row, splat) in factors.iter_mut().enumerate() {
                *splat = lanes.splat(factor(row));
            }
            let at_once = loads_at_once::<L>(ROWS * (VECTORS + 1)).min(VECTORS / 2);
            for part in 0..VECTORS / at_once {
                let mut values = [lanes.zero(); VECTORS];
                for (index, value) in values[..at_once].iter_mut().enumerate() {
                    let vector = part * at_once + index;
                    // SAFETY: `right` was checked to hold these columns of `depth` rows.
                    *value = unsafe { T::load(lanes, right.add(vector * L::COUNT)) };
                }
                for (index, &value) in values[..at_once].iter().enumerate() {
                    let vector = part * at_once + index;
                    for (sums, factor) in sums.iter_mut().zip(factors) {
                        sums[vector] = lanes.mul_add_in_place(sums[vector], factor, value);
                    }
                }
            }
            continue;
        }
        let mut values = [lanes.zero(); VECTORS];
        for (vector, value) in values.iter_mut().enumerate() {
            // SAFETY: as above.
            *value = unsafe { T::load(lanes, right.add(vector * L::COUNT)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = lanes.splat(factor(row));
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = lanes.mul_add(factor, value, *sum);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        let out = &mut band.out.row(row)[column..][..width];
        for (vector, sum) in sums.iter().enumerate() {
            lanes.store(*sum, &mut out[vector * L::COUNT..]);
        }
    }
}
