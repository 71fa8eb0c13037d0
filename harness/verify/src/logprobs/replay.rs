//! Replays runs through the reference, and measures each row: the engine's error, and healthy ones.

use anyhow::{Result, ensure};
use tokscope_trace::Precision;

use super::observed::{Observation, Run, Scale, Values, largest, log_sum_exp, root_mean_square};
use super::source::LogitSource;
use crate::verdict::score::NOT_FINITE;
use crate::verifier::oracle::tolerance::F32_UNIT;

/// The likeliest tokens carry half of a row's error, so that a long tail does not drown them.
const HEAD: usize = 8;
/// The rivals of a greedy choice that are considered.
const RIVALS: usize = 16;
/// Below this, a probability is 0 in f32.
const UNDERFLOW: f32 = -87.0;

/// The exact outputs after one token, and how far others lie from them.
#[derive(Clone, Debug)]
pub struct Row {
    /// On the scale of the observed values, and in their order.
    pub expected: Vec<f32>,
    /// The indices of the likeliest of those.
    pub head: Vec<usize>,
    /// The best tokens and their logits, best first.
    pub top: Vec<(u32, f32)>,
    /// Of the observed values, in nats.
    pub error: f64,
    /// What computing the last softmax in f32, and saving the values, may add to it.
    pub floor: f64,
    /// By how much the best logit is above that of the chosen token.
    pub regret: f64,
    /// The same for the best of the choice's alternatives.
    pub alternative_regret: f64,
    /// The `error` of each healthy run.
    pub healthy_errors: Vec<f64>,
    /// How far each healthy run moves the difference between two of the best logits.
    pub healthy_margins: Vec<f64>,
}

impl Row {
    fn new(run: &Run, seen: &Observation, logits: &[f32]) -> Self {
        let top: Vec<_> =
            largest(logits, RIVALS).into_iter().map(|id| (id as u32, logits[id])).collect();
        let regret = |id: &u32| f64::from(top[0].1) - f64::from(logits[*id as usize]);
        let alternatives = seen.choice.iter().flat_map(|choice| &choice.alternatives);
        let expected = seen.values.as_ref().map(|it| alike(run, it, logits)).unwrap_or_default();
        let head = largest(&expected, HEAD);
        let size = root_mean_square(expected.iter().map(|&value| value.into()));
        let mut row = Self {
            regret: seen.choice.as_ref().map_or(0.0, |choice| regret(&choice.token)),
            alternative_regret: alternatives.map(regret).fold(f64::INFINITY, f64::min),
            floor: F32_UNIT * (logits.len() as f64 / 32.0 + 4.0 * f64::from(top[0].1.abs()))
                + (run.storage_unit * size + run.resolution) / 2.0,
            error: 0.0,
            expected,
            head,
            top,
            healthy_errors: Vec::new(),
            healthy_margins: Vec::new(),
        };
        if let Some(found) = &seen.values {
            let omitted = if run.lists_are_whole { row.omission(found, logits) } else { 0.0 };
            let error = row.distance_to(&found.values);
            row.error = if error.is_finite() { error.max(omitted) } else { NOT_FINITE };
        }
        row
    }

    /// The error of values in the order of `expected`.
    fn distance_to(&self, found: &[f32]) -> f64 {
        let miss = |index: usize| match (found[index], self.expected[index]) {
            (f32::NEG_INFINITY, ..UNDERFLOW) => 0.0,
            (found, expected) => f64::from(found) - f64::from(expected),
        };
        let all = root_mean_square((0..found.len()).map(miss));
        root_mean_square([all, root_mean_square(self.head.iter().copied().map(miss))])
    }

