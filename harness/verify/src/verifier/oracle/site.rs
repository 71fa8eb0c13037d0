//! Evaluates an operation on its inputs, and gives its limit there.

use ndarray::{Array1, Axis, Zip};
use tokscope_engine::internal::{Factor, Op};
use tokscope_engine::{Graph, KvType, Model, Node};
use tokscope_trace::table::Table;

use super::attention::Attention;
use super::experts::{Choice, Routed, Weighting};
use super::pointwise::Activation;
use super::projection::{self, Projection};
use super::rounding::Rounding;
use super::tolerance::{self, Tolerance};
use super::{Inputs, Operation, Rows, row_scores, rows_of, token_blocks};
use crate::verdict::score::{RowScore, Score};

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
                Some(all.each(&input(0), &self.chosen(tokens), Projection::effect_of_rounding))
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
        for (row, &token) in tokens.iter().enumerate() {
            let is_as_good = match &self.operation {
                Operation::Choose(choice) => {
                    let scores = self.input(0, &[token]).remove_axis(Axis(0));
                    let doubt = Choice::doubt(tolerance, scores.view()) + more_doubt(token);
                    choice
                        .regret(scores.view(), found.row(row))
                        .is_some_and(|regret| regret <= doubt)
                }
                Operation::Select(selection) => {
                    let doubt = selection.doubt(tolerance) + more_doubt(token);
                    selection.is_as_good(doubt, self, token, found.row(row))
                }
                _ => return,
            };
            if is_as_good {
                expected.row_mut(row).assign(&found.row(row));
            }
        }
    }

    /// What a near-tie could make of a token's choice of experts or entries.
    pub fn tipped_choice(
        &self,
        tolerance: Tolerance,
        token: usize,
        more_doubt: f64,
    ) -> Option<Vec<usize>> {
        match &self.operation {
            Operation::Choose(choice) => {
                let scores = self.input(0, &[token]).remove_axis(Axis(0));
                let doubt = Choice::doubt(tolerance, scores.view()) + more_doubt;
                let (other, gap) = choice.runner_up(scores.view())?;
                (gap <= doubt).then_some(other)
            }
            Operation::Select(selection) => {
                selection.tipped(selection.doubt(tolerance) + more_doubt, self, token)
            }
            _ => None,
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

    /// The matrices that each token goes through, where there are several.
    pub fn chosen(&self, tokens: &[usize]) -> Rows {
        match self.inputs.len() {
            1 => Rows::from_shape_fn((tokens.len(), self.node.weights.len()), |(_, head)| {
                head as f64
            }),
            _ => self.input(1, tokens),
        }
    }

    /// The gate and up, within their bounds.
    fn clamped(&self, bounds: [[f64; 2]; 2], tokens: &[usize]) -> [Rows; 2] {
        [0, 1].map(|index| self.input(index, tokens).clamp(bounds[index][0], bounds[index][1]))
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
            &Operation::Clamp(bounds) => {
                let [gate, up] = self.clamped(bounds, tokens);
                gate.mapv_into(|gate| Activation::Silu.apply(gate)) * up
            }
            &Operation::Scale(factor, weight) => {
                let at = |position: f64| match factor {
                    Factor::Fixed(factor) => factor.into(),
                    Factor::Learned => weight,
                    Factor::ByPosition { strength, period } => {
                        1.0 + f64::from(strength) * (position / period as f64).floor().ln_1p()
                    }
                };
                input(0) * Array1::from(self.positions(tokens)).mapv_into(at).insert_axis(Axis(1))
            }
            Operation::Gather(stretches) => {
                let inputs: Vec<_> = (0..self.inputs.len()).map(input).collect();
                let places: Vec<_> = stretches
                    .iter()
                    .flat_map(|it| (it.start..it.start + it.len).map(|at| (it.input, at)))
                    .collect();
                Rows::from_shape_fn((tokens.len(), places.len()), |(row, at)| {
                    inputs[places[at].0][(row, places[at].1)]
                })
            }
            Operation::Add(factors) => self.sum(factors, tokens),
            Operation::Convolve(convolution) => convolution.apply(self, tokens),
            Operation::Scan(scan) => scan.apply(self, tokens),
            Operation::Recur(recurrence) => recurrence.apply(self, tokens),
            Operation::Choose(choice) => choice.apply(&input(0)),
            Operation::LookupExperts(table) => {
                let (ids, used) = (&self.values.sequence().tokens, self.node.width);
                Rows::from_shape_fn((tokens.len(), used), |(row, at)| {
                    table[ids[tokens[row]] as usize * used + at]
                })
            }
            Operation::Weigh(weighting) => weighting.apply(&input(0), input(1)),
            Operation::Route(routed) => {
                routed.each(&input(0), &self.chosen(tokens), Projection::apply)
            }
            Operation::Combine(combination) => total(combination.terms(&input(0), &input(1))),
            Operation::WeighStreams(weights) => weights.apply(input(0)),
            Operation::SumStreams(sum) => total(sum.terms(self, tokens)),
            Operation::Compress(compression) => compression.apply(self, tokens),
            Operation::Select(selection) => selection.apply(self, tokens),
            Operation::AttendSparsely(attention) => attention.apply(self, tokens),
        }
    }

    /// For each token, the furthest that rounding alone can move `output`, as an L2 distance.
    pub fn allowance(&self, tolerance: Tolerance, tokens: &[usize], output: &Rows) -> Vec<f64> {
        let input = |index| self.input(index, tokens);
        let allowed = match &self.operation {
            Operation::Lookup(_, 1.0) | Operation::LookupPosition(..) | Operation::Gather(_) => {
                tolerance.roundings(2.0, output)
            }
            // The factor is rounded too, which moves every channel the same way.
            Operation::Lookup(..) | Operation::Scale(..) => {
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
            &Operation::Clamp(bounds) => {
                let [gate, up] = self.clamped(bounds, tokens);
                Activation::Silu.allowance(tolerance, &gate, &up, output)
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
            Operation::Recur(recurrence) => recurrence.allowance(tolerance, self, tokens),
            Operation::Choose(_) | Operation::LookupExperts(_) | Operation::Select(_) => {
                Array1::zeros(tokens.len())
            }
            Operation::Weigh(_) => Weighting::allowance(tolerance, &input(0), output),
            Operation::Route(routed) => {
                routed.allowance(tolerance, &input(0), &self.chosen(tokens), output)
            }
            Operation::Combine(combination) => {
                tolerance.weighted_sum(&combination.terms(&input(0), &input(1)), output)
            }
            Operation::WeighStreams(weights) => weights.allowance(tolerance, &input(0), output),
            Operation::SumStreams(sum) => tolerance.weighted_sum(&sum.terms(self, tokens), output),
            Operation::Compress(compression) => compression.allowance(tolerance, self, tokens),
            Operation::AttendSparsely(attention) => attention.allowance(tolerance, self, tokens),
        };
        (allowed + tolerance.underflow * (output.ncols() as f64).sqrt()).to_vec()
    }

    pub fn positions(&self, tokens: &[usize]) -> Vec<f64> {
        let group =
            if let Op::Rope { placement, .. } = self.node.op { placement.group } else { None };
        let position = |&token: &usize| match group {
            Some(size) => (token - token % size) as f64,
            None => f64::from(self.values.sequence().positions[token]),
        };
        tokens.iter().map(position).collect()
    }

    pub fn token_blocks(&self) -> impl Iterator<Item = Vec<usize>> + use<> {
        token_blocks(self.values.sequence().len(), self.node.width)
    }

    pub fn score(&self, score: impl Fn(&[usize]) -> Vec<RowScore>) -> Score {
        Score(self.token_blocks().flat_map(|tokens| score(&tokens)).collect())
    }
}

fn total(terms: Vec<Rows>) -> Rows {
    terms.into_iter().reduce(|sum, term| sum + term).expect("there is a term")
}
