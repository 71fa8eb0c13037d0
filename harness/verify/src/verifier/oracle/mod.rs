//! Each operation once more, in f64 and with none of the engine's kernels.
//!
//! It gives the limits, the expected values of the kernel check, and, with one setting changed,
//! the prediction of each hypothesis about a fault.

pub mod attention;
pub mod experts;
pub mod fp8;
mod int16_attention;
pub mod pointwise;
pub mod projection;
pub mod recurrence;
pub mod rotation;
pub mod rounding;
pub mod run;
pub mod tolerance;

use ndarray::{Array1, Array2, Axis, Zip};
use tokscope_engine::internal::Op;
use tokscope_engine::{Graph, KvType, Model, Node, Tensor};
use tokscope_trace::table::Table;
use tokscope_trace::{Sequence, Trace};

use crate::verdict::score::{Gap, RowScore, Score};
use attention::Attention;
use experts::{Choice, Combination, Routed, Weighting};
use pointwise::{Activation, Norm};
use projection::Projection;
use recurrence::{Convolution, Scan};
use rotation::Rotation;
use rounding::Rounding;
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

/// All tokens, as many at a time as keeps memory small.
pub fn token_blocks(len: usize, width: usize) -> impl Iterator<Item = Vec<usize>> {
    let per_block = ((1 << 21) / width).clamp(8, 128);
    (0..len).step_by(per_block).map(move |first| (first..len).take(per_block).collect())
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
    pub fn table(self, node: &Node) -> &'a Table {
        self.trace.table(&node.name).unwrap_or_else(|| &self.fallback[&node.name])
    }

    pub fn sequence(self) -> &'a Sequence {
        &self.trace.sequence
    }
}

/// What an operation reads.
#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    Recorded(Values<'a>),
    /// The oracle's own output at each earlier node.
    Computed(&'a Sequence, &'a [Rows]),
}

impl<'a> From<Values<'a>> for Inputs<'a> {
    fn from(values: Values<'a>) -> Self {
        Self::Recorded(values)
    }
}

impl<'a> Inputs<'a> {
    pub fn sequence(self) -> &'a Sequence {
        match self {
            Self::Recorded(values) => values.sequence(),
            Self::Computed(sequence, _) => sequence,
        }
    }

    fn rows(self, node: &Node, tokens: &[usize]) -> Rows {
        match self {
            Self::Recorded(values) => rows_of(values.table(node), tokens),
            Self::Computed(_, outputs) => outputs[node.id.index()].select(Axis(0), tokens),
        }
    }
}

