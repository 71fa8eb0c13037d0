//! The classes of faults that a replayed trace could not have shown, had they been there.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use tokscope_trace::Trace;
use tokscope_trace::unmatched::Missing;

use super::span::Span;
use crate::reference::Step;
use crate::verdict::Report;
use crate::verdict::coverage::{
    WIDEST_LIMIT_AT_AN_OPERATION, WIDEST_LIMIT_OVER_A_SPAN, percent, small_faults, uniform_tokens,
    unreached_window,
};
use crate::verdict::score::Score;
use crate::verdict::text::counted;

pub fn add_to(
    report: &mut Report,
    steps: &[Step],
    trace: &Trace,
    scores: &BTreeMap<usize, Score>,
    near_ties: BTreeMap<&str, BTreeSet<usize>>,
) {
    let absent = steps.iter().filter(|step| !trace.has(&step.name));
    let floats = |step: &Step| step.width * trace.sequence.len();
    let missing = absent.map(|it| Missing { name: it.name.clone(), floats: floats(it) });
    report.account_for_unmatched("the trace", trace, &missing.collect_vec());

    let spans = scores.keys().map(|&end| Span::ending_at(end, steps, trace)).collect_vec();
    let seen: BTreeSet<_> = spans.iter().flat_map(|it| it.hidden.iter().chain([&it.end])).collect();
    // Some steps lead nowhere, such as a router's scores that a model only returns.
    let whole = Span::ending_at(steps.len() - 1, steps, &trace.keeping(|_| false));
    let unseen =
        whole.hidden.iter().chain([&whole.end]).filter(|it| !seen.contains(it)).collect_vec();
    let advice = if report.passed() { "" } else { "mend the failure and verify again, or " };
    report.leave_unchecked(unseen.first().map(|&&first| {
        format!(
            "{} of the model's {} steps reach no hook that was judged, from {} on; {advice}record hooks there",
            unseen.len(),
            steps.len(),
            steps[first].name
        )
    }));
    report.leave_unchecked(uniform_tokens(&trace.sequence));
    let window = steps.iter().filter_map(|step| step.window).min();
    report.leave_unchecked(
        window.and_then(|tokens| unreached_window(&trace.sequence, tokens, usize::MAX)),
    );

    let passing = spans.iter().filter(|it| !scores[&it.end].fails());
    let limits = passing.map(|span| (span, scores[&span.end].median_limit())).collect_vec();
    let is_wide = |&&(span, limit): &&(&Span, f64)| match span.operations(steps).len() {
        0 | 1 => limit > WIDEST_LIMIT_AT_AN_OPERATION,
        _ => limit > WIDEST_LIMIT_OVER_A_SPAN,
    };
    let widest = limits.iter().filter(is_wide).max_by(|a, b| a.1.total_cmp(&b.1));
    report.leave_unchecked(widest.map(|(span, limit)| {
        format!(
            "the limit at {} is {} of a row, too wide to see a real fault; record the hooks before it, or a run at a finer precision",
            steps[span.end].name,
            percent(*limit)
        )
    }));
    report.notes.extend(small_faults(limits.iter().map(|(_, limit)| *limit)));
    let count: usize = near_ties.values().map(BTreeSet::len).sum();
    let first = near_ties.iter().find_map(|(step, tokens)| Some((step, tokens.first()?)));
    report.notes.extend(first.map(|(step, token)| {
        format!(
            "rounding could tip {} of experts, such as token {token} at {step}; those rows are only checked to be finite",
            counted(count, "choice")
        )
    }));

    // The embedding is often left as it was.
    let matmuls =
        spans.iter().filter(|it| it.steps(steps).any(|step| step.has_matrix)).collect_vec();
    let has_cause = report.failures().iter().any(|it| it.cause.is_some());
    if matmuls.len() >= 3 && matmuls.iter().all(|it| scores[&it.end].fails()) && !has_cause {
        report.notes.push("every matmul fails, with no known cause, so the trace may be made from other weights, such as a quantized copy or a fine-tune".into());
    }
}
