//! Compares two traces as they stand, without the model.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use tokscope_engine::{Hook, Point};

use crate::trace::table::Table;
use crate::trace::{Precision, Trace};
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::{Gap, NOT_FINITE, RowScore, Score};
use crate::verdict::{Failure, HookResult, Report, Status};
use crate::verify::oracle::experts::Choice;
use crate::verify::oracle::rows_of;
use crate::verify::oracle::tolerance::Tolerance;

/// Compares every hook that both traces hold, token by token.
///
/// Errors pile up along the pass, so the first failure is the one to trust, and engines that
/// round need wide limits. `limit` replaces the one that follows from the traces' precision.
/// [`Verifier`](crate::Verifier) has neither weakness.
pub fn diff(reference: &Trace, candidate: &Trace, limit: Option<f64>) -> Result<Report> {
    let pairs = shared_tables(reference, candidate)?;
    let sides =
        [(reference, whole_run_limit(reference)?), (candidate, whole_run_limit(candidate)?)];
    let (coarser, derived) = if sides[0].1 >= sides[1].1 { sides[0] } else { sides[1] };
    let title = format!("{} against {}", candidate.name, reference.name);
    let mut report = Report::new(title, coarser.precision()?.to_string(), reference.sequence.len());

    let (ours, theirs) = (&reference.sequence, &candidate.sequence);
    let differing = |what, ours, theirs| {
        Failure::in_inputs(what, [("the reference", ours), ("the candidate", theirs)])
    };
    if let Some(failure) = differing("tokens", &ours.tokens, &theirs.tokens)
        .or_else(|| differing("positions", &ours.positions, &theirs.positions))
    {
        report.blame(failure);
        return Ok(report);
    }
    if limit.is_none() && derived > 0.01 {
        report.notes.push(format!(
            "rounding at this precision adds up over a whole run, so only errors above {derived:.2} show here; `tokscope verify --reference` sees far smaller ones"
        ));
    }
    for trace in [reference, candidate] {
        if let Some(cache) = Some(trace.compressed_cache()?).filter(|it| it.is_compressed()) {
            report.notes.push(format!(
                "{} has a {cache} cache, whose loss can exceed the limit from the first attention on; `tokscope verify --reference` allows for it",
                trace.name
            ));
        }
    }
    let total = reference.hooks.len()
        + reference.others.len()
        + candidate.hooks.len()
        + candidate.others.len();
    if total > 2 * pairs.len() {
        report.notes.push(format!(
            "{} hooks are in one trace only, and were not compared",
            total - 2 * pairs.len()
        ));
    }
    let (limit, mut compared) = (limit.unwrap_or(derived), ours.len());
    for (hook, expected, found) in pairs {
        if let Some(token) =
            first_near_tie(&hook, [reference, candidate], compared).filter(|_| report.passed())
        {
            report.notes.push(format!(
                "the runs choose other experts for token {token} at {hook}, where their scores are a near-tie, so later hooks are compared only before that token; `tokscope verify --reference` judges all"
            ));
            compared = token;
        }
        let row = |token| {
            let error = Gap::between(&expected.row(token), &found.row(token)).error();
            // A near-tie excuses any finite value.
            RowScore {
                error: if token < compared || error == NOT_FINITE { error } else { 0.0 },
                limit,
            }
        };
        let score = Score((0..ours.len()).into_par_iter().map(row).collect());
        let status = match (score.fails(), compared) {
            (true, _) => Status::Fail,
            (false, 0) => Status::Unjudged,
            (false, _) => Status::Pass,
        };
        if let Some(mut failure) = score.failure(&hook) {
            if report.passed() {
                let mut map = ErrorMap::new(ours.len(), expected.width, None);
                (0..ours.len()).for_each(|token| {
                    map.add(token, &expected.row(token), &found.row(token), limit)
                });
                failure.map = Some(map);
            }
            report.blame(failure);
        }
        report.hooks.push(HookResult {
            hook,
            status,
            reference: (status != Status::Unjudged).then_some(score),
            kernel: None,
            exact_drift: None,
            fast_drift: None,
        });
    }
    Ok(report)
}

/// The first of so many tokens whose experts differ in more than order, if each side chose rightly
/// by its own scores. Those have passed, so their rounding tipped the choice.
fn first_near_tie(name: &str, traces: [&Trace; 2], tokens: usize) -> Option<usize> {
    let hook = name.parse::<Hook>().ok().filter(|hook| hook.point() == Point::Experts)?;
    let [ours, theirs] = traces.map(|trace| &trace.hooks[&hook]);
    let token = (0..tokens).find(|&token| {
        let theirs = theirs.row(token);
        ours.row(token).iter().any(|expert| !theirs.contains(expert))
    })?;
    let chose_rightly = |trace: &Trace| {
        let [scores, chosen] = [Point::Router.at(hook.layer()?), hook]
            .map(|hook| trace.hooks.get(&hook).map(|it| rows_of(it, &[token])));
        let (scores, tolerance) =
            (scores?, Tolerance::new(trace.precision().ok()?, trace.storage()));
        Some(
            Choice::new(ours.width).regret(scores.row(0), chosen?.row(0))?
                <= Choice::doubt(tolerance, scores.row(0)),
        )
    };
    traces.into_iter().all(|trace| chose_rightly(trace) == Some(true)).then_some(token)
}

fn shared_tables<'a>(
    reference: &'a Trace,
    candidate: &'a Trace,
) -> Result<Vec<(String, &'a Table, &'a Table)>> {
    let known = reference
        .hooks
        .iter()
        .filter_map(|(hook, table)| Some((hook.to_string(), table, candidate.hooks.get(hook)?)));
    let others = reference
        .others
        .iter()
        .filter_map(|(name, table)| Some((name.clone(), table, candidate.others.get(name)?)));
    let pairs: Vec<_> = known.chain(others).collect();
    let (left, right) = (&reference.name, &candidate.name);
    if pairs.is_empty() {
        bail!(
            "{left} and {right} share no hook, so nothing can be compared; record the same hooks in both"
        );
    }
    for (hook, expected, found) in &pairs {
        ensure!(
            expected.width == found.width,
            "{hook:?} is {} wide in {left} but {} in {right}; compare traces of the same model",
            expected.width,
            found.width
        );
    }
    Ok(pairs)
}

/// How far a healthy run at this trace's precision strays from an exact one, with room to spare.
/// No bound can be derived without the model, so these are measured: see `docs/verify.md`.
fn whole_run_limit(trace: &Trace) -> Result<f64> {
    let computed = match trace.precision()? {
        Precision::F64 | Precision::F32 => 1e-4,
        Precision::F16 | Precision::F16Cache => 0.1,
        Precision::BF16 | Precision::Int8 | Precision::LlamaCpp => 0.6,
    };
    Ok(f64::max(computed, 2.0 * trace.storage().unit()))
}
