//! What the pattern of errors in the outputs points at. Outputs cannot name an operation, so each
//! cause says what was seen, and what fits it.

use anyhow::Result;
use itertools::Itertools;

use super::judge::{Entry, Judged, median_of};
use super::observed::{Scale, root_mean_square};
use super::source::LogitSource;
use crate::statistics::median;
use crate::verdict::score::NOT_FINITE;
use crate::verdict::text::number;

/// How much larger errors must be in decode than in prefill to be called so.
const CONTRAST: f64 = 3.0;
/// The same for late positions against the first, which is a single row.
const GROWTH: f64 = 10.0;

pub fn of_dump(judged: &Judged) -> Option<String> {
    in_the_rows(judged).or_else(|| growing(judged))
}

pub fn of_answers(source: &mut dyn LogitSource, judged: &Judged) -> Result<Option<String>> {
    match in_the_rows(judged).or_else(|| in_decode(judged)).or_else(|| growing(judged)) {
        None if judged.values.fails_broadly => coarse_weights(source, judged),
        cause => Ok(cause),
    }
}

/// What the wrong rows show by themselves.
fn in_the_rows(judged: &Judged) -> Option<String> {
    if judged.values.entries.iter().any(|entry| entry.error == NOT_FINITE) {
        return Some("some values are not finite, as after an overflow".into());
    }
    blank(judged).or_else(|| scaled_or_shifted(judged))
}

/// The expected and the found values of an entry, for the likeliest tokens or for all.
fn values(judged: &Judged, entry: &Entry, is_all: bool) -> Vec<(f64, f64)> {
    let (seen, row) = judged.at(entry);
    let Some(found) = &seen.values else { return Vec::new() };
    let pair = |index: usize| (row.expected[index].into(), found.values[index].into());
    match is_all {
        true => (0..row.expected.len()).map(pair).collect(),
        false => row.head.iter().copied().map(pair).collect(),
    }
}

fn failing(judged: &Judged) -> impl Iterator<Item = &Entry> + Clone {
    judged.values.entries.iter().filter(|entry| entry.fails())
}

fn blank(judged: &Judged) -> Option<String> {
    let is_zero = |entry| values(judged, entry, true).iter().all(|(_, found)| *found == 0.0);
    failing(judged).all(is_zero).then(|| "the wrong rows are zero".into())
}

/// Fits found = slope × expected + a constant for each row.
fn scaled_or_shifted(judged: &Judged) -> Option<String> {
    let centred = |entry, is_all| {
        let pairs = values(judged, entry, is_all);
        let count = pairs.len() as f64;
        let means = pairs.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        pairs.into_iter().map(move |it| (it.0 - means.0 / count, it.1 - means.1 / count))
    };
    let (mut cross, mut squares, mut count) = (0.0, 0.0, 0);
    for (expected, found) in failing(judged).flat_map(|entry| centred(entry, false)) {
        (cross, squares, count) = (cross + expected * found, squares + expected.powi(2), count + 1);
    }
    // With few values in a row, a constant fits anything.
    if count < 4 * failing(judged).count() {
        return None;
    }
    let fits = |slope: f64| {
        failing(judged).all(|entry| {
            let left = root_mean_square(centred(entry, true).map(|it| it.1 - slope * it.0));
            left <= entry.limit.min(entry.error / 5.0)
        })
    };
    let slope = cross / squares;
    if fits(1.0) {
        let reason = match judged.runs[0].run.scale {
            Scale::Logprobs => "they are normalised over only some tokens, or not at all",
            Scale::Logits => "they were normalised or shifted, which changes no probability",
        };
        return Some(format!("each row is off by one constant, as when {reason}"));
    }
    fits(slope).then(|| {
        format!(
            "the logits are scaled by {slope:.3}, as by a temperature of {:.3} or a missing logit scale",
            1.0 / slope
        )
    })
}

fn position(judged: &Judged, entry: &Entry) -> u32 {
    judged.runs[entry.run].run.sequence.positions[judged.at(entry).0.row]
}

/// Errors of any kind may be larger on one text than on another. What marks a fault in attention is
/// that it leaves the first position alone, where there is one key and no rotation.
fn growing(judged: &Judged) -> Option<String> {
    let mut entries = judged.values.entries.clone();
    entries.sort_by_key(|entry| position(judged, entry));
    // A beginning token has position 0.
    let first = entries.first().filter(|entry| position(judged, entry) <= 1 && !entry.fails())?;
    let far = Some(&entries[entries.len() - entries.len() / 4..]).filter(|far| far.len() >= 2)?;
    let are_wrong = 2 * far.iter().filter(|entry| entry.fails()).count() >= far.len();
    (are_wrong && median_of(far, Entry::ratio) > GROWTH * first.ratio()).then(|| {
        format!(
            "the errors grow with position, from {} nats at position {} to {} from position {} on, which fits a fault in attention: a wrong RoPE base or scaling, scale, mask or window, or the KV cache",
            number(first.error),
            position(judged, first),
            number(median_of(far, |entry| entry.error)),
            position(judged, &far[0])
        )
    })
}

/// For answers, whose first token comes from prefill and the others from decode.
fn in_decode(judged: &Judged) -> Option<String> {
    let (first, later): (Vec<Entry>, Vec<Entry>) =
        judged.values.entries.iter().partition(|entry| entry.index == 0);
    let worst = first.iter().map(Entry::ratio).fold(0.0, f64::max);
    let is_clean = first.len() >= 3 && !first.iter().any(Entry::fails);
    (is_clean && median_of(&later, Entry::ratio) > CONTRAST * worst).then(|| {
        "the first token of every answer is right and the later ones are not, which fits a fault in decode or in the KV cache".into()
    })
}

/// Whether the errors are those of coarse weights in size, in the shortest run and in the longest.
/// A model may be far more sensitive on one text than on another, so each is compared by itself.
fn coarse_weights(source: &mut dyn LogitSource, judged: &Judged) -> Result<Option<String>> {
    let by_length = judged.runs.iter().sorted_by_key(|it| it.run.sequence.len());
    let runs: Vec<_> = by_length.collect();
    let [shortest, .., longest] = runs[..] else { return Ok(None) };
    let runs = [shortest, longest];
    let mut ratios = [Vec::new(), Vec::new()];
    source.with_4_bit_weights(&runs.map(|it| it.run.query()), &mut |index, row, logits| {
        let (run, measured) = (&runs[index].run, &runs[index].rows[row]);
        if run.observations[row].values.is_some() {
            let coarse = measured.error_of(run, &run.observations[row], logits);
            ratios[index].push(measured.error / coarse);
        }
    })?;
    // Each further bit halves the error.
    let [Some(near), Some(far)] = ratios.map(|it| median(&it).map(|ratio| 4.0 - ratio.log2()))
    else {
        return Ok(None);
    };
    let bits = (near + far) / 2.0;
    Ok(((near - far).abs() < 2.5 && (2.5..8.5).contains(&bits)).then(|| {
        format!(
            "in short prompts as in long ones, the errors are about as large as {bits:.0}-bit weights would make them; if the server's weights are quantized, verify it against that file"
        )
    }))
}
