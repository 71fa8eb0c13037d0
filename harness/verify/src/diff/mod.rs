//! Compares two traces as they stand, without the model.

mod coverage;
mod outputs;
mod parting;

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use tokscope_engine::{Hook, Point};
use tokscope_trace::order::{self, Place};
use tokscope_trace::table::Table;
use tokscope_trace::{Precision, Trace};

use crate::logprobs::Values;
use crate::record::compressed_cache;
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::{Gap, NOT_FINITE, RowScore, Score};
use crate::verdict::{HookResult, Report, Status};
use crate::verifier::oracle::experts::Choice;
use crate::verifier::oracle::rows_of;
use crate::verifier::oracle::tolerance::Tolerance;
use crate::weights_id::VALUES_KEY;
use crate::wording::VERIFIER;
pub use outputs::diff_outputs;
use parting::{Parting, differing};

/// Compares every hook that both traces hold, token by token.
///
/// Errors pile up along the pass, so the first failure is the one to trust, and engines that
/// round need wide limits. `limit` replaces the one that follows from the traces' precision.
/// [`Verifier`](crate::Verifier) has neither weakness.
pub fn diff(reference: &Trace, candidate: &Trace, limit: Option<f64>) -> Result<Report> {
    let [reference, candidate] =
        &[(reference, candidate), (candidate, reference)].map(|(trace, other)| {
            trace.keeping(|name| name.parse::<Hook>().is_ok() || other.width(name).is_some())
        });
    shared_tables(reference, candidate)?;
    let own_limit = |it: &Trace| whole_run_limit(&it.name, it.precision()?, it.storage());
    let sides = [(reference, own_limit(reference)?), (candidate, own_limit(candidate)?)];
    let (coarser, derived) = if sides[0].1 >= sides[1].1 { sides[0] } else { sides[1] };
    let title = format!("{} against {}", candidate.name, reference.name);
    let mut report = Report::new(title, coarser.precision()?, reference.sequence.len())
        .with_tokens(reference.tokens(), None);
    report.view.is_diff = true;

    let logits_at = |token| {
        let row = |trace: &Trace| {
            trace.table("logits").filter(|it| token >= it.first_recorded)?;
            Some(Values { ids: None, values: trace.row_named("logits", token)? })
        };
        Some([row(reference)?, row(candidate)?])
    };
    let sequences = [&reference.sequence, &candidate.sequence];
    let limit = limit.unwrap_or(derived);
    let parting = Parting::of(sequences, &logits_at, limit_in_nats(limit));
    parting.iter().for_each(|parting| parting.blame_inputs(&mut report));
    let shared = parting.as_ref().map_or(reference.sequence.len(), |it| it.shared);
    if let Some(failure) = differing("positions", sequences.map(|it| &it.positions[..shared])) {
        report.blame(failure);
    } else if shared > 0 {
        compare(
            [reference, candidate].map(|it| start_of(it, shared)).each_ref(),
            limit,
            &mut report,
        )?;
    }
    parting.into_iter().for_each(|parting| parting.conclude(&mut report));
    Ok(report)
}

fn start_of(trace: &Trace, tokens: usize) -> Trace {
    let mut start = trace.clone();
    start.sequence.tokens.truncate(tokens);
    start.sequence.positions.truncate(tokens);
    start
}

