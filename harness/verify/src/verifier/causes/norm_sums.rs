//! Measures the mean square that a norm really divided by, and finds what it is the mean of.

use itertools::Itertools;
use ndarray::{Array1, Axis, s};

use super::case::{Case, Sample};
use super::hypothesis::{Fit, Freedom};
use super::inputs::loop_ends;
use crate::verifier::oracle::Site;
use crate::verifier::oracle::pointwise::Norm;
use crate::verifier::oracle::rounding::Rounding;

/// One number for each token could match by chance in fewer tokens than these.
const FEWEST_TOKENS: usize = 3;

pub(super) fn infer(site: &Site<'_>, case: &Case<'_>, norm: &Norm) -> Option<Fit> {
    let Sample { tokens, healthy, observed } = &case.failing;
    let width = case.width();
    let is_precise = case.score.limit() < 1e-4;
    if norm.span != width || tokens.len() < FEWEST_TOKENS && !is_precise {
        return None;
    }
    let all = (0..case.around(tokens[tokens.len() - 1]).end).collect_vec();
    let means = Array1::from_iter(all.chunks(256).flat_map(|tokens| {
        norm.centred(site.input(0, tokens)).pow2().sum_axis(Axis(1)) / width as f64
    }));
    let squares = norm.centred(site.input(0, tokens)).pow2();
    let (scaled, found) = (norm.without_bias(healthy), norm.without_bias(observed));
    let confirm = |text: &str, freedom, mean_square: &dyn Fn(usize) -> f64| {
        let factor = |row: usize| {
            ((means[tokens[row]] + norm.epsilon) / (mean_square(row) + norm.epsilon)).sqrt()
        };
        let factors = Array1::from_shape_fn(tokens.len(), factor).insert_axis(Axis(1));
        case.confirm(text, freedom, healthy + &scaled * (factors - 1.0))
    };
    let measured = (0..tokens.len()).map(|row| {
        let ratio = scaled.row(row).dot(&found.row(row)) / scaled.row(row).dot(&scaled.row(row));
        (means[tokens[row]] + norm.epsilon) / ratio.powi(2) - norm.epsilon
    });
    let measured = measured.collect_vec();
    confirm("", Freedom::PerToken, &|row| measured[row])?;
    let pattern = |text: &str, mean: &dyn Fn(usize) -> f64| confirm(text, Freedom::Pattern, mean);

    let mut fits = Vec::new();
    for end in loop_ends(width) {
        let text = format!(
            "the norm's sum of squares covers only the first {end} of {width} channels, as when a loop skips its tail"
        );
        let sums = squares.slice(s![.., ..end]).sum_axis(Axis(1));
        fits.extend([end, width].map(|count| pattern(&text, &|row| sums[row] / count as f64)));
    }
    let text = "the norm uses the stale sum of squares of the previous token";
    fits.push(pattern(text, &|row| means[tokens[row].saturating_sub(1)]));
    // A chunk's first token is right when the rest borrow from it or add to it.
    let start =
        |row: usize| (0..tokens[row]).rev().find(|&it| !case.score.0[it].fails()).unwrap_or(0);
    let text = "the norm uses the stale sum of squares of the chunk's first token";
    fits.push(pattern(text, &|row| means[start(row)]));
    let text = "the accumulator of the norm's sum of squares is not cleared between tokens";
    fits.push(pattern(text, &|row| means.slice(s![start(row)..=tokens[row]]).sum()));
    if let Some(shared) = chunk_means(tokens, &measured, &means, case.score.limit()) {
        let text =
            "the norm's mean square is taken over all tokens of a chunk, not over each token's row";
        fits.push(pattern(text, &|row| shared[row]));
    }
    // In a precise trace, sums that a narrow format holds exactly are no coincidence.
    let is_near =
        tokens.iter().zip(&measured).all(|(&token, mean)| (mean / means[token]).ln().abs() < 1.5);
    if is_precise && is_near && tokens.len() > FEWEST_TOKENS {
        for (rounding, count) in
            [Rounding::BF16, Rounding::F16].into_iter().cartesian_product([width, 1])
        {
            let text = format!(
                "the norm's sum of squares is rounded to {rounding}, as in an {rounding} accumulator"
            );
            let text = text.replace("an bf16", "a bf16");
            let rounded = |row: usize| rounding.value(measured[row] * count as f64) / count as f64;
            fits.push(confirm(&text, Freedom::PerToken, &rounded));
        }
    }
    let text =
        "the norm's sum of squares saturates at 65504, the largest f16, in place of an overflow";
    fits.push(pattern(text, &|row| means[tokens[row]].min(65504.0 / width as f64)));
    fits.into_iter().flatten().next()
}

/// Tokens with one measured mean square are a chunk. Gives each the true mean over its chunk.
fn chunk_means(
    tokens: &[usize],
    measured: &[f64],
    means: &Array1<f64>,
    limit: f64,
) -> Option<Vec<f64>> {
    let rows = (0..tokens.len()).collect_vec();
    let mut shared = Vec::new();
    for chunk in rows.chunk_by(|&a, &b| (measured[a] / measured[b] - 1.0).abs() < limit) {
        let mean = means.slice(s![tokens[chunk[0]]..=tokens[chunk[chunk.len() - 1]]]).mean()?;
        shared.extend(std::iter::repeat_n(mean, chunk.len()));
    }
    Some(shared)
}
