//! The norm and the gate.

use ndarray::{Array1, Zip};
use tokscope_engine::{Config, Tensor};

use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, vector_of};

#[derive(Clone)]
pub struct Norm {
    pub weight: Array1<f64>,
    /// Channels that share a mean square: a whole row, or one head.
    pub span: usize,
    pub epsilon: f64,
    pub epsilon_outside_root: bool,
    pub subtracts_mean: bool,
}

impl Norm {
    pub fn new(config: &Config, weight: &Tensor) -> Self {
        Self {
            weight: vector_of(weight),
            span: weight.columns(),
            epsilon: config.norm_epsilon.into(),
            epsilon_outside_root: false,
            subtracts_mean: false,
        }
    }

    pub fn apply(&self, mut rows: Rows) -> Rows {
        let span = self.span.min(rows.ncols());
        for mut row in rows.exact_chunks_mut((1, span)) {
            if self.subtracts_mean {
                row -= row.sum() / row.len() as f64;
            }
            let mean_square = row.fold(0.0, |sum, value| sum + value * value) / row.len() as f64;
            row /= match self.epsilon_outside_root {
                true => mean_square.sqrt() + self.epsilon,
                false => (mean_square + self.epsilon).sqrt(),
            };
        }
        let weights = Array1::from_iter(self.weight.iter().copied().cycle().take(rows.ncols()));
        rows * &weights
    }

    /// The input, the normalised value, the weight and the product are each rounded.
    pub fn allowance(tolerance: Tolerance, output: &Rows) -> Array1<f64> {
        tolerance.roundings(4.0, output) + lengths(output) * summation(output.ncols(), F32_UNIT)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
    GeluSigmoid,
    Relu,
    Sigmoid,
    Identity,
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

impl Activation {
    pub fn of(config: &Config) -> Self {
        match config.family.activation() {
            tokscope_engine::Activation::Gelu => Self::GeluTanh,
            _ => Self::Silu,
        }
    }

    pub fn apply(self, x: f64) -> f64 {
        use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
        match self {
            Self::Silu => x * sigmoid(x),
            Self::GeluTanh => {
                0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Self::GeluErf => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Self::GeluSigmoid => x * sigmoid(1.702 * x),
            Self::Relu => x.max(0.0),
            Self::Sigmoid => sigmoid(x),
            Self::Identity => x,
        }
    }

    /// Four roundings, and that of a negative gate once more for each unit of its size.
    pub fn allowance(
        self,
        tolerance: Tolerance,
        gate: &Rows,
        up: &Rows,
        output: &Rows,
    ) -> Array1<f64> {
        let through_exp = Zip::from(gate).and(output).map_collect(|gate, out| gate.min(0.0) * out);
        // GELU is computed as 1 + erf, whose error does not shrink with the result.
        let cancellation = lengths(&(gate * up)) * F32_UNIT;
        // A table has its argument and its result rounded.
        let table_unit = if self == Self::GeluTanh { tolerance.gelu_table_unit } else { 0.0 };
        lengths(&(gate * up)) * 2.0 * table_unit
            + tolerance.roundings(4.0, output)
            + tolerance.roundings(1.0, &through_exp)
            + cancellation
            + lengths(up) * tolerance.underflow
    }
}
