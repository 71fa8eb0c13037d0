//! Measures one cell, in the worker's process.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use tokscope_cluster::Assignment;
use tokscope_engine::{Draft, Engine, EngineOptions, Kernels, KvCache};

use super::cell::Cell;
use super::measurement::{Measurement, Phase, Sample};
use super::ranks::RankClock;
use super::{load, memory, profile, solving, speculation};
use crate::board::job::Job;
use crate::linux::Linux;
use crate::models::draft::DraftSpec;
use crate::{cluster, compute, models};

const WARM_UP_TOKENS: usize = 512;

impl Job for Cell {
    const NAME: &str = "measure";
    type Reply = Measurement;

    fn time_limit(&self) -> Duration {
        self.method.time_limit()
    }

    fn run(self) -> Result<Measurement> {
        let linux = Linux::default();
        let started = Instant::now();
        let memory = linux.available_memory();
        let mut engine = self.engine()?;
        let draft =
            self.speculation.as_ref().map(|it| DraftSpec::parse(&it.draft)?.open()).transpose()?;
        let needed = memory::needed(
            engine.model(),
            if let Some(Draft::Model(model)) = &draft { Some(model) } else { None },
            engine.options(),
            self.speculation.as_ref().map_or(self.depth, |it| it.text.rough_tokens()) + self.tokens,
            self.concurrency.unwrap_or(1),
        );
        let mut found = Measurement {
            load_seconds: Some(started.elapsed().as_secs_f64()),
            io_bound: engine.adapter().is_none()
                && engine.spread().is_none()
                && memory.is_some_and(|free| needed > free),
            gpu: engine.adapter().map(|it| it.name.clone()),
            emulated: engine.adapter().is_some_and(|it| it.emulated),
            ..Measurement::default()
        };
        found.warnings = self.warnings(&engine, found.io_bound);
        let mut clock = RankClock::new(self.variant.layout());
        if let Some(concurrency) = self.concurrency {
            let loaded = clock.time(|| load::measure_own(engine, &self, concurrency))?;
            found.absorb(Measurement { load_seconds: found.load_seconds, ..loaded });
            engine = self.engine()?;
        } else if let Some((asked, draft)) = self.speculation.as_ref().zip(draft) {
            clock.time(|| {
                speculation::measure(&engine, &self, &draft, &asked.text, &mut found, started)
            })?;
        } else if let Some(asked) = &self.solving {
            clock.time(|| solving::measure(&engine, asked, self.tokens, &mut found))?;
        } else {
            self.run_alone(&mut engine, &mut found, &mut clock, started)?;
        }
        // Before the check, which also maps the weights as the file has them.
        found.peak_rss_bytes = clock.peak_rss_bytes().or(linux.peak_rss_bytes(std::process::id()));
        found.cluster = clock.figures(&engine, self.step())?.map(Box::new);
        if self.check {
            tokscope_verify::spot_check(&mut engine)?;
        }
        Ok(found)
    }
}

impl Cell {
    /// As llama-bench does: random tokens, no sampling, and logits for the last token of each step.
    fn run_alone(
        &self,
        engine: &mut Engine,
        found: &mut Measurement,
        clock: &mut RankClock,
        started: Instant,
    ) -> Result<()> {
        let total = self.depth + self.tokens;
        let vocab_size = engine.model().config().vocab_size;
        let mut random = rand_pcg::Pcg64::seed_from_u64(0);
        let tokens: Vec<u32> =
            (0..total).map(|_| random.random_range(0..vocab_size as u32)).collect();
        let (past, timed) = tokens.split_at(self.depth);
        let mut cache = engine.new_cache().with_limit(total).reaching(total);
        if !past.is_empty() {
            engine.forward(&mut cache, past)?;
        }
        let warm_up = timed.len().min(8 * self.step()).min(WARM_UP_TOKENS);
        let io_bound = found.io_bound;
        self.sample(engine, cache.clone(), &timed[..warm_up], io_bound)?;
        found.take_samples(self.method, started, true, || {
            clock.calls += timed.len() / self.step();
            clock.time(|| self.sample(engine, cache.clone(), timed, io_bound))
        })?;
        if self.method.profile {
            found.profile = profile::measure(engine, &mut cache, timed, self.step())?;
        }
        Ok(())
    }

    fn engine(&self) -> Result<Engine> {
        let model = models::open(&self.model.to_string_lossy())?.model;
        let options =
            compute::engine_options(Some(self.threads), Some(&self.kernels), self.method.exact)?;
        let mut options = self.variant.applied_to(options)?;
        if let Some(leader) = cluster::leader().filter(|_| self.variant.has_ranks()) {
            let assignment = Assignment {
                model: std::path::absolute(&self.model)
                    .ok()
                    .filter(|path| path.exists())
                    .unwrap_or_else(|| self.model.clone())
                    .to_string_lossy()
                    .into(),
                threads: self.threads,
                kernels: Some(self.kernels.clone()).filter(|it| it != Kernels::default().name()),
                device: options.device,
            };
            options = leader.share(&model, &self.variant.layout(), Some(assignment), options);
        }
        Ok(Engine::new(&model, &options)?)
    }

    fn warnings(&self, engine: &Engine, io_bound: bool) -> Vec<String> {
        let total = self.depth + self.tokens;
        let context = engine.model().config().context_length;
        let own = [
            (total > context)
                .then(|| format!("{total} tokens exceed the model's context of {context}")),
            (self.threads > cluster::default_threads().unwrap_or(EngineOptions::default().threads))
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
        let faults = Linux::default().major_faults();
        let mut step_seconds = Vec::new();
        let started = Instant::now();
        let mut previous = Duration::ZERO;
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
