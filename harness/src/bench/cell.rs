//! One measurement: a model, a number of threads and a phase.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tokscope_engine::{Draft, Engine, EngineOptions, KvCache, KvType, Model};

use super::load;
use super::profile::{self, Operation};
use super::results::Phase;
use super::speculation::{self, Guesses, Guessing};
use crate::models::draft::DraftSpec;
use crate::models::{self, ModelSpec};
use crate::sensors::Conditions;
use crate::sensors::judge::Judge;
use crate::sensors::linux::Linux;
use crate::verify;

const WARM_UP_TOKENS: usize = 512;
const MOST_RETRIES: usize = 3;
/// The program and its buffers, roughly.
const OVERHEAD_BYTES: usize = 24 << 20;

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
            time_limit_seconds: 1800,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cell {
    pub model: PathBuf,
    pub kernels: String,
    pub threads: usize,
    pub phase: Phase,
    pub tokens: usize,
    /// Tokens already in the cache.
    pub depth: usize,
    /// Requests that the server gets at once, each with a prompt of `depth` tokens.
    pub concurrency: Option<usize>,
    pub kv_type: KvType,
    pub guessing: Option<Guessing>,
    pub method: Method,
    /// Off only for the later turns of a contest.
    pub check: bool,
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
    pub guesses: Option<Guesses>,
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
    /// One that did some of the peer's work, or may have.
    pub gpu: Option<String>,
}

impl Measurement {
    /// Adds a later measurement of the same cell.
    pub fn absorb(&mut self, later: Self) {
        self.samples.extend(later.samples);
        self.retried += later.retried;
        self.peak_rss_bytes = self.peak_rss_bytes.max(later.peak_rss_bytes);
        self.io_bound |= later.io_bound;
        self.gpu = later.gpu.or(self.gpu.take());
        for warning in later.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        (self.load_seconds, self.profile, self.build) =
            (later.load_seconds, later.profile, later.build);
    }

