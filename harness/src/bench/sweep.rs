//! A sweep, expanded into its cells.

use anyhow::{Context, Result, bail, ensure};
use itertools::iproduct;
use tokscope_engine::EngineOptions;

use super::ids::{self, CellKey};
use super::load::Load;
use super::measurement::{Method, Phase};
use super::peer::Peer;
use super::quality;
use super::solving::Solving;
use super::subject::{Named, Subject, Subjects};
use super::texts::Text;
use super::variant::Variant;
use crate::board::Board;
use crate::console;
use crate::models::draft::{self, LOOKUP};
use crate::models::{self, Located};

pub const MOST_CELLS: usize = 100_000;

pub struct Sweep {
    pub targets: Vec<Target>,
    /// Each phase with its number of tokens.
    pub workloads: Vec<(Phase, usize)>,
    pub depths: Vec<usize>,
    pub loads: Vec<Load>,
    pub setups: Vec<Setup>,
    /// `None` for look-up.
    pub drafts: Vec<Option<Named>>,
    /// What each draft is tried on.
    pub texts: Vec<Text>,
    /// With any, these are its only cells.
    pub solvings: Vec<Solving>,
    pub method: Method,
    pub divergence: bool,
    /// The originals of files that came quantized.
    pub bases: Vec<String>,
    /// Which part to run, from 1, and of how many.
    pub shard: (usize, usize),
}

/// A value on each axis.
pub struct Setup {
    pub variant: Variant,
    /// What the variant makes of the defaults, for estimates of memory and speed.
    pub options: EngineOptions,
    /// Says which of a GPU's shaders are replaced. Another edit makes another cell.
    pub shaders: Option<String>,
}

/// A board, and what to run on it.
pub struct Target {
    pub board: Board,
    pub models: Vec<Named>,
    /// Empty for all its cores, or a rank's share of them.
    pub threads: Vec<usize>,
    pub kernels: Option<String>,
    pub peers: Vec<Peer>,
    pub emulated: bool,
    /// As the plan states it, for a dry run without the board.
    pub memory_bytes: Option<usize>,
}

/// A cell, before its board has been asked about its cores and kernels.
#[derive(Clone, Copy)]
pub struct PlannedCell<'a> {
    /// Its place in the whole sweep.
    pub index: usize,
    pub target: &'a Target,
    pub model: &'a Named,
    pub threads: Option<usize>,
    pub setup: &'a Setup,
    pub work: Work<'a>,
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub phase: Phase,
    pub tokens: usize,
    pub depth: usize,
    pub concurrency: Option<usize>,
    pub drafting: Option<Drafting<'a>>,
    pub solving: Option<&'a Solving>,
}

#[derive(Clone, Copy)]
pub struct Drafting<'a> {
    /// `None` for look-up.
    pub model: Option<&'a Named>,
    pub text: &'a Text,
}

impl Drafting<'_> {
    pub fn title(&self, subjects: &Subjects<'_>) -> String {
        let Some(model) = self.model else { return LOOKUP.into() };
        subjects.get(model).map_or_else(|_| model.name.clone(), |it| it.located.title())
    }
}

impl<'a> PlannedCell<'a> {
    pub fn draft_model(&self) -> Option<&'a Named> {
        self.work.drafting?.model
    }

    /// Its model and its draft model.
    pub fn subjects<'s>(
        &self,
        all: &'s Subjects<'_>,
    ) -> Result<(&'s Subject, Option<&'s Subject>)> {
        let subject = all.get(self.model)?;
        let draft = self.draft_model().map(|model| all.get(model)).transpose();
        Ok((subject, draft.with_context(draft::advice)?))
    }

    /// As the model calls itself, or else as it was asked for.
    pub fn quant(&self, subjects: &Subjects<'_>) -> String {
        let found = subjects.get(self.model).map(|subject| subject.quant.clone());
        found.ok().or(self.model.quant.clone()).unwrap_or_default()
    }

    pub fn id(&self, subjects: &Subjects<'_>, method: Method) -> String {
        let source = |model: &Named| match subjects.get(model) {
            Ok(subject) => subject.source_id.clone(),
            Err(_) => format!("{}:{}", model.name, model.quant.as_deref().unwrap_or_default()),
        };
        let target = self.target;
        let work = self.work;
        let id = CellKey {
            board: &target.board.name,
            host: target.board.ssh.as_ref().map(|ssh| ssh.host()),
            launcher: &target.board.launcher,
            emulated: target.emulated,
            model: &self.model.name,
            quant: &self.quant(subjects),
            source_id: &source(self.model),
            threads: self.threads,
            variant: &self.setup.variant,
            phase: work.phase,
            tokens: work.tokens,
            depth: work.depth,
            concurrency: work.concurrency,
            draft_id: self.draft_model().map(source).as_deref(),
            text: work.drafting.map(|drafting| drafting.text),
            solving: work.solving,
            kernels: target.kernels.as_deref(),
            peers: &Vec::from_iter(target.peers.iter().map(Peer::key)),
            method,
        }
        .id();
        self.setup.shaders.iter().fold(id, |id, shaders| ids::hash(&(id + shaders)))
    }
}

