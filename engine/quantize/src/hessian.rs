//! What an error in each of a matrix's columns does to its output.
//!
//! If a row of weights is off by `e`, its output is off by `e × H × eᵀ` in the mean square, where the
//! Hessian `H` is the mean of `xᵀ × x` over the inputs `x`. A Hessian from one text overstates what is
//! known of others, so it is damped: drawn towards its diagonal, and that towards an even one.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use crate::linalg::{add_cross_products, add_gram, cholesky, solve};

/// The longest sub-block. The shortest is half of it.
pub const GROUP: usize = 32;
/// Tokens in one matmul.
const BATCH: usize = 512;

/// The share of each mean square that is added to it. It grows with the columns for each token.
const SHRINKAGE: f32 = 0.05;
const SHRINKAGE_PER_COLUMN: f32 = 0.5;
/// The share of the median mean square that is added to all. With only so many tokens, it is 1 more.
const FLOOR: f32 = 0.3;
const FEW_TOKENS: f32 = 64.0;
/// A tied output matrix is the embedding too, where every column counts alike. This share of the mean
/// diagonal is added for that.
const TIED_FLOOR: f32 = 0.1;
/// A regression overfits sooner than rounding does, so it has this much more shrinkage, and so many
/// times the floor.
const RIDGE_SHRINKAGE: f32 = 0.1;
const RIDGE_FLOORS: f32 = 3.0;

/// A damped Hessian, ready for the solver. A *place* is a column's index in its order.
pub struct Hessian {
    /// The column at each place. The places are rounded from the last to the first.
    pub order: Vec<usize>,
    /// By place.
    pub diagonal: Vec<f32>,
    /// The Cholesky factor, by place, in the lower triangle. `None` if only the diagonal is known.
    pub factor: Option<Array2<f32>>,
}

impl Hessian {
    /// Every column counts alike.
    pub fn identity(columns: usize) -> Self {
        Self::from_mean_squares(&vec![0.0; columns], 0.0)
    }

    /// From the diagonal alone, as an importance matrix has it.
    pub fn from_mean_squares(mean_squares: &[f32], tokens: f32) -> Self {
        let order = important_last(mean_squares);
        let floor = floor(mean_squares, tokens);
        let diagonal = order.iter().map(|&column| mean_squares[column] + floor).collect();
        Self { order, diagonal, factor: None }
    }
}

/// A Hessian as it was measured, with the inputs that it is from.
pub struct Moments<'a> {
    inputs: &'a [&'a [f32]],
    order: Vec<usize>,
    /// By place, in the lower triangle.
    matrix: Array2<f32>,
    shrinkage: f32,
    floor: f32,
}

impl<'a> Moments<'a> {
    /// `inputs` has a row for each token, or none. `None` if they are not finite.
    pub fn new(inputs: &'a [&'a [f32]], columns: usize) -> Option<Self> {
        let tokens = inputs.len().max(1) as f32;
        let mut mean_squares = sums_of_squares(inputs, columns)?;
        mean_squares.iter_mut().for_each(|sum| *sum /= tokens);
        let order = important_last(&mean_squares);
        let mut matrix = Array2::zeros((columns, columns));
        for batch in inputs.chunks(BATCH) {
            add_gram(matrix.view_mut(), 1.0 / tokens, by_place(batch, &order).view());
        }
        let shrinkage = SHRINKAGE + SHRINKAGE_PER_COLUMN * columns as f32 / tokens;
        Some(Self { inputs, order, matrix, shrinkage, floor: floor(&mean_squares, tokens) })
    }

    /// The matrix that best predicts each token's row of `targets` from its input.
    pub fn regress(&self, targets: ArrayView2<f32>) -> Array2<f32> {
        let mut weights = Array2::zeros((targets.ncols(), self.order.len()));
        let batches = targets.axis_chunks_iter(Axis(0), BATCH).zip(self.inputs.chunks(BATCH));
        for (targets, inputs) in batches {
            add_cross_products(weights.view_mut(), targets, by_place(inputs, &self.order).view());
        }
        weights /= self.inputs.len() as f32;
        let mut factor = self.matrix.clone();
        damp_and_factor(&mut factor, self.shrinkage + RIDGE_SHRINKAGE, RIDGE_FLOORS * self.floor);
        solve(weights.view_mut(), factor.view());
        for mut row in weights.rows_mut() {
            let by_place = row.to_vec();
            self.order.iter().zip(by_place).for_each(|(&column, weight)| row[column] = weight);
        }
        weights
    }

    /// With few tokens, as a rare expert has, this comes close to [`Hessian::identity`].
    pub fn into_hessian(self, is_tied: bool) -> Hessian {
        let Self { order, mut matrix, shrinkage, mut floor, .. } = self;
        if is_tied {
            floor += TIED_FLOOR * matrix.diag().sum() / order.len() as f32;
        }
        let diagonal = damp_and_factor(&mut matrix, shrinkage, floor);
        Hessian { order, diagonal, factor: Some(matrix) }
    }
}

