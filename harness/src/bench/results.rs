//! What a sweep stores: `results.json`.

use chrono::{DateTime, FixedOffset, SecondsFormat, Utc};
use rayon::prelude::*;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use tokscope_engine::measure::{Ceilings, GpuCeilings};

use super::figures::{CONFIDENCE, Figures};
pub use super::measurement::Phase;
use super::measurement::{Export, Measurement, Scores};
use super::variant::Variant;
use super::workload::Workload;
use crate::board::{LOCAL, machine};
use crate::statistics::median_interval;

pub const VERSION: u64 = 1;
pub const OK: &str = "ok";
pub const OURS: &str = "tokscope";
pub const PEER: &str = "llama.cpp";
pub const IK: &str = "ik_llama.cpp";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    pub version: u64,
    #[serde(default)]
    pub tokscope_version: String,
    #[serde(default)]
    pub command: String,
    /// The machine that ran the command.
    #[serde(default)]
    pub machine: String,
    #[serde(default)]
    pub ceilings: Vec<BoardCeilings>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_ceilings: Vec<BoardGpu>,
    #[serde(deserialize_with = "rows_on_all_cores")]
    pub rows: Vec<Row>,
}

fn rows_on_all_cores<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<Row>, D::Error> {
    let texts = Vec::<&RawValue>::deserialize(source)?;
    let rows = texts.par_iter().enumerate().map(|(index, text)| {
        serde_json::from_str(text.get()).map_err(|cause| {
            format!("row {}: {cause} of that row, in the list that ends", index + 1)
        })
    });
    rows.collect::<Result<_, _>>().map_err(serde::de::Error::custom)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BoardCeilings {
    #[serde(default = "local")]
    pub board: String,
    pub threads: usize,
    #[serde(flatten)]
    pub ceilings: Ceilings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BoardGpu {
    pub board: String,
    #[serde(flatten)]
    pub ceilings: GpuCeilings,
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
            gpu_ceilings: Vec::new(),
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
    /// `lookup` or a model, in a row of speculative decoding. `tokens` is then the most to generate.
    #[serde(default)]
    pub draft: Option<String>,
    /// What that row answered.
    #[serde(default)]
    pub text: Option<String>,
    pub status: String,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(flatten)]
    pub solved: Solved,
}

/// In a row of tasks, where `tokens` is the most in one answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Solved {
    /// The file's name, and a hash of its text.
    pub tasks: Option<String>,
    pub tasks_hash: Option<String>,
    /// As `--method` takes it.
    pub method: Option<String>,
    #[serde(flatten)]
    pub scores: Scores,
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
    /// The GPU that did the work, or for a peer may have.
    pub gpu: Option<String>,
    /// The format of a peer's own export, which it ran in place of the file that `quant` names.
    pub export: Option<String>,
    pub weight_bytes: Option<usize>,
    /// From the peer's own logits. `kl_mean` is always from ours.
    pub peer_kl_mean: Option<f64>,
    pub peer_kl_mean_error: Option<f64>,
    /// When the measurement ended, as in `2026-03-01T12:00:00Z`.
    pub timestamp: Option<String>,
    pub bits_per_byte: Option<f64>,
    pub bits_per_byte_error: Option<f64>,
    pub passage_bits_per_byte: Vec<f64>,
    /// The original that `kl_mean` is measured from, and the hash of its weights.
    pub base: Option<String>,
    pub base_hash: Option<String>,
    /// The name of the file that ran, without its folder.
    pub model_file: Option<String>,
    pub workload: Option<Box<Workload>>,
}

impl Solved {
    pub fn label(&self) -> Option<String> {
        Some(format!("{}, {}", self.tasks.as_ref()?, self.method.as_ref()?))
    }
}

impl Origin {
    pub fn time(&self) -> Option<DateTime<FixedOffset>> {
        DateTime::parse_from_rfc3339(self.timestamp.as_ref()?).ok()
    }
}

