//! One sample of a peer, in the worker's process.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::entrant::Entrant;
use super::{Setting, leave_logs_aside, run_checked, sweep_bench};
use crate::bench::cell::Cell;
use crate::bench::llama_bench::{self, OFFLOADED_BATCH};
use crate::bench::measurement::{Measurement, Phase, Sample};
use crate::board::job::Job;
use crate::process::Finished;
use crate::sensors::Conditions;

/// It comes after the peer's own warm-up.
#[derive(Serialize, Deserialize)]
pub struct PeerSample {
    pub entrant: Entrant,
    pub setting: Setting,
    pub cell: Cell,
}

impl Job for PeerSample {
    const NAME: &str = "peer";
    type Reply = Measurement;

    fn run(self) -> Result<Measurement> {
        let started = Instant::now();
        let cell = &self.cell;
        if !sweep_bench::is_needed(&self.entrant.abilities, cell) {
            return self.on_the_cpu(cell, started);
        }
        // Only llama-bench names its build and its GPU. This prompt is long enough to go to one.
        let short = Cell { depth: 0, tokens: cell.tokens.min(OFFLOADED_BATCH), ..cell.clone() };
        let Measurement { build, gpu, warnings, .. } = self.on_the_cpu(&short, started)?;
        let mut command = sweep_bench::command(&self.entrant, &self.setting, cell)?;
        let _scratch = leave_logs_aside(&mut command)?;
        let (finished, mut found) = self.watch(&mut command, started)?;
        found.samples[0].tok_s = sweep_bench::speed(&finished.log(), cell)?;
        Ok(Measurement { build, gpu, warnings, ..found })
    }

    fn time_limit(&self) -> Duration {
        self.cell.method.time_limit()
    }
}

impl PeerSample {
    fn on_the_cpu(&self, cell: &Cell, started: Instant) -> Result<Measurement> {
        let abilities = &self.entrant.abilities;
        match self.measure(cell, &["-ngl", "0"], started) {
            // A GPU still takes long prompts. Only newer builds can be told to use none.
            Ok(found) if found.gpu.is_some() && abilities.lists("-dev") => {
                self.measure(cell, &["-ngl", "0", "-dev", "none"], started)
            }
            // A stand-in for llama-bench that runs only on the CPU need not know the flag.
            Err(_) if abilities.lists("-fa") && !abilities.lists("-ngl") => {
                self.measure(cell, &[], started)
            }
            found => found,
        }
    }

    /// The measurement has one sample, which still lacks its speed.
    fn watch(&self, command: &mut Command, started: Instant) -> Result<(Finished, Measurement)> {
        let mut judge = self.cell.method.judge();
        let has_time = || started.elapsed() < self.time_limit() / 4;
        let (finished, conditions) = judge.sample(|| run_checked(command), has_time)?;
        // Its energy would include loading and warming up.
        let conditions = Conditions { joules: None, ..conditions };
        let found = Measurement {
            samples: vec![Sample { conditions, ..Sample::default() }],
            retried: judge.retried,
            peak_rss_bytes: finished.peak_rss_bytes,
            ..Measurement::default()
        };
        Ok((finished, found))
    }

    fn measure(&self, cell: &Cell, device_flags: &[&str], started: Instant) -> Result<Measurement> {
        let Self { entrant, setting, .. } = self;
        let is_prefill = cell.phase == Phase::Prefill;
        let is_ik = entrant.abilities.is_ik();
        let (prompt, generated) = if is_prefill { (cell.tokens, 0) } else { (0, cell.tokens) };
        let uses_gp = is_ik && cell.depth > 0;
        // The first of two stands in for the whole prompt that the other engines warm up on.
        let repetitions = if is_ik && is_prefill { 2 } else { 1 };

        let mut command = entrant.program.command();
        command.arg("-m").arg(&entrant.model).args(["-o", "json"]).args(device_flags);
        let numbers = [
            ("-p", prompt),
            ("-n", if uses_gp { 0 } else { generated }),
            ("-t", cell.threads),
            ("-r", repetitions),
        ];
        for (flag, value) in numbers {
            command.arg(flag).arg(value.to_string());
        }
        command.args(setting);
        if uses_gp {
            command.arg("-gp").arg(format!("{},{generated}", cell.depth));
        } else if cell.depth > 0 {
            // Older builds do not know -d.
            command.arg("-d").arg(cell.depth.to_string());
        }
        command.args(&entrant.variant_flags).args(&entrant.export_flags);

        let (finished, mut found) = self.watch(&mut command, started)?;
        let tests = llama_bench::parse(&finished.output)
            .context("the peer's output is not llama-bench's JSON")?
            .tests;
        let asked = [prompt, generated, cell.depth, cell.threads];
        let test = tests
            .iter()
            .find(|test| [test.n_prompt, test.n_gen, test.n_depth, test.n_threads] == asked);
        let test = test.context("the peer ran other tests than the one asked for")?;
        found.samples[0].tok_s =
            test.samples_ts.last().filter(|_| repetitions > 1).copied().unwrap_or(test.avg_ts);
        Ok(Measurement {
            build: Some(test.build()),
            export: test.export(),
            gpu: test.gpu_in_use().map(str::to_owned),
            warnings: Vec::from_iter(test.gpu_warning()),
            ..found
        })
    }
}
