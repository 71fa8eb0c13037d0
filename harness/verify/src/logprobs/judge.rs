//! Holds the measured rows against their limits.

use std::ops::Range;

use anyhow::Result;
use tokscope_trace::Precision;

use super::limits::{self, FALSE_ALARM_RATE};
use super::observed::{OWN_TIE, Observation, Run, root_mean_square};
use super::replay::{Replayed, Row};
use super::source::LogitSource;
use crate::statistics::median;
use crate::verdict::score::{RowScore, Score};
use crate::verdict::text::number;
use crate::verdict::{HookResult, Status};
use crate::wording::SET_PRECISION;

/// With fewer rows than this, each needs more healthy runs for its spread to be known.
const MANY_ROWS: usize = 16;
/// Healthy runs for a second look at a few stray rows.
const MORE_RUNS: usize = 8;
/// A row may always err by this many times the worst healthy row of its run. Rounding can tip a
/// choice of experts, whose effect is far from normal.
const BEYOND_THE_WORST: f64 = 2.0;
/// A probability that is off by a tenth should not pass unremarked.
pub const WIDEST_LIMIT: f64 = 0.1;

/// One row in one test.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The indices of its run, and of its observation there.
    pub run: usize,
    pub index: usize,
    /// In nats, as are the next two.
    pub error: f64,
    pub spread: f64,
    pub limit: f64,
}

impl Entry {
    pub fn ratio(&self) -> f64 {
        (self.error / self.spread).min(f64::MAX)
    }

    pub fn fails(&self) -> bool {
        self.error > self.limit
    }

    pub fn score(&self) -> RowScore {
        RowScore { error: self.error, limit: self.limit }
    }
}

/// The outcome for the values, or for the greedy choices.
#[derive(Clone, Debug, Default)]
pub struct Test {
    pub entries: Vec<Entry>,
    /// Whether the rows fail together, and not just a few by themselves.
    pub fails_broadly: bool,
}

impl Test {
    pub fn first_failing(&self) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.fails())
    }

    pub fn fails(&self) -> bool {
        self.first_failing().is_some()
    }

    pub fn median_of(&self, read: impl Fn(&Entry) -> f64) -> f64 {
        median_of(&self.entries, read)
    }

    /// Lowers the limits of some rows to so many spreads.
    fn tighten(&mut self, rows: Range<usize>, spreads: f64) {
        self.fails_broadly = true;
        for entry in &mut self.entries[rows] {
            entry.limit = entry.limit.min(spreads * entry.spread);
        }
    }

    /// A score with `len` rows, of which `place` names each entry's. The others cannot fail.
    pub fn score(&self, len: usize, place: impl Fn(&Entry) -> usize) -> Score {
        let limit = self.entries.iter().map(|entry| entry.limit).fold(0.0, f64::max);
        let mut rows = vec![RowScore { error: 0.0, limit }; len];
        self.entries.iter().for_each(|entry| rows[place(entry)] = entry.score());
        Score(rows)
    }
}

pub fn median_of(entries: &[Entry], read: impl Fn(&Entry) -> f64) -> f64 {
    median(&Vec::from_iter(entries.iter().map(read))).unwrap_or(0.0)
}

pub fn hook_result(hook: &str, score: Score) -> HookResult {
    let status = if score.fails() { Status::Fail } else { Status::Pass };
    HookResult::new(hook, status, Some(score))
}

pub struct Judged {
    pub runs: Vec<Replayed>,
    pub precision: Precision,
    pub values: Test,
    pub margins: Test,
}

impl Judged {
    pub fn new(source: &mut dyn LogitSource, runs: Vec<Run>, precision: Precision) -> Result<Self> {
        let mut runs = Replayed::exactly(source, runs)?;
        let rows: usize = runs.iter().map(|it| it.rows.len()).sum();
        let count = if rows < MANY_ROWS { 4 } else { 2 };
        Replayed::add_healthy_runs(source, runs.iter_mut().collect(), precision, count)?;
        let first = Self::of_measured(runs, precision);
        if !first.fails() || first.values.fails_broadly || first.margins.fails_broadly {
            return Ok(first);
        }
        let (mut runs, tests) = (first.runs, [first.values, first.margins]);
        let strays = || tests.iter().flat_map(|test| &test.entries).filter(|it| it.fails());
        let doubtful =
            runs.iter_mut().enumerate().filter(|(index, _)| strays().any(|it| it.run == *index));
        let doubtful = doubtful.map(|(_, run)| run).collect();
        Replayed::add_healthy_runs(source, doubtful, precision, MORE_RUNS)?;
        Ok(Self::of_measured(runs, precision))
    }

    pub fn of_measured(runs: Vec<Replayed>, precision: Precision) -> Self {
        Self { values: judge_values(&runs), margins: judge_margins(&runs), runs, precision }
    }

    pub fn fails(&self) -> bool {
        self.values.fails() || self.margins.fails()
    }

    pub fn at(&self, entry: &Entry) -> (&Observation, &Row) {
        let replayed = &self.runs[entry.run];
        (&replayed.run.observations[entry.index], &replayed.rows[entry.index])
    }

    /// The median error from which the values fail, in healthy spreads.
    fn median_limit(&self) -> f64 {
        let rows = self.values.entries.len();
        limits::of_median_row(rows, self.runs.len() + 1).min(limits::of_any_row(rows))
    }

