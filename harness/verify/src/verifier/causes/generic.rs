//! Hypotheses that apply to any operation's output.

use itertools::Itertools;
use ndarray::{Array1, Axis};

use super::case::{Case, Sample};
use super::location::{listed, wrong_parts};
use super::{Freedom, Hypothesis, best_factor, tidy, twice};
use crate::verifier::oracle::Rows;
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::tolerance::lengths;
use crate::wording::SET_PRECISION;

pub(super) fn hypotheses<'a>(case: &Case<'_>, sample: &Sample) -> Vec<Hypothesis<'a>> {
    let (healthy, observed) = (&sample.healthy, &sample.observed);
    if observed.iter().any(|value| !value.is_finite()) {
        let overflows = |right: f64| right.abs() > 0.98 * 65504.0;
        if healthy
            .iter()
            .zip(observed)
            .any(|(&right, found)| !found.is_finite() && !overflows(right))
        {
            return Vec::new();
        }
        let overflow = |rows: Rows| {
            rows.mapv_into(|value| {
                if Rounding::F16.value(value).is_finite() { value } else { f64::INFINITY }
            })
        };
        let rounded = |rows: Rows| rows.mapv_into(|value| Rounding::F16.value(value));
        let text = "the result overflows f16, whose largest value is 65504";
        return vec![Hypothesis::after(text, overflow), Hypothesis::after(text, rounded)];
    }
    // Every token counts alike, however large its row.
    let weights = lengths(healthy).mapv(|length| if length > 0.0 { length.powi(-2) } else { 0.0 });
    let offsets = weights.dot(&(observed - healthy)) / weights.sum();
    let offset = offsets.mean().unwrap_or(0.0);
    let factor = best_factor(healthy, observed);
    let ratios = (weights.dot(&(observed * healthy)) / weights.dot(&healthy.pow2()))
        .mapv_into(|ratio| if ratio.is_finite() { ratio } else { 1.0 });
    let channels = match wrong_parts(case, 1) {
        wrong if wrong.len() < case.width() && 2 * wrong.len() > case.width() => {
            "most channels".into()
        }
        wrong => listed("channel", &wrong, case.width()),
    };
    if case.failing.observed.iter().all(|&value| value == 0.0) {
        return Vec::new();
    }
    let mut all = vec![
        Hypothesis::after(format!("the output is multiplied by a constant scale of {}{}", tidy(factor, 5), twice(factor)), move |rows| rows * factor).fitted(Freedom::OneNumber),
        Hypothesis::after(format!("a constant offset of {} is added", tidy(offset, 4)), move |rows| rows + offset).fitted(Freedom::OneNumber),
        Hypothesis::after(format!("the same offset is added for all tokens, as a wrong bias would, in {channels}"), move |rows| rows + &offsets).fitted(Freedom::PerChannel),
        Hypothesis::after(format!("each channel is scaled by a ratio of its own, the same for all tokens, in {channels}"), move |rows| rows * &ratios).fitted(Freedom::PerChannel),
    ];
    all.extend(saturation(case));
    for rounding in [Rounding::F16, Rounding::BF16] {
        let text = format!(
            "the output is rounded to {rounding}; if that is meant, {SET_PRECISION} {rounding}"
        );
        all.push(Hypothesis::after(text, move |rows| {
            rows.mapv_into(|value| rounding.value(value))
        }));
    }
    if let Some(order) = permutation(healthy, observed, &weights) {
        let (to, from) =
            order.iter().copied().enumerate().find(|(to, from)| to != from).unwrap_or_default();
        let text = format!(
            "the channels are permuted: the same values in another order, with channel {to} holding {from}, as in another layout"
        );
        all.push(
            Hypothesis::after(text, move |rows| rows.select(Axis(1), &order))
                .fitted(Freedom::PerChannel),
        );
    }
    all
}

/// The recorded extremes are the bounds, if right values lie beyond them.
fn saturation<'a>(case: &Case<'_>) -> Option<Hypothesis<'a>> {
    let Sample { healthy, observed, .. } = &case.failing;
    let (least, most) = observed.iter().copied().minmax().into_option()?;
    let is_cut = |beyond: &dyn Fn(f64) -> f64| {
        healthy.rows().into_iter().enumerate().any(|(index, row)| {
            row.iter().map(|&value| beyond(value).max(0.0).powi(2)).sum::<f64>().sqrt()
                > case.allowed(index) / 2.0
        })
    };
    let (bounds, least, most) = match (is_cut(&|it| least - it), is_cut(&|it| it - most)) {
        (true, true) => (format!("between {} and {}", tidy(least, 5), tidy(most, 5)), least, most),
        (true, false) => (format!("at least {}", tidy(least, 5)), least, f64::MAX),
        (false, true) => (format!("at most {}", tidy(most, 5)), f64::MIN, most),
        (false, false) => return None,
    };
    let text = format!("the output saturates: it is clamped to {bounds}");
    let rounding = if most.min(-least) == 65504.0 { Rounding::F16 } else { Rounding::None };
    let is_rounded = observed.iter().all(|&value| rounding.value(value) == value);
    let rounding = if is_rounded { rounding } else { Rounding::None };
    let clamp = move |rows: Rows| rows.mapv_into(|value| rounding.value(value.clamp(least, most)));
    Some(Hypothesis::after(text, clamp).fitted(Freedom::OneNumber))
}

/// Matches each observed channel with the healthy one that is nearest over all sampled tokens.
pub(super) fn permutation(
    healthy: &Rows,
    observed: &Rows,
    weights: &Array1<f64>,
) -> Option<Vec<usize>> {
    // Channels are sorted by their sums, and only those near in that order are compared.
    const NEIGHBOURS: usize = 48;
    let scales = weights.sqrt().insert_axis(Axis(1));
    let (healthy, observed) = (healthy * &scales, observed * &scales);
    let (sums, observed_sums) = (healthy.sum_axis(Axis(0)), observed.sum_axis(Axis(0)));
    let mut sorted: Vec<usize> = (0..sums.len()).collect();
    sorted.sort_by(|&a, &b| sums[a].total_cmp(&sums[b]));
    let mut taken = vec![false; sums.len()];
    let mut nearest = |channel: usize| {
        let middle = sorted.partition_point(|&other| sums[other] < observed_sums[channel]);
        let near = sorted[middle.saturating_sub(NEIGHBOURS)..].iter().copied().take(2 * NEIGHBOURS);
        let distance = |other: usize| {
            healthy
                .column(other)
                .iter()
                .zip(observed.column(channel))
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f64>()
        };
        let free = [channel].into_iter().chain(near).filter(|&other| !taken[other]);
        let (_, best) =
            free.map(|other| (distance(other), other)).min_by(|a, b| a.0.total_cmp(&b.0))?;
        taken[best] = true;
        Some(best)
    };
    (0..observed_sums.len()).map(&mut nearest).collect()
}
