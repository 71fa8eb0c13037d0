//! Says which rows, heads or channels are zero.

use ndarray::{Axis, Zip};

use super::case::{Case, Sample};
use super::hypothesis::{Fit, Freedom};
use super::location::{is_tail, part_of_row};

pub(super) fn infer(case: &Case<'_>) -> Option<Fit> {
    let Sample { tokens, healthy, observed } = &case.failing;
    let lost =
        || healthy.iter().zip(observed).filter(|(right, found)| **right != 0.0 && **found == 0.0);
    let largest_lost = lost().map(|(right, _)| right.abs()).reduce(f64::max)?;
    let is_zero = |channel: &usize| observed.column(*channel).iter().all(|&value| value == 0.0);
    let channels: Vec<_> = (0..case.width()).filter(is_zero).collect();
    let mut predicted = healthy.clone();
    channels.iter().for_each(|&channel| predicted.index_axis_mut(Axis(1), channel).fill(0.0));
    let text = match channels.len() == case.width() {
        true if case.score.failing_tokens().len() == case.len() => "the output is all zeros".into(),
        true if 2 * tokens.len() <= case.len() => {
            "the output is all zeros: the rows are never written, as when a loop over tokens skips a chunk's tail".into()
        }
        true => "the output is all zeros: the rows are never written".into(),
        false if is_tail(&channels, case.width()) => format!(
            "the output is zero in {}: the tail of each row is never written, as when a loop stops at the last whole block",
            part_of_row(case, &channels)
        ),
        false => format!("the output is zero in {}", part_of_row(case, &channels)),
    };
    if let Some(fit) = case.confirm(&text, Freedom::Pattern, predicted) {
        return Some(fit);
    }

    let kept = healthy.iter().zip(observed).filter(|(_, found)| **found != 0.0);
    let text = match kept.clone().all(|(right, _)| right.abs() > largest_lost) {
        true => format!(
            "values up to {} in size underflow, and are flushed to zero",
            super::tidy(largest_lost, 2)
        ),
        false => format!(
            "{} of the {} values are zero and the rest are right, as when some tiles are never written",
            lost().count(),
            healthy.len()
        ),
    };
    let zeroed = |&right: &f64, &found: &f64| if found == 0.0 { 0.0 } else { right };
    case.confirm(&text, Freedom::PerToken, Zip::from(healthy).and(observed).map_collect(zeroed))
}
