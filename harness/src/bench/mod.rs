//! Sweeps models, quantizations and thread counts over boards.

mod api;
pub mod cell;
mod contest;
pub mod limit;
pub mod llama_bench;
mod load;
pub mod merge;
pub mod peer;
pub mod plan;
pub mod preview;
pub mod profile;
pub mod results;
mod runner;
pub mod servers;
pub mod store;
mod subject;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::board::Board;
use crate::models::ModelSpec;
use cell::Method;
use load::Load;
use results::{Phase, Results};
use runner::Runner;
use store::Store;
use subject::Subject;

const MOST_CELLS: usize = 100_000;

pub struct Sweep {
    pub targets: Vec<Target>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    loads: Vec<Load>,
    pub method: Method,
    pub divergence: bool,
    /// Which part to run, from 1, and of how many.
    pub shard: (usize, usize),
}

/// A board, and what to run on it.
pub struct Target {
    pub board: Board,
    pub models: Vec<ModelSpec>,
    /// Empty for all its cores.
    pub threads: Vec<usize>,
    pub kernels: Option<String>,
    pub peer: Option<PathBuf>,
    pub emulated: bool,
    /// As the plan states it, for a dry run without the board.
    pub memory_bytes: Option<usize>,
}

/// A cell, before its board has been asked about its cores and kernels.
#[derive(Clone, Copy)]
struct Task<'a> {
    /// Its place in the whole sweep.
    index: usize,
    target: &'a Target,
    spec: &'a ModelSpec,
    threads: Option<usize>,
    phase: Phase,
    tokens: usize,
    depth: usize,
    concurrency: Option<usize>,
}

impl Task<'_> {
    fn subject<'s>(&self, subjects: &'s [Subject]) -> &'s Subject {
        subjects.iter().find(|subject| subject.spec == *self.spec).expect("each model was located")
    }

    fn id(&self, subject: &Subject, method: Method) -> String {
        let Target { board, kernels, peer, emulated, .. } = self.target;
        let place =
            (&board.name, board.ssh.as_ref().map(|ssh| ssh.host()), &board.launcher, emulated);
        let model = (&subject.located.name, &subject.quant, &subject.source_id);
        let work =
            (self.threads, self.phase, self.tokens, self.depth, self.concurrency, kernels, peer);
        let text = format!(
            "{place:?} {model:?} {work:?} {:?}",
            (method.exact, method.repetitions, method.profile)
        );
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}

impl Sweep {
    /// Runs every cell that `folder` does not hold yet, or with `fresh`, every cell.
    pub fn run(&self, folder: &Path, fresh: bool) -> Result<Results> {
        let store = Store::open(folder)?;
        let tasks = self.tasks()?;
        // A model that cannot be had should stop the sweep now, not hours into it.
        let mut subjects = subjects(&tasks)?;
        subjects.iter_mut().filter(|_| self.divergence).for_each(Subject::measure_divergence);
        let ids = tasks
            .iter()
            .map(|task| (task.id(task.subject(&subjects), self.method), &task.target.board));
        store.resume(ids, fresh)?;
        let runner =
            Runner { store: &store, subjects: &subjects, method: self.method, total: tasks.len() };
        std::thread::scope(|scope| {
            let boards = tasks.chunk_by(|a, b| std::ptr::eq(a.target, b.target));
            let jobs: Vec<_> =
                boards.map(|tasks| scope.spawn(|| runner.run_board(tasks))).collect();
            jobs.into_iter().try_for_each(|job| {
                job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        store.finish()
    }

    /// The phase, tokens, depth and concurrency of each cell of one model and thread count.
    fn work(&self) -> impl Iterator<Item = (Phase, usize, usize, Option<usize>)> {
        let alone = self.depths.iter().flat_map(|&depth| {
            self.workloads.iter().map(move |&(phase, tokens)| (phase, tokens, depth, None))
        });
        let served = self.loads.iter();
        alone.chain(
            served.map(|it| (Phase::Decode, it.tokens, it.prompt_tokens, Some(it.concurrency))),
        )
    }

    /// Those of this shard, board by board.
    fn tasks(&self) -> Result<Vec<Task<'_>>> {
        let mut tasks = Vec::new();
        for target in &self.targets {
            let threads = target
                .threads
                .iter()
                .copied()
                .map(Some)
                .chain(target.threads.is_empty().then_some(None));
            for (spec, threads) in target
                .models
                .iter()
                .flat_map(|spec| threads.clone().map(move |threads| (spec, threads)))
            {
                for (phase, tokens, depth, concurrency) in self.work() {
                    let index = tasks.len();
                    ensure!(
                        index < MOST_CELLS,
                        "the sweep has over {MOST_CELLS} cells; shorten its lists"
                    );
                    tasks.push(Task {
                        index,
                        target,
                        spec,
                        threads,
                        phase,
                        tokens,
                        depth,
                        concurrency,
                    });
                }
            }
        }
        // Equal runs of cells, so that a shard needs few boards and models.
        let ((part, parts), count) = (self.shard, tasks.len());
        tasks.retain(|task| task.index * parts / count == part - 1);
        Ok(tasks)
    }
}

fn subjects(tasks: &[Task<'_>]) -> Result<Vec<Subject>> {
    crate::distinct(tasks.iter().map(|task| task.spec)).into_iter().map(Subject::locate).collect()
}
