//! Finds the rows of another token or tensor in an output, or added to it.

use itertools::Itertools;
use ndarray::Axis;

use super::case::{Case, Other, Sample};
use super::hypothesis::{Fit, Freedom};
use super::location::{is_tail, part_of_row, wrong_parts};
use super::pattern::{self, Mixup};
use crate::verifier::oracle::{Rows, rows_of};

/// Fewer channels than these could match some token's by chance.
const FEWEST_TELLING: usize = 4;

/// A tensor's rows for some tokens.
pub(super) type Reader<'a> = &'a dyn Fn(&[usize]) -> Rows;

/// The output of some tokens, had each been given this row.
pub(super) type Effect<'a> = &'a dyn Fn(&[usize], Rows) -> Rows;

/// For each of the `failing` tokens, the one among its `candidates` whose row explains its output.
pub(super) fn sources(
    case: &Case<'_>,
    failing: &[usize],
    candidates: impl Fn(usize) -> Vec<usize>,
    read: Reader<'_>,
    effect: Effect<'_>,
) -> Option<Vec<Mixup>> {
    let fitting = |token: usize| {
        let candidates = candidates(token);
        if candidates.is_empty() {
            return candidates;
        }
        let same = vec![token; candidates.len()];
        let fits = case.matches(&same, effect(&same, read(&candidates)));
        let found = candidates.into_iter().zip(fits).filter(|(_, fits)| *fits).map(|it| it.0);
        found.sorted_by_key(|&source| (source > token, source.abs_diff(token))).collect_vec()
    };
    // A repeated token has the same row twice, so a regular choice is tried before the nearest.
    let first = *failing.first()?;
    let regular = fitting(first).into_iter().take(4).flat_map(|source| {
        let shifted = failing.iter().map(|token| (token + source - first).min(case.len() - 1));
        [shifted.collect_vec(), vec![source; failing.len()]]
    });
    let regular = regular.collect_vec();
    if regular.is_empty() {
        return None;
    }
    let holds =
        |used: &Vec<usize>| !case.matches(failing, effect(failing, read(used))).contains(&false);
    let nearest = || failing.iter().map(|&token| fitting(token).first().copied()).collect();
    let used = regular.into_iter().find(holds).or_else(nearest)?;
    let mixup =
        |(&token, used): (&usize, usize)| Mixup { token, right: token as i64, used: used as i64 };
    Some(failing.iter().zip(used).map(mixup).collect())
}

pub(super) fn used_tokens(mixups: &[Mixup]) -> Vec<usize> {
    mixups.iter().map(|it| it.used as usize).collect()
}

pub(super) fn infer(case: &Case<'_>) -> Option<Fit> {
    let (width, wrong) = (case.width(), wrong_parts(case, 1));
    let extents = [(0..width).collect(), (*wrong.first()?..=*wrong.last()?).collect(), wrong];
    let mut extents = extents.into_iter().dedup();
    extents.find_map(|channels: Vec<_>| in_channels(case, &channels))
}

fn in_channels(case: &Case<'_>, channels: &[usize]) -> Option<Fit> {
    let own = |tokens: &[usize]| rows_of(case.output, tokens);
    let mut fit = replaced(case, channels, None, case.expected)
        .or_else(|| added(case, channels, None, &own, 1.0))
        .or_else(|| added(case, channels, None, case.expected, 1.0));
    for other in case.others.iter().filter(|it| it.table.width == case.width()) {
        let read = |tokens: &[usize]| rows_of(other.table, tokens);
        fit = fit
            .or_else(|| replaced(case, channels, Some(other), &read))
            .or_else(|| added(case, channels, Some(other), &read, 1.0))
            .or_else(|| added(case, channels, Some(other), &read, -1.0));
    }
    fit
}

fn candidates(
    case: &Case<'_>,
    channels: &[usize],
    other: Option<&Other<'_>>,
    token: usize,
) -> Vec<usize> {
    let near = if channels.len() < FEWEST_TELLING { token..token + 1 } else { case.around(token) };
    near.filter(|&source| source < token || !other.is_some_and(|it| it.is_later)).collect()
}

