//! Hyper-connections: the weights that mix several residual streams, and the sums by those weights.

use ndarray::{Array1, ArrayView1, Axis, s};
use tokscope_engine::Node;
use tokscope_engine::internal::Sinkhorn;

use super::pointwise::sigmoid;
use super::tolerance::{F32_UNIT, Tolerance, lengths};
use super::{Rows, Site, parameter};

#[derive(Clone)]
pub struct StreamWeights {
    pub settings: Sinkhorn,
    pub base: Array1<f64>,
    /// One for each weight.
    pub scales: Array1<f64>,
    /// The most that a weight for writing can be.
    pub most_written: f64,
}

impl StreamWeights {
    pub fn new(node: &Node, settings: Sinkhorn) -> Self {
        let [base, scales] =
            ["base", "scale"].map(|name| parameter(node, name).unwrap_or_default());
        let scales = (0..base.len()).map(|at| scales[(at / settings.streams).min(2)]).collect();
        Self { settings, base, scales, most_written: 2.0 }
    }

    pub fn apply(&self, input: Rows) -> Rows {
        let (streams, epsilon) = (self.settings.streams, f64::from(self.settings.epsilon));
        let mut rows = input * &self.scales + &self.base;
        for mut row in rows.rows_mut() {
            row.slice_mut(s![..streams]).mapv_inplace(|it| sigmoid(it) + epsilon);
            if row.len() > streams {
                row.slice_mut(s![streams..2 * streams])
                    .mapv_inplace(|it| self.most_written * sigmoid(it));
                let mixing = self.balanced(row.slice(s![2 * streams..]));
                row.slice_mut(s![2 * streams..]).assign(&mixing.flatten());
            }
        }
        rows
    }

    fn balanced(&self, scores: ArrayView1<'_, f64>) -> Rows {
        let Sinkhorn { streams, iterations, epsilon } = self.settings;
        let (epsilon, peak) = (f64::from(epsilon), scores.fold(f64::MIN, |peak, it| it.max(peak)));
        let sums = |matrix: &Rows, axis| matrix.sum_axis(Axis(axis)).insert_axis(Axis(axis));
        let powers = Rows::from_shape_fn((streams, streams), |(row, at)| {
            (scores[row * streams + at] - peak).exp()
        });
        let mut matrix = &powers / sums(&powers, 1) + epsilon;
        for iteration in 0..iterations {
            if iteration > 0 {
                matrix = &matrix / (sums(&matrix, 1) + epsilon);
            }
            matrix = &matrix / (sums(&matrix, 0) + epsilon);
        }
        matrix
    }

    /// An absolute error in a score is a relative one in its weight. Each turn of Sinkhorn's
    /// corrects the one before, so their roundings do not pile up.
    pub fn allowance(&self, tolerance: Tolerance, input: &Rows, output: &Rows) -> Array1<f64> {
        let sizes = (input * &self.scales).abs() + self.base.abs();
        let of_turns = (2 * self.settings.iterations) as f64;
        lengths(&((sizes * 2.0 + 4.0) * output)) * tolerance.unit
            + lengths(output) * of_turns.sqrt() * F32_UNIT
    }
}

/// Reads the streams, or with a block's output as a third input, writes them.
#[derive(Clone, Copy)]
pub struct StreamSum {
    /// The weight of one stream in another, given their count and the weights' row.
    pub mixing: fn(ArrayView1<'_, f64>, usize, [usize; 2]) -> f64,
    /// The same for a stream that is read, or for the block's share in one that is written.
    pub share: fn(ArrayView1<'_, f64>, usize) -> f64,
}

impl StreamSum {
    pub const RIGHT: Self = Self {
        mixing: |weights, count, [from, to]| weights[(2 + from) * count + to],
        share: |weights, place| weights[place],
    };

    /// They add up to the output.
    pub fn terms(self, site: &Site<'_>, tokens: &[usize]) -> Vec<Rows> {
        let (streams, weights) = (site.input(0, tokens), site.input(1, tokens));
        let block = (site.inputs.len() > 2).then(|| site.input(2, tokens));
        let width = block.as_ref().map_or(site.node.width, Rows::ncols);
        let count = streams.ncols() / width;
        let term = |value: &dyn Fn(usize, usize, usize) -> f64| {
            Rows::from_shape_fn((tokens.len(), site.node.width), |(row, at)| {
                value(row, at / width, at % width)
            })
        };
        let of_stream = |from: usize| {
            term(&|row, to, at| {
                let weight = match block {
                    Some(_) => (self.mixing)(weights.row(row), count, [from, to]),
                    None => (self.share)(weights.row(row), from),
                };
                weight * streams[(row, from * width + at)]
            })
        };
        let of_block = block.iter().map(|block| {
            term(&|row, to, at| (self.share)(weights.row(row), count + to) * block[(row, at)])
        });
        (0..count).map(of_stream).chain(of_block).collect()
    }
}
