//! Looks for the mistake that would give exactly the wrong output.
//!
//! A hypothesis is the operation with something changed. It is reported only if it brings the
//! failing tokens' errors under their limits. Where no listed one does, a pattern is inferred from
//! the output and held to the same test.

mod accumulators;
mod attention;
mod cache;
mod case;
mod experts;
mod generic;
mod hypothesis;
mod inputs;
pub mod layouts;
mod linear_attention;
mod location;
mod misreadings;
mod norm;
mod norm_sums;
mod overflow;
mod pattern;
mod pointwise;
mod positions;
mod projection;
mod recurrence;
mod rotation;
mod sparse_attention;
mod stale;
mod streams;
mod strides;
mod values;
mod zeros;

use ndarray::Axis;
use tokscope_engine::Node;
use tokscope_engine::internal::head_size;
use tokscope_trace::table::Table;

use super::oracle::tolerance::Tolerance;
use super::oracle::{Inputs, Operation, Rows, Site};
use crate::verdict::Failure;
use crate::verdict::score::Score;
use case::{Case, Other, Sample};
use hypothesis::{Fit, Freedom, Hypothesis, Prediction};
pub(crate) use values::{Outputs, by_values};

/// An output of up to this many values is computed once and kept during the search.
const MOST_KEPT: usize = 1 << 23;

/// The side whose output is wrong.
pub struct Suspect<'a> {
    pub name: &'a str,
    /// The operation as it should be, once for each rounding that this side may use.
    pub sites: &'a [Site<'a>],
    pub output: &'a Table,
    pub tolerance: Tolerance,
}

/// How far the search for a cause goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// It only says where the error lies.
    None,
    Listed,
    Full,
}

/// What hypotheses are made from: some tokens, with their right and their wrong outputs.
struct Evidence<'a> {
    site: &'a Site<'a>,
    tolerance: Tolerance,
    tokens: &'a [usize],
    first_failing: usize,
    healthy: &'a Rows,
    observed: &'a Rows,
}

impl<'a> Evidence<'a> {
    fn at(&self, text: impl Into<String>, site: Site<'a>) -> Hypothesis<'a> {
        let prediction = Prediction::Operation(Box::new(site), self.tolerance);
        Hypothesis { text: text.into(), freedom: Freedom::None, prediction }
    }

    fn changed(&self, text: impl Into<String>, operation: Operation<'a>) -> Hypothesis<'a> {
        self.at(text, self.site.with(operation))
    }

    /// Makes hypotheses that each change a copy of `right`.
    fn varying<T: Clone>(
        &self,
        right: &T,
        operation: fn(T) -> Operation<'a>,
    ) -> impl Fn(&str, &dyn Fn(&mut T)) -> Hypothesis<'a> {
        move |text, change| {
            let mut wrong = right.clone();
            change(&mut wrong);
            self.changed(text, operation(wrong))
        }
    }

    fn fed_by(&self, text: &str, inputs: Vec<&'a Node>) -> Hypothesis<'a> {
        self.at(text, Site { inputs, ..self.site.clone() })
    }

    fn hypotheses(&self) -> Vec<Hypothesis<'a>> {
        match &self.site.operation {
            Operation::Lookup(table, scale) => pointwise::for_lookup(self, table, *scale),
            Operation::LookupPosition(table, _) => pointwise::for_position(self, table),
            Operation::Norm(norm) => norm::hypotheses(self, norm),
            Operation::Activate(activation) => {
                pointwise::other_activations(self, *activation, Operation::Activate)
            }
            Operation::Gate(activation) => pointwise::for_gate(self, *activation),
            &Operation::Clamp(bounds) => pointwise::for_clamp(self, bounds),
            &Operation::Scale(factor, weight) => pointwise::for_scale(self, factor, weight),
            Operation::Gather(stretches) => pointwise::for_gather(self, stretches),
            Operation::Add(_) => pointwise::for_sum(self),
            Operation::Project(projection) => projection::hypotheses(self, projection),
            Operation::Rotate(rotation) => rotation::hypotheses(self, rotation),
            Operation::Attend(attention) => attention::hypotheses(self, attention),
            Operation::Convolve(convolution) => recurrence::for_convolution(self, convolution),
            Operation::Scan(scan) => recurrence::for_scan(self, scan),
            Operation::Recur(recurrence) => linear_attention::hypotheses(self, recurrence),
            Operation::Choose(choice) => experts::for_choice(self, choice),
            Operation::LookupExperts(_) => experts::for_lookup(),
            Operation::Weigh(weighting) => experts::for_weights(self, weighting),
            Operation::Route(routed) => experts::for_matmul(self, routed),
            Operation::Combine(_) => experts::for_sum(self),
            Operation::WeighStreams(weights) => streams::for_weights(self, weights),
            Operation::SumStreams(_) => streams::for_sum(self),
            Operation::Compress(compression) => {
                sparse_attention::for_compression(self, compression)
            }
            &Operation::Select(selection) => sparse_attention::for_selection(self, selection),
            Operation::AttendSparsely(attention) => {
                sparse_attention::for_attention(self, attention)
            }
        }
    }
}

/// Fills in the failure's cause, if one holds, and says where the error lies.
pub fn explain(suspect: &Suspect<'_>, score: &Score, search: Search, failure: &mut Failure) {
    for (index, site) in suspect.sites.iter().enumerate() {
        let (len, heads) = (score.0.len(), head_size(site.graph(), site.node));
        let kept = (len * site.node.width <= MOST_KEPT).then(|| {
            let blocks: Vec<_> = site.token_blocks().map(|it| site.evaluate(&it)).collect();
            let blocks: Vec<_> = blocks.iter().map(|block| block.view()).collect();
            ndarray::concatenate(Axis(0), &blocks).expect("the blocks have one width")
        });
        let expected = |tokens: &[usize]| match &kept {
            Some(all) => Rows::from_shape_fn((tokens.len(), all.ncols()), |(row, channel)| {
                all[(tokens[row], channel)]
            }),
            None => site.evaluate(tokens),
        };
        let others = neighbours(site);
        let case = Case::new(&expected, suspect.output, score, heads, &others);
        if index == 0 {
            failure.map = Some(location::map(&case));
            let (name, place) = (suspect.name.trim_end_matches(','), location::at(site, &case));
            failure.detail = format!("the error is in {name}: {place}");
        }
        if search == Search::None || !case.can_be_explained() {
            return;
        }
        if let Some(text) = cause(site, suspect.tolerance, &case, search) {
            failure.cause = Some(format!("{} matches when {text}", suspect.name));
            return;
        }
    }
}

fn cause<'a>(
    site: &'a Site<'a>,
    tolerance: Tolerance,
    case: &'a Case<'a>,
    search: Search,
) -> Option<String> {
    // Numbers of experts are not scaled, offset or rounded.
    let has_values = !site.node.op.is_choice();
    let listed = |sample: &'a Sample| {
        let Sample { tokens, healthy, observed } = sample;
        let first_failing = case.failing.tokens[0];
        let mut all =
            Evidence { site, tolerance, tokens, first_failing, healthy, observed }.hypotheses();
        if has_values {
            all.extend(generic::hypotheses(case, sample));
        }
        all
    };
    hypothesis::best(case, listed, || {
        (has_values && search == Search::Full).then(|| inferred(site, case))?
    })
}

