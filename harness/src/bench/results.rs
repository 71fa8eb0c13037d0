//! What a sweep stores: `results.json`.

use serde::{Deserialize, Serialize};
use tokscope_engine::measure::Ceilings;

use super::cell::{Cell, Measurement};
use super::limit::Resource;
use super::machine;
use super::profile::Operation;
use crate::statistics::{median, median_interval};

const OK: &str = "ok";
pub const OURS: &str = "tokscope";
pub const PEER: &str = "llama.cpp";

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

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    pub version: u32,
    pub tokscope_version: String,
    pub command: String,
    pub machine: String,
    pub ceilings: Vec<MachineCeilings>,
    pub rows: Vec<Row>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MachineCeilings {
    pub threads: usize,
    #[serde(flatten)]
    pub ceilings: Ceilings,
}

impl Results {
    pub fn new() -> Self {
        let arguments = std::env::args_os()
            .skip(1)
            .map(|argument| crate::console::shell_word(&argument.to_string_lossy()));
        Self {
            version: 1,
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
    pub kernels: String,
    pub exact: bool,
    pub threads: usize,
    pub phase: Phase,
    pub tokens: usize,
    pub depth: usize,
    pub status: String,
    pub tok_s: Option<f64>,
    pub samples: Vec<f64>,
    pub peak_rss_bytes: Option<usize>,
    pub warnings: Vec<String>,
    pub build: Option<String>,
    /// What the machine's ceilings allow, and which of them sets it.
    pub limit_tok_s: Option<f64>,
    pub limited_by: Option<Resource>,
    /// Our speed over the peer's, and its interval.
    pub ratio: Option<f64>,
    pub ratio_low: Option<f64>,
    pub ratio_high: Option<f64>,
    pub profile: Vec<Operation>,
}

impl Row {
    pub fn new(
        model: &str,
        quant: &str,
        cell: &Cell,
        outcome: anyhow::Result<Measurement>,
    ) -> Self {
        let status = outcome.as_ref().map_or_else(|cause| format!("{cause:#}"), |_| OK.into());
        let Measurement { samples, peak_rss_bytes, warnings, profile, build } =
            outcome.unwrap_or_default();
        Self {
            engine: OURS.into(),
            board: "local".into(),
            model: model.into(),
            quant: quant.into(),
            kernels: cell.kernels.clone(),
            exact: cell.exact,
            threads: cell.threads,
            phase: cell.phase,
            tokens: cell.tokens,
            depth: cell.depth,
            status,
            tok_s: median(&samples),
            samples,
            peak_rss_bytes,
            warnings,
            build,
            limit_tok_s: None,
            limited_by: None,
            ratio: None,
            ratio_low: None,
            ratio_high: None,
            profile,
        }
    }

    /// The two rows' samples were taken in pairs.
    pub fn compare_with(&mut self, peer: &Self) {
        let pairs = self.samples.iter().zip(&peer.samples);
        let ratios: Vec<f64> = pairs.map(|(ours, theirs)| ours / theirs).collect();
        self.ratio = median(&ratios);
        (self.ratio_low, self.ratio_high) = median_interval(&ratios, 0.95).unzip();
    }

    pub fn is_ok(&self) -> bool {
        self.status == OK
    }

    /// The slowest and the fastest sample.
    pub fn range(&self) -> Option<(f64, f64)> {
        let samples = self.samples.iter().copied();
        samples.clone().reduce(f64::min).zip(samples.reduce(f64::max))
    }
}