/// An [`Op`] with its weights, and with further settings that only hypotheses change.
#[derive(Clone)]
pub enum Operation<'a> {
    /// The table, and the factor for its rows.
    Lookup(&'a Tensor, f64),
    /// The table, and what is added to each position.
    LookupPosition(&'a Tensor, f64),
    /// Of the sum of its inputs, of which only a hypothesis has several.
    Norm(Norm),
    Project(Projection<'a>),
    Rotate(Rotation),
    Attend(Attention),
    Activate(Activation),
    Gate(Activation),
    /// The factor for each input.
    Add(Vec<f64>),
    Convolve(Convolution),
    Scan(Scan),
    Choose(Choice),
    Weigh(Weighting),
    Route(Routed<'a>),
    Combine(Combination),
}

impl<'a> Operation<'a> {
    fn of(node: &'a Node, sequence: &Sequence) -> Self {
        let weights = || &node.weights[0];
        let bias = node.bias.as_ref();
        match &node.op {
            &Op::Embedding { scale } => Self::Lookup(weights(), scale.into()),
            Op::PositionEmbedding => Self::LookupPosition(weights(), 0.0),
            &Op::RmsNorm { epsilon } => Self::Norm(Norm::rms(weights(), epsilon)),
            &Op::LayerNorm { epsilon } => Self::Norm(Norm::layer(weights(), bias, epsilon)),
            Op::Matmul { soft_cap } => Self::Project(
                Projection::new(weights(), bias).but(|it| it.cap = soft_cap.map(f64::from)),
            ),
            Op::Rope { rope, head_dim } => Self::Rotate(Rotation::new(rope, *head_dim, sequence)),
            Op::Attention(settings) => Self::Attend(Attention::new(settings)),
            &Op::Activation(function) => Self::Activate(function.into()),
            &Op::GatedActivation(function) => Self::Gate(function.into()),
            Op::Add => Self::Add(vec![1.0; node.inputs.len()]),
            Op::Conv => Self::Convolve(Convolution::new(weights(), bias)),
            Op::Scan => Self::Scan(Scan::new(weights(), bias)),
            Op::TopK => Self::Choose(Choice::new(node.width)),
            &Op::ExpertWeights { normalises } => Self::Weigh(Weighting::new(normalises)),
            Op::ExpertMatmul => Self::Route(Routed(
                node.weights.iter().map(|it| Projection::new(it, None)).collect(),
            )),
            Op::ExpertSum => Self::Combine(Combination::RIGHT),
        }
    }
}

/// An operation with its inputs.
#[derive(Clone)]
pub struct Site<'a> {
    pub model: &'a Model,
    pub node: &'a Node,
    pub inputs: Vec<&'a Node>,
    pub values: Inputs<'a>,
    pub operation: Operation<'a>,
    /// Rows that a hypothesis puts in place of an input's, one for each token that is evaluated.
    pub replaced: Option<(usize, Rows)>,
}

impl<'a> Site<'a> {
    pub fn new(model: &'a Model, node: &'a Node, values: Inputs<'a>) -> Self {
        let inputs = model.graph().inputs(node).collect();
        let operation = Operation::of(node, values.sequence());
        Self { model, node, inputs, values, operation, replaced: None }
    }

    pub fn graph(&self) -> &'a Graph {
        self.model.graph()
    }

    /// The nodes of its layer.
    pub fn layer_nodes(&self) -> impl Iterator<Item = &'a Node> + use<'a> {
        let layer = self.node.layer;
        self.graph().nodes().iter().filter(move |node| layer.is_some() && node.layer == layer)
    }

    pub fn with(&self, operation: Operation<'a>) -> Self {
        Self { operation, ..self.clone() }
    }

    pub fn with_input(&self, index: usize, rows: Rows) -> Self {
        Self { replaced: Some((index, rows)), ..self.clone() }
    }

    /// With every matmul changed, if that is what the operation is.
    pub fn with_matmuls(&self, change: impl Fn(&mut Projection<'a>)) -> Self {
        self.with(match &self.operation {
            Operation::Project(projection) => Operation::Project(projection.but(change)),
            Operation::Route(Routed(all)) => {
                Operation::Route(Routed(all.iter().map(|it| it.but(&change)).collect()))
            }
            other => other.clone(),
        })
    }

    /// With keys and values stored as this type, if the operation is attention.
    pub fn with_cache(&self, cache: KvType) -> Self {
        self.with_attention(cache, false)
    }

    /// The same for a compressed type whose codes meet int16 queries and weights.
    pub fn with_int16_cache(&self, cache: KvType) -> Self {
        self.with_attention(cache, true)
    }

    fn with_attention(&self, cache: KvType, is_int16: bool) -> Self {
        match &self.operation {
            Operation::Attend(attention) => {
                self.with(Operation::Attend(Attention { cache, is_int16, ..attention.clone() }))
            }
            _ => self.clone(),
        }
    }

    /// What the operation's rounding of its input adds to its exact output, if it has any.
    pub fn effect_of_rounding(&self, tokens: &[usize]) -> Option<Rows> {
        let input = |index| self.input(index, tokens);
        match &self.operation {
            Operation::Project(it) if it.rounding != Rounding::None => {
                Some(it.effect_of_rounding(&input(0)))
            }
            Operation::Route(all) if all.0[0].rounding != Rounding::None => {
                Some(all.each(&input(0), &input(1), Projection::effect_of_rounding))
            }
            Operation::Attend(it) if it.cache != KvType::F32 => {
                Some(self.evaluate(tokens) - self.with_cache(KvType::F32).evaluate(tokens))
            }
            _ => None,
        }
    }

    /// Where `found` is as right a choice of experts as `expected`, in another order or by a
    /// near-tie, it becomes the expected one. `more_doubt` gives a token's further rounding of scores.
    pub fn accept_ties(
        &self,
        tolerance: Tolerance,
        tokens: &[usize],
        expected: &mut Rows,
        found: &Rows,
        more_doubt: impl Fn(usize) -> f64,
    ) {
        let Operation::Choose(choice) = self.operation else { return };
        for (row, scores) in self.input(0, tokens).rows().into_iter().enumerate() {
            let doubt = Choice::doubt(tolerance, scores) + more_doubt(tokens[row]);
            if choice.regret(scores, found.row(row)).is_some_and(|regret| regret <= doubt) {
                expected.row_mut(row).assign(&found.row(row));
            }
        }
    }

    /// Some tokens of an output, against the operation.
    pub fn judge(&self, tolerance: Tolerance, tokens: &[usize], output: &Table) -> Vec<RowScore> {
        let (mut expected, found) = (self.evaluate(tokens), rows_of(output, tokens));
        self.accept_ties(tolerance, tokens, &mut expected, &found, |_| 0.0);
        row_scores(&expected, &found, &self.allowance(tolerance, tokens, &expected))
    }

    pub fn input(&self, index: usize, tokens: &[usize]) -> Rows {
        match &self.replaced {
            Some((replaced, rows)) if *replaced == index => rows.clone(),
            _ => self.values.rows(self.inputs[index], tokens),
        }
    }

    /// The first inputs, each times its factor.
    fn sum(&self, factors: &[f64], tokens: &[usize]) -> Rows {
        let terms =
            factors.iter().enumerate().map(|(index, &factor)| self.input(index, tokens) * factor);
        terms.reduce(|sum, term| sum + term).expect("there is an input")
    }

    fn sum_of_inputs(&self, tokens: &[usize]) -> Rows {
        self.sum(&vec![1.0; self.inputs.len()], tokens)
    }

    pub fn evaluate(&self, tokens: &[usize]) -> Rows {
        let input = |index| self.input(index, tokens);
        match &self.operation {
            Operation::Lookup(table, scale) => {
                let ids = tokens.iter().map(|&token| self.values.sequence().tokens[token] as usize);
                projection::matrix_rows(table, ids, None) * *scale
            }
            Operation::LookupPosition(table, offset) => {
                let row = |position: f64| ((position + offset) as usize).min(table.rows() - 1);
                projection::matrix_rows(table, self.positions(tokens).into_iter().map(row), None)
            }
            Operation::Norm(norm) => norm.apply(self.sum_of_inputs(tokens)),
            Operation::Activate(activation) => input(0).mapv_into(|value| activation.apply(value)),
            Operation::Project(projection) => projection.apply(&input(0)),
            Operation::Rotate(rotation) => rotation.apply(input(0), &self.positions(tokens)),
            Operation::Attend(attention) => attention.apply(self, tokens),
            Operation::Gate(activation) => Zip::from(&input(0))
                .and(&input(1))
                .map_collect(|&gate, up| activation.apply(gate) * up),
            Operation::Add(factors) => self.sum(factors, tokens),
            Operation::Convolve(convolution) => convolution.apply(self, tokens),
            Operation::Scan(scan) => scan.apply(self, tokens),
            Operation::Choose(choice) => choice.apply(&input(0)),
            Operation::Weigh(weighting) => weighting.apply(&input(0), input(1)),
            Operation::Route(routed) => routed.each(&input(0), &input(1), Projection::apply),
            Operation::Combine(combination) => combination.apply(&input(0), &input(1)),
        }
    }

    /// For each token, the furthest that rounding alone can move `output`, as an L2 distance.
    pub fn allowance(&self, tolerance: Tolerance, tokens: &[usize], output: &Rows) -> Vec<f64> {
        let input = |index| self.input(index, tokens);
        let allowed = match &self.operation {
            Operation::Lookup(_, 1.0) | Operation::LookupPosition(..) => {
                tolerance.roundings(2.0, output)
            }
            // The factor is rounded too, which moves every channel the same way.
            Operation::Lookup(..) => {
                tolerance.roundings(2.0, output) + tolerance::lengths(output) * tolerance.unit
            }
            Operation::Norm(norm) => norm.allowance(tolerance, &self.sum_of_inputs(tokens), output),
            Operation::Project(projection) => projection.allowance(tolerance, &input(0), output),
            Operation::Rotate(rotation) => {
                rotation.allowance(tolerance, &input(0), &self.positions(tokens))
            }
            Operation::Attend(attention) => attention.allowance(tolerance, self, tokens),
            Operation::Gate(activation) => {
                activation.allowance(tolerance, &input(0), &input(1), output)
            }
            Operation::Activate(activation) => {
                activation.allowance_alone(tolerance, &input(0), output)
            }
            // Each term is rounded, and so is each partial sum.
            Operation::Add(factors) => {
                let of_terms =
                    (0..factors.len()).map(|index| tolerance.roundings(1.0, &input(index)));
                let of_sums = (2..factors.len())
                    .map(|end| tolerance.roundings(1.0, &self.sum(&factors[..end], tokens)));
                of_terms
                    .chain(of_sums)
                    .fold(tolerance.roundings(1.0, output), |sum, part| sum + part)
            }
            Operation::Convolve(convolution) => {
                convolution.allowance(tolerance, self, tokens, output)
            }
            Operation::Scan(scan) => scan.allowance(tolerance, self, tokens),
            Operation::Choose(_) => Array1::zeros(tokens.len()),
            Operation::Weigh(_) => Weighting::allowance(tolerance, &input(0), output),
            Operation::Route(routed) => routed.allowance(tolerance, &input(0), &input(1), output),
            Operation::Combine(combination) => {
                combination.allowance(tolerance, &input(0), &input(1), output)
            }
        };
        (allowed + tolerance.underflow * (output.ncols() as f64).sqrt()).to_vec()
    }

    pub fn positions(&self, tokens: &[usize]) -> Vec<f64> {
        tokens.iter().map(|&token| f64::from(self.values.sequence().positions[token])).collect()
    }

    pub fn token_blocks(&self) -> impl Iterator<Item = Vec<usize>> + use<> {
        token_blocks(self.values.sequence().len(), self.node.width)
    }

    pub fn score(&self, score: impl Fn(&[usize]) -> Vec<RowScore>) -> Score {
        Score(self.token_blocks().flat_map(|tokens| score(&tokens)).collect())
    }
}