/// For traces of the same tokens.
fn compare([reference, candidate]: [&Trace; 2], limit: f64, report: &mut Report) -> Result<()> {
    let (pairs, ours) = (shared_tables(reference, candidate)?, &reference.sequence);
    for trace in [reference, candidate] {
        if let Some(cache) = Some(compressed_cache(trace)?).filter(|it| it.is_compressed()) {
            report.notes.push(format!(
                "{} has a {cache} cache, whose loss can exceed the limit from the first attention on; {VERIFIER} allows for it",
                trace.name
            ));
        }
    }
    let mut compared = ours.len();
    report.leave_unchecked(coverage::blank_tensors(&pairs));
    coverage::add_to(report, [reference, candidate], &pairs, limit);
    for Pair { name: hook, expected, found, first, is_blank, .. } in &pairs {
        if let Some(token) =
            first_near_tie(hook, [reference, candidate], compared).filter(|_| report.passed())
        {
            report.leave_unchecked([format!(
                "the runs choose other experts for token {token} at {hook}, where their scores are a near-tie, so later hooks are compared only before that token; {VERIFIER} judges all"
            )]);
            compared = token;
        }
        let row = |token| {
            if token < *first {
                return RowScore { error: 0.0, limit };
            }
            let error = Gap::between(&expected.row(token), &found.row(token)).error();
            // A near-tie excuses any finite value.
            RowScore {
                error: if token < compared || error == NOT_FINITE { error } else { 0.0 },
                limit,
            }
        };
        let score = Score((0..ours.len()).into_par_iter().map(row).collect());
        let status = match (score.fails(), compared <= *first || *is_blank) {
            (true, _) => Status::Fail,
            (false, true) => Status::Unjudged,
            (false, false) => Status::Pass,
        };
        if let Some(mut failure) = score.failure(hook) {
            if report.passed() {
                let mut map = ErrorMap::new(ours.len(), expected.width, None);
                (*first..ours.len()).for_each(|token| {
                    map.add(token, &expected.row(token), &found.row(token), limit)
                });
                failure.map = Some(map);
            }
            report.blame(failure);
        }
        let score = (status != Status::Unjudged).then_some(score);
        report.hooks.push(HookResult::new(hook, status, score));
    }
    if [reference, candidate].iter().all(|trace| trace.recorded_order().is_none()) {
        report.notes.extend(doubt_about_order(report, &pairs));
    }
    report.name_tensors(candidate);
    report.notes.extend(
        pairs
            .iter()
            .find(|it| it.first > it.found.first_recorded)
            .map(|it| format!("the reference has {} only from token {} on", it.name, it.first)),
    );
    report.notes.extend(innocent_reasons(report, [reference, candidate]));
    Ok(())
}

/// The first of so many tokens whose experts differ in more than order, if each side chose rightly
/// by its own scores. Those have passed, so their rounding tipped the choice.
fn first_near_tie(name: &str, traces: [&Trace; 2], tokens: usize) -> Option<usize> {
    let hook = name.parse::<Hook>().ok().filter(|hook| hook.point() == Point::Experts)?;
    let [ours, theirs] = traces.map(|trace| &trace[name]);
    let token = (0..tokens).find(|&token| {
        let theirs = theirs.row(token);
        ours.row(token).iter().any(|expert| !theirs.contains(expert))
    })?;
    let chose_rightly = |trace: &Trace| {
        let [scores, chosen] = [Point::Router.at(hook.layer()?), hook]
            .map(|hook| trace.table(&hook.to_string()).map(|it| rows_of(it, &[token])));
        let (scores, tolerance) =
            (scores?, Tolerance::new(trace.precision().ok()?, trace.storage()));
        Some(
            Choice::new(ours.width).regret(scores.row(0), chosen?.row(0))?
                <= Choice::doubt(tolerance, scores.row(0)),
        )
    };
    traces.into_iter().all(|trace| chose_rightly(trace) == Some(true)).then_some(token)
}

/// A tensor that both traces hold.
struct Pair<'a> {
    name: String,
    place: Place,
    expected: &'a Table,
    found: &'a Table,
    /// The first token that both have a row for.
    first: usize,
    /// Whether most rows hold no information on either side.
    is_blank: bool,
}