/// The right rows, with `join` of each value and the other row's in these channels.
fn joined(
    mut right: Rows,
    other: &Rows,
    channels: &[usize],
    join: impl Fn(f64, f64) -> f64,
) -> Rows {
    for (mut right, other) in right.rows_mut().into_iter().zip(other.rows()) {
        channels.iter().for_each(|&at| right[at] = join(right[at], other[at]));
    }
    right
}

fn place(case: &Case<'_>, channels: &[usize]) -> String {
    match channels.len() == case.width() {
        true => String::new(),
        false if is_tail(channels, case.width()) => {
            format!(" in {}, the tail of each row", part_of_row(case, channels))
        }
        false => format!(" in {}", part_of_row(case, channels)),
    }
}

fn replaced(
    case: &Case<'_>,
    channels: &[usize],
    other: Option<&Other<'_>>,
    read: Reader<'_>,
) -> Option<Fit> {
    let Sample { tokens, healthy, observed } = &case.failing;
    // A buffer that is never written holds zeros until something else has used it.
    let is_blank = |row: usize| channels.iter().all(|&at| observed[(row, at)] == 0.0);
    let written = (0..tokens.len()).filter(|&row| !is_blank(row)).collect_vec();
    let failing = written.iter().map(|&row| tokens[row]).collect_vec();
    let effect =
        |tokens: &[usize], rows: Rows| joined((case.expected)(tokens), &rows, channels, |_, it| it);
    let mixups =
        sources(case, &failing, |token| candidates(case, channels, other, token), read, &effect)?;
    let mut stale = Rows::zeros(healthy.dim());
    for (&row, source) in written.iter().zip(read(&used_tokens(&mixups)).rows()) {
        stale.index_axis_mut(Axis(0), row).assign(&source);
    }
    let (place, whose) = (place(case, channels), pattern::of_tokens(&mixups));
    let zeros = if written.len() < tokens.len() { ", or zeros" } else { "" };
    let text = match other.map(|it| it.name) {
        None => {
            format!("the output is stale or misplaced{place}: it holds the row of {whose}{zeros}")
        }
        Some(name) => format!(
            "the output is stale{place}: it holds {name} of {whose}{zeros}, as when a buffer is not written"
        ),
    };
    // A listed hypothesis says more than that the output is one of the inputs.
    let freedom = if other.is_some() { Freedom::OneNumber } else { Freedom::Pattern };
    case.confirm(&text, freedom, effect(tokens, stale))
}

fn added(
    case: &Case<'_>,
    channels: &[usize],
    other: Option<&Other<'_>>,
    read: Reader<'_>,
    sign: f64,
) -> Option<Fit> {
    let tokens = &case.failing.tokens;
    let effect = |tokens: &[usize], rows: Rows| {
        joined((case.expected)(tokens), &rows, channels, |right, other| right + sign * other)
    };
    let mixups =
        sources(case, tokens, |token| candidates(case, channels, other, token), read, &effect)?;
    let (place, whose) = (place(case, channels), pattern::of_tokens(&mixups));
    let text = match other.map(|it| it.name) {
        None if used_tokens(&mixups) == *tokens => {
            format!("the result is added twice{place}, as when an accumulator is not cleared")
        }
        None => format!(
            "the stale output of {whose} is added{place}, as when an accumulator or buffer is not cleared"
        ),
        Some(name) if sign < 0.0 => format!("{name} of {whose} is missing from the sum{place}"),
        Some(name) => format!(
            "{name} of {whose} is added{place}, as when it is added twice, or is stale in an accumulator or buffer that is not cleared"
        ),
    };
    let is_own_row = other.is_some() && used_tokens(&mixups) == *tokens;
    let freedom = if sign < 0.0 || is_own_row { Freedom::OneNumber } else { Freedom::Pattern };
    case.confirm(&text, freedom, effect(tokens, read(&used_tokens(&mixups))))
}
