//! The figures of one row, worked out from its samples.

use serde::{Deserialize, Serialize};

use super::limit::Resource;
use super::measurement::{Measurement, Phase, Sample};
use super::profile::Operation;
use super::ranks::ClusterFigures;
use crate::sensors::Conditions;
use crate::statistics::{median, median_interval, percentile};

pub(super) const CONFIDENCE: f64 = 0.95;

/// What was measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub tok_s: Option<f64>,
    pub tok_s_low: Option<f64>,
    pub tok_s_high: Option<f64>,
    pub samples: Vec<f64>,
    pub peak_rss_bytes: Option<usize>,
    pub warnings: Vec<String>,
    /// Some sample stayed doubtful.
    pub doubtful: bool,
    pub retried: usize,
    pub io_bound: bool,
    pub load_seconds: Option<f64>,
    pub first_token_seconds: Option<f64>,
    pub first_token_seconds_p90: Option<f64>,
    pub first_token_seconds_p99: Option<f64>,
    pub token_seconds_p50: Option<f64>,
    pub token_seconds_p90: Option<f64>,
    pub token_seconds_p99: Option<f64>,
    pub major_faults: Option<u64>,
    pub temperature_c: Option<f64>,
    pub frequency_mhz: Option<f64>,
    pub joules_per_token: Option<f64>,
    /// What the machine's ceilings allow, and which of them sets it.
    pub limit_tok_s: Option<f64>,
    pub limited_by: Option<Resource>,
    /// In our row: our speed over the first peer's, and its interval.
    pub ratio: Option<f64>,
    pub ratio_low: Option<f64>,
    pub ratio_high: Option<f64>,
    /// With a draft: the speed without it, the ratio of the two with its interval, the share of
    /// draft tokens that were accepted, and the share of the answer that they make up.
    pub plain_tok_s: Option<f64>,
    pub speedup: Option<f64>,
    pub speedup_low: Option<f64>,
    pub speedup_high: Option<f64>,
    pub acceptance: Option<f64>,
    pub guessed_share: Option<f64>,
    /// Which build of the peer this was.
    pub build: Option<String>,
    pub conditions: Vec<Conditions>,
    pub profile: Vec<Operation>,
    /// In a peer's row: our speed over its speed, the interval, and the turns in which neither
    /// sample was doubtful.
    pub peer_ratio: Option<f64>,
    pub peer_ratio_low: Option<f64>,
    pub peer_ratio_high: Option<f64>,
    pub clean_turns: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Box<ClusterFigures>>,
}

impl Figures {
    pub fn of_speeds(samples: Vec<f64>) -> Self {
        let (tok_s_low, tok_s_high) = median_interval(&samples, CONFIDENCE).unzip();
        Self { tok_s: median(&samples), tok_s_low, tok_s_high, samples, ..Self::default() }
    }

    pub fn of(found: Measurement, phase: Phase) -> Self {
        let samples = &found.samples;
        let each =
            |read: fn(&Sample) -> Option<f64>| samples.iter().filter_map(read).collect::<Vec<_>>();
        let steps = samples
            .iter()
            .filter(|_| phase == Phase::Decode)
            .flat_map(|sample| &sample.step_seconds);
        let steps: Vec<f64> = steps.copied().collect();
        let mut doubts: Vec<_> =
            samples.iter().flat_map(|sample| &sample.conditions.doubts).collect();
        doubts.sort();
        let doubts = doubts
            .chunk_by(|a, b| a == b)
            .map(|same| format!("{} in {} of {} samples", same[0], same.len(), samples.len()));
        let joules_per_token =
            each(|sample| Some(sample.conditions.joules? / sample.tokens as f64));
        let waits: Vec<_> =
            samples.iter().flat_map(|it| &it.first_token_seconds).copied().collect();
        Self {
            peak_rss_bytes: found.peak_rss_bytes,
            warnings: found.warnings.iter().cloned().chain(doubts).collect(),
            doubtful: found.is_doubtful(),
            retried: found.retried,
            io_bound: found.io_bound,
            load_seconds: found.load_seconds,
            first_token_seconds: median(&waits),
            first_token_seconds_p90: percentile(&waits, 0.9),
            first_token_seconds_p99: percentile(&waits, 0.99),
            token_seconds_p50: percentile(&steps, 0.5),
            token_seconds_p90: percentile(&steps, 0.9),
            token_seconds_p99: percentile(&steps, 0.99),
            major_faults: samples
                .iter()
                .filter_map(|sample| sample.major_faults)
                .reduce(|a, b| a + b),
            temperature_c: percentile(&each(|sample| sample.conditions.temperature_c), 1.0),
            frequency_mhz: percentile(&each(|sample| sample.conditions.frequency_mhz), 0.0),
            joules_per_token: median(&joules_per_token),
            build: found.build.clone(),
            cluster: found.cluster.clone(),
            conditions: samples.iter().map(|sample| sample.conditions.clone()).collect(),
            profile: found.profile.clone(),
            ..Self::of_speeds(found.speeds())
        }
        .with_draft_stats(samples)
    }

    fn with_draft_stats(self, samples: &[Sample]) -> Self {
        let pairs = || samples.iter().filter_map(|sample| Some((sample, sample.draft_stats?)));
        let speedups: Vec<_> = pairs().map(|(sample, it)| sample.tok_s / it.plain_tok_s).collect();
        let (speedup_low, speedup_high) = median_interval(&speedups, CONFIDENCE).unzip();
        let accepted: usize = pairs().map(|(_, it)| it.accepted).sum();
        let share_of = |total: usize| (total > 0).then(|| accepted as f64 / total as f64);
        Self {
            plain_tok_s: median(&Vec::from_iter(pairs().map(|(_, it)| it.plain_tok_s))),
            speedup: median(&speedups),
            speedup_low,
            speedup_high,
            acceptance: share_of(pairs().map(|(_, it)| it.drafted).sum()),
            guessed_share: share_of(pairs().map(|(sample, _)| sample.tokens).sum()),
            ..self
        }
    }

    /// For a peer's figures, whose samples were taken in pairs with ours.
    pub fn compare_with(&mut self, ours: &Self) {
        let pairs = ours.samples.iter().zip(&self.samples);
        let ratios: Vec<f64> = pairs.map(|(ours, theirs)| ours / theirs).collect();
        self.peer_ratio = median(&ratios);
        (self.peer_ratio_low, self.peer_ratio_high) = median_interval(&ratios, CONFIDENCE).unzip();
        let turns = ours.conditions.iter().zip(&self.conditions);
        let clean =
            turns.filter(|(ours, theirs)| ours.doubts.is_empty() && theirs.doubts.is_empty());
        self.clean_turns = self.peer_ratio.map(|_| clean.count());
    }

    pub fn take_ratio_of(&mut self, peer: &Self) {
        self.ratio = peer.peer_ratio;
        self.ratio_low = peer.peer_ratio_low;
        self.ratio_high = peer.peer_ratio_high;
    }
}
