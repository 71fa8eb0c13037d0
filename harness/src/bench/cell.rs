//! One measurement: a model, a number of threads and a phase.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tokscope_engine::{Engine, EngineOptions};

use super::machine;
use super::profile::{self, Operation};
use super::results::Phase;
use crate::models::ModelSpec;

const WARM_UP_TOKENS: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cell {
    pub model: PathBuf,
    pub kernels: String,
    pub exact: bool,
    pub threads: usize,
    pub phase: Phase,
    pub tokens: usize,
    /// Tokens already in the cache.
    pub depth: usize,
    pub repetitions: usize,
    /// Run once more, timing each operation.
    pub profile: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// Tokens a second.
    pub samples: Vec<f64>,
    pub peak_rss_bytes: Option<usize>,
    pub warnings: Vec<String>,
    pub profile: Vec<Operation>,
    /// Which build of the peer this was.
    pub build: Option<String>,
}

impl Measurement {
    /// Adds a later measurement of the same cell.
    pub fn absorb(&mut self, later: Self) {
        self.samples.extend(later.samples);
        self.peak_rss_bytes = self.peak_rss_bytes.max(later.peak_rss_bytes);
        for warning in later.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        (self.profile, self.build) = (later.profile, later.build);
    }
}

impl Cell {
    /// As llama-bench does: random tokens, no sampling, and logits for the last token of each step.
    pub fn measure(&self) -> Result<Measurement> {
        let model = ModelSpec::parse(Some(&self.model.to_string_lossy()))?.locate()?.model;
        let mut options = EngineOptions::default();
        (options.threads, options.kernels, options.exact) =
            (self.threads, self.kernels.parse()?, self.exact);
        let mut engine = Engine::new(&model, &options)?;
        let mut warnings = engine.warnings().to_vec();
        let (config, total) = (model.config(), self.depth + self.tokens);
        if total > config.context_length {
            warnings.push(format!(
                "{total} tokens exceed the model's context of {}",
                config.context_length
            ));
        }
        if self.threads > EngineOptions::default().threads {
            warnings.push("more threads than cores".into());
        }

        let mut random = rand_pcg::Pcg64::seed_from_u64(0);
        let tokens: Vec<u32> =
            (0..total).map(|_| random.random_range(0..config.vocab_size as u32)).collect();
        let (past, timed) = tokens.split_at(self.depth);
        let mut cache = engine.new_cache().with_limit(total);
        if !past.is_empty() {
            engine.forward(&mut cache, past)?;
        }
        let step = if self.phase == Phase::Prefill { timed.len() } else { 1 };
        let mut time = |tokens: &[u32]| {
            cache.truncate(self.depth);
            let (started, mut probe) = (Instant::now(), 0.0);
            for tokens in tokens.chunks(step) {
                probe += engine.forward(&mut cache, tokens)?[0];
            }
            ensure!(
                probe.is_finite(),
                "the logits are not finite; `tokscope verify` finds where that starts"
            );
            Ok(tokens.len() as f64 / started.elapsed().as_secs_f64())
        };
        time(&timed[..timed.len().min(8 * step).min(WARM_UP_TOKENS)])?;
        let samples = (0..self.repetitions).map(|_| time(timed)).collect::<Result<_>>()?;
        cache.truncate(self.depth);
        let profile = match self.profile {
            true => profile::measure(&mut engine, &mut cache, timed, step)?,
            false => Vec::new(),
        };
        let peak_rss_bytes = machine::peak_rss_bytes(std::process::id());
        Ok(Measurement { samples, peak_rss_bytes, warnings, profile, build: None })
    }
}
