//! Limits for steps whose arithmetic is unknown: how far the reference itself moves when it rounds
//! as the trace's engine does. `docs/limits.md` has the reasons.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;
use tokscope_trace::table::Table;
use tokscope_trace::{Precision, Trace};

use super::span::Span;
use super::{AnyPrecision, Rerun, Run};
use crate::reference::Step;
use crate::statistics::percentile;
use crate::verdict::score::{Gap, NOT_FINITE, RowScore, Score};
use crate::verifier::oracle::rows_of;
use crate::verifier::oracle::tolerance::{F32_UNIT, Tolerance, summation};

const SEEDS: [Option<u64>; 2] = [None, Some(1)];
/// Engines round in other places than PyTorch does.
const MARGIN: f64 = 3.0;
/// In f32, what they differ by is rather their order of summation and their library functions.
const MARGIN_IN_F32: f64 = 8.0;
/// A row's few draws may all have been lucky, so it is allowed as much as most rows need.
const MOST_ROWS: f64 = 0.75;

pub struct Limits {
    exact: Trace,
    rounded: Vec<Rerun>,
    precision: Precision,
    tolerance: Tolerance,
}

impl Limits {
    pub fn measure(reference: &mut dyn AnyPrecision, trace: &Trace) -> Result<Self> {
        let (declared, stored) = (trace.precision()?, trace.storage());
        let precision = match declared {
            // The inputs of each step are only known as well as they are stored.
            Precision::F64 | Precision::F32 | Precision::F16Cache | Precision::Int16
                if stored.unit() > F32_UNIT =>
            {
                stored
            }
            Precision::F64 => Precision::F32,
            _ => declared,
        };
        let run = |precision, seed| Run { precision, seed, mistake: None };
        let runs =
            [run(Precision::F64, None)].into_iter().chain(SEEDS.map(|it| run(precision, it)));
        let steps = reference.steps().to_vec();
        let shown = steps.iter().filter(|it| trace.has(&it.name) || it.is_attention_weights);
        let with_inputs =
            shown.flat_map(|step| step.inputs.iter().map(|&it| &steps[it]).chain([step]));
        let keep = with_inputs.map(|it| it.name.as_str()).unique().collect_vec();
        let mut rounded = reference.rerun(trace, &runs.collect_vec(), &keep)?;
        let exact = rounded.remove(0).outputs;
        Ok(Self { exact, rounded, precision, tolerance: Tolerance::new(declared, stored) })
    }

    pub fn exact(&self) -> &Trace {
        &self.exact
    }

    pub fn near_ties(&self) -> BTreeMap<&str, BTreeSet<usize>> {
        let mut all: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (step, tokens) in self.rounded.iter().flat_map(|run| &run.near_ties) {
            all.entry(step.as_str()).or_default().extend(tokens);
        }
        all
    }

    /// `None` if the reference did not reach the step.
    pub fn score(&self, span: &Span, steps: &[Step], found: &Table) -> Option<Score> {
        let name = &steps[span.end].name;
        let exact = self.exact.table(name)?;
        let ties = self.near_ties();
        let tipped: BTreeSet<_> =
            span.steps(steps).filter_map(|it| ties.get(it.name.as_str())).flatten().collect();
        let noise = |token: usize| {
            let runs = self.rounded.iter().filter_map(|run| run.outputs.table(name));
            let errors = runs.map(|it| Gap::between(&exact.row(token), &it.row(token)).error());
            errors.filter(|&it| it != NOT_FINITE).fold(0.0, f64::max)
        };
        let noises = (0..exact.rows()).map(noise).collect_vec();
        let untipped = noises.iter().enumerate().filter(|(token, _)| !tipped.contains(token));
        let usual =
            percentile(&untipped.map(|(_, it)| *it).collect_vec(), MOST_ROWS).unwrap_or(0.0);
        let margin = if self.precision == Precision::F32 { MARGIN_IN_F32 } else { MARGIN };
        let unmeasured = self.unmeasured(span, steps);
        let row = |token: usize| {
            let gap = Gap::between(&exact.row(token), &found.row(token));
            let stored = self.tolerance.roundings(2.0, &rows_of(exact, &[token]))[0]
                + self.tolerance.underflow * (exact.width as f64).sqrt();
            let limit = (margin * noises[token].max(usual)).max(gap.share(stored)) + unmeasured;
            let is_excused = token < found.first_recorded
                || (tipped.contains(&token) && gap.error() != NOT_FINITE);
            RowScore { error: if is_excused { 0.0 } else { gap.error() }, limit }
        };
        Some(Score((0..exact.rows()).map(row).collect()))
    }

    /// The relative error of what an engine may do and PyTorch does not: add one term after
    /// another, perhaps in f16, and look an activation up in a table.
    fn unmeasured(&self, span: &Span, steps: &[Step]) -> f64 {
        let terms = span.steps(steps).map(|step| step.terms).max().unwrap_or(1);
        let in_sums = match self.precision {
            Precision::F16Accumulate => summation(terms, Precision::F16.unit()) / 4.0,
            _ => summation(terms, F32_UNIT),
        };
        let has_activation = span.mistakes(steps).any(|text| text.contains("activation"));
        in_sums + if has_activation { 4.0 * self.tolerance.gelu_table_unit } else { 0.0 }
    }
}
