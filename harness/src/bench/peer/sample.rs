//! Runs the same cell on llama.cpp, through any program that takes llama-bench's flags.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::llama_bench;
use super::measurement::{Measurement, Phase, Sample};
use crate::board::job::Job;
use crate::process::{self, Finished};
use crate::sensors::Conditions;

/// Makes sure that a program on this machine starts, before any work depends on it.
pub fn find(program: &Path) -> Result<PathBuf> {
    // A bare name is looked up in PATH, unless it is a file here.
    let path = if program.is_file() { std::path::absolute(program)? } else { program.into() };
    process::start(Command::new(&path).arg("--help")).with_context(|| {
        format!(
            "{}: expected llama-bench, or a program that takes its flags; \
             scripts/setup/install_peer.sh builds one",
            program.display()
        )
    })?;
    Ok(path)
}

/// llama.cpp reads quantized values only with flash attention.
pub fn needs_flash_attention(cell: &Cell) -> bool {
    cell.variant.peer_flags(cell.method.exact).is_ok_and(|flags| flags.contains(&"-ctv"))
}

/// One sample, after the peer's own warm-up.
#[derive(Serialize, Deserialize)]
pub struct PeerSample {
    pub program: PathBuf,
    pub cell: Cell,
    pub flash_attention: bool,
}

impl Job for PeerSample {
    const NAME: &str = "peer";
    type Reply = Measurement;

    fn run(self) -> Result<Measurement> {
        sample(&self.program, &self.cell, self.flash_attention)
    }

    fn time_limit(&self) -> Duration {
        self.cell.method.time_limit()
    }
}

fn sample(program: &Path, cell: &Cell, flash_attention: bool) -> Result<Measurement> {
    let started = Instant::now();
    let measure = |flags: &[&str]| measure(program, cell, flash_attention, flags, started);
    let help = || run(Command::new(program).arg("--help")).map(|it| it.output).unwrap_or_default();
    let lists = |help: &str, flag| help.split([' ', '\t', '\n', ',', '[']).any(|word| word == flag);
    match measure(&["-ngl", "0"]) {
        // A GPU still takes long prompts. Only newer builds can be told to use none.
        Ok(found) if found.gpu.is_some() && lists(&help(), "-dev") => {
            measure(&["-ngl", "0", "-dev", "none"])
        }
        // A stand-in for llama-bench that runs only on the CPU need not know the flag.
        Err(cause) => match help() {
            help if lists(&help, "-fa") && !lists(&help, "-ngl") => measure(&[]),
            _ => Err(cause),
        },
        found => found,
    }
}

/// The worker's own time limit ends it.
fn run(command: &mut Command) -> Result<Finished> {
    let mut running = process::start(command)
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    running.input.take();
    running.finish(Duration::MAX)
}

fn measure(
    program: &Path,
    cell: &Cell,
    flash_attention: bool,
    device_flags: &[&str],
    started: Instant,
) -> Result<Measurement> {
    let (prompt, generated) =
        if cell.phase == Phase::Prefill { (cell.tokens, 0) } else { (0, cell.tokens) };
    let mut command = Command::new(program);
    command.arg("-m").arg(&cell.model).args(["-o", "json"]).args(device_flags);
    let settings = [
        ("-p", prompt),
        ("-n", generated),
        ("-t", cell.threads),
        ("-r", 1),
        ("-fa", flash_attention.into()),
    ];
    // Older builds do not know -d.
    for (flag, value) in settings.into_iter().chain((cell.depth > 0).then_some(("-d", cell.depth)))
    {
        command.arg(flag).arg(value.to_string());
    }
    command.args(cell.variant.peer_flags(cell.method.exact)?);
    let mut judge = cell.method.judge();
    let has_time = || started.elapsed() < cell.method.time_limit() / 4;
    let (finished, conditions) = judge.sample(|| run(&mut command), has_time)?;
    ensure!(finished.status.success(), "{}", finished.failure());
    let tests = llama_bench::parse(&finished.output)
        .context("the peer's output is not llama-bench's JSON")?
        .tests;
    let asked = [prompt, generated, cell.depth, cell.threads];
    let test = tests
        .iter()
        .find(|test| [test.n_prompt, test.n_gen, test.n_depth, test.n_threads] == asked);
    let test = test.context("the peer ran other tests than the one asked for")?;
    // Its energy would include loading and warming up.
    let conditions = Conditions { joules: None, ..conditions };
    Ok(Measurement {
        samples: vec![Sample { tok_s: test.avg_ts, conditions, ..Sample::default() }],
        retried: judge.retried,
        peak_rss_bytes: finished.peak_rss_bytes,
        build: Some(test.build()),
        gpu: test.gpu_in_use().map(str::to_owned),
        warnings: Vec::from_iter(test.gpu_warning()),
        ..Measurement::default()
    })
}
