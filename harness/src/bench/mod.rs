//! Sweeps models, quantizations and thread counts over boards.

mod api;
pub mod cell;
mod contest;
mod figures;
mod ids;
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

use anyhow::{Context, Result, bail, ensure};
use tokscope_engine::KvType;

use crate::board::Board;
use crate::models::draft::LOOKUP;
use crate::{console, distinct};
use cell::Method;
use ids::CellKey;
use load::Load;
use results::Phase;
use runner::Runner;
use speculation::Text;
use store::{Finished, Store};
use subject::{Named, Subject, Subjects};

const MOST_CELLS: usize = 100_000;

pub struct Sweep {
    pub targets: Vec<Target>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    loads: Vec<Load>,
    kv_types: Vec<KvType>,
    /// `None` for look-up.
    drafts: Vec<Option<Named>>,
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
    pub models: Vec<Named>,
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
    model: &'a Named,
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
    drafting: Option<Drafting<'a>>,
}

#[derive(Clone, Copy)]
struct Drafting<'a> {
    /// `None` for look-up.
    model: Option<&'a Named>,
    text: &'a Text,
}

impl Drafting<'_> {
    fn title(&self, subjects: &Subjects<'_>) -> String {
        let Some(model) = self.model else { return LOOKUP.into() };
        subjects.get(model).map_or_else(|_| model.name.clone(), |it| it.located.title())
    }
}

impl<'a> Task<'a> {
    fn draft_model(&self) -> Option<&'a Named> {
        self.work.drafting?.model
    }

    /// Its model and its draft model.
    fn subjects<'s>(&self, all: &'s Subjects<'_>) -> Result<(&'s Subject, Option<&'s Subject>)> {
        let subject = all.get(self.model)?;
        let draft = self.draft_model().map(|model| all.get(model)).transpose();
        Ok((subject, draft.with_context(|| format!("the draft must be `{LOOKUP}` or a model"))?))
    }

    /// As the model calls itself, or else as it was asked for.
    fn quant(&self, subjects: &Subjects<'_>) -> String {
        let found = subjects.get(self.model).map(|subject| subject.quant.clone());
        found.ok().or(self.model.quant.clone()).unwrap_or_default()
    }

    fn id(&self, subjects: &Subjects<'_>, method: Method) -> String {
        let source = |model: &Named| match subjects.get(model) {
            Ok(subject) => subject.source_id.clone(),
            Err(_) => format!("{}:{}", model.name, model.quant.as_deref().unwrap_or_default()),
        };
        let (target, work) = (self.target, self.work);
        CellKey {
            board: &target.board.name,
            host: target.board.ssh.as_ref().map(|ssh| ssh.host()),
            launcher: &target.board.launcher,
            emulated: target.emulated,
            model: &self.model.name,
            quant: &self.quant(subjects),
            source_id: &source(self.model),
            threads: self.threads,
            kv_type: self.kv_type,
            phase: work.phase,
            tokens: work.tokens,
            depth: work.depth,
            concurrency: work.concurrency,
            draft_id: self.draft_model().map(source).as_deref(),
            text: work.drafting.map(|drafting| drafting.text),
            kernels: target.kernels.as_deref(),
            peer: target.peer.as_deref(),
            method,
        }
        .id()
    }
}

impl Sweep {
    /// Runs every cell that `folder` does not hold yet, or with `fresh`, every cell.
    pub fn run(&self, folder: &Path, fresh: bool) -> Result<Finished> {
        let store = Store::open(folder)?;
        let tasks = self.tasks()?;
        let mut subjects = self.subjects(&tasks)?;
        if self.divergence {
            for model in distinct(tasks.iter().map(|task| task.model)) {
                subjects.measure_divergences(model, &self.kv_types);
            }
        }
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

    /// Says now, not hours later, which models cannot be had. Without any there is no job to do.
    fn subjects<'a>(&self, tasks: &[Task<'a>]) -> Result<Subjects<'a>> {
        let models = tasks.iter().flat_map(|task| [Some(task.model), task.draft_model()]);
        let subjects = Subjects::locate(models.flatten());
        let failures = subjects.failures();
        let mut all = self.targets.iter().flat_map(|target| &target.models);
        if all.all(|model| subjects.has_failed(model)) {
            failures[1..].iter().for_each(console::warn);
            bail!("{}", failures[0]);
        }
        for reason in failures {
            console::warn(format_args!("{reason}; the cells that need it will fail"));
        }
        Ok(subjects)
    }

    /// The cells of one model, thread count and type of cache.
    fn work(&self) -> impl Iterator<Item = Work<'_>> {
        let plain =
            |phase, tokens, depth| Work { phase, tokens, depth, concurrency: None, drafting: None };
        let alone = self.depths.iter().flat_map(move |&depth| {
            self.workloads.iter().map(move |&(phase, tokens)| plain(phase, tokens, depth))
        });
        let served = self.loads.iter().map(move |it| Work {
            concurrency: Some(it.concurrency),
            ..plain(Phase::Decode, it.tokens, it.prompt_tokens)
        });
        let pairs = self.drafts.iter().flat_map(|draft| {
            self.texts.iter().map(move |text| Drafting { model: draft.as_ref(), text })
        });
        let guessed = pairs.flat_map(move |pair| {
            let decodes = self.workloads.iter().filter(|(phase, _)| *phase == Phase::Decode);
            decodes.map(move |&(phase, tokens)| Work {
                drafting: Some(pair),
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
            for (model, threads) in target
                .models
                .iter()
                .flat_map(|model| threads.clone().map(move |threads| (model, threads)))
            {
                for (kv_type, work) in
                    self.kv_types.iter().flat_map(|&it| self.work().map(move |work| (it, work)))
                {
                    let index = tasks.len();
                    ensure!(
                        index < MOST_CELLS,
                        "the sweep has over {MOST_CELLS} cells; shorten its lists"
                    );
                    tasks.push(Task { index, target, model, threads, kv_type, work });
                }
            }
        }
        // Equal runs of cells, so that a shard needs few boards and models.
        let ((part, parts), count) = (self.shard, tasks.len());
        tasks.retain(|task| task.index * parts / count == part - 1);
        Ok(tasks)
    }
}
