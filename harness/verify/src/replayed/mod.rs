//! Judges a trace of a model that the engine lacks, by a reference that can run at any precision.

mod coverage;
mod limits;
mod span;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use itertools::Itertools;
use tokscope_trace::table::Table;
use tokscope_trace::{Precision, Trace};

use crate::reference::{Operand, Reference, Step};
use crate::verdict::score::Score;
use crate::verdict::{Check, Failure, HookResult, MOST_DIAGNOSED, Report, Status};
use crate::verifier::causes::{Outputs, by_values};
use crate::verifier::preflight::compare_tokens;
use limits::Limits;
use span::Span;

/// The recorded tensors nearest to a failure, which may have been mixed into it.
const MOST_OTHERS: usize = 48;

/// One way to run the reference.
#[derive(Clone, Debug)]
pub struct Run {
    pub precision: Precision,
    /// Moves each value by up to one rounding first, so that the errors fall anew.
    pub seed: Option<u64>,
    /// One of a step's `mistakes`, to be made everywhere.
    pub mistake: Option<String>,
}

pub struct Rerun {
    pub outputs: Trace,
    /// For steps that choose experts, the tokens whose choice this run's rounding could tip.
    pub near_ties: BTreeMap<String, Vec<usize>>,
}

pub trait AnyPrecision: Reference {
    /// As [`Reference::replay`], once for each run, keeping only some steps. The first run is the
    /// one that near-ties are measured against.
    fn rerun(&mut self, values: &Trace, runs: &[Run], keep: &[&str]) -> Result<Vec<Rerun>>;
}

/// Each step is judged on the trace's own inputs, so two faults give two names.
/// `expected_tokens` are what the trace should have been made from.
pub fn verify_by_replay(
    reference: &mut dyn AnyPrecision,
    trace: &Trace,
    expected_tokens: Option<&[u32]>,
) -> Result<Report> {
    let steps = &reference.steps().to_vec();
    let trace = &trace.keeping(|name| steps.iter().any(|step| step.name == name));
    check_widths(steps, trace)?;
    let limits = Limits::measure(reference, trace)?;
    let mut report = Report::new(trace.name.clone(), trace.precision()?, trace.sequence.len());
    if let Some(failure) = expected_tokens.and_then(|it| compare_tokens(it, trace.tokens())) {
        report.blame(failure);
    }
    let broken: BTreeSet<_> =
        span::recorded(steps, trace).filter(|it| !is_finite(it.1)).map(|it| it.0).collect();
    // Unrecorded steps that may hold a fault already blamed. Their outputs cannot be replaced.
    let mut tainted = BTreeSet::new();
    let (mut scores, mut failing) = (BTreeMap::new(), Vec::new());
    for (index, found) in span::recorded(steps, trace) {
        let span = Span::ending_at(index, steps, trace);
        let is_excused = |score: &Score| {
            !span.sources.is_disjoint(&broken)
                || (score.fails() && !span.hidden.is_disjoint(&tainted))
        };
        let score = limits.score(&span, steps, found).filter(|score| !is_excused(score));
        let status = match &score {
            Some(score) if score.fails() => Status::Fail,
            Some(score) if score.smallest_limit() < 1.0 => Status::Pass,
            _ => Status::Unjudged,
        };
        let score = score.filter(|_| status != Status::Unjudged);
        if status == Status::Fail {
            // A table that all layers read would otherwise hide the same fault in each of them.
            tainted.extend(span.hidden.iter().filter(|it| !steps[**it].needs_a_name));
            failing.push(span);
        }
        scores.extend(score.clone().map(|score| (index, score)));
        report.hooks.push(HookResult::new(&steps[index].name, status, score));
    }
    if scores.is_empty() {
        bail!(
            "{}: nothing can be judged: rounding alone could change every hook entirely; record more hooks, or a finer precision",
            trace.name
        );
    }

    // Queries and keys do not depend on each other, and some models compute the keys first.
    let block = |span: &Span| steps[span.end].operand.and(steps[span.end].role().1);
    for operands in failing.chunk_by_mut(|a, b| block(a).is_some() && block(a) == block(b)) {
        operands.sort_by_key(|span| steps[span.end].operand == Some(Operand::Keys));
    }
    let mistakes = try_mistakes(reference, trace, &failing[..failing.len().min(MOST_DIAGNOSED)])?;
    for (rank, span) in failing.iter().enumerate() {
        let (step, score) = (&steps[span.end], &scores[&span.end]);
        let failure = score.failure(&step.name).expect("it fails");
        let mut failure = Failure { check: Some(Check::Reference), ..failure };
        if rank < MOST_DIAGNOSED {
            explain(&mut failure, span, score, steps, [trace, limits.exact()], &mistakes);
        }
        let weights = span.steps(steps).find(|it| it.is_attention_weights);
        if let Some(weights) = weights.and_then(|it| limits.exact().table(&it.name)) {
            failure.show_weights(weights, score);
        }
        if let Some(extent) = span.describe(steps) {
            failure.detail = format!("{extent}; {}", failure.detail);
        }
        report.blame(failure);
    }
    coverage::add_to(&mut report, steps, trace, &scores, limits.near_ties());
    report.view.layer_count = steps.iter().filter_map(|it| Some(it.role().1? + 1)).max();
    report.name_tensors(trace);
    Ok(report.judging_the_trace())
}

