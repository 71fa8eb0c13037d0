//! Compares two traces as they stand, without the model.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

use crate::trace::table::Table;
use crate::trace::{Precision, Trace};
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::{Gap, RowScore, Score};
use crate::verdict::{Failure, HookResult, Report, Status};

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
    let limit = limit.unwrap_or(derived);
    for (hook, expected, found) in pairs {
        let row = |token| RowScore {
            error: Gap::between(&expected.row(token), &found.row(token)).error(),
            limit,
        };
        let score = Score((0..ours.len()).into_par_iter().map(row).collect());
        let status = if score.fails() { Status::Fail } else { Status::Pass };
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
            reference: Some(score),
            kernel: None,
            exact_drift: None,
            fast_drift: None,
        });
    }
    Ok(report)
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
