//! The norms and the activations.

use ndarray::{Array1, Zip};
use tokscope_engine::Tensor;
use tokscope_engine::internal::Function;

use super::rounding::Rounding;
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, vector_of};

#[derive(Clone)]
pub struct Norm {
    pub weight: Array1<f64>,
    pub bias: Option<Array1<f64>>,
    /// Channels that share a mean square: a whole row, or one head.
    pub span: usize,
    pub epsilon: f64,
    pub epsilon_outside_root: bool,
    pub subtracts_mean: bool,
    /// The squares are divided by one less than their number.
    pub is_unbiased: bool,
}

impl Norm {
    pub fn rms(weight: Option<&Tensor>, span: usize, epsilon: f32) -> Self {
        Self {
            weight: weight.map_or_else(|| Array1::ones(span), vector_of),
            bias: None,
            span,
            epsilon: epsilon.into(),
            epsilon_outside_root: false,
            subtracts_mean: false,
            is_unbiased: false,
        }
    }

    pub fn layer(weight: &Tensor, bias: Option<&Tensor>, epsilon: f32) -> Self {
        Self {
            bias: bias.map(vector_of),
            subtracts_mean: true,
            ..Self::rms(Some(weight), weight.columns(), epsilon)
        }
    }

    /// The rows without their means, if those are subtracted.
    pub fn centred(&self, mut rows: Rows) -> Rows {
        let span = self.span.min(rows.ncols());
        if self.subtracts_mean {
            for mut row in rows.exact_chunks_mut((1, span)) {
                row -= row.sum() / row.len() as f64;
            }
        }
        rows
    }

    pub fn without_bias(&self, output: &Rows) -> Rows {
        self.bias.as_ref().map_or_else(|| output.clone(), |bias| output - bias)
    }

    pub fn apply(&self, rows: Rows) -> Rows {
        let mut rows = self.centred(rows);
        let span = self.span.min(rows.ncols());
        for mut row in rows.exact_chunks_mut((1, span)) {
            let count = row.len() - usize::from(self.is_unbiased);
            let mean_square = row.fold(0.0, |sum, value| sum + value * value) / count as f64;
            row /= match self.epsilon_outside_root {
                true => mean_square.sqrt() + self.epsilon,
                false => (mean_square + self.epsilon).sqrt(),
            };
        }
        rows *= &Array1::from_iter(self.weight.iter().copied().cycle().take(rows.ncols()));
        self.bias.iter().for_each(|bias| rows += bias);
        rows
    }

    /// The input, the normalised value, the weight and the product are each rounded; so are any
    /// bias and the sum with it.
    pub fn allowance(&self, tolerance: Tolerance, input: &Rows, output: &Rows) -> Array1<f64> {
        let scaled = self.without_bias(output);
        let sum_unit = summation(output.ncols(), F32_UNIT);
        let mut allowed = tolerance.roundings(4.0, &scaled) + lengths(&scaled) * sum_unit;
        if self.bias.is_some() {
            allowed +=
                &(tolerance.roundings(1.0, &(output - &scaled)) + tolerance.roundings(1.0, output));
        }
        if self.subtracts_mean {
            // An error in the mean, or in the part of the input that it cancels, is divided by the
            // deviation like the rest.
            let centred = self.centred(input.clone());
            let deviations =
                (lengths(&centred).pow2() / input.ncols() as f64 + self.epsilon).sqrt();
            let means = (input - centred).column(0).abs();
            allowed += &(means / deviations
                * self.weight.dot(&self.weight).sqrt()
                * (tolerance.unit + sum_unit));
        }
        allowed
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    /// The tanh form from a table of f16 values, as in llama.cpp.
    GeluTable,
    GeluErf,
    GeluSigmoid,
    Relu,
    ReluSquared,
    Sigmoid,
    Identity,
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

impl From<Function> for Activation {
    fn from(function: Function) -> Self {
        match function {
            Function::Silu => Self::Silu,
            Function::GeluTanh => Self::GeluTanh,
            Function::GeluErf => Self::GeluErf,
            Function::Sigmoid => Self::Sigmoid,
            Function::ReluSquared => Self::ReluSquared,
            Function::Identity => Self::Identity,
        }
    }
}

impl Activation {
    pub fn apply(self, x: f64) -> f64 {
        use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
        match self {
            Self::Silu => x * sigmoid(x),
            Self::GeluTanh => {
                0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Self::GeluTable => Rounding::F16.value(Self::GeluTanh.apply(Rounding::F16.value(x))),
            Self::GeluErf => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Self::GeluSigmoid => x * sigmoid(1.702 * x),
            Self::Relu => x.max(0.0),
            Self::ReluSquared => x.max(0.0).powi(2),
            Self::Sigmoid => sigmoid(x),
            Self::Identity => x,
        }
    }

    /// Without a gate. transformers computes these models' `1 + tanh` step by step at the precision of
    /// the values, so where it cancels, the error is a share of the input and not of the result.
    pub fn allowance_alone(self, tolerance: Tolerance, input: &Rows, output: &Rows) -> Array1<f64> {
        let cancellation = if self == Self::GeluTanh { tolerance.unit / 2.0 } else { 0.0 };
        self.allowance(tolerance, input, &Rows::ones(input.dim()), output)
            + lengths(input) * cancellation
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
        // PyTorch's erf is an approximation, which puts GELU off by up to 5.9 units of its input.
        let units = if self == Self::GeluErf { 6.0 } else { 1.0 };
        let cancellation = lengths(&(gate * up)) * units * F32_UNIT;
        // A table has its argument and its result rounded.
        let may_be_table = matches!(self, Self::GeluTanh | Self::GeluTable);
        let table_unit = if may_be_table { tolerance.gelu_table_unit } else { 0.0 };
        lengths(&(gate * up)) * 2.0 * table_unit
            + tolerance.roundings(4.0, output)
            + tolerance.roundings(1.0, &through_exp)
            + cancellation
            + lengths(up) * tolerance.underflow
    }
}
