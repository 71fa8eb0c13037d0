//! What a sweep stores: `results.json`.

use serde::{Deserialize, Serialize};
use tokscope_engine::measure::Ceilings;

use super::cell::{Measurement, Sample};
use super::limit::Resource;
use super::profile::Operation;
use crate::board::{LOCAL, machine};
use crate::sensors::Conditions;
use crate::statistics::{median, median_interval, percentile};

pub const VERSION: u64 = 1;
pub const OK: &str = "ok";
pub const OURS: &str = "tokscope";
pub const PEER: &str = "llama.cpp";
const CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Prefill,
    Decode,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    pub version: u64,
    #[serde(default)]
    pub tokscope_version: String,
    #[serde(default)]
    pub command: String,
    /// The one that ran the command.
    #[serde(default)]
    pub machine: String,
    #[serde(default)]
    pub ceilings: Vec<BoardCeilings>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BoardCeilings {
    #[serde(default = "local")]
    pub board: String,
    pub threads: usize,
    #[serde(flatten)]
    pub ceilings: Ceilings,
}

fn local() -> String {
    LOCAL.into()
}

impl Results {
    pub fn new() -> Self {
        let arguments = std::env::args_os()
            .skip(1)
            .map(|argument| crate::console::shell_word(&argument.to_string_lossy()));
        Self {
            version: VERSION,
            tokscope_version: env!("CARGO_PKG_VERSION").into(),
            command: ["tokscope".into()].into_iter().chain(arguments).collect::<Vec<_>>().join(" "),
            machine: machine::describe(),
            ceilings: Vec::new(),
            rows: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub engine: String,
    pub board: String,
    pub model: String,
    pub quant: String,
    #[serde(default)]
    pub kernels: String,
    #[serde(default)]
    pub exact: bool,
    /// 0 if all cores were asked for, of a board that never answered.
    pub threads: usize,
    pub phase: Phase,
    pub tokens: usize,
    pub depth: usize,
    /// Requests at once, to a server. `depth` is then each one's prompt, and the speed is their total.
    #[serde(default)]
    pub concurrency: Option<usize>,
    #[serde(flatten)]
    pub variant: Variant,
    pub status: String,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub origin: Origin,
}

/// The settings that most rows leave alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Variant {
    pub kv_type: Option<String>,
    /// `lookup` or a model, in a row of speculative decoding. `tokens` is then the most to generate.
    pub draft: Option<String>,
    /// What that row answered.
    pub text: Option<String>,
}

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
    /// Our speed over the peer's, and its interval.
    pub ratio: Option<f64>,
    pub ratio_low: Option<f64>,
    pub ratio_high: Option<f64>,
    /// With a draft: the speed without it, the ratio of the two with its interval, the share of
    /// guesses that were right, and the share of tokens that were guessed.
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
}

/// What it was measured on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub machine: Option<String>,
    pub memory_bytes: Option<usize>,
    pub emulated: bool,
    pub commit: Option<String>,
    pub binary_hash: Option<String>,
    pub model_hash: Option<String>,
    pub parameters: Option<usize>,
    pub kv_bytes_per_token: Option<usize>,
    pub kl_mean: Option<f64>,
    pub kl_mean_error: Option<f64>,
    /// A hash of the board's name, the model's contents and every setting.
    pub cell_id: Option<String>,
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
            doubtful: samples.iter().any(|sample| !sample.conditions.doubts.is_empty()),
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
            conditions: samples.iter().map(|sample| sample.conditions.clone()).collect(),
            profile: found.profile.clone(),
            ..Self::of_speeds(found.speeds())
        }
        .with_guesses(samples)
    }

    fn with_guesses(self, samples: &[Sample]) -> Self {
        let pairs = || samples.iter().filter_map(|sample| Some((sample, sample.guesses?)));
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

    /// The two engines' samples were taken in pairs.
    pub fn compare_with(&mut self, peer: &Self) {
        let pairs = self.samples.iter().zip(&peer.samples);
        let ratios: Vec<f64> = pairs.map(|(ours, theirs)| ours / theirs).collect();
        self.ratio = median(&ratios);
        (self.ratio_low, self.ratio_high) = median_interval(&ratios, CONFIDENCE).unzip();
    }
}

impl Row {
    pub fn with_outcome(self, outcome: anyhow::Result<Measurement>) -> Self {
        match outcome {
            Ok(found) => {
                Self { status: OK.into(), figures: Figures::of(found, self.phase), ..self }
            }
            Err(cause) => Self { status: format!("{cause:#}"), ..self },
        }
    }

    /// A line for the user, who is waiting.
    pub fn progress(&self, done: usize, total: usize) -> String {
        let Self { board, engine, model, quant, threads, phase, depth, status, .. } = self;
        let outcome = match self.speed() {
            Some(speed) => format!("{speed:.1} tok/s"),
            None if self.is_ok() => "ok, emulated".into(),
            None => status.clone(),
        };
        let quant = if quant.is_empty() { String::new() } else { format!(":{quant}") };
        let threads = if *threads == 0 { String::new() } else { format!("-t {threads} ") };
        let work = match (self.concurrency, &self.variant) {
            (Some(count), _) => format!("-p {depth} -c {count}"),
            (_, Variant { draft: Some(draft), text: Some(text), .. }) => {
                format!("--draft {draft}, {text}")
            }
            _ => format!("-d {depth}, {phase}"),
        };
        let cache = self.unusual_cache().map(|it| format!("--kv-type {it} ")).unwrap_or_default();
        let cell = format!("{board}, {engine}, {model}{quant}, {threads}{cache}{work}");
        crate::console::printable(&format!("[{done}/{total}] {cell}: {outcome}"))
    }

    /// Neither a load on a server nor speculative decoding.
    pub fn is_plain(&self) -> bool {
        self.concurrency.is_none() && self.variant.draft.is_none()
    }

    /// Its type of KV cache, if that had to be asked for.
    pub fn unusual_cache(&self) -> Option<&str> {
        self.variant.kv_type.as_deref().filter(|name| *name != "f16" && !self.exact)
    }

    pub fn is_ok(&self) -> bool {
        self.status == OK
    }

    /// A speed that a real machine had.
    pub fn speed(&self) -> Option<f64> {
        self.figures
            .tok_s
            .filter(|speed| self.is_ok() && !self.origin.emulated && speed.is_finite())
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        let stated = self.figures.tok_s_low.zip(self.figures.tok_s_high);
        let speed = self.speed()?;
        stated
            .or_else(|| median_interval(&self.figures.samples, CONFIDENCE))
            .or(Some((speed, speed)))
    }
}