/// What is particular to the operation says most, so it is tried first.
fn inferred<'a>(site: &'a Site<'a>, case: &'a Case<'a>) -> Option<Fit> {
    let is_finite = case.failing.is_finite();
    let in_general =
        || values::inferred(case).or_else(|| is_finite.then(|| inputs::infer(site, case))?);
    let is_blank = case.failing.observed.iter().all(|&value| value == 0.0);
    overflow::inside(site, case).or_else(|| match &site.operation {
        _ if is_blank => in_general(),
        Operation::Attend(attention) => cache::infer(site, case, attention, in_general),
        _ if !is_finite => in_general(),
        Operation::Rotate(rotation) => {
            positions::of_rotation(site, case, rotation).or_else(in_general)
        }
        Operation::LookupPosition(table, _) => {
            positions::of_lookup(site, case, table).or_else(in_general)
        }
        Operation::Norm(norm) => norm_sums::infer(site, case, norm).or_else(in_general),
        Operation::Project(projection) => accumulators::of_matmul(site, case, projection)
            .or_else(|| projection::from_fused(site, case))
            .or_else(in_general),
        _ => in_general(),
    })
}

/// The recorded tensors that may share a buffer with this output or its inputs: those of its layer,
/// the one before and the last, and those of the same roles in the first and the next.
fn neighbours<'a>(site: &Site<'a>) -> Vec<Other<'a>> {
    let Inputs::Recorded(values) = site.values else { return Vec::new() };
    let last = site.model.config().layers.saturating_sub(1);
    let own = site.node.layer.unwrap_or(last);
    let has_role =
        |node: &Node| site.inputs.iter().chain([&site.node]).any(|it| it.role() == node.role());
    let is_near = |node: &&Node| match node.layer {
        _ if node.id == site.node.id => false,
        Some(layer) if layer == 0 || layer == own + 1 => {
            has_role(node) || layer <= own && own <= 1 || layer == last
        }
        Some(layer) => layer == own || layer + 1 == own || layer == last,
        None => true,
    };
    let mut nodes: Vec<_> = site.graph().nodes().iter().filter(is_near).collect();
    nodes.sort_by_key(|node| (!has_role(node), node.id.index().abs_diff(site.node.id.index())));
    let other = |node: &'a Node| {
        Some(Other {
            name: &node.name,
            table: values.trace.table(&node.name)?,
            is_later: node.id > site.node.id,
        })
    };
    nodes.into_iter().filter_map(other).collect()
}

/// The factor that brings `from` closest to `to`, with every row counting alike.
fn best_factor(from: &Rows, to: &Rows) -> f64 {
    let rows = from.rows().into_iter().zip(to.rows()).filter(|(from, _)| from.dot(from) > 0.0);
    let factors: Vec<f64> = rows.map(|(from, to)| from.dot(&to) / from.dot(&from)).collect();
    factors.iter().sum::<f64>() / factors.len() as f64
}

/// What a factor of 2 usually means.
fn twice(factor: f64) -> &'static str {
    if tidy(factor, 3) == "2" { ", as when it is added twice" } else { "" }
}

/// `value` to as few digits as `digits`, so that 0.99999998e-6 reads 1e-6.
fn tidy(value: f64, digits: usize) -> String {
    let rounded: f64 = format!("{value:.*e}", digits - 1).parse().unwrap_or(value);
    if rounded != 0.0 && rounded.abs() < 1e-3 {
        format!("{rounded:e}")
    } else {
        rounded.to_string()
    }
}
