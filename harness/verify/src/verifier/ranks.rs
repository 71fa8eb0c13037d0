//! In a run on several ranks, finds the ranks whose own part of a failing hook is wrong.

use anyhow::{Result, bail};
use itertools::Itertools;
use ndarray::s;
use tokscope_engine::internal::{Held, View};
use tokscope_engine::{Engine, Node, NodeId};
use tokscope_trace::{Sequence, Trace};

use super::finding::Findings;
use super::kernel_check::{declared_site, judge, record};
use super::oracle::{Rows, rows_of};
use super::stand_ins;
use crate::record::DEFAULT_CHUNK;
use crate::verdict::Failure;

/// A rank that is so many times nearer than the worst has only rounded.
const MUCH_NEARER: f64 = 10.0;

/// A hook has one rounding, by which it is judged.
pub fn check_rounding(engine: &Engine) -> Result<()> {
    for node in engine.model().graph().nodes() {
        let seats = engine.seats(node);
        if !seats.iter().map(|seat| engine.rounding_in(seat, node)).all_equal() {
            bail!(
                "ranks {} share {node} but round it differently, so no one limit holds for it; give \
                 them the same --device and --kernels, or use --exact",
                seats.iter().map(|seat| seat.rank).format(", ")
            );
        }
    }
    Ok(())
}

fn stage_size(engine: &Engine) -> usize {
    engine.seats(engine.model().graph().logits()).len()
}

fn in_view<T>(view: View, engine: &mut Engine, run: impl FnOnce(&mut Engine) -> T) -> T {
    engine.set_view(view);
    let outcome = run(engine);
    engine.set_view(View::Gathered);
    outcome
}

/// Every rank of a stage computes the norms and the sums, and a tap shows only the first one's. If
/// the others' bits differed, each rank's are judged in turn, with all ranks going on from those.
pub fn judge_each_copy(
    engine: &mut Engine,
    sequence: &Sequence,
    findings: &mut Findings,
) -> Result<()> {
    if !engine.has_disagreed() {
        return Ok(());
    }
    // A rank's matmul was judged on another rank's input. What compared bits still holds.
    findings.failures.retain(|_, failure| failure.limit == 0.0);
    for position in 0..stage_size(engine) {
        let mut found = in_view(View::CopyOf(position), engine, |engine| {
            let prefill = record(engine, sequence, DEFAULT_CHUNK)?;
            judge(engine, &prefill, |_| true)
        })?;
        found.scores.retain(|hook, _| !findings.failures.contains_key(hook));
        found.failures.retain(|hook, _| !findings.failures.contains_key(hook));
        findings.scores.append(&mut found.scores);
        findings.failures.append(&mut found.failures);
    }
    if engine.adapter().is_some() {
        let note =
            "the ranks of a stage differ in their bits, so fused operations were not checked";
        findings.notes.push(note.into());
    }
    Ok(())
}

/// Names the ranks in each failure. A fault that does not show again is left without any.
pub fn blame(engine: &mut Engine, sequence: &Sequence, findings: &mut Findings) -> Result<()> {
    let model = engine.model().clone();
    if stage_size(engine) <= 1 {
        for (&hook, failure) in &mut findings.failures {
            failure.ranks = engine.seats(&model.graph()[hook]).iter().map(|it| it.rank).collect();
        }
        return Ok(());
    }
    for chunk in [DEFAULT_CHUNK, 1] {
        let open = findings.failures.iter_mut().filter(|(_, failure)| failure.ranks.is_empty());
        let (terms, others): (Vec<_>, Vec<_>) = open.partition(|(hook, _)| {
            matches!(engine.seats(&model.graph()[**hook])[0].held, Held::Term(_))
        });
        blame_in(View::TermOf, terms, engine, sequence, chunk)?;
        blame_in(View::CopyOf, others, engine, sequence, chunk)?;
    }
    Ok(())
}

fn blame_in(
    view: fn(usize) -> View,
    failures: Vec<(&NodeId, &mut Failure)>,
    engine: &mut Engine,
    sequence: &Sequence,
    chunk: usize,
) -> Result<()> {
    let (model, count) = (engine.model().clone(), stage_size(engine));
    let mut errors = vec![Vec::new(); failures.len()];
    for position in (0..count).filter(|_| !failures.is_empty()) {
        let run = in_view(view(position), engine, |engine| record(engine, sequence, chunk))?;
        for ((hook, failure), errors) in failures.iter().zip(&mut errors) {
            let token = failure.token.min(sequence.len() - 1);
            errors.push(error_of(engine, &model.graph()[**hook], position, &run, token));
        }
    }
    for ((&hook, failure), errors) in failures.into_iter().zip(errors) {
        let worst = errors.iter().copied().fold(0.0, f64::max);
        // If the whole is over its limit, some part is over its share of that.
        let is_wrong =
            |error: f64| error > failure.limit / count as f64 && error >= worst / MUCH_NEARER;
        let seats = engine.seats(&model.graph()[hook]).iter().zip(errors);
        failure.ranks = seats.filter(|(_, it)| is_wrong(*it)).map(|(seat, _)| seat.rank).collect();
    }
    Ok(())
}

/// The error of one rank's part of a token's row, as a share of the row.
fn error_of(engine: &Engine, node: &Node, position: usize, run: &Trace, token: usize) -> f64 {
    let held = &engine.seats(node)[position].held;
    let mut own = stand_ins::as_multiplied(engine, node).into_owned();
    own.bias.take_if(|_| position > 0 && matches!(held, Held::Term(_)));
    let mut site = declared_site(engine, &own, run);
    let keep = |rows: &mut Rows, keeps: &dyn Fn(usize) -> bool| {
        let others = (0..rows.ncols()).filter(|&channel| !keeps(channel));
        others.for_each(|channel| rows.slice_mut(s![.., channel]).fill(0.0));
    };
    if let Held::Term(Some(columns)) = held {
        let mut input = site.input(0, &[token]);
        keep(&mut input, &|channel| columns.contains(channel));
        site = site.with_input(0, input);
    }
    let expected = site.evaluate(&[token]);
    let mut apart = rows_of(&run[&node.name], &[token]) - &expected;
    if let Held::Channels(channels) = held {
        keep(&mut apart, &|channel| channels.contains(channel));
    }
    let length = |rows: &Rows| rows.iter().copied().fold(0.0, f64::hypot);
    let error = length(&apart) / length(&expected).max(f64::MIN_POSITIVE);
    if error.is_nan() { f64::INFINITY } else { error }
}
