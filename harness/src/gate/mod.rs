//! Compares the speed and the output of two builds' kernels.

pub mod builds;
mod cases;
mod evidence;
mod instructions;
mod memory_file;
pub mod on_board;
pub mod outcome;
mod pinning;
pub mod policy;
pub mod protocol;
pub mod sampler;
pub mod side;
mod timing;

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tokscope_engine::measure::ColdPool;

use crate::board::machine;
use crate::{console, storage};
use cases::{Case, Matched};
pub use evidence::RISK;
use memory_file::MemoryFile;
use outcome::{Findings, Kernel, Measure, Verdict};
use policy::{Pattern, Policy};
use protocol::Setup;
use side::{Build, Side};

/// A whole job, as a board gets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub base: Build,
    pub head: Build,
    pub setup: Setup,
    pub kernels: Option<String>,
    pub only: Vec<Pattern>,
    pub measure: Measure,
    pub policy: Policy,
    pub time_limit_seconds: u64,
}

impl Comparison {
    pub fn run_here(mut self) -> Result<Findings> {
        let started = Instant::now();
        let pool = MemoryFile::with(|file| ColdPool::write(file));
        self.setup.pool = pool.as_ref().map(|file| file.path.clone());
        let mut notes = Vec::new();
        let scratch = storage::temporary_folder()?;
        let (mut base, base_has) = self.base.start(&self.setup)?;
        let (mut head, head_has) = self.head.start(&self.setup)?;
        let mut matched =
            cases::matched([&base_has, &head_has], self.kernels.as_deref(), &self.only)?;
        notes.extend(self.idle_patterns(&matched));
        if self.measure == Measure::Instructions {
            instructions::require_valgrind()?;
            let [old, new] = [&self.base, &self.head].map(|build| {
                instructions::start(build, &self.setup, scratch.path()).map(|it| it.1)
            });
            let counted = cases::matched([&old?, &new?], self.kernels.as_deref(), &self.only)?;
            notes.extend(uncounted(&matched, &counted));
            matched.shared = counted.shared;
        }
        let Matched { shared, added, removed } = matched;
        console::note(format_args!("comparing {} kernels", shared.len()));
        let distances = output_distances(&shared, &mut base, &mut head)?;
        drop((base, head));

        let left = Duration::from_secs(self.time_limit_seconds).saturating_sub(started.elapsed());
        let measured = match self.measure {
            Measure::Nanoseconds => timing::measure(&self, &shared, left)?,
            Measure::Instructions => instructions::measure(&self, &shared)?,
        };
        let judge =
            |((case, measured), distance)| Kernel::of(case, measured, distance, &self.policy);
        let kernels: Vec<_> = shared.iter().zip(&measured).zip(distances).map(judge).collect();
        notes.extend(self.needless_acceptances(&kernels));
        let title = |build: &Build, commit: Option<String>| match commit {
            Some(commit) => format!("{} at {commit}", build.title),
            None => build.title.clone(),
        };
        Ok(Findings {
            verdict: kernels.iter().map(|it| it.verdict).max().unwrap_or(Verdict::Inconclusive),
            base: title(&self.base, base_has.commit),
            head: title(&self.head, head_has.commit),
            machine: machine::describe(),
            measure: self.measure,
            seconds: started.elapsed().as_secs_f64(),
            smallest_change: kernels.iter().map(|it| it.smallest_change).fold(0.0, f64::max),
            kernels,
            added,
            removed,
            notes,
        })
    }

    /// A misspelt name would otherwise go unnoticed. It may also be meant for another CPU.
    fn idle_patterns(&self, matched: &Matched) -> Vec<String> {
        let is_whole = self.only.is_empty() && self.kernels.is_none();
        let patterns = self.only.iter().chain(self.policy.patterns().filter(|_| is_whole));
        let idle = patterns.filter(|it| !matched.shared.iter().any(|case| it.matches(&case.name)));
        idle.map(|pattern| format!("{pattern} matches no kernel here")).collect()
    }

    fn needless_acceptances(&self, kernels: &[Kernel]) -> Vec<String> {
        let is_unchanged =
            |it: &Kernel| it.same_output && it.change.ratio <= self.policy.threshold(&it.name);
        let needless = self.policy.accept.iter().filter(|entry| {
            let mut matching = kernels.iter().filter(|it| entry.name.matches(&it.name)).peekable();
            matching.peek().is_some() && matching.all(is_unchanged)
        });
        let advice = "was not needed; remove it once the base has the change";
        needless.map(|entry| format!("the [[accept]] of {} {advice}", entry.name)).collect()
    }
}

fn output_distances(cases: &[Case], base: &mut Side<'_>, head: &mut Side<'_>) -> Result<Vec<f64>> {
    let distance =
        |case| Ok(cases::distance(&base.prepare(case, true)?, &head.prepare(case, true)?));
    cases.iter().map(distance).collect()
}

fn uncounted(timed: &Matched, counted: &Matched) -> Option<String> {
    let sets = timed.shared.iter().map(|case| case.set.as_str());
    let hidden =
        sets.filter(|set| counted.shared.iter().all(|it| it.set != *set)).unique().collect_vec();
    (!hidden.is_empty()).then(|| format!("valgrind cannot run {}", hidden.join(" or ")))
}
