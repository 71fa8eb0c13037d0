//! Prefill at a depth, for ik_llama.cpp. Its llama-bench cannot time that. Its llama-sweep-bench
//! fills the cache batch by batch, and prints the time of each.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::abilities::Abilities;
use super::entrant::Entrant;
use super::{Setting, for_sibling};
use crate::bench::cell::Cell;
use crate::bench::measurement::Phase;

/// llama-bench's own `-ub`.
const LARGEST_BATCH: usize = 512;

#[derive(Deserialize)]
struct Step {
    n_threads_batch: usize,
    n_kv: usize,
    pp: usize,
    t_pp: f64,
}

fn batch(cell: &Cell) -> usize {
    cell.tokens.min(LARGEST_BATCH)
}

pub fn is_needed(abilities: &Abilities, cell: &Cell) -> bool {
    abilities.is_ik() && cell.phase == Phase::Prefill && cell.depth > 0
}

pub fn check(abilities: &Abilities, cell: &Cell) -> Result<()> {
    ensure!(
        abilities.sweep_bench.is_some(),
        "times prefill at a depth only with llama-sweep-bench; build it beside llama-bench"
    );
    let batch = batch(cell);
    ensure!(
        [cell.depth, cell.tokens].iter().all(|count| count.is_multiple_of(batch)),
        "times prefill at a depth only in whole batches; make -p and -d multiples of {batch}"
    );
    Ok(())
}

pub fn command(entrant: &Entrant, setting: &Setting, cell: &Cell) -> Result<Command> {
    let program = entrant.abilities.sweep_bench.as_ref().context("found no llama-sweep-bench")?;
    let mut command = program.command();
    command.arg("-m").arg(std::path::absolute(&entrant.model)?).args([
        "--output-format",
        "jsonl",
        "-ngl",
        "0",
    ]);
    // It also decodes at each depth, for at least one token.
    let numbers =
        [("-c", cell.depth + cell.tokens), ("-ub", batch(cell)), ("-n", 1), ("-t", cell.threads)];
    for (flag, value) in numbers {
        command.arg(flag).arg(value.to_string());
    }
    command.args(for_sibling(setting)).args(&entrant.variant_flags);
    Ok(command)
}

/// Tokens a second over the batches that make up the cell.
pub fn speed(log: &str, cell: &Cell) -> Result<f64> {
    let timed = cell.depth..cell.depth + cell.tokens;
    let steps = log.lines().filter_map(|line| serde_json::from_str::<Step>(line).ok());
    let steps: Vec<_> = steps.filter(|step| timed.contains(&step.n_kv)).collect();
    ensure!(
        steps.first().is_some_and(|step| step.n_kv == cell.depth)
            && steps.iter().map(|step| step.pp).sum::<usize>() == cell.tokens
            && steps.iter().all(|step| step.n_threads_batch == cell.threads && step.t_pp > 0.0),
        "llama-sweep-bench ran other tests than the one asked for"
    );
    Ok(cell.tokens as f64 / steps.iter().map(|step| step.t_pp).sum::<f64>())
}