    /// A slow board gives fewer samples rather than none, and keeps time for the check.
    pub fn take_samples(
        &mut self,
        method: Method,
        started: Instant,
        is_watched: bool,
        mut take: impl FnMut() -> Result<Sample>,
    ) -> Result<()> {
        let (has_time, mut judge) =
            (|| started.elapsed() < method.time_limit() / 2, method.judge());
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

/// To run without reading the weights from disk again and again.
pub fn memory_needed(
    model: &Model,
    draft: Option<&Model>,
    kv_type: KvType,
    tokens: usize,
    sequences: usize,
) -> usize {
    let bytes = |model: &Model| {
        models::weight_bytes(model) + model.config().cache_bytes(kv_type, tokens) * sequences
    };
    bytes(model) + draft.map_or(0, bytes) + OVERHEAD_BYTES
}

impl Cell {
    pub fn measure(&self) -> Result<Measurement> {
        let (linux, started) = (Linux::default(), Instant::now());
        let (memory, mut engine) = (linux.available_memory(), self.engine()?);
        let draft =
            self.guessing.as_ref().map(|it| DraftSpec::parse(&it.draft)?.open()).transpose()?;
        let needed = memory_needed(
            engine.model(),
            if let Some(Draft::Model(model)) = &draft { Some(model) } else { None },
            self.kv_type,
            self.guessing.as_ref().map_or(self.depth, |it| it.text.rough_tokens()) + self.tokens,
            self.concurrency.unwrap_or(1),
        );
        let mut found = Measurement {
            load_seconds: Some(started.elapsed().as_secs_f64()),
            io_bound: memory.is_some_and(|free| needed > free),
            ..Measurement::default()
        };
        found.warnings = self.warnings(&engine, found.io_bound);
        if let Some(concurrency) = self.concurrency {
            let loaded = load::measure_own(engine, self, concurrency)?;
            found.absorb(Measurement { load_seconds: found.load_seconds, ..loaded });
            engine = self.engine()?;
        } else if let Some((guessing, draft)) = self.guessing.as_ref().zip(draft) {
            speculation::measure(&engine, self, &draft, &guessing.text, &mut found, started)?;
        } else {
            self.run_alone(&mut engine, &mut found, started)?;
        }
        // Before the check, which also maps the weights as the file has them.
        found.peak_rss_bytes = linux.peak_rss_bytes(std::process::id());
        if self.check {
            verify::spot_check(&mut engine)?;
        }
        Ok(found)
    }

    /// As llama-bench does: random tokens, no sampling, and logits for the last token of each step.
    fn run_alone(
        &self,
        engine: &mut Engine,
        found: &mut Measurement,
        started: Instant,
    ) -> Result<()> {
        let (total, vocab_size) = (self.depth + self.tokens, engine.model().config().vocab_size);
        let mut random = rand_pcg::Pcg64::seed_from_u64(0);
        let tokens: Vec<u32> =
            (0..total).map(|_| random.random_range(0..vocab_size as u32)).collect();
        let (past, timed) = tokens.split_at(self.depth);
        let mut cache = engine.new_cache().with_limit(total).reaching(total);
        if !past.is_empty() {
            engine.forward(&mut cache, past)?;
        }
        let (warm_up, io_bound) =
            (timed.len().min(8 * self.step()).min(WARM_UP_TOKENS), found.io_bound);
        self.sample(engine, cache.clone(), &timed[..warm_up], io_bound)?;
        found.take_samples(self.method, started, true, || {
            self.sample(engine, cache.clone(), timed, io_bound)
        })?;
        if self.method.profile {
            found.profile = profile::measure(engine, &mut cache, timed, self.step())?;
        }
        Ok(())
    }

    fn engine(&self) -> Result<Engine> {
        let model = ModelSpec::parse(Some(&self.model.to_string_lossy()))?.locate()?.model;
        let mut options =
            crate::engine_options(Some(self.threads), Some(&self.kernels), self.method.exact)?;
        options.kv_type = self.kv_type;
        Ok(Engine::new(&model, &options)?)
    }

    fn warnings(&self, engine: &Engine, io_bound: bool) -> Vec<String> {
        let (total, context) = (self.depth + self.tokens, engine.model().config().context_length);
        let own = [
            (total > context)
                .then(|| format!("{total} tokens exceed the model's context of {context}")),
            (self.threads > EngineOptions::default().threads)
                .then(|| "more threads than cores".into()),
            io_bound.then(|| "bound by I/O: the model does not fit in memory".into()),
        ];
        engine.warnings().iter().cloned().chain(own.into_iter().flatten()).collect()
    }

    fn step(&self) -> usize {
        if self.phase == Phase::Prefill { self.tokens } else { 1 }
    }

    /// From disk a token can take a minute, so such a sample may end early.
    fn sample(
        &self,
        engine: &mut Engine,
        mut cache: KvCache,
        tokens: &[u32],
        io_bound: bool,
    ) -> Result<Sample> {
        let (faults, mut step_seconds) = (Linux::default().major_faults(), Vec::new());
        let (started, mut previous) = (Instant::now(), Duration::ZERO);
        for tokens in tokens.chunks(self.step()) {
            let logits = engine.forward(&mut cache, tokens)?;
            ensure!(
                logits[0].is_finite(),
                "the logits are not finite; `tokscope verify` finds where that starts"
            );
            let now = started.elapsed();
            step_seconds.push((now - std::mem::replace(&mut previous, now)).as_secs_f64());
            if io_bound && now > self.method.time_limit() / 8 {
                break;
            }
        }
        Ok(Sample {
            tok_s: (cache.len() - self.depth) as f64 / previous.as_secs_f64(),
            tokens: cache.len() - self.depth,
            first_token_seconds: step_seconds[..1].into(),
            step_seconds,
            major_faults: Linux::default().major_faults().zip(faults).map(|(now, then)| now - then),
            ..Sample::default()
        })
    }
}
