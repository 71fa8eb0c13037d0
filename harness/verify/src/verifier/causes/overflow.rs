//! Overflow inside an operation, which leaves zeros, infinities or NaN in just the rows that reach it.

use itertools::Itertools;
use ndarray::Axis;

use super::case::Case;
use super::hypothesis::{Fit, Freedom};
use crate::verifier::oracle::{Operation, Rows, Site};

const F16_LARGEST: f64 = 65504.0;
const F32_LARGEST: f64 = f32::MAX as f64;

/// Rows that did not overflow may have been computed in the same narrow format, and be this far off.
const NARROW_ROUNDING: f64 = 0.02;

pub(super) fn of_result(case: &Case<'_>) -> Option<Fit> {
    let peaks = peaks(&(case.expected)(&tokens(case)), f64::abs);
    explains(case, "the result overflows f16, whose largest value is 65504", &peaks, F16_LARGEST)
}

pub(super) fn inside(site: &Site<'_>, case: &Case<'_>) -> Option<Fit> {
    let tokens = tokens(case);
    let input = site.inputs.first().map(|_| site.input(0, &tokens))?;
    let in_either = |what: &str, peaks: &[f64]| {
        [("f32", F32_LARGEST), ("f16", F16_LARGEST)].into_iter().find_map(|(format, largest)| {
            explains(case, &what.replace("FORMAT", format), peaks, largest)
        })
    };
    let fit = match &site.operation {
        Operation::Norm(norm) => {
            let squares = norm.centred(input.clone()).pow2();
            let spans = squares.axis_chunks_iter(Axis(1), norm.span).map(|it| it.sum_axis(Axis(1)));
            let sums = spans
                .reduce(|a, b| ndarray::Zip::from(&a).and(&b).map_collect(|a, b| a.max(*b)))?;
            let symptom =
                if case.failing.is_finite() { ", which makes the output zero" } else { "" };
            in_either(
                &format!("the norm's sum of squares overflows FORMAT{symptom}"),
                &sums.to_vec(),
            )
            .or_else(|| {
                let text =
                    format!("a square in the norm's sum of squares overflows FORMAT{symptom}");
                in_either(&text, &peaks(&squares, f64::abs))
            })
        }
        Operation::Gate(_) | Operation::Activate(_) => {
            let text = "exp overflows FORMAT inside the activation";
            in_either(text, &peaks(&input, f64::exp))
                .or_else(|| in_either(text, &peaks(&input, |gate| (-gate).exp())))
                .or_else(|| in_either(text, &peaks(&input, |gate| gate.abs().exp())))
        }
        Operation::Attend(attention) => {
            let logs = attention.log_sums(site, &tokens);
            let text =
                "exp overflows FORMAT in the softmax, as when the largest score is not subtracted";
            // The smallest positive f16 is 2⁻²⁴, and half of it rounds to zero.
            let vanishing = peaks(&logs, |log| (-log).exp() * F16_LARGEST / 2f64.powi(25));
            let sums = peaks(&logs, f64::exp);
            let either = sums.iter().zip(vanishing).map(|(a, b)| a.max(b)).collect_vec();
            let products = peaks(&logs, |log| log / attention.scale);
            let in_scores = "the attention scores overflow f16 before they are scaled";
            explains(case, in_scores, &products, F16_LARGEST)
                .or_else(|| in_either(text, &sums))
                .or_else(|| {
                    let text = text.replace("overflows FORMAT", "overflows or underflows f16");
                    explains(case, &text, &either, F16_LARGEST)
                })
        }
        _ => None,
    };
    let text = "the input overflows f16, whose largest value is 65504";
    fit.or_else(|| explains(case, text, &peaks(&input, f64::abs), F16_LARGEST))
}

fn tokens(case: &Case<'_>) -> Vec<usize> {
    case.spread.tokens.iter().merge(&case.failing.tokens).dedup().copied().collect()
}

fn peaks(rows: &Rows, size: impl Fn(f64) -> f64) -> Vec<f64> {
    rows.map_axis(Axis(1), |row| row.fold(0.0, |peak: f64, &value| peak.max(size(value)))).to_vec()
}

/// Whether the broken rows are just those whose peak is beyond `largest`.
fn explains(case: &Case<'_>, text: &str, peaks: &[f64], largest: f64) -> Option<Fit> {
    let mut broken = Vec::new();
    for (token, &peak) in tokens(case).into_iter().zip(peaks) {
        let (score, row) = (case.score.0[token], case.output.row(token));
        let is_broken = score.error > NARROW_ROUNDING.max(score.limit);
        let has_symptom = row.iter().any(|&value| !value.is_finite() || value == 0.0);
        // Close to the edge, rounding decides.
        let agrees = match is_broken {
            true => has_symptom && peak > largest * (1.0 - NARROW_ROUNDING),
            false => peak < largest * (1.0 + NARROW_ROUNDING),
        };
        if !agrees {
            return None;
        }
        broken.extend(is_broken.then_some(token));
    }
    let text = format!("{text}, first at token {}", broken.first()?);
    Some(Fit { text, freedom: Freedom::Pattern, is_partial: true, load: 0.0 })
}