    pub fn notes(&self) -> Vec<String> {
        let rate = format!(
            "errors and limits are in nats; a healthy engine fails by chance in at most 1 check of {:.0} (a false-alarm rate of {FALSE_ALARM_RATE})",
            1.0 / FALSE_ALARM_RATE
        );
        let size = (!self.values.entries.is_empty()).then(|| {
            format!(
                "the median error is {} nats, which is {:.2} times the healthy spread of {}; the limit is {:.2} times",
                number(self.values.median_of(|entry| entry.error)),
                self.values.median_of(Entry::ratio).min(1e9),
                self.precision,
                self.median_limit()
            )
        });
        size.into_iter().chain([rate]).collect()
    }

    pub fn wide_limit(&self) -> Option<String> {
        let limit = self.median_limit() * self.values.median_of(|entry| entry.spread);
        (limit > WIDEST_LIMIT).then(|| {
            format!(
                "rounding in {} moves this model's outputs so far that only errors above {limit:.2} nats show; if the engine rounds less, {SET_PRECISION} {}",
                self.precision,
                if self.precision == Precision::BF16 { "f16" } else { "f32" }
            )
        })
    }
}

/// An entry for each row of a run that `read` gives an error and healthy errors for.
fn entries_of(
    run: usize,
    replayed: &Replayed,
    spreads: f64,
    read: impl for<'a> Fn(&Observation, &'a Row) -> Option<(f64, &'a [f64])>,
) -> Vec<Entry> {
    let rows = replayed.pairs().enumerate();
    let rows: Vec<_> =
        rows.filter_map(|(index, (seen, row))| Some((index, row, read(seen, row)?))).collect();
    let healthy = || rows.iter().map(|(_, _, (_, healthy))| healthy.iter().copied());
    // A row's few healthy runs may all have been lucky.
    let typical = median(&Vec::from_iter(healthy().map(root_mean_square))).unwrap_or(0.0);
    let worst = healthy().flatten().fold(0.0, f64::max);
    let entry = |&(index, row, (error, healthy)): &(usize, &Row, (f64, &[f64]))| {
        let spread = root_mean_square(healthy.iter().copied()).max(typical) + row.floor;
        Entry { run, index, error, spread, limit: (spreads * spread).max(BEYOND_THE_WORST * worst) }
    };
    rows.iter().map(entry).collect()
}

fn count(runs: &[Replayed], has: impl Fn(&Observation) -> bool) -> usize {
    runs.iter().flat_map(|it| &it.run.observations).filter(|seen| has(seen)).count()
}

fn judge_values(runs: &[Replayed]) -> Test {
    let spreads = limits::of_any_row(count(runs, |seen| seen.values.is_some()));
    let mut test = Test::default();
    let mut groups = Vec::new();
    for (run, replayed) in runs.iter().enumerate() {
        let start = test.entries.len();
        test.entries.extend(entries_of(run, replayed, spreads, |seen, row| {
            seen.values.as_ref().map(|_| (row.error, &row.healthy_errors[..]))
        }));
        groups.push(start..test.entries.len());
    }
    groups.push(0..test.entries.len());
    for group in groups {
        let limit = limits::of_median_row(group.len(), runs.len() + 1);
        // The median of one or two rows is no more than a stray row.
        if group.len() > 2 && median_of(&test.entries[group.clone()], Entry::ratio) > limit {
            test.tighten(group, limit);
        }
    }
    test
}

fn judge_margins(runs: &[Replayed]) -> Test {
    let spreads = limits::of_any_row(count(runs, |seen| seen.choice.is_some()));
    let mut test = Test::default();
    for (run, replayed) in runs.iter().enumerate() {
        let mut entries = entries_of(run, replayed, spreads, |seen, row| {
            let regret = row.regret.min(row.alternative_regret);
            seen.choice.as_ref().map(|_| (regret, &row.healthy_margins[..]))
        });
        // Once the text may have been cut into other tokens, what the engine read is unknown.
        let is_in_doubt = |entry: &Entry| {
            let row = &replayed.rows[entry.index];
            row.alternative_regret <= row.regret.max(entry.limit)
        };
        if let Some(last) = entries.iter().position(is_in_doubt) {
            entries.truncate(last + 1);
        }
        test.entries.extend(entries);
    }
    let margins = test.entries.iter().map(|entry| {
        let top = &runs[entry.run].rows[entry.index].top;
        top[1..].iter().map(|(_, logit)| f64::from(top[0].1 - logit) / entry.spread).collect()
    });
    let limit = limits::of_total_regret(&Vec::from_iter(margins));
    // One stray row must not fail them all.
    let total: f64 = test.entries.iter().map(|entry| entry.ratio().min(spreads / 2.0)).sum();
    if total > limit {
        // The limit for the sum is shared out in proportion, so that every choice that lost fails.
        test.fails_broadly = true;
        for entry in test.entries.iter_mut().filter(|entry| entry.error > 0.0) {
            entry.limit = entry.limit.min(entry.error * limit / total);
        }
    }
    for entry in &mut test.entries {
        if let Some(regret) = runs[entry.run].run.observations[entry.index].own_regret() {
            (entry.error, entry.limit) = (regret, OWN_TIE);
        }
    }
    test
}