impl<'a> Pair<'a> {
    fn new(name: String, place: Place, [expected, found]: [&'a Table; 2], ids: &[u32]) -> Self {
        let tokens = ids.len();
        let first = expected.first_recorded.max(found.first_recorded).min(tokens);
        let is_flat = |row: Vec<f32>| row.iter().all(|value| *value == row[0]);
        let blank_rows =
            (first..tokens).filter(|&it| is_flat(expected.row(it)) && is_flat(found.row(it)));
        // A choice of experts, or their equal shares, can be rightly flat.
        let is_routing = name
            .parse::<Hook>()
            .is_ok_and(|hook| matches!(hook.point(), Point::Experts | Point::ExpertWeights));
        // As when a dump copies the first token's row for every token.
        let repeats =
            |table: &Table| (first + 1..tokens).all(|it| table.row(it) == table.row(first));
        let is_stuck =
            ids[first..].iter().any(|id| *id != ids[first]) && repeats(expected) && repeats(found);
        let is_blank = !is_routing
            && expected.width > 1
            && (is_stuck || 2 * blank_rows.count() >= (tokens - first).max(1));
        Self { name, place, expected, found, first, is_blank }
    }
}

/// What could explain the first failure without a fault.
fn innocent_reasons(report: &Report, traces: [&Trace; 2]) -> Vec<String> {
    let Some(first) = report.failures().first() else { return Vec::new() };
    let mut reasons = Vec::new();
    if let [Some(ours), Some(theirs)] = traces.map(|trace| trace.metadata().get(VALUES_KEY))
        && ours.len() == theirs.len()
        && ours != theirs
    {
        reasons.push("the traces were made from different weights, such as two quantizations, so they may differ without a fault".into());
    }
    let is_rounded = |trace: &&Trace| {
        trace.precision().is_ok_and(|it| !matches!(it, Precision::F32 | Precision::F64))
    };
    if first.hook.ends_with(".attn") && traces.iter().any(is_rounded) {
        reasons.push(format!(
            "where scores are very large, as in Pythia, rounding the keys can move attention this far without a fault; {VERIFIER} allows for it"
        ));
    }
    reasons
}

/// Where a name that is no hook leaves the order open, the first failure may be a later one's effect.
fn doubt_about_order(report: &Report, pairs: &[Pair<'_>]) -> Option<String> {
    let failing: HashSet<_> = report.failures().iter().map(|it| it.hook.as_str()).collect();
    let mut failed = pairs.iter().filter(|pair| failing.contains(pair.name.as_str())).peekable();
    let place = failed.peek()?.place;
    let tied: Vec<_> = failed.take_while(|pair| pair.place == place).map(|it| &it.name).collect();
    (tied.len() > 1 && tied.iter().any(|name| name.parse::<Hook>().is_err())).then(|| {
        format!(
            "the names do not tell in which order these {} failing tensors are computed, so the fault may be at any of them: {:?}",
            tied.len(),
            &tied[..tied.len().min(12)]
        )
    })
}

/// The name of one of the trace's tensors that comes after `place`.
fn first_after(trace: &Trace, place: Place) -> Option<String> {
    let floats = trace.unmatched.arrays.iter().filter(|it| it.floats.is_some());
    let names = order::in_pass_order(trace.names().chain(floats.map(|it| it.name.as_str())));
    let later = names.into_iter().filter(|(_, found)| *found > place);
    later.min_by_key(|&(name, place)| (place, name)).map(|(name, _)| name.to_owned())
}

/// In the order of the pass.
fn shared_tables<'a>(reference: &'a Trace, candidate: &'a Trace) -> Result<Vec<Pair<'a>>> {
    let ids = &reference.tokens()[..reference.sequence.len().min(candidate.sequence.len())];
    let pair = |(name, place): (&str, Place)| {
        Pair::new(name.to_owned(), place, [reference, candidate].map(|it| &it.tables()[name]), ids)
    };
    let shared = reference.names().filter(|name| candidate.width(name).is_some());
    let mut pairs: Vec<_> = order::in_pass_order(shared).into_iter().map(pair).collect();
    if let Some(order) = reference.recorded_order().or_else(|| candidate.recorded_order()) {
        pairs.sort_by_key(|pair| order.get_index_of(&pair.name));
    }
    let (left, right) = (&reference.name, &candidate.name);
    if pairs.is_empty() {
        bail!(
            "{left} and {right} share no hook, so nothing can be compared; record the same hooks in both"
        );
    }
    for Pair { name: hook, expected, found, .. } in &pairs {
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
fn whole_run_limit(name: &str, precision: Precision, storage: Precision) -> Result<f64> {
    let computed = match precision {
        Precision::F64 | Precision::F32 => 1e-4,
        Precision::F16 | Precision::F16Cache | Precision::Int16 | Precision::Tf32 => 0.1,
        Precision::BF16 | Precision::Int8 | Precision::LlamaCpp => 0.6,
        Precision::F16Accumulate | Precision::Fp8 => 0.6,
        other => bail!("{name}: no limit is known for the precision {other}"),
    };
    Ok(f64::max(computed, 2.0 * storage.unit()))
}

/// The same limit for log-probabilities. A trained model's logits spread by about 2.5 around their mean.
pub(crate) fn limit_in_nats(relative: f64) -> f64 {
    (2.5 * relative).max(2e-3)
}
