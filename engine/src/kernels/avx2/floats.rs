//! F32, F16 and BF16 weights times f32 activations, read as the file stores them.
//!
//! Each output has eight partial sums along its row, folded in one fixed order, so the shape of
//! the register tile does not change a bit of it.

use std::arch::x86_64::*;

use super::vector::{LANES, Widen, prefetch, sum_lanes};
use crate::kernels::tile::Tile;

const ROWS: usize = 4;
const TOKENS: usize = 3;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn multiply<W: Widen>(rows: &[&[u8]], input: &[f32], mut out: Tile<'_>) {
    let columns = input.len() / out.rows();
    for (index, input) in input.chunks(TOKENS * columns).enumerate() {
        let mut out = out.take_rows(TOKENS);
        for rows in rows.chunks(ROWS) {
            // A short last tile repeats a row, whose results are dropped.
            let rows = std::array::from_fn(|row| rows[row.min(rows.len() - 1)]);
            let out = out.take_columns(ROWS);
            match (out.rows(), index) {
                (1, _) => tile::<W, 1, true>(rows, input, out),
                (2, _) => tile::<W, 2, true>(rows, input, out),
                (_, 0) => tile::<W, TOKENS, true>(rows, input, out),
                _ => tile::<W, TOKENS, false>(rows, input, out),
            }
        }
    }
}

/// `COLD` weights are being read for the first time, so the next rows are fetched ahead.
#[target_feature(enable = "avx2,fma,f16c")]
fn tile<W: Widen, const N: usize, const COLD: bool>(
    rows: [&[u8]; ROWS],
    input: &[f32],
    mut out: Tile<'_>,
) {
    let columns = input.len() / N;
    let row_bytes = columns * size_of::<W>();
    assert!(rows.iter().all(|row| row.len() == row_bytes));
    let whole = columns - columns % LANES;
    let mut sums = [[_mm256_setzero_ps(); ROWS]; N];
    for step in 0..columns / LANES {
        let column = step * LANES;
        if COLD {
            for line in 0..size_of::<W>() / 2 {
                let walked = ROWS * column * size_of::<W>();
                prefetch(rows[0].as_ptr(), ROWS * row_bytes + walked + 64 * line);
            }
        }
        let mut values = [_mm256_setzero_ps(); N];
        for (token, value) in values.iter_mut().enumerate() {
            // SAFETY: the input has `N` rows of `columns`, and `column + 8 <= columns`.
            *value = unsafe { f32::load(input.as_ptr().add(token * columns + column)) };
        }
        for (row, bytes) in rows.iter().enumerate() {
            // SAFETY: each row was checked to hold `columns` weights.
            let weights = unsafe { W::load(bytes.as_ptr().cast::<W>().add(column)) };
            for (sums, value) in sums.iter_mut().zip(values) {
                sums[row] = _mm256_fmadd_ps(weights, value, sums[row]);
            }
        }
    }
    let mut totals = [[0.0; ROWS]; N];
    for (totals, sums) in totals.iter_mut().zip(sums) {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = sum_lanes(sum);
        }
    }
    for (token, totals) in totals.iter_mut().enumerate() {
        for column in whole..columns {
            for (total, row) in totals.iter_mut().zip(rows) {
                let weight: W =
                    bytemuck::pod_read_unaligned(&row[column * size_of::<W>()..][..size_of::<W>()]);
                *total = weight.widen().mul_add(input[token * columns + column], *total);
            }
        }
        for (out, total) in out.row(token).iter_mut().zip(totals) {
            *out = *total;
        }
    }
}
