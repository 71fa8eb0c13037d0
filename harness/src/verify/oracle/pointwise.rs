//! The norm and the gate.

use ndarray::{Array1, Zip};
use tokscope_engine::{Config, Tensor};

use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, vector_of};

#[derive(Clone)]
pub struct Norm {
    pub weight: Array1<f64>,
    pub epsilon: f64,
    pub epsilon_outside_root: bool,
    pub subtracts_mean: bool,
}

impl Norm {
    pub fn new(config: &Config, weight: &Tensor) -> Self {
        Self {
            weight: vector_of(weight),
            epsilon: config.norm_epsilon.into(),
            epsilon_outside_root: false,
            subtracts_mean: false,
        }
    }

    pub fn apply(&self, mut rows: Rows) -> Rows {
        for mut row in rows.rows_mut() {
            if self.subtracts_mean {
                row -= row.sum() / row.len() as f64;
            }
            let mean_square = row.dot(&row) / row.len() as f64;
            row /= match self.epsilon_outside_root {
                true => mean_square.sqrt() + self.epsilon,
                false => (mean_square + self.epsilon).sqrt(),
            };
        }
        rows * &self.weight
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
    pub fn allowance(tolerance: Tolerance, gate: &Rows, up: &Rows, output: &Rows) -> Array1<f64> {
        let through_exp = Zip::from(gate).and(output).map_collect(|gate, out| gate.min(0.0) * out);
        // GELU is computed as 1 + erf, whose error does not shrink with the result.
        let cancellation = lengths(&(gate * up)) * F32_UNIT;
        tolerance.roundings(4.0, output)
            + tolerance.roundings(1.0, &through_exp)
            + cancellation
            + lengths(up) * tolerance.underflow
    }
}
