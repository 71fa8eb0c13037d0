//! Runs the same cell on llama.cpp, through any program that takes llama-bench's flags.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::cell::{Cell, Measurement};
use super::process;
use super::results::Phase;

/// One test in llama-bench's JSON. Fields that older builds lack have defaults.
#[derive(Deserialize)]
struct Test {
    #[serde(default)]
    build_commit: String,
    build_number: Option<u64>,
    #[serde(default)]
    cpu_info: String,
    n_prompt: usize,
    n_gen: usize,
    #[serde(default)]
    n_depth: usize,
    n_threads: usize,
    avg_ts: f64,
}

impl Test {
    fn build(&self) -> String {
        let number = self.build_number.map(|number| format!(" (build {number})"));
        let cpu = self.cpu_info.trim_end_matches([' ', '|']).replace(" = 1 |", ",");
        let cpu = cpu.trim_end_matches(" = 1").replace("CPU : ", "");
        let cpu = if cpu.is_empty() { cpu } else { format!(", for {cpu}") };
        format!("{}{}{cpu}", self.build_commit, number.unwrap_or_default())
    }

    fn is_of(&self, cell: &Cell) -> bool {
        (self.n_prompt, self.n_gen) == lengths(cell)
            && (self.n_depth, self.n_threads) == (cell.depth, cell.threads)
    }
}

fn lengths(cell: &Cell) -> (usize, usize) {
    if cell.phase == Phase::Prefill { (cell.tokens, 0) } else { (0, cell.tokens) }
}

pub struct Peer(PathBuf);

impl Peer {
    /// Makes sure that the program starts, before any work depends on it.
    pub fn new(program: &Path) -> Result<Self> {
        // A bare name is looked up in PATH, unless it is a file here.
        let path = if program.is_file() { std::path::absolute(program)? } else { program.into() };
        process::start(Command::new(&path).arg("--help")).with_context(|| {
            format!(
                "{}: expected llama-bench, or a program that takes its flags; \
                 scripts/install_peer.sh builds one",
                program.display()
            )
        })?;
        Ok(Self(path))
    }

    /// One sample, after the peer's own warm-up.
    pub fn sample(&self, model: &Path, cell: &Cell, flash_attention: bool) -> Result<Measurement> {
        let (prompt, generated) = lengths(cell);
        let mut command = Command::new(&self.0);
        command.arg("-m").arg(model).args(["-o", "json"]);
        let settings = [
            ("-p", prompt),
            ("-n", generated),
            ("-t", cell.threads),
            ("-r", 1),
            ("-fa", flash_attention.into()),
        ];
        // Older builds do not know -d.
        for (flag, value) in
            settings.into_iter().chain((cell.depth > 0).then_some(("-d", cell.depth)))
        {
            command.arg(flag).arg(value.to_string());
        }
        let finished = process::start(&mut command)?.finish()?;
        let tests: Vec<Test> = serde_json::from_slice(&finished.output)
            .context("the peer's output is not llama-bench's JSON")?;
        let test = tests.iter().find(|test| test.is_of(cell));
        let test = test.context("the peer ran other tests than the one asked for")?;
        ensure!(test.avg_ts > 0.0, "the peer reported {} tokens a second", test.avg_ts);
        Ok(Measurement {
            samples: vec![test.avg_ts],
            peak_rss_bytes: finished.peak_rss_bytes,
            build: Some(test.build()),
            ..Measurement::default()
        })
    }
}
