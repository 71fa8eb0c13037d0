//! Says where in a hook the error lies.

use ndarray::Axis;
use tokscope_engine::internal::head_size;
use tokscope_trace::table::Table;

use super::Evidence;
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::{NOT_FINITE, Score};
use crate::verifier::oracle::{Operation, Site};

/// Such as "all 9 heads" or "tokens 3, 8 to 11 (5 of 20)".
pub(super) fn listed(noun: &str, items: &[usize], total: usize) -> String {
    const MOST_RUNS: usize = 4;
    let runs: Vec<_> = items.chunk_by(|a, b| a + 1 == *b).collect();
    let shown = runs.iter().take(MOST_RUNS).map(|run| match run {
        [only] => only.to_string(),
        _ => format!("{} to {}", run[0], run[run.len() - 1]),
    });
    let (list, more) = (
        shown.collect::<Vec<_>>().join(", "),
        if runs.len() > MOST_RUNS { " and more" } else { "" },
    );
    match items.len() {
        1 => format!("{noun} {list}"),
        count if count == total => format!("all {total} {noun}s"),
        count => format!("{noun}s {list}{more} ({count} of {total})"),
    }
}

pub(super) fn map(site: &Site<'_>, output: &Table, score: &Score) -> ErrorMap {
    let mut map = ErrorMap::new(score.0.len(), output.width, head_size(site.graph(), site.node));
    for tokens in site.token_blocks() {
        for (&token, row) in tokens.iter().zip(site.evaluate(&tokens).rows()) {
            let expected: Vec<f32> = row.iter().map(|&value| value as f32).collect();
            map.add(token, &expected, &output.row(token), score.0[token].limit);
        }
    }
    map
}

pub(super) fn describe(evidence: &Evidence<'_>, score: &Score) -> String {
    let mut parts = vec![listed("token", &score.failing_tokens(), score.0.len())];
    if let Some(((row, channel), value)) =
        evidence.observed.indexed_iter().find(|(_, value)| !value.is_finite())
    {
        let first = score.0.iter().position(|row| row.error == NOT_FINITE).unwrap_or(0);
        let place = if evidence.tokens[row] == first {
            format!(", channel {channel}")
        } else {
            String::new()
        };
        return format!(
            "{}; the first value that is not finite is {value}, at token {first}{place}",
            parts[0]
        );
    }
    if let Operation::Choose(choice) = evidence.site.operation {
        parts.extend(super::experts::describe_choice(evidence, choice));
        return parts.join("; ");
    }
    let failing: Vec<_> =
        (0..evidence.tokens.len()).filter(|&row| score.0[evidence.tokens[row]].fails()).collect();
    let misses = (evidence.observed - &evidence.healthy)
        .select(Axis(0), &failing)
        .pow2()
        .sum_axis(Axis(0))
        .to_vec();
    // A part is named if it holds more than a hundredth of the error of the worst part.
    let standing_out = |misses: &[f64]| {
        let worst = misses.iter().copied().fold(0.0, f64::max);
        (0..misses.len()).filter(|&index| misses[index] > 1e-4 * worst).collect::<Vec<_>>()
    };
    if let Some(size) = head_size(evidence.site.graph(), evidence.site.node) {
        let by_head: Vec<f64> = misses.chunks(size).map(|head| head.iter().sum()).collect();
        parts.push(listed("head", &standing_out(&by_head), by_head.len()));
    }
    if let Operation::Route(routed) = &evidence.site.operation {
        let (chosen, size) = (evidence.site.input(1, evidence.tokens), routed.0[0].weights.rows());
        let (all, mut by_expert) =
            ((evidence.observed - &evidence.healthy).pow2(), vec![0.0; routed.0.len()]);
        for ((row, channel), miss) in
            all.indexed_iter().filter(|((row, _), _)| failing.contains(row))
        {
            by_expert[(chosen[(row, channel / size)] as usize).min(routed.0.len() - 1)] += miss;
        }
        parts.push(listed("expert", &standing_out(&by_expert), by_expert.len()));
    }
    let channels = standing_out(&misses);
    parts.push(if 2 * channels.len() > misses.len() {
        "most channels".into()
    } else {
        listed("channel", &channels, misses.len())
    });
    parts.join("; ")
}
