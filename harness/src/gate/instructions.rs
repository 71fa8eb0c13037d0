//! Counts each case's instructions with callgrind.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Comparison;
use super::cases::Case;
use super::outcome::{Interval, Measured, Verdict};
use super::protocol::{Catalogue, SAMPLED_FUNCTION, Setup};
use super::side::{Build, Side};
use crate::console;

/// The allocator's work can vary a little from one process to the next.
const REPEATABLE: f64 = 2e-3;
const RUNS: u64 = 2;

pub fn require_valgrind() -> Result<()> {
    let found = Command::new("valgrind").arg("--version").output();
    found
        .map(drop)
        .context("--instructions needs valgrind; install it, as with `apt install valgrind`")
}

/// Under valgrind, which hides some of the CPU's features. The counts go into `folder`.
pub fn start<'a>(build: &'a Build, setup: &Setup, folder: &Path) -> Result<(Side<'a>, Catalogue)> {
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--quiet", "--vgdb=no", "--dump-line=no"]);
    command.args(["toggle-collect", "dump-after"].map(|it| format!("--{it}={SAMPLED_FUNCTION}")));
    // valgrind expands percent signs.
    let pattern = folder.join("counts").display().to_string().replace('%', "%%");
    command.arg(format!("--callgrind-out-file={pattern}")).arg(&build.program);
    build.start_with(command, setup)
}

pub fn measure(comparison: &Comparison, cases: &[Case]) -> Result<Vec<Measured>> {
    let Comparison { base, head, setup, policy, .. } = comparison;
    let bar = console::step_progress("counting", 3 * cases.len());
    let [base, head, again] = std::thread::scope(|scope| {
        let bar = &bar;
        let count_all = |build| scope.spawn(move || count(build, setup, cases, || bar.inc(1)));
        [base, head, base].map(count_all).map(|thread| thread.join().expect("it does not panic"))
    });
    let counts = base?.into_iter().zip(head?).zip(again?);
    let judge = |(((base, head), again), case): (((f64, f64), f64), &Case)| {
        let [change, control] = [head / base, again / base].map(Interval::exactly);
        let verdict = match change.ratio > policy.limit(&case.name).0 {
            _ if (control.ratio - 1.0).abs() > REPEATABLE => Verdict::Inconclusive,
            true => Verdict::Fail,
            false => Verdict::Pass,
        };
        Measured { change, control, verdict, base, rounds: 1 }
    };
    Ok(counts.zip(cases).map(judge).collect())
}

fn count(build: &Build, setup: &Setup, cases: &[Case], step: impl Fn()) -> Result<Vec<f64>> {
    let folder = crate::storage::temporary_folder()?;
    let (mut side, _) = start(build, setup, folder.path())?;
    let count_one = |(dump, case): (usize, &Case)| {
        side.prepare(case, false)?;
        side.time(0, RUNS, &mut 0)?;
        step();
        let text = std::fs::read_to_string(folder.path().join(format!("counts.{dump}")));
        let total = text.unwrap_or_default().lines().find_map(|line| {
            line.strip_prefix("summary:")
                .or(line.strip_prefix("totals:"))?
                .trim()
                .parse::<u64>()
                .ok()
        });
        let total = total.unwrap_or(0);
        ensure!(
            total > 0,
            "callgrind counted nothing in {}; it needs the binary itself, with its symbols",
            build.title
        );
        Ok(total as f64 / RUNS as f64)
    };
    (1..).zip(cases).map(count_one).collect()
}
