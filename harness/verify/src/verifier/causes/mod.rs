//! Looks for the mistake that would give exactly the wrong output.
//!
//! A hypothesis is the operation with something changed. It is reported only if it brings every
//! token's error under its limit.

mod attention;
mod experts;
mod generic;
pub mod layouts;
mod location;
mod misreadings;
mod norm;
mod pointwise;
mod projection;
mod recurrence;
mod rotation;

use tokscope_engine::Node;
use tokscope_trace::table::Table;

use super::oracle::tolerance::Tolerance;
use super::oracle::{Operation, Rows, Site, row_scores, rows_of};
use crate::verdict::Failure;
use crate::verdict::score::{RowScore, Score};

/// Tokens on which hypotheses are fitted and first tried.
const SAMPLE: usize = 24;

/// Healthy rows use about this share of their limit. A fit that does better has fitted rounding.
const HEALTHY_LOAD: f64 = 0.15;

/// The side whose output is wrong.
pub struct Suspect<'a> {
    pub name: &'a str,
    /// The operation as it should be, once for each rounding that this side may use.
    pub sites: &'a [Site<'a>],
    pub output: &'a Table,
    pub tolerance: Tolerance,
}

/// What hypotheses are made from: some tokens, with their right and their wrong outputs.
struct Evidence<'a> {
    site: &'a Site<'a>,
    tokens: &'a [usize],
    first_failing: usize,
    healthy: Rows,
    observed: &'a Rows,
}

/// How much of a hypothesis was fitted to the output. Those that assume less are preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Freedom {
    None,
    OneNumber,
    /// Fits anything, unless there are several tokens.
    PerChannel,
}

struct Hypothesis<'a> {
    /// Completes "… matches when".
    text: String,
    freedom: Freedom,
    site: Site<'a>,
    /// Applied to the operation's output.
    after: Option<Box<dyn Fn(Rows) -> Rows + 'a>>,
}

impl<'a> Evidence<'a> {
    fn changed(&self, text: impl Into<String>, operation: Operation<'a>) -> Hypothesis<'a> {
        Hypothesis {
            text: text.into(),
            freedom: Freedom::None,
            site: self.site.with(operation),
            after: None,
        }
    }

    fn fed_by(&self, text: &str, inputs: Vec<&'a Node>) -> Hypothesis<'a> {
        Hypothesis {
            text: text.into(),
            freedom: Freedom::None,
            site: Site { inputs, ..self.site.clone() },
            after: None,
        }
    }

    fn followed_by(
        &self,
        text: impl Into<String>,
        after: impl Fn(Rows) -> Rows + 'a,
    ) -> Hypothesis<'a> {
        Hypothesis {
            text: text.into(),
            freedom: Freedom::None,
            site: self.site.clone(),
            after: Some(Box::new(after)),
        }
    }

    fn hypotheses(&self) -> Vec<Hypothesis<'a>> {
        let mut all = match &self.site.operation {
            Operation::Lookup(table, scale) => pointwise::for_lookup(self, table, *scale),
            Operation::LookupPosition(table, _) => pointwise::for_position(self, table),
            Operation::Norm(norm) => norm::hypotheses(self, norm),
            Operation::Activate(activation) => {
                pointwise::other_activations(self, *activation, Operation::Activate)
            }
            Operation::Gate(activation) => pointwise::for_gate(self, *activation),
            Operation::Add(_) => pointwise::for_sum(self),
            Operation::Project(projection) => projection::hypotheses(self, projection),
            Operation::Rotate(rotation) => rotation::hypotheses(self, rotation),
            Operation::Attend(attention) => attention::hypotheses(self, attention),
            Operation::Convolve(convolution) => recurrence::for_convolution(self, convolution),
            Operation::Scan(scan) => recurrence::for_scan(self, scan),
            // Numbers of experts are not scaled, offset or rounded.
            Operation::Choose(choice) => return experts::for_choice(self, *choice),
            Operation::Weigh(weighting) => experts::for_weights(self, *weighting),
            Operation::Route(routed) => experts::for_matmul(self, routed),
            Operation::Combine(_) => experts::for_sum(self),
        };
        all.extend(generic::hypotheses(self));
        all.retain(|hypothesis| {
            hypothesis.freedom < Freedom::PerChannel || self.distinct_rows() >= 3
        });
        all
    }

    fn distinct_rows(&self) -> usize {
        let rows: Vec<_> = self.healthy.rows().into_iter().collect();
        (0..rows.len()).filter(|&index| !rows[..index].contains(&rows[index])).count()
    }
}