impl Sweep {
    /// Says now, not hours later, which models cannot be had. Without any there is no job to do.
    pub fn subjects<'a>(&self, cells: &[PlannedCell<'a>]) -> Result<Subjects<'a>> {
        let models = cells.iter().flat_map(|planned| [Some(planned.model), planned.draft_model()]);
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

    pub fn open_bases(&self) -> Result<Vec<Located>> {
        let open = |name: &String| {
            let base = models::open(name).with_context(|| format!("--base {name}"))?;
            if !quality::is_unquantized(&base) {
                console::warn(format_args!(
                    "--base {}: it is quantized itself, so KL divergences leave out its own loss",
                    base.title()
                ));
            }
            Ok(base)
        };
        self.bases.iter().map(open).collect()
    }

    /// The cells of one model, thread count and variant.
    fn work(&self) -> impl Iterator<Item = Work<'_>> {
        let plain = |phase, tokens, depth| Work {
            phase,
            tokens,
            depth,
            concurrency: None,
            drafting: None,
            solving: None,
        };
        let alone =
            self.depths.iter().filter(|_| self.solvings.is_empty()).flat_map(move |&depth| {
                self.workloads.iter().map(move |&(phase, tokens)| plain(phase, tokens, depth))
            });
        let served = self.loads.iter().map(move |it| Work {
            concurrency: Some(it.concurrency),
            ..plain(Phase::Decode, it.tokens, it.prompt_tokens)
        });
        let pairs = self.drafts.iter().flat_map(|draft| {
            self.texts.iter().map(move |text| Drafting { model: draft.as_ref(), text })
        });
        let drafted = pairs.flat_map(move |pair| {
            let decodes = self.workloads.iter().filter(|(phase, _)| *phase == Phase::Decode);
            decodes.map(move |&(phase, tokens)| Work {
                drafting: Some(pair),
                ..plain(phase, tokens, 0)
            })
        });
        let solved =
            iproduct!(&self.workloads, &self.solvings).map(move |(&(phase, tokens), solving)| {
                Work { solving: Some(solving), ..plain(phase, tokens, 0) }
            });
        alone.chain(served).chain(drafted).chain(solved)
    }

    /// The cells of this shard, board by board.
    pub fn cells(&self) -> Result<Vec<PlannedCell<'_>>> {
        let mut cells = Vec::new();
        for target in &self.targets {
            let threads = match &target.threads[..] {
                [] => {
                    vec![crate::cluster::default_threads().filter(|_| target.board.ssh.is_none())]
                }
                counts => counts.iter().copied().map(Some).collect(),
            };
            for (model, threads, setup) in iproduct!(&target.models, threads, &self.setups) {
                for work in self.work() {
                    let index = cells.len();
                    ensure!(
                        index < MOST_CELLS,
                        "the sweep has over {MOST_CELLS} cells; shorten its lists"
                    );
                    cells.push(PlannedCell { index, target, model, threads, setup, work });
                }
            }
        }
        // Equal runs of cells, so that a shard needs few boards and models.
        let (part, parts) = self.shard;
        let count = cells.len();
        cells.retain(|planned| planned.index * parts / count == part - 1);
        Ok(cells)
    }
}