    /// The least error that explains why a list lacks a token that belongs in it, as its share of
    /// the row's error.
    fn omission(&self, found: &Values, logits: &[f32]) -> f64 {
        let Some(ids) = &found.ids else { return 0.0 };
        let lowest = ids.iter().map(|&id| logits[id as usize]).fold(f32::INFINITY, f32::min);
        let omitted =
            largest(logits, ids.len()).into_iter().find(|&id| found.of(id as u32).is_none());
        let lead = omitted.map_or(0.0, |id| f64::from(logits[id] - lowest).max(0.0));
        lead / (2.0 * (ids.len() as f64).sqrt())
    }

    /// The error that other logits would have had in place of the observed values.
    pub fn error_of(&self, run: &Run, seen: &Observation, logits: &[f32]) -> f64 {
        seen.values.as_ref().map_or(0.0, |it| self.distance_to(&alike(run, it, logits)))
    }

    fn note_healthy(&mut self, run: &Run, seen: &Observation, logits: &[f32]) {
        self.healthy_errors.push(self.error_of(run, seen, logits));
        let moved = |&(id, exact): &(u32, f32)| f64::from(logits[id as usize]) - f64::from(exact);
        let rivals = self.top.iter().take(HEAD).skip(1);
        let margins = rivals.map(|rival| moved(rival) - moved(&self.top[0]));
        self.healthy_margins.push(root_mean_square(margins));
    }
}

/// What an engine with these logits would have given in place of `found`.
fn alike(run: &Run, found: &Values, logits: &[f32]) -> Vec<f32> {
    // A whole row may lack the model's padding.
    let logits = if found.ids.is_some() { logits } else { &logits[..found.values.len()] };
    let shift = if run.scale == Scale::Logprobs { log_sum_exp(logits) } else { 0.0 };
    let value = |index| (f64::from(logits[found.id(index) as usize]) - shift) as f32;
    (0..found.values.len()).map(value).collect()
}

/// A run with a measured row for each of its observations.
#[derive(Clone, Debug)]
pub struct Replayed {
    pub run: Run,
    pub rows: Vec<Row>,
}

impl Replayed {
    pub fn exactly(source: &mut dyn LogitSource, runs: Vec<Run>) -> Result<Vec<Self>> {
        let mut rows: Vec<_> = runs.iter().map(|run| vec![None; run.observations.len()]).collect();
        let mut is_finite = true;
        source.exact(&Vec::from_iter(runs.iter().map(Run::query)), &mut |run, row, logits| {
            is_finite &= logits.iter().all(|logit| logit.is_finite());
            rows[run][row] = Some(Row::new(&runs[run], &runs[run].observations[row], logits));
        })?;
        ensure!(
            is_finite,
            "the model's own logits are not finite, so nothing can be judged; verify the model by itself to find where that starts"
        );
        ensure!(rows.iter().flatten().all(Option::is_some), "the reference left out some logits");
        let rows = rows.into_iter().map(|rows| rows.into_iter().flatten().collect());
        Ok(runs.into_iter().zip(rows).map(|(run, rows)| Self { run, rows }).collect())
    }

    pub fn add_healthy_runs(
        source: &mut dyn LogitSource,
        mut replayed: Vec<&mut Self>,
        precision: Precision,
        runs: usize,
    ) -> Result<()> {
        let queries: Vec<_> = replayed.iter().map(|it| it.run.query()).collect();
        source.healthy(&queries, precision, runs, &mut |index, row, logits| {
            let Self { run, rows } = &mut *replayed[index];
            rows[row].note_healthy(run, &run.observations[row], logits);
        })?;
        let is_measured = |row: &Row| {
            let mut sizes = row.healthy_errors.iter().chain(&row.healthy_margins);
            !row.healthy_errors.is_empty() && sizes.all(|size| size.is_finite())
        };
        ensure!(
            replayed.iter().flat_map(|it| &it.rows).all(is_measured),
            "a healthy run of the model in {precision} gives no finite logits, so nothing can be judged; declare another precision"
        );
        Ok(())
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&Observation, &Row)> {
        self.run.observations.iter().zip(&self.rows)
    }
}
