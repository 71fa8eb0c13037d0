//! Compares two runs of which one or both hold only outputs.

use anyhow::{Result, ensure};

use super::parting::{Parting, differing};
use super::{limit_in_nats, whole_run_limit};
use crate::logprobs::{Outputs, Scale, Values, WIDEST_LIMIT, hook_result, log_sum_exp};
use crate::verdict::coverage::uniform_tokens;
use crate::verdict::score::{NOT_FINITE, RowScore, Score};
use crate::verdict::text::counted;
use crate::verdict::{Failure, Report};
use crate::wording::VERIFIER;

/// Compares the rows and the ids that both have. Errors, and `limit`, are in nats.
pub fn diff_outputs(mut sides: [Outputs; 2], limit: Option<f64>) -> Result<Report> {
    if let [Some(ours), Some(theirs)] = sides.each_ref().map(Outputs::width) {
        sides.iter_mut().try_for_each(|side| side.fit_to(ours.min(theirs)))?;
    }
    let [reference, candidate] = &sides;
    let own_limit = |side: &Outputs| whole_run_limit(&side.name, side.precision, side.storage);
    let limits = [own_limit(reference)?, own_limit(candidate)?];
    let coarser = &sides[usize::from(limits[1] > limits[0])];
    let limit = limit.unwrap_or(limit_in_nats(limits[0].max(limits[1])));
    let title = format!("{} against {}", candidate.name, reference.name);
    let mut report = Report::new(title, coarser.precision, reference.sequence.len());

    let rows_at = |token| Some([reference.row(token)?.clone(), candidate.row(token)?.clone()]);
    let parting = Parting::of([&reference.sequence, &candidate.sequence], &rows_at, limit);
    let shared = parting.as_ref().map_or(reference.sequence.len(), |it| it.shared);
    parting.iter().for_each(|parting| parting.blame_inputs(&mut report));
    let positions = sides.each_ref().map(|side| &side.sequence.positions[..shared]);
    if let Some(failure) = differing("positions", positions) {
        report.blame(failure);
        return Ok(report);
    }
    let mut rows = vec![RowScore { error: 0.0, limit }; shared];
    let (mut compared, mut blank) = (0, 0);
    for (token, row) in rows.iter_mut().enumerate() {
        if let Some(values) = rows_at(token) {
            let is_flat = |it: &Values| {
                it.values.len() > 1 && it.values.iter().all(|value| *value == it.values[0])
            };
            blank += usize::from(values.iter().all(is_flat));
            row.error = distance(values, [reference.scale, candidate.scale]);
            compared += 1;
        }
    }
    if compared == 0 {
        ensure!(
            !report.passed(),
            "{} and {} have outputs for different tokens, so nothing can be compared; save the same rows in both",
            reference.name,
            candidate.name
        );
        return Ok(report);
    }
    let score = Score(rows);
    if let Some(failure) = score.failure("logits") {
        let wrong = score.failing_tokens().len();
        let detail = format!("{wrong} of the {} are over their limit", counted(compared, "row"));
        report.blame(Failure { tensor: Some(candidate.tensor.clone()), detail, ..failure });
    }
    report.hooks.push(hook_result("logits", score));
    report.notes.push("errors and limits are in nats".into());
    let poorer = sides.iter().min_by_key(|side| (side.width().is_some(), side.rows.len()));
    report.leave_unchecked(poorer.into_iter().flat_map(Outputs::omissions));
    report.leave_unchecked(uniform_tokens(&reference.sequence));
    report.leave_unchecked((2 * blank >= compared).then(|| {
        "most rows are constant on both sides, so their agreement shows nothing; check that the dumps were filled".into()
    }));
    report.leave_unchecked((limit > WIDEST_LIMIT).then(|| {
        format!(
            "the limit must cover the rounding of any model, so only errors above {limit} nats show; {VERIFIER} measures this one's"
        )
    }));
    parting.into_iter().for_each(|parting| parting.conclude(&mut report));
    Ok(report)
}

/// The root mean square of the differences, over the ids that either row lists.
fn distance(mut rows: [Values; 2], scales: [Scale; 2]) -> f64 {
    let is_broken = |value: &f32| value.is_nan() || *value == f32::INFINITY;
    if rows.iter().any(|row| row.values.iter().any(is_broken)) {
        return NOT_FINITE;
    }
    if scales[0] != scales[1] {
        let [first, second] = &mut rows;
        let (logits, logprobs) =
            if scales[0] == Scale::Logits { (first, second) } else { (second, first) };
        // A list of logits does not hold its normaliser, so a token that both have stands in.
        let by_a_token = |(id, value): (u32, f32)| Some(f64::from(value - logprobs.of(id)?));
        let shift = match logits.ids {
            None => log_sum_exp(&logits.values),
            Some(_) => logits.top(usize::MAX).into_iter().find_map(by_a_token).unwrap_or(0.0),
        };
        logits.values.iter_mut().for_each(|value| *value = (f64::from(*value) - shift) as f32);
    }
    let listed = rows.iter().filter_map(|row| row.ids.clone()).flatten();
    let mut ids: Vec<_> = listed.collect();
    match ids.len() {
        0 => ids.extend(0..rows[0].values.len() as u32),
        // A whole row's best tokens belong in the other's list.
        count => {
            let whole = rows.iter().filter(|row| row.ids.is_none());
            ids.extend(whole.flat_map(|row| row.top(count)).map(|(id, _)| id));
        }
    }
    ids.sort_unstable();
    ids.dedup();
    let lowest = rows.each_ref().map(|it| it.values.iter().copied().fold(f32::INFINITY, f32::min));
    let miss = |&id: &u32| match rows.each_ref().map(|row| row.of(id)) {
        [Some(ours), Some(theirs)] if ours == theirs => 0.0,
        [Some(ours), Some(theirs)] => theirs - ours,
        // What a list lacks is at most its lowest value.
        [Some(ours), None] => (ours - lowest[1]).max(0.0),
        [None, Some(theirs)] => (theirs - lowest[0]).max(0.0),
        [None, None] => 0.0,
    };
    let squares: f64 = ids.iter().map(|id| f64::from(miss(id)).powi(2)).sum();
    (squares / ids.len() as f64).sqrt().min(NOT_FINITE)
}