impl Row {
    pub fn with_outcome(mut self, outcome: anyhow::Result<Measurement>) -> Self {
        self.origin.timestamp = Some(Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true));
        match outcome {
            Ok(found) => {
                self.solved.scores = found.scores.clone();
                let mut origin = Origin { gpu: found.gpu.clone(), ..self.origin };
                origin.emulated |= found.emulated;
                if let Some(Export { format, bytes }) = found.export.clone() {
                    (origin.export, origin.weight_bytes) = (Some(format), bytes);
                }
                Self { status: OK.into(), figures: Figures::of(found, self.phase), origin, ..self }
            }
            Err(cause) => Self { status: format!("{cause:#}"), ..self },
        }
    }

    /// A line for the user, who is waiting.
    pub fn progress(&self, done: usize, total: usize) -> String {
        let Self { board, engine, model, quant, threads, phase, depth, status, .. } = self;
        let accuracy = self.solved.scores.accuracy;
        let outcome = match self.speed() {
            _ if accuracy.is_some() => {
                format!("{:.1}% right", 100.0 * accuracy.unwrap_or_default())
            }
            Some(speed) => format!("{speed:.1} tok/s"),
            None if self.is_ok() => "ok, emulated".into(),
            None => status.clone(),
        };
        let quant = if quant.is_empty() { String::new() } else { format!(":{quant}") };
        let threads = if *threads == 0 { String::new() } else { format!(" -t {threads}") };
        let work = match (self.concurrency, &self.draft, &self.text) {
            (Some(count), ..) => format!("-p {depth} -c {count}"),
            (_, Some(draft), Some(text)) => {
                format!("--draft {draft}, {text}")
            }
            _ => self.solved.label().unwrap_or(format!("-d {depth}, {phase}")),
        };
        let flags = self.variant.flags(self.exact);
        let cell = format!("{board}, {engine}, {model}{quant},{threads}{flags} {work}");
        crate::console::printable(&format!("[{done}/{total}] {cell}: {outcome}"))
    }

    /// Not a load on a server, speculative decoding or tasks.
    pub fn is_plain(&self) -> bool {
        self.concurrency.is_none() && self.draft.is_none() && self.solved.tasks.is_none()
    }

    /// One of our rows, in one process on a CPU. Only those are recommended or predicted from.
    pub fn is_ours_on_cpu(&self) -> bool {
        self.engine == OURS
            && self.variant.device() == tokscope_engine::Device::Cpu
            && !self.variant.has_ranks()
    }

    /// On a real machine.
    pub fn seconds_for_a_task(&self) -> Option<f64> {
        let scores = &self.solved.scores;
        self.speed().and(Some(scores.task_seconds? * scores.for_a_task(Some(1))?))
    }

    /// The KL divergence of this row's own engine, and its standard error.
    pub fn divergence(&self) -> Option<(f64, f64)> {
        let origin = &self.origin;
        match self.engine == OURS {
            true => Some((origin.kl_mean?, origin.kl_mean_error.unwrap_or(0.0))),
            false => origin.peer_kl_mean.zip(origin.peer_kl_mean_error),
        }
    }

    /// From llama-bench's own output, and not from a peer that took turns with us.
    pub fn is_imported(&self) -> bool {
        self.engine != OURS && self.origin.cell_id.is_none() && self.figures.build.is_some()
    }

    /// The tokens that its cache held at the end.
    pub fn reach(&self) -> usize {
        self.depth.saturating_add(self.tokens)
    }

    /// It was killed, or had to read its weights from disk again and again.
    pub fn lacked_memory(&self) -> bool {
        self.figures.io_bound || self.status.to_lowercase().contains("out of memory")
    }

    /// Its results were wrong, which no length or machine excuses.
    pub fn is_wrong(&self) -> bool {
        ["numerical check", "not finite"].iter().any(|it| self.status.contains(it))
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
