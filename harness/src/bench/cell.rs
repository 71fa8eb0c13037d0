//! One measurement. It has a process to itself, so its peak memory is its own and a crash is a row.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tokscope_engine::{Engine, EngineOptions};

use super::machine;
use super::results::Phase;
use crate::models::ModelSpec;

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
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// Tokens a second.
    pub samples: Vec<f64>,
    pub peak_rss_bytes: Option<usize>,
    pub warnings: Vec<String>,
}

impl Cell {
    pub fn run_in_own_process(&self) -> Result<Measurement> {
        let mut command = Command::new(std::env::current_exe()?);
        let output =
            command.arg("cell").arg(serde_json::to_string(self)?).stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            match errors.lines().find_map(|line| line.strip_prefix("error: ")) {
                Some(message) => bail!("{message}"),
                None => bail!(
                    "crashed ({}) {}",
                    output.status,
                    errors.trim().lines().next().unwrap_or_default()
                ),
            }
        }
        Ok(serde_json::from_slice(&output.stdout)?)
    }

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
        time(&timed[..timed.len().min(8 * step).min(128)])?;
        let samples = (0..self.repetitions).map(|_| time(timed)).collect::<Result<_>>()?;
        Ok(Measurement { samples, peak_rss_bytes: machine::peak_rss_bytes(), warnings })
    }
}