/// Returns the damped diagonal.
fn damp_and_factor(matrix: &mut Array2<f32>, shrinkage: f32, floor: f32) -> Vec<f32> {
    let damping = matrix.diag().mapv(|mean_square| floor + shrinkage * (mean_square + floor));
    matrix.diag_mut().scaled_add(1.0, &damping);
    let diagonal = matrix.diag().to_vec();
    cholesky(matrix, &damping.to_vec());
    diagonal
}

/// The same rows with a column for each place.
fn by_place(rows: &[&[f32]], order: &[usize]) -> Array2<f32> {
    let mut values = vec![0.0; rows.len() * order.len()];
    values.par_chunks_mut(order.len()).zip(rows).for_each(|(out, row)| {
        out.iter_mut().zip(order).for_each(|(out, &column)| *out = row[column]);
    });
    Array2::from_shape_vec((rows.len(), order.len()), values).expect("it was sized")
}

/// Of each column. `None` if they are not finite.
pub fn sums_of_squares(rows: &[&[f32]], columns: usize) -> Option<Vec<f32>> {
    let mut sums = vec![0.0f64; columns];
    for row in rows {
        sums.iter_mut().zip(*row).for_each(|(sum, &value)| *sum += f64::from(value * value));
    }
    sums.into_iter().map(|sum| Some(sum as f32).filter(|sum| sum.is_finite())).collect()
}

/// Keeps a column that was quiet on these tokens from being sacrificed.
fn floor(mean_squares: &[f32], tokens: f32) -> f32 {
    let mut active: Vec<_> = mean_squares.iter().copied().filter(|it| it.is_normal()).collect();
    if active.is_empty() {
        return 1.0;
    }
    let middle = active.len() / 2;
    let median = *active.select_nth_unstable_by(middle, f32::total_cmp).1;
    median * (FLOOR + FEW_TOKENS / tokens.max(1.0))
}

/// The largest inputs are rounded first, while the most columns are left to make up for them.
/// A sub-block's columns stay together, since its scale is chosen as they are rounded.
fn important_last(mean_squares: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..mean_squares.len()).collect();
    let importance = |run: &[usize]| run.iter().map(|&it| mean_squares[it]).sum::<f32>();
    for (len, within) in [(1, GROUP / 2), (GROUP / 2, GROUP), (GROUP, order.len())] {
        for places in order.chunks_mut(within) {
            let mut runs: Vec<_> = places.chunks(len).map(|run| (importance(run), run)).collect();
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            let sorted: Vec<_> = runs.into_iter().flat_map(|(_, run)| run).copied().collect();
            places.copy_from_slice(&sorted);
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::tests::random;

    #[test]
    fn an_expert_with_few_tokens_weighs_its_columns_almost_alike() {
        const COLUMNS: usize = 512;
        let inputs = random(4, COLUMNS, 0);
        let rows: Vec<_> = inputs.as_slice().unwrap().chunks(COLUMNS).collect();
        for tokens in [0, 1, 4] {
            let hessian = Moments::new(&rows[..tokens], COLUMNS).unwrap().into_hessian(false);
            let factor = hessian.factor.unwrap();
            for ((row, column), value) in factor.indexed_iter().filter(|((i, j), _)| j <= i) {
                let expected = f32::from(row == column);
                assert!((value / factor[[0, 0]] - expected).abs() < 0.1, "{tokens} tokens");
            }
        }
    }
}
