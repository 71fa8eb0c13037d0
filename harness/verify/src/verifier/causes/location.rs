//! Says where in a hook the error lies.

use ndarray::Axis;

use super::case::{Case, Sample};
use crate::statistics::median;
use crate::verdict::error_map::ErrorMap;
use crate::verdict::score::NOT_FINITE;
use crate::verifier::oracle::{Operation, Rows, Site, token_blocks};

/// Such as "3, 8 to 11".
pub(super) fn runs(items: &[usize]) -> String {
    const MOST_RUNS: usize = 4;
    let runs: Vec<_> = items.chunk_by(|a, b| a + 1 == *b).collect();
    let shown = runs.iter().take(MOST_RUNS).map(|run| match run {
        [only] => only.to_string(),
        _ => format!("{} to {}", run[0], run[run.len() - 1]),
    });
    shown.collect::<Vec<_>>().join(", ") + if runs.len() > MOST_RUNS { " and more" } else { "" }
}

/// Such as "all 9 heads" or "tokens 3, 8 to 11 (5 of 20)".
pub(super) fn listed(noun: &str, items: &[usize], total: usize) -> String {
    match items.len() {
        1 => format!("{noun} {}", items[0]),
        count if count == total => format!("all {total} {noun}s"),
        count => format!("{noun}s {} ({count} of {total})", runs(items)),
    }
}

/// Whole heads if the channels are that, and otherwise the channels.
pub(super) fn part_of_row(case: &Case<'_>, channels: &[usize]) -> String {
    let size = case.head_size.unwrap_or(case.width());
    let mut heads: Vec<_> = channels.iter().map(|channel| channel / size).collect();
    heads.dedup();
    match heads.len() * size == channels.len() {
        true => listed("head", &heads, case.width() / size),
        false => listed("channel", channels, case.width()),
    }
}

pub(super) fn is_tail(channels: &[usize], width: usize) -> bool {
    channels.first().is_some_and(|first| first + channels.len() == width)
}

pub(super) fn map(case: &Case<'_>) -> ErrorMap {
    let mut map = ErrorMap::new(case.len(), case.width(), case.head_size);
    for tokens in token_blocks(case.len(), case.width()) {
        for (&token, row) in tokens.iter().zip((case.expected)(&tokens).rows()) {
            let expected: Vec<f32> = row.iter().map(|&value| value as f32).collect();
            map.add(token, &expected, &case.output.row(token), case.score.0[token].limit);
        }
    }
    map
}

/// The runs of `size` channels that are off in the failing tokens.
///
/// Each is measured against its own size, so that an outlier channel does not hide the others.
pub(super) fn wrong_parts(case: &Case<'_>, size: usize) -> Vec<usize> {
    let Sample { tokens, healthy, observed } = &case.failing;
    // In units of each row's allowance, so that every token counts alike.
    let allowed = (0..tokens.len()).map(|index| case.allowed(index).max(1e-30).powi(-2));
    let weights = ndarray::Array1::from_iter(allowed);
    let by_part = |rows: Rows| -> Vec<f64> {
        let sums = weights.dot(&rows.pow2()) / tokens.len() as f64;
        sums.to_vec().chunks(size).map(|part| part.iter().sum()).collect()
    };
    let (misses, sizes) = (by_part(observed - healthy), by_part(healthy.clone()));
    let (typical, total) = (median(&sizes).unwrap_or(0.0), sizes.iter().sum::<f64>());
    let share = |part: usize| misses[part] / (sizes[part] + typical).max(1e-30);
    let worst = (0..misses.len()).map(share).fold(0.0, f64::max);
    let is_past_rounding =
        |part: usize| share(part) * total > 4.0 && misses[part] * misses.len() as f64 > 4.0;
    (0..misses.len()).filter(|&part| share(part) > 1e-3 * worst || is_past_rounding(part)).collect()
}

/// With what the operation adds: the choice of experts, or the experts that are off.
pub(super) fn at(site: &Site<'_>, case: &Case<'_>) -> String {
    let Sample { tokens, healthy, observed } = &case.failing;
    match &site.operation {
        Operation::Choose(choice) if case.failing.is_finite() => {
            let tokens = listed("token", &case.score.failing_tokens(), case.len());
            let choice = super::experts::describe_choice(site, &case.failing, choice);
            [tokens].into_iter().chain(choice).collect::<Vec<_>>().join("; ")
        }
        Operation::Route(routed) if site.inputs.len() > 1 => {
            let (chosen, size) = (site.chosen(tokens), routed.0[0].weights.rows());
            let mut misses = vec![0.0; routed.0.len()];
            for ((row, channel), miss) in (observed - healthy).pow2().indexed_iter() {
                misses[(chosen[(row, channel / size)] as usize).min(routed.0.len() - 1)] += miss;
            }
            // An expert is named if it holds more than a hundredth of the error of the worst.
            let worst = misses.iter().copied().fold(0.0, f64::max);
            let wrong: Vec<_> = (0..misses.len()).filter(|&it| misses[it] > 1e-4 * worst).collect();
            describe(case, Some(listed("expert", &wrong, misses.len())))
        }
        _ => describe(case, None),
    }
}

pub(super) fn describe(case: &Case<'_>, experts: Option<String>) -> String {
    let tokens = listed("token", &case.score.failing_tokens(), case.len());
    if let Some(first) = case.score.0.iter().position(|row| row.error == NOT_FINITE)
        && let Some((channel, value)) =
            case.output.row(first).into_iter().enumerate().find(|(_, value)| !value.is_finite())
    {
        return format!(
            "{tokens}; the first value that is not finite is {value}, at token {first}, channel {channel}"
        );
    }
    if !case.can_be_explained() {
        return tokens;
    }
    let mut parts = vec![tokens];
    let heads = |size| listed("head", &wrong_parts(case, size), case.width() / size);
    parts.extend(case.head_size.map(heads));
    parts.extend(experts);
    let channels = wrong_parts(case, 1);
    parts.push(match 2 * channels.len() > case.width() {
        true => "most channels".into(),
        false => listed("channel", &channels, case.width()),
    });
    if case.failing.observed.select(Axis(1), &channels).iter().all(|&value| value == 0.0) {
        parts.push("the wrong values are zero".into());
    }
    parts.join("; ")
}