impl Hypothesis<'_> {
    fn fitted(self, freedom: Freedom) -> Self {
        Self { freedom, ..self }
    }

    /// Where the hypothesis overflows, the output must too; elsewhere it must be within the limit.
    fn score(&self, suspect: &Suspect<'_>, tokens: &[usize]) -> Vec<RowScore> {
        let plain = self.site.evaluate(tokens);
        let mut allowed = self.site.allowance(suspect.tolerance, tokens, &plain);
        let mut predicted =
            self.after.as_ref().map_or_else(|| plain.clone(), |after| after(plain.clone()));
        let mut observed = rows_of(suspect.output, tokens);
        if self.after.is_none() {
            self.site.accept_ties(suspect.tolerance, tokens, &mut predicted, &observed, |_| 0.0);
        }
        for (index, allowed) in allowed.iter_mut().enumerate() {
            let is_broken = |rows: &Rows| rows.row(index).iter().any(|value| !value.is_finite());
            if is_broken(&predicted) && is_broken(&observed) {
                predicted.row_mut(index).fill(0.0);
                observed.row_mut(index).fill(0.0);
            }
            let length = |rows: &Rows| rows.row(index).dot(&rows.row(index)).sqrt();
            *allowed *= (length(&predicted) / length(&plain)).max(1.0);
        }
        row_scores(&predicted, &observed, &allowed)
    }
}

/// Fills in the failure's cause, if one holds, and says where the error lies.
pub fn explain(suspect: &Suspect<'_>, score: &Score, failure: &mut Failure) {
    let tokens = sample(score);
    let observed = rows_of(suspect.output, &tokens);
    for (index, site) in suspect.sites.iter().enumerate() {
        let evidence = Evidence {
            site,
            tokens: &tokens,
            first_failing: failure.token,
            healthy: site.evaluate(&tokens),
            observed: &observed,
        };
        if index == 0 {
            failure.map = Some(location::map(site, suspect.output, score));
            failure.detail = format!(
                "the error is in {}: {}",
                suspect.name.trim_end_matches(','),
                location::describe(&evidence, score)
            );
        }
        // Where the right output is not finite either, every hypothesis would fit, or none.
        if evidence.healthy.iter().any(|value| !value.is_finite()) {
            return;
        }
        let fitting = best_fitting(suspect, &evidence);
        if !fitting.is_empty() {
            failure.cause =
                Some(format!("{} matches when {}", suspect.name, fitting.join(", or when ")));
            return;
        }
    }
}

/// Usually one text; several if the trace cannot tell them apart.
fn best_fitting(suspect: &Suspect<'_>, evidence: &Evidence<'_>) -> Vec<String> {
    let mut fitting = Vec::new();
    for hypothesis in evidence.hypotheses() {
        let rows = hypothesis.score(suspect, evidence.tokens);
        if !rows.iter().any(|row| row.fails())
            && !hypothesis.site.score(|tokens| hypothesis.score(suspect, tokens)).fails()
        {
            let load = rows.iter().map(|row| row.load()).sum::<f64>() / rows.len() as f64;
            fitting.push((load, hypothesis));
        }
    }
    let least_load = fitting.iter().map(|(load, _)| *load).fold(f64::MAX, f64::min);
    fitting.retain(|(load, _)| *load <= f64::max(2.0 * least_load, HEALTHY_LOAD));
    let least_freedom = fitting.iter().map(|(_, hypothesis)| hypothesis.freedom).min();
    let mut texts: Vec<_> = fitting
        .into_iter()
        .filter(|(_, it)| Some(it.freedom) == least_freedom)
        .map(|(_, it)| it.text)
        .collect();
    texts.dedup();
    texts.truncate(2);
    texts
}

/// The first and the worst failing tokens, and others spread over the sequence.
fn sample(score: &Score) -> Vec<usize> {
    let len = score.0.len();
    let spread = (0..len).step_by(len.div_ceil(SAMPLE));
    let mut tokens: Vec<_> = score
        .failing_tokens()
        .into_iter()
        .take(4)
        .chain([score.worst().0, 1.min(len - 1), len - 1])
        .chain(spread)
        .collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

/// The factor that brings `from` closest to `to`, with every row counting alike.
fn best_factor(from: &Rows, to: &Rows) -> f64 {
    let rows = from.rows().into_iter().zip(to.rows()).filter(|(from, _)| from.dot(from) > 0.0);
    let factors: Vec<f64> = rows.map(|(from, to)| from.dot(&to) / from.dot(&from)).collect();
    factors.iter().sum::<f64>() / factors.len() as f64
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