fn check_widths(steps: &[Step], trace: &Trace) -> Result<()> {
    let name = &trace.name;
    if trace.tables().is_empty() {
        bail!("{name}: found no hook of this model, so nothing can be compared; use a trace of it");
    }
    match span::recorded(steps, trace).find(|(index, table)| table.width != steps[*index].width) {
        Some((index, table)) => {
            let Step { name: hook, width, .. } = &steps[index];
            bail!(
                "{name}: {hook} is {} wide, expected {width}; use a trace of this model",
                table.width
            )
        }
        None => Ok(()),
    }
}

fn is_finite(table: &Table) -> bool {
    (0..table.rows()).all(|token| table.row(token).iter().all(|value| value.is_finite()))
}

/// The outputs of the failing steps under each mistake that could be made in one of them.
fn try_mistakes(
    reference: &mut dyn AnyPrecision,
    trace: &Trace,
    failing: &[Span],
) -> Result<Vec<(String, Trace)>> {
    let steps = reference.steps().to_vec();
    let texts =
        failing.iter().flat_map(|span| span.mistakes(&steps)).unique().cloned().collect_vec();
    let run =
        |text: &String| Run { precision: Precision::F64, seed: None, mistake: Some(text.clone()) };
    let keep = failing.iter().map(|span| steps[span.end].name.as_str()).collect_vec();
    let reruns = reference.rerun(trace, &texts.iter().map(run).collect_vec(), &keep)?;
    Ok(texts.into_iter().zip(reruns.into_iter().map(|it| it.outputs)).collect())
}

fn explain(
    failure: &mut Failure,
    span: &Span,
    score: &Score,
    steps: &[Step],
    [trace, exact]: [&Trace; 2],
    mistakes: &[(String, Trace)],
) {
    let step = &steps[span.end];
    let possible = mistakes.iter().filter(|(text, _)| span.mistakes(steps).contains(text));
    let alternatives =
        possible.filter_map(|(text, run)| Some((text.clone(), run.table(&step.name)?)));
    let inputs = step.inputs.iter().map(|&it| &steps[it]).filter(|it| !it.needs_a_name);
    let unchanged = inputs.exactly_one().ok().and_then(|input| exact.table(&input.name));
    let skipped =
        unchanged.map(|it| ("this step is left out, so its input passes unchanged".into(), it));
    let alternatives = alternatives.chain(skipped);
    let others = span::recorded(steps, trace)
        .filter(|&(index, table)| index != span.end && table.width == step.width)
        .sorted_by_key(|(index, _)| {
            (!span.sources.contains(index), *index > span.end, index.abs_diff(span.end))
        });
    let others = others.take(MOST_OTHERS).map(|(index, table)| (steps[index].name.as_str(), table));
    let explanation = by_values(&Outputs {
        expected: &exact[&step.name],
        found: &trace[&step.name],
        score,
        head_size: step.head_size.filter(|&size| step.width.is_multiple_of(size)),
        others: &others.collect_vec(),
        alternatives: &alternatives.collect_vec(),
    });
    (failure.cause, failure.detail, failure.map) =
        (explanation.cause, explanation.detail, Some(explanation.map));
}
