//! Rounds a matrix so that its output changes least.
//!
//! This is GPTQ in its LDLQ form. With `H = L × Lᵀ`, a row's loss is `|e × L|²`, whose term `j` holds
//! only the errors from place `j` on. So the places are rounded from the last to the first, each
//! towards the value that cancels its term. A sub-block is rounded in that way on each of several
//! grids, and keeps the one with the least loss.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};
use tokscope_engine::DType;
use tokscope_engine::internal::{Scheme, Unpacked};

use crate::grids::{Grids, LANES, Lanes, code_of, nearest_levels, start_block};
use crate::hessian::{GROUP, Hessian};

/// A row in a quantized type.
pub struct Rounded {
    pub bytes: Vec<u8>,
    /// The mean square error of its output.
    pub loss: f32,
}

/// Runs on this thread. `compensation` is the share of each error that later places make up for.
pub fn round(
    weights: ArrayView2<f32>,
    dtype: DType,
    hessian: &Hessian,
    compensation: f32,
) -> Vec<Rounded> {
    let scheme = dtype.scheme().expect("the type is quantized");
    let ((rows, columns), len) = (weights.dim(), scheme.sub_block_len());
    let factor = hessian.factor.as_ref().filter(|_| compensation > 0.0);
    let all = weights.to_slice().expect("it is contiguous");
    let mut blocks: Vec<_> = all.chunks(scheme.len()).map(|it| start_block(scheme, it)).collect();
    let mut errors = Array2::zeros((rows, columns));
    let mut carried = Array2::zeros((rows, len));
    let mut losses = vec![0.0; rows];
    for places in (0..columns).step_by(len).rev().map(|first| first..first + len) {
        if let Some(factor) = factor {
            let done = errors.slice(s![.., places.end..]);
            let factor = factor.slice(s![places.end.., places.clone()]);
            general_mat_mul(compensation, &done, &factor, 0.0, &mut carried);
        }
        let sub_block = match factor {
            Some(factor) => SubBlock::linked(scheme, factor.view(), places.clone(), compensation),
            None => SubBlock::unlinked(scheme, &hessian.diagonal[places.clone()]),
        };
        let order = &hessian.order[places.clone()];
        for (row, blocks) in blocks.chunks_mut(columns / scheme.len()).enumerate() {
            let (mut values, mut targets) = ([0.0; GROUP], [0.0; GROUP]);
            for (at, &column) in order.iter().enumerate() {
                values[at] = weights[[row, column]];
                targets[at] = values[at] + carried[[row, at]] / sub_block.roots[at];
            }
            let block = &mut blocks[order[0] / scheme.len()];
            let best = sub_block.search(block, &values, &targets);
            best.grids.store(best.lane, scheme, block, order[0] % scheme.len() / len);
            for (at, &column) in order.iter().enumerate() {
                block.codes[column % scheme.len()] = code_of(scheme, best.levels[at][best.lane]);
                errors[[row, places.start + at]] = best.errors[at][best.lane];
            }
            losses[row] += best.loss;
        }
    }
    let pack = |(blocks, loss): (&[Unpacked], f32)| {
        let mut bytes = Vec::new();
        blocks.iter().for_each(|block| block.pack(dtype, &mut bytes));
        Rounded { bytes, loss }
    };
    blocks.chunks(columns / scheme.len()).zip(losses).map(pack).collect()
}

/// The part of the factor that links one sub-block's places.
struct SubBlock {
    scheme: Scheme,
    /// The factor's diagonal.
    roots: [f32; GROUP],
    /// `feedback[j][i]` is how far an error at `i` moves the target of `j`, which is before it.
    feedback: Option<[[f32; GROUP]; GROUP]>,
}

/// A sub-block rounded on some grids, and the best of them.
#[derive(Default)]
struct Trial {
    grids: Grids,
    levels: [Lanes; GROUP],
    errors: [Lanes; GROUP],
    lane: usize,
    loss: f32,
}

impl SubBlock {
    fn unlinked(scheme: Scheme, diagonal: &[f32]) -> Self {
        let roots = std::array::from_fn(|at| diagonal.get(at).map_or(1.0, |it| it.sqrt()));
        Self { scheme, roots, feedback: None }
    }

    fn linked(scheme: Scheme, factor: ArrayView2<f32>, places: Range<usize>, share: f32) -> Self {
        let corner = factor.slice(s![places.clone(), places]);
        let mut roots = [1.0; GROUP];
        let mut feedback = [[0.0; GROUP]; GROUP];
        for at in 0..corner.nrows() {
            roots[at] = corner[[at, at]];
            for later in at + 1..corner.nrows() {
                feedback[at][later] = share * corner[[later, at]] / roots[at];
            }
        }
        Self { scheme, roots, feedback: Some(feedback) }
    }

    /// `targets` are the weights, moved to make up for the sub-blocks that are done.
    fn search(&self, block: &Unpacked, weights: &[f32; GROUP], targets: &[f32; GROUP]) -> Trial {
        let len = self.scheme.sub_block_len();
        // The values that would leave no loss, if they could be stored.
        let mut ideal = *targets;
        if let Some(feedback) = &self.feedback {
            for at in (0..len).rev() {
                let moves = (at + 1..len).map(|it| feedback[at][it] * (weights[it] - ideal[it]));
                ideal[at] += moves.sum::<f32>();
            }
        }
        let costs = self.costs(weights);
        let (mut best, mut trial) = (Trial::default(), Trial::default());
        for (round, grids) in Grids::around(self.scheme, block, &ideal[..len]).iter().enumerate() {
            self.round(grids, weights, targets, &costs, &mut trial);
            if round == 0 || trial.loss < best.loss {
                std::mem::swap(&mut best, &mut trial);
            }
        }
        best
    }

