//! Each operation once more, in f64 and with none of the engine's kernels.
//!
//! It gives the limits, the expected values of the kernel check, and, with one setting changed,
//! the prediction of each hypothesis about a fault.

pub mod attention;
pub mod pointwise;
pub mod projection;
pub mod rotation;
pub mod rounding;
pub mod tolerance;

use ndarray::{Array1, Array2, Zip};
use tokscope_engine::{Hook, Model, Point, Tensor};

use super::graph;
use crate::trace::table::Table;
use crate::trace::{Sequence, Trace};
use crate::verdict::score::{Gap, RowScore, Score};
use attention::Attention;
use pointwise::{Activation, Norm};
use projection::Projection;
use rotation::Rotation;
use tolerance::Tolerance;

/// One row for each of some tokens.
pub type Rows = Array2<f64>;

pub fn rows_of(table: &Table, tokens: &[usize]) -> Rows {
    let (mut row, mut all) =
        (vec![0.0; table.width], Vec::with_capacity(tokens.len() * table.width));
    for &token in tokens {
        table.read(token, &mut row);
        all.extend(row.iter().copied().map(f64::from));
    }
    Rows::from_shape_vec((tokens.len(), table.width), all).expect("the length was computed")
}

pub fn vector_of(tensor: &Tensor) -> Array1<f64> {
    tensor.to_vec().into_iter().map(f64::from).collect()
}

pub fn gaps(expected: &Rows, found: &Rows) -> Vec<Gap> {
    let (expected, found) = (expected.as_standard_layout(), found.as_standard_layout());
    let gap = |(expected, found): (ndarray::ArrayView1<f64>, ndarray::ArrayView1<f64>)| {
        Gap::between(
            expected.as_slice().expect("rows are contiguous"),
            found.as_slice().expect("rows are contiguous"),
        )
    };
    expected.rows().into_iter().zip(found.rows()).map(gap).collect()
}

pub fn row_scores(expected: &Rows, found: &Rows, allowed: &[f64]) -> Vec<RowScore> {
    gaps(expected, found)
        .into_iter()
        .zip(allowed)
        .map(|(gap, &allowed)| RowScore::new(gap, allowed))
        .collect()
}

/// Where an operation's inputs come from: a trace, and another for the hooks that it lacks.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub trace: &'a Trace,
    pub fallback: &'a Trace,
}

impl<'a> Values<'a> {
    pub fn table(self, hook: Hook) -> &'a Table {
        self.trace.hooks.get(&hook).unwrap_or_else(|| &self.fallback.hooks[&hook])
    }

    pub fn sequence(self) -> &'a Sequence {
        &self.trace.sequence
    }
}

#[derive(Clone)]
pub enum Operation<'a> {
    /// The table, and the factor for its rows.
    Lookup(&'a Tensor, f64),
    Norm(Norm),
    Project(Projection<'a>),
    Rotate(Rotation),
    Attend(Attention),
    Gate(Activation),
    /// The residual stream and a block's output, each times its factor.
    Add([f64; 2]),
}

/// An operation with its inputs.
#[derive(Clone)]
pub struct Site<'a> {
    pub model: &'a Model,
    pub hook: Hook,
    pub inputs: Vec<Hook>,
    pub values: Values<'a>,
    pub operation: Operation<'a>,
}

impl<'a> Site<'a> {
    pub fn new(model: &'a Model, hook: Hook, values: Values<'a>) -> Self {
        let (config, layer) = (model.config(), hook.layer().unwrap_or(0));
        let operation = match (hook.point(), model.weight(hook)) {
            (Point::Embed, Some(table)) => {
                Operation::Lookup(table, config.embedding_scale().into())
            }
            (point, Some(weight)) if point.name().ends_with("_norm") => {
                Operation::Norm(Norm::new(config, weight))
            }
            (_, Some(weights)) => {
                let cap = config.logit_cap.filter(|_| hook == Hook::LOGITS).map(f64::from);
                Operation::Project(
                    Projection::new(weights, model.bias(hook)).but(|it| it.cap = cap),
                )
            }
            (Point::QRope | Point::KRope, _) => {
                Operation::Rotate(Rotation::new(config, layer, values.sequence()))
            }
            (Point::Attn, _) => Operation::Attend(Attention::new(config, layer)),
            (Point::FfnAct, _) => Operation::Gate(Activation::of(config)),
            _ => Operation::Add([1.0, 1.0]),
        };
        Self { model, hook, inputs: graph::inputs(config, hook), values, operation }
    }

