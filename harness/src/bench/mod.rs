//! Sweeps models, quantizations and thread counts over boards.

mod api;
pub mod cell;
mod contest;
mod figures;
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
mod speculation;
pub mod store;
mod subject;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokscope_engine::KvType;

use crate::board::Board;
use crate::models::ModelSpec;
use crate::models::draft::{DraftSpec, LOOKUP};
use cell::Method;
use load::Load;
use results::{Phase, Results};
use runner::Runner;
use speculation::Text;
use store::Store;
use subject::Subject;

const MOST_CELLS: usize = 100_000;

pub struct Sweep {
    pub targets: Vec<Target>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    loads: Vec<Load>,
    kv_types: Vec<KvType>,
    drafts: Vec<DraftSpec>,
    /// What each draft is tried on.
    texts: Vec<Text>,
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
    kv_type: KvType,
    work: Work<'a>,
}

#[derive(Clone, Copy)]
struct Work<'a> {
    phase: Phase,
    tokens: usize,
    depth: usize,
    concurrency: Option<usize>,
    guessing: Option<(&'a DraftSpec, &'a Text)>,
}

fn subject_of<'s>(spec: &ModelSpec, subjects: &'s [Subject]) -> &'s Subject {
    subjects.iter().find(|subject| subject.spec == *spec).expect("each model was located")
}

fn draft_title(draft: &DraftSpec, subjects: &[Subject]) -> String {
    draft.0.as_ref().map_or(LOOKUP.into(), |spec| subject_of(spec, subjects).located.title())
}

impl Task<'_> {
    fn subject<'s>(&self, subjects: &'s [Subject]) -> &'s Subject {
        subject_of(self.spec, subjects)
    }

    fn draft_model(&self) -> Option<&ModelSpec> {
        self.work.guessing?.0.0.as_ref()
    }

    fn id(&self, subjects: &[Subject], method: Method) -> String {
        let (subject, Work { phase, tokens, depth, concurrency, guessing }) =
            (self.subject(subjects), self.work);
        let draft = self.draft_model().map(|spec| &subject_of(spec, subjects).source_id);
        let Target { board, kernels, peer, emulated, .. } = self.target;
        let place =
            (&board.name, board.ssh.as_ref().map(|ssh| ssh.host()), &board.launcher, emulated);
        let model = (&subject.located.name, &subject.quant, &subject.source_id);
        let work = (
            self.threads,
            self.kv_type,
            phase,
            tokens,
            depth,
            concurrency,
            draft,
            guessing.map(|(_, text)| text),
            kernels,
            peer,
        );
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
        let is_measured =
            |it: &&mut Subject| self.divergence && tasks.iter().any(|task| *task.spec == it.spec);
        subjects
            .iter_mut()
            .filter(is_measured)
            .for_each(|it| it.measure_divergences(&self.kv_types));
        let ids = tasks.iter().map(|task| (task.id(&subjects, self.method), &task.target.board));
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

    /// The cells of one model, thread count and type of cache.
    fn work(&self) -> impl Iterator<Item = Work<'_>> {
        let plain =
            |phase, tokens, depth| Work { phase, tokens, depth, concurrency: None, guessing: None };
        let alone = self.depths.iter().flat_map(move |&depth| {
            self.workloads.iter().map(move |&(phase, tokens)| plain(phase, tokens, depth))
        });
        let served = self.loads.iter().map(move |it| Work {
            concurrency: Some(it.concurrency),
            ..plain(Phase::Decode, it.tokens, it.prompt_tokens)
        });
        let pairs =
            self.drafts.iter().flat_map(|draft| self.texts.iter().map(move |text| (draft, text)));
        let guessed = pairs.flat_map(move |pair| {
            let decodes = self.workloads.iter().filter(|(phase, _)| *phase == Phase::Decode);
            decodes.map(move |&(phase, tokens)| Work {
                guessing: Some(pair),
                ..plain(phase, tokens, 0)
            })
        });
        alone.chain(served).chain(guessed)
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
                for (kv_type, work) in
                    self.kv_types.iter().flat_map(|&it| self.work().map(move |work| (it, work)))
                {
                    let index = tasks.len();
                    ensure!(
                        index < MOST_CELLS,
                        "the sweep has over {MOST_CELLS} cells; shorten its lists"
                    );
                    tasks.push(Task { index, target, spec, threads, kv_type, work });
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
    let specs = tasks.iter().flat_map(|task| [Some(task.spec), task.draft_model()]).flatten();
    let mut seen = std::collections::HashSet::new();
    specs.filter(|spec| seen.insert((spec.name(), spec.quant()))).map(Subject::locate).collect()
}
