//! Measures the position at which each token was really rotated or looked up.

use std::f64::consts::TAU;
use std::ops::Range;

use itertools::Itertools;
use ndarray::{ArrayView1, Axis, s};
use tokscope_engine::Tensor;

use super::case::{Case, Sample};
use super::hypothesis::{Fit, Freedom};
use super::pattern::{self, Mixup};
use crate::verifier::oracle::Site;
use crate::verifier::oracle::projection::matrix_rows;
use crate::verifier::oracle::rotation::{LEAST_FREQUENCY, Rotation};

/// Whole turns of the slowest pair that are tried.
const MOST_TURNS: usize = 64;

pub(super) fn of_rotation(site: &Site<'_>, case: &Case<'_>, rotation: &Rotation) -> Option<Fit> {
    let Sample { tokens, observed, .. } = &case.failing;
    let (input, right) = (site.input(0, tokens), site.positions(tokens));
    let measure = |channels: &Range<usize>| -> Vec<f64> {
        let row = |row| {
            let part = s![row, channels.clone()];
            position(rotation, input.slice(part), observed.slice(part), right[row])
        };
        (0..tokens.len()).map(row).collect()
    };
    let used = measure(&(0..case.width()));
    let text = pattern::of_positions(&mixups(tokens, &right, &used));
    if let Some(fit) = case.confirm(&text, Freedom::Pattern, rotation.apply(input.clone(), &used)) {
        return Some(fit);
    }

    let (size, mut predicted) = (rotation.head_dim, input.clone());
    let mut by_head = Vec::new();
    for (head, mut part) in predicted.axis_chunks_iter_mut(Axis(1), size).enumerate() {
        let used = measure(&(head * size..(head + 1) * size));
        let rotated = rotation.apply(part.to_owned(), &used);
        part.assign(&rotated);
        by_head.push(used);
    }
    let wrong: Vec<_> = (0..by_head.len()).filter(|&head| by_head[head] != right).collect();
    let heads = super::location::listed("head", &wrong, by_head.len());
    let first = &by_head[*wrong.first()?];
    let text = if wrong.iter().flat_map(|&head| &by_head[head]).all(|&used| used == 0.0) {
        format!("the rotation skips {heads}, as when the loop over heads stops before its tail")
    } else if wrong.iter().map(|&head| &by_head[head]).all_equal() {
        format!("in {heads}, {}", pattern::of_positions(&mixups(tokens, &right, first)))
    } else {
        format!(
            "each head is rotated at a position of its own ({} in token {}), as when the layouts [heads, tokens, d] and [tokens, heads, d] are mixed up",
            by_head.iter().take(4).map(|used| used[0]).join(", "),
            tokens[0]
        )
    };
    case.confirm(&text, Freedom::Pattern, predicted)
}

/// The angle by which a pair turned between two rows, and the weight of that measurement.
pub(super) fn turn_of(
    rotation: &Rotation,
    pair: usize,
    before: ArrayView1<'_, f64>,
    after: ArrayView1<'_, f64>,
) -> (f64, f64) {
    let (mut cos, mut sin) = (0.0, 0.0);
    for (x, y) in rotation.channels(pair, before.len()) {
        cos += before[x] * after[x] + before[y] * after[y];
        sin += before[x] * after[y] - before[y] * after[x];
    }
    (f64::atan2(sin, cos) * rotation.direction, f64::hypot(sin, cos))
}

/// The whole position that turns `before` most nearly into `after`.
fn position(
    rotation: &Rotation,
    before: ArrayView1<'_, f64>,
    after: ArrayView1<'_, f64>,
    right: f64,
) -> f64 {
    // For each pair, from the slowest: its frequency, its angle and its weight.
    let turn = |(pair, &frequency): (usize, &f64)| {
        let (angle, weight) = turn_of(rotation, pair, before, after);
        (frequency, angle, weight)
    };
    let mut turns: Vec<_> = rotation.frequencies.iter().enumerate().map(turn).collect();
    turns.retain(|&(frequency, _, weight)| frequency > LEAST_FREQUENCY && weight > 0.0);
    turns.sort_by(|a, b| a.0.total_cmp(&b.0));
    let Some(&(slowest, ..)) = turns.first() else { return right };
    // Each pair settles the number of whole turns of the next, faster one.
    let refined = |guess: f64| {
        let step = |guess: f64, &(frequency, angle, _): &(f64, f64, f64)| {
            (angle + TAU * ((frequency * guess - angle) / TAU).round()) / frequency
        };
        turns.iter().fold(guess, step).round()
    };
    let miss = |position: f64| -> f64 {
        let of_pair = |&(frequency, angle, weight): &(f64, f64, f64)| {
            weight * ((frequency * position - angle) / 2.0).sin().powi(2)
        };
        turns.iter().map(of_pair).sum()
    };
    let period = TAU / slowest;
    let starts = (-1..MOST_TURNS as i32).map(|count| f64::from(count) * period);
    let starts = starts.take_while(|&start| start <= 2.0 * right + period).chain([right]);
    starts.map(refined).min_by(|a, b| miss(*a).total_cmp(&miss(*b))).unwrap_or(right)
}

pub(super) fn of_lookup(site: &Site<'_>, case: &Case<'_>, table: &Tensor) -> Option<Fit> {
    let Sample { tokens, observed, .. } = &case.failing;
    let rows = matrix_rows(table, 0..table.rows(), None);
    let distances = rows.pow2().sum_axis(Axis(1)) - observed.dot(&rows.t()) * 2.0;
    let nearest = |row: ArrayView1<'_, f64>| row.iter().position_min_by(|a, b| a.total_cmp(b));
    let used: Vec<_> = distances.rows().into_iter().map(nearest).collect::<Option<_>>()?;
    let positions: Vec<_> = used.iter().map(|&row| row as f64).collect();
    let text = pattern::of_positions(&mixups(tokens, &site.positions(tokens), &positions));
    case.confirm(&text, Freedom::Pattern, matrix_rows(table, used.into_iter(), None))
}

fn mixups(tokens: &[usize], right: &[f64], used: &[f64]) -> Vec<Mixup> {
    let each = itertools::izip!(tokens, right, used);
    each.map(|(&token, &right, &used)| Mixup { token, right: right as i64, used: used as i64 })
        .collect()
}