    pub fn with(&self, operation: Operation<'a>) -> Self {
        Self { operation, ..self.clone() }
    }

    pub fn input(&self, index: usize, tokens: &[usize]) -> Rows {
        rows_of(self.values.table(self.inputs[index]), tokens)
    }

    pub fn evaluate(&self, tokens: &[usize]) -> Rows {
        let input = |index| self.input(index, tokens);
        match &self.operation {
            Operation::Lookup(table, scale) => {
                let ids = tokens.iter().map(|&token| self.values.sequence().tokens[token] as usize);
                projection::matrix_rows(table, ids, None) * *scale
            }
            Operation::Norm(norm) => norm.apply(input(0)),
            Operation::Project(projection) => projection.apply(&input(0)),
            Operation::Rotate(rotation) => rotation.apply(input(0), &self.positions(tokens)),
            Operation::Attend(attention) => attention.apply(self, tokens),
            Operation::Gate(activation) => Zip::from(&input(0))
                .and(&input(1))
                .map_collect(|&gate, up| activation.apply(gate) * up),
            Operation::Add([stream, branch]) => input(0) * *stream + input(1) * *branch,
        }
    }

    /// For each token, the furthest that rounding alone can move `output`, as an L2 distance.
    pub fn allowance(&self, tolerance: Tolerance, tokens: &[usize], output: &Rows) -> Vec<f64> {
        let input = |index| self.input(index, tokens);
        let allowed = match &self.operation {
            Operation::Lookup(_, 1.0) => tolerance.roundings(2.0, output),
            // The factor is rounded too, which moves every channel the same way.
            Operation::Lookup(..) => {
                tolerance.roundings(2.0, output) + tolerance::lengths(output) * tolerance.unit
            }
            Operation::Norm(_) => Norm::allowance(tolerance, output),
            Operation::Project(projection) => projection.allowance(tolerance, &input(0), output),
            Operation::Rotate(rotation) => {
                rotation.allowance(tolerance, &input(0), &self.positions(tokens))
            }
            Operation::Attend(attention) => attention.allowance(tolerance, self, tokens),
            Operation::Gate(activation) => {
                activation.allowance(tolerance, &input(0), &input(1), output)
            }
            Operation::Add(_) => [&input(0), &input(1), output]
                .map(|rows| tolerance.roundings(1.0, rows))
                .into_iter()
                .fold(Array1::zeros(tokens.len()), |sum, part| sum + part),
        };
        (allowed + tolerance.underflow * (output.ncols() as f64).sqrt()).to_vec()
    }

    pub fn positions(&self, tokens: &[usize]) -> Vec<f64> {
        tokens.iter().map(|&token| f64::from(self.values.sequence().positions[token])).collect()
    }

    /// All tokens, as many at a time as keeps memory small.
    pub fn token_blocks(&self) -> impl Iterator<Item = Vec<usize>> + use<> {
        let per_block = ((1 << 21) / self.model.config().width(self.hook.point())).clamp(8, 128);
        let len = self.values.sequence().len();
        (0..len).step_by(per_block).map(move |first| (first..len).take(per_block).collect())
    }

    pub fn score(&self, score: impl Fn(&[usize]) -> Vec<RowScore>) -> Score {
        Score(self.token_blocks().flat_map(|tokens| score(&tokens)).collect())
    }
}
