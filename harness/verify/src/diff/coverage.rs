//! The classes of faults that two traces could not have shown, had they been there.

use std::collections::HashSet;

use tokscope_engine::Hook;
use tokscope_trace::Trace;
use tokscope_trace::order::Place;
use tokscope_trace::unmatched::Missing;

use super::Pair;
use crate::verdict::Report;
use crate::verdict::coverage::{
    WIDEST_LIMIT_OVER_A_SPAN, describe_hooks, percent, uniform_tokens, unreached_window,
};
use crate::verdict::text::counted;
use crate::wording::VERIFIER;

/// `traces` are the reference and the candidate.
pub fn add_to(report: &mut Report, traces: [&Trace; 2], pairs: &[Pair<'_>], limit: f64) {
    let [reference, candidate] = traces;
    report.account_for_unmatched("the reference", reference, &lacked_by(reference, candidate));
    report.account_for_unmatched("the candidate", candidate, &lacked_by(candidate, reference));
    let one_sided = reference.tables().len() + candidate.tables().len() - 2 * pairs.len();
    if one_sided > 0 {
        report
            .notes
            .push(format!("not compared: {} in one trace only", counted(one_sided, "hook")));
    }
    report.leave_unchecked(stops_short(traces, pairs));
    report.leave_unchecked(too_few_tokens(traces));
    report.leave_unchecked((limit > WIDEST_LIMIT_OVER_A_SPAN).then(|| {
        format!(
            "the limit must cover the rounding of a whole run, so only errors above {} of a row show; {VERIFIER} sees far smaller ones",
            percent(limit)
        )
    }));
}

/// What `other` holds and `trace` does not.
fn lacked_by(trace: &Trace, other: &Trace) -> Vec<Missing> {
    let hooks = other.tables().iter().filter(|(name, _)| trace.width(name).is_none());
    let hooks = hooks.map(|(name, table)| Missing {
        name: name.clone(),
        floats: table.width * other.sequence.len(),
    });
    let held: HashSet<_> = trace.unmatched.arrays.iter().map(|it| &it.name).collect();
    let arrays = other.unmatched.arrays.iter().filter(|it| !held.contains(&it.name));
    let arrays =
        arrays.filter_map(|it| Some(Missing { name: it.name.clone(), floats: it.floats? }));
    hooks.chain(arrays).collect()
}

/// A fault shows in all that follows it, so what counts is the last tensor that is compared.
fn stops_short(traces: [&Trace; 2], pairs: &[Pair<'_>]) -> Option<String> {
    let last = pairs.iter().rev().find(|pair| !pair.is_blank)?;
    let Ok(last_hook) = last.name.parse::<Hook>() else {
        let gap = match traces.iter().find_map(|trace| super::first_after(trace, last.place)) {
            Some(later) => format!("so a fault after it, as at {later}, cannot show"),
            None if last.place == Place::Last => return None,
            None => "which is not named like the logits, so a fault after it cannot show".into(),
        };
        return Some(format!("the last tensor that could be compared is {}, {gap}", last.name));
    };
    if last.place == Place::Last {
        return None;
    }
    let mut known: Vec<_> =
        traces.iter().flat_map(|trace| trace.hooks()).chain([Hook::LOGITS]).collect();
    known.sort_unstable();
    known.dedup();
    let names: Vec<_> = known.iter().map(Hook::to_string).collect();
    let is_later = |name: &str| name.parse().is_ok_and(|hook: Hook| hook > last_hook);
    Some(format!(
        "the last hook that could be compared is {last_hook}, so a fault after it cannot show: {}; record the logits in both",
        describe_hooks(&Vec::from_iter(names.iter().map(String::as_str)), is_later)
    ))
}

fn too_few_tokens(traces: [&Trace; 2]) -> Vec<String> {
    let sequence = &traces[0].sequence;
    let window = traces.iter().find_map(|trace| {
        let settings = trace.declared_settings();
        let tokens = settings.get("window")?.get("tokens")?.as_u64()?;
        let context = settings.get("context_length").and_then(|it| it.as_u64()).unwrap_or(u64::MAX);
        unreached_window(sequence, tokens as usize, context as usize)
    });
    let unturned = (sequence.reach() == 1)
        .then(|| "nothing is rotated at position 0, so a fault in RoPE cannot show".to_owned());
    [uniform_tokens(sequence), unturned, window].into_iter().flatten().collect()
}

/// Zeros on both sides agree, but usually because neither buffer was ever filled.
pub fn blank_tensors(pairs: &[Pair<'_>]) -> Option<String> {
    let mut blank = pairs.iter().filter(|pair| pair.is_blank);
    let first = blank.next()?;
    Some(format!(
        "{} of the {} tensors, such as {}, are zero or constant on both sides, in most rows or from row to row, so their agreement shows nothing; check that the dumps were filled",
        blank.count() + 1,
        pairs.len(),
        first.name
    ))
}
