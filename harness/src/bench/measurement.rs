//! How a cell is sampled, and what comes back.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::profile::Operation;
use super::ranks::ClusterFigures;
use crate::board::Deadlines;
use crate::sensors::Conditions;
use crate::sensors::judge::Judge;

const MOST_RETRIES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Prefill,
    Decode,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        })
    }
}

/// What all cells of a sweep share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Method {
    pub exact: bool,
    pub repetitions: usize,
    /// Run once more, timing each operation.
    pub profile: bool,
    pub time_limit_seconds: u64,
    /// The most that a cell waits for the board to cool.
    pub cooling_seconds: u64,
}

impl Default for Method {
    fn default() -> Self {
        Self {
            exact: false,
            repetitions: 5,
            profile: false,
            time_limit_seconds: Deadlines::DEFAULT_SECONDS,
            cooling_seconds: 120,
        }
    }
}

impl Method {
    pub fn time_limit(&self) -> Duration {
        Duration::from_secs(self.time_limit_seconds)
    }

    /// Cooling counts towards the time limit, so it gets only a part of it.
    pub fn judge(&self) -> Judge {
        let cooling = Duration::from_secs(self.cooling_seconds).min(self.time_limit() / 4);
        Judge::new(cooling, self.repetitions.min(MOST_RETRIES))
    }
}

/// What a sample with a draft has besides its speed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DraftStats {
    pub plain_tok_s: f64,
    pub drafted: usize,
    pub accepted: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub tok_s: f64,
    pub tokens: usize,
    /// For each request.
    pub first_token_seconds: Vec<f64>,
    /// Each call of the engine, for the whole prompt or one token; or each gap in a stream.
    pub step_seconds: Vec<f64>,
    pub major_faults: Option<u64>,
    #[serde(rename = "guesses")]
    pub draft_stats: Option<DraftStats>,
    pub conditions: Conditions,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub samples: Vec<Sample>,
    /// Doubtful samples that were taken again.
    pub retried: usize,
    pub load_seconds: Option<f64>,
    pub peak_rss_bytes: Option<usize>,
    pub io_bound: bool,
    pub warnings: Vec<String>,
    pub profile: Vec<Operation>,
    /// Which build of the peer this was.
    pub build: Option<String>,
    /// The GPU that did the work, or for a peer may have.
    pub gpu: Option<String>,
    /// That GPU is software.
    pub emulated: bool,
    pub export: Option<Export>,
    pub scores: Scores,
    pub cluster: Option<Box<ClusterFigures>>,
}

/// What `eval --tasks` found, under its names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Scores {
    pub accuracy: Option<f64>,
    pub accuracy_error: Option<f64>,
    pub accuracy_low: Option<f64>,
    pub accuracy_high: Option<f64>,
    pub generated_tokens: Option<usize>,
    pub read_tokens: Option<usize>,
    /// For all the tasks.
    pub task_seconds: Option<f64>,
    /// A letter for each task: r for right, and w for wrong.
    pub outcomes: Option<String>,
}

impl Scores {
    pub fn rights(&self) -> impl Iterator<Item = bool> {
        self.outcomes.iter().flat_map(|it| it.chars()).map(|letter| letter == 'r')
    }

    pub fn for_a_task(&self, total: Option<usize>) -> Option<f64> {
        Some(total? as f64 / self.outcomes.as_ref().filter(|it| !it.is_empty())?.len() as f64)
    }
}

/// What a peer ran in place of our file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    pub format: String,
    pub bytes: Option<usize>,
}

impl Measurement {
    /// Adds a later measurement of the same cell.
    pub fn absorb(&mut self, later: Self) {
        self.samples.extend(later.samples);
        self.retried += later.retried;
        self.peak_rss_bytes = self.peak_rss_bytes.max(later.peak_rss_bytes);
        self.io_bound |= later.io_bound;
        self.gpu = later.gpu.or(self.gpu.take());
        self.emulated |= later.emulated;
        for warning in later.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        self.load_seconds = later.load_seconds;
        self.profile = later.profile;
        self.build = later.build;
        self.export = later.export;
    }

    pub fn is_doubtful(&self) -> bool {
        self.samples.iter().any(|sample| !sample.conditions.doubts.is_empty())
    }

    /// A slow board gives fewer samples rather than none, and keeps time for the check.
    pub fn take_samples(
        &mut self,
        method: Method,
        started: Instant,
        is_watched: bool,
        mut take: impl FnMut() -> Result<Sample>,
    ) -> Result<()> {
        let has_time = || started.elapsed() < method.time_limit() / 2;
        let mut judge = method.judge();
        judge.has_helpers = crate::cluster::ranks_on_host() > 1;
        while self.samples.len() < method.repetitions {
            if !self.samples.is_empty() && !has_time() {
                self.warnings
                    .push(format!("the time limit allowed only {} samples", self.samples.len()));
                break;
            }
            let (sample, conditions) = match is_watched {
                true => judge.sample(&mut take, || has_time() && !self.io_bound)?,
                false => (take()?, Conditions::default()),
            };
            self.samples.push(Sample { conditions, ..sample });
        }
        self.retried = judge.retried;
        Ok(())
    }

    pub fn speeds(&self) -> Vec<f64> {
        self.samples.iter().map(|sample| sample.tok_s).collect()
    }
}