    /// What a unit of squared error costs at each place.
    fn costs(&self, weights: &[f32; GROUP]) -> [f32; GROUP] {
        let squares: f32 = weights.iter().map(|it| it * it).sum();
        let mean_square = squares / self.scheme.sub_block_len() as f32;
        // Inputs tend to line up with a row's large weights, which a diagonal does not show.
        let is_guessed = self.feedback.is_none() && mean_square.is_normal();
        let guess = |weight: f32| {
            if is_guessed { (0.5 + 0.5 * weight * weight / mean_square).sqrt() } else { 1.0 }
        };
        std::array::from_fn(|at| self.roots[at].powi(2) * guess(weights[at]))
    }

    fn round(
        &self,
        grids: &Grids,
        weights: &[f32; GROUP],
        targets: &[f32; GROUP],
        costs: &[f32; GROUP],
        into: &mut Trial,
    ) {
        let Grids { steps, mins } = *grids;
        let inverses = steps.map(|step| 1.0 / step);
        let len = self.scheme.sub_block_len();
        let mut losses = [0.0; LANES];
        for at in (0..len).rev() {
            let mut target = [targets[at]; LANES];
            if let Some(feedback) = &self.feedback {
                for (factor, errors) in feedback[at][at + 1..len].iter().zip(&into.errors[at + 1..])
                {
                    target.iter_mut().zip(errors).for_each(|(it, error)| *it += factor * error);
                }
            }
            let in_steps = std::array::from_fn(|lane| (target[lane] + mins[lane]) * inverses[lane]);
            let levels = nearest_levels(self.scheme, in_steps);
            for lane in 0..LANES {
                let stored = steps[lane] * levels[lane] - mins[lane];
                into.errors[at][lane] = weights[at] - stored;
                losses[lane] += (target[lane] - stored).powi(2) * costs[at];
            }
            into.levels[at] = levels;
        }
        into.lane =
            (0..LANES).fold(0, |best, it| if losses[it] < losses[best] { it } else { best });
        (into.grids, into.loss) = (*grids, losses[into.lane]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hessian::Moments;
    use crate::linalg::tests::random;

    const COLUMNS: usize = 512;

    fn quantized_types() -> impl Iterator<Item = DType> {
        DType::ALL.into_iter().filter(|it| it.scheme().is_some())
    }

    fn errors_of(weights: &Array2<f32>, dtype: DType, rounded: &[Rounded]) -> Array2<f32> {
        let bytes: Vec<_> = rounded.iter().flat_map(|row| row.bytes.clone()).collect();
        let mut stored = Array2::zeros(weights.raw_dim());
        dtype.decode(&bytes, stored.as_slice_mut().unwrap());
        weights - stored
    }

    #[test]
    fn compensation_lowers_the_error_on_new_inputs_and_the_loss_is_that_of_the_stored_bytes() {
        // Inputs that lie mostly in a few directions.
        let inputs = |seed| {
            random(2000, 24, seed).dot(&random(24, COLUMNS, 0)) + random(2000, COLUMNS, seed + 1)
        };
        let (seen, unseen, weights) = (inputs(10), inputs(20), random(8, COLUMNS, 30));
        let rows: Vec<_> = seen.as_slice().unwrap().chunks(COLUMNS).collect();
        let hessian = Moments::new(&rows, COLUMNS).unwrap().into_hessian(false);
        let mut factor = hessian.factor.clone().unwrap();
        factor.indexed_iter_mut().filter(|((i, j), _)| j > i).for_each(|(_, it)| *it = 0.0);
        for dtype in quantized_types() {
            let [alone, compensated] =
                [0.0, 1.0].map(|it| round(weights.view(), dtype, &hessian, it));
            let [before, after] = [&alone, &compensated].map(|it| errors_of(&weights, dtype, it));
            let [old, new] = [&before, &after].map(|errors| errors.dot(&unseen.t()).pow2().sum());
            assert!(new < 0.5 * old, "{dtype}: {new} against {old}");
            let loss = after.select(ndarray::Axis(1), &hessian.order).dot(&factor).pow2().sum();
            let reported: f32 = compensated.iter().map(|row| row.loss).sum();
            approx::assert_relative_eq!(reported, loss, max_relative = 1e-3);
        }
    }

    #[test]
    fn zeros_constants_and_tiny_weights_are_stored_closely() {
        let mut weights = random(4, COLUMNS, 0);
        weights.row_mut(0).fill(0.0);
        weights.row_mut(1).fill(0.25);
        weights.row_mut(2).fill(-0.25);
        weights.row_mut(3).mapv_inplace(|it| it * 1e-12);
        for dtype in quantized_types() {
            let rounded = round(weights.view(), dtype, &Hessian::identity(COLUMNS), 1.0);
            let errors = errors_of(&weights, dtype, &rounded);
            assert!(errors.iter().all(|error| error.abs() < 0.01), "{dtype}: {errors}");
        }
    }
}
