//! Blocked linear algebra on all threads. The blocks depend only on the sizes, so the results do not
//! depend on the number of threads.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

/// Columns that are solved one by one between two matmuls.
const PANEL: usize = 64;

/// Calls `run` with each band of a matrix's rows, and the band's first row.
fn for_bands(mut matrix: ArrayViewMut2<f32>, run: impl Fn(usize, ArrayViewMut2<f32>) + Sync) {
    let rows = (matrix.nrows() / 6).clamp(16, 256).next_multiple_of(16);
    let bands: Vec<_> = matrix.axis_chunks_iter_mut(Axis(0), rows).enumerate().collect();
    // In a triangle the last bands are the longest.
    bands.into_iter().rev().par_bridge().for_each(|(index, band)| run(index * rows, band));
}

/// Adds `leftᵀ × right` to `sums`.
pub fn add_cross_products(sums: ArrayViewMut2<f32>, left: ArrayView2<f32>, right: ArrayView2<f32>) {
    for_bands(sums, |first, mut band| {
        let left = left.slice(s![.., first..first + band.nrows()]);
        general_mat_mul(1.0, &left.t(), &right, 1.0, &mut band);
    });
}

/// Adds `factor × xᵀ × x` to the lower triangle of `sums`. What lies above it is left undefined.
pub fn add_gram(sums: ArrayViewMut2<f32>, factor: f32, x: ArrayView2<f32>) {
    for_bands(sums, |first, mut band| {
        let end = first + band.nrows();
        let (left, right) = (x.slice(s![.., first..end]), x.slice(s![.., ..end]));
        general_mat_mul(factor, &left.t(), &right, 1.0, &mut band.slice_mut(s![.., ..end]));
    });
}

/// Replaces the lower triangle of a symmetric matrix with `L`, where `L × Lᵀ` is the matrix.
///
/// `least_pivots` are bounds that hold in exact arithmetic. They keep rounding from making a pivot
/// vanish.
pub fn cholesky(matrix: &mut Array2<f32>, least_pivots: &[f32]) {
    let size = matrix.nrows();
    for first in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - first);
        let rest = matrix.slice_mut(s![first.., first..]);
        let (panel, right) = rest.split_at(Axis(1), width);
        let (mut corner, mut below) = panel.split_at(Axis(0), width);
        for row in 0..width {
            for column in 0..=row {
                let known =
                    corner.slice(s![row, ..column]).dot(&corner.slice(s![column, ..column]));
                let left = corner[[row, column]] - known;
                corner[[row, column]] = match row == column {
                    true => left.max(least_pivots[first + row]).sqrt(),
                    false => left / corner[[column, column]],
                };
            }
        }
        if below.nrows() > 0 {
            for_bands(below.view_mut(), |_, band| divide_by_transpose(band, corner.view()));
            add_gram(right.split_at(Axis(0), width).1, -1.0, below.t());
        }
    }
}

/// Replaces `rows` with `rows × L⁻ᵀ`, on this thread. `L` is the lower triangle of `lower`.
fn divide_by_transpose(mut rows: ArrayViewMut2<f32>, lower: ArrayView2<f32>) {
    let size = lower.nrows();
    for first in (0..size).step_by(PANEL) {
        let end = (first + PANEL).min(size);
        let (solved, mut panel) = rows.slice_mut(s![.., ..end]).split_at(Axis(1), first);
        general_mat_mul(-1.0, &solved, &lower.slice(s![first..end, ..first]).t(), 1.0, &mut panel);
        for (column, factors) in lower.slice(s![first..end, first..end]).outer_iter().enumerate() {
            let factors = factors.to_slice().expect("rows are contiguous");
            for row in panel.rows_mut() {
                let row = row.into_slice().expect("rows are contiguous");
                let known: f32 = row[..column].iter().zip(factors).map(|(a, b)| a * b).sum();
                row[column] = (row[column] - known) / factors[column];
            }
        }
    }
}

/// Replaces `rows` with `rows × L⁻¹`, on this thread.
fn divide(mut rows: ArrayViewMut2<f32>, lower: ArrayView2<f32>) {
    let size = lower.nrows();
    for first in (0..size).step_by(PANEL).rev() {
        let end = (first + PANEL).min(size);
        let (mut panel, solved) = rows.slice_mut(s![.., first..]).split_at(Axis(1), end - first);
        general_mat_mul(-1.0, &solved, &lower.slice(s![end.., first..end]), 1.0, &mut panel);
        let corner = lower.slice(s![first..end, first..end]);
        for (column, factors) in corner.outer_iter().enumerate().rev() {
            let factors = factors.to_slice().expect("rows are contiguous");
            for row in panel.rows_mut() {
                let row = row.into_slice().expect("rows are contiguous");
                row[column] /= factors[column];
                let value = row[column];
                row[..column]
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(it, factor)| *it -= value * factor);
            }
        }
    }
}

/// Replaces `rows` with `rows × (L × Lᵀ)⁻¹`.
pub fn solve(rows: ArrayViewMut2<f32>, lower: ArrayView2<f32>) {
    for_bands(rows, |_, mut band| {
        divide_by_transpose(band.view_mut(), lower);
        divide(band, lower);
    });
}

#[cfg(test)]
pub mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    pub fn random(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
        let mut random = rand_pcg::Pcg64::seed_from_u64(seed);
        Array2::from_shape_simple_fn((rows, columns), || random.random_range(-1.0..1.0))
    }

    #[test]
    fn solving_undoes_a_product_with_the_factored_matrix() {
        for size in [1, 32, PANEL + 1, 3 * PANEL + 32] {
            let (x, wanted) = (random(3 * size, size, 1), random(37, size, 2));
            let mut factor = Array2::zeros((size, size));
            add_gram(factor.view_mut(), 1.0, x.view());
            cholesky(&mut factor, &vec![0.0; size]);
            let mut found = wanted.dot(&x.t().dot(&x));
            solve(found.view_mut(), factor.view());
            assert!((found - wanted).iter().all(|error| error.abs() < 1e-4), "{size}");
        }
    }
}
