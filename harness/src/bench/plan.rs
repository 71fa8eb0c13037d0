//! A sweep as the user describes it: in a TOML file, by flags, or both.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Deserializer};
use tokscope_engine::internal::replaced_shaders;
use tokscope_engine::{Device, GenerateOptions, Kernels};

use super::axes::{AXES, DEVICE, PIPELINE, TENSOR};
use super::load::Load;
use super::measurement::Method;

use super::peer::Peer;
use super::results::Phase;
use super::solving::{self, Solving};
use super::subject::Named;
use super::sweep::{MOST_CELLS, Setup, Sweep, Target};
use super::texts::Text;
use super::variant::{AxisLists, Variant};
use crate::board::binary::Binary;
use crate::board::ssh::Ssh;
use crate::board::{Board, Deadlines, LOCAL};
use crate::models::BUILTIN_NAME;
use crate::models::draft::LOOKUP;
use crate::settings::{self, Within};
use crate::{cluster, compute};

/// What is measured where no lengths are given.
pub const PROMPT_TOKENS: usize = 512;
pub const GENERATED_TOKENS: usize = 128;
const WEEK: usize = 7 * 24 * 3600;

pub type Threads = Within<1, 1024>;
pub type Concurrency = Within<1, 1024>;
pub type Tokens = Within<0, { 1 << 20 }>;
pub type Repetitions = Within<1, 100_000>;
pub type TimeLimit = Within<1, WEEK>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    pub version: Option<Within<1, 1>>,
    pub boards: Vec<PlannedBoard>,
    pub models: Vec<String>,
    pub bases: Vec<String>,
    pub quants: Vec<String>,
    pub threads: Vec<Threads>,
    pub prompt_tokens: Vec<Tokens>,
    pub generated_tokens: Vec<Tokens>,
    pub depths: Vec<Tokens>,
    pub concurrency: Vec<Concurrency>,
    /// Each has its own key in the file.
    #[serde(skip)]
    pub axes: AxisLists,
    pub drafts: Vec<String>,
    pub draft_texts: Vec<PathBuf>,
    pub tasks: Vec<PathBuf>,
    pub methods: Vec<String>,
    pub repetitions: Option<Repetitions>,
    pub time_limit_seconds: Option<TimeLimit>,
    pub cooling_seconds: Option<Within<0, WEEK>>,
    pub reconnect_seconds: Option<Within<0, WEEK>>,
    pub kl: Option<bool>,
    pub exact: bool,
    pub profile: bool,
}

/// An empty list stands for the plan's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[boards]] table, with a `host`")]
pub struct PlannedBoard {
    pub name: Option<String>,
    pub host: Option<String>,
    pub ssh_options: Vec<String>,
    pub folder: Option<String>,
    pub binary: Option<PathBuf>,
    pub launcher: Vec<String>,
    pub emulated: bool,
    pub memory_mib: Option<Within<1, { 1 << 30 }>>,

    pub kernels: Option<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub peer: Vec<String>,
    pub models: Vec<String>,
    pub quants: Vec<String>,
    pub threads: Vec<Threads>,
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a text in quotes, or a list of them")]
    enum Texts {
        One(String),
        More(Vec<String>),
    }
    Ok(match Texts::deserialize(from)? {
        Texts::One(text) => vec![text],
        Texts::More(texts) => texts,
    })
}

impl Plan {
    pub fn read(path: &Path) -> Result<Self> {
        let axis_keys = AXES.iter().map(|axis| (axis.plan_key, axis.parse)).collect_vec();
        let (plan, axes) = settings::read_with_lists(path, &axis_keys)?;
        let mut plan = Self { axes, ..plan };
        ensure!(
            !settings::read::<toml::Table>(path)?.is_empty(),
            "{}: the plan is empty; give it `models`, or a [[boards]] table",
            path.display()
        );
        let folder = path.parent().unwrap_or(path);
        let beside_plan = |model: &mut String| {
            let place = model.rsplit_once(':').map_or(model.as_str(), |(place, _)| place);
            if !place.is_empty()
                && [model.as_str(), place].iter().any(|name| folder.join(name).exists())
            {
                *model = folder.join(&model).to_string_lossy().into();
            }
        };
        plan.models.iter_mut().chain(&mut plan.bases).for_each(beside_plan);
        plan.drafts.iter_mut().filter(|name| *name != LOOKUP).for_each(beside_plan);
        plan.draft_texts
            .iter_mut()
            .chain(&mut plan.tasks)
            .for_each(|file| *file = folder.join(&file));
        for board in &mut plan.boards {
            board.models.iter_mut().for_each(beside_plan);
            board.binary = board.binary.take().map(|binary| folder.join(binary));
            // Else a forgotten `host` would put this machine's speed under a board's name.
            let is_placed = board.host.is_some() || board.name() == LOCAL;
            ensure!(
                is_placed,
                "{}: the board {:?} has no `host`; give \"user@host\", or \"{LOCAL}\" for this machine",
                path.display(),
                board.name()
            );
        }
        Ok(plan)
    }

    /// `binaries` are the files given with --board-binary.
    pub fn sweep(&self, binaries: &[PathBuf], shard: (usize, usize)) -> Result<Sweep> {
        let solvings = self.solvings()?;
        let [prompt, answer] = if solvings.is_empty() {
            [PROMPT_TOKENS, GENERATED_TOKENS]
        } else {
            [0, GenerateOptions::default().max_tokens]
        };
        let prompts = lengths(&self.prompt_tokens, prompt);
        let answers = lengths(&self.generated_tokens, answer);
        let prefills = prompts.iter().map(|&tokens| (Phase::Prefill, tokens));
        let decodes = answers.iter().map(|&tokens| (Phase::Decode, tokens));
        let workloads: Vec<_> = prefills.chain(decodes).filter(|(_, tokens)| *tokens > 0).collect();
        ensure!(!workloads.is_empty(), "-p 0 and -n 0 leave nothing to measure; raise one of them");
        let loads = self.loads(&prompts, &answers)?;
        ensure!(
            self.drafts.is_empty() || workloads.iter().any(|(phase, _)| *phase == Phase::Decode),
            "a draft needs tokens to generate; raise -n"
        );
        ensure!(
            self.draft_texts.is_empty() || !self.drafts.is_empty(),
            "texts are only for drafts; name one, such as `{LOOKUP}`"
        );

        let candidates = Binary::candidates(binaries)?;
        let this_machine = [PlannedBoard::default()];
        let boards = if self.boards.is_empty() { &this_machine } else { &self.boards[..] };
        let mut names = HashSet::new();
        for board in boards {
            let is_new = names.insert(board.name());
            ensure!(is_new, "two boards are called {:?}; give each its own `name`", board.name());
        }
        let usual = Method::default();
        let method = Method {
            exact: self.exact,
            profile: self.profile,
            repetitions: self.repetitions.map_or(usual.repetitions, |n| n.0),
            time_limit_seconds: self
                .time_limit_seconds
                .map_or(usual.time_limit_seconds, |n| n.0 as u64),
            cooling_seconds: self.cooling_seconds.map_or(usual.cooling_seconds, |n| n.0 as u64),
        };
        Ok(Sweep {
            targets: boards
                .iter()
                .map(|board| self.target(board, &candidates, method))
                .collect::<Result<_>>()?,
            workloads,
            loads,
            setups: self.setups()?,
            drafts: self
                .drafts
                .iter()
                .map(|name| (name != LOOKUP).then(|| Named::parse(name)))
                .unique()
                .collect_vec(),
            texts: Text::all(&self.draft_texts)?,
            solvings,
            depths: lengths(&self.depths, 0),
            method,
            divergence: self.kl.unwrap_or(self.tasks.is_empty()),
            bases: self.bases.iter().unique().cloned().collect(),
            shard,
        })
    }

    /// Each file of tasks with each method.
    fn solvings(&self) -> Result<Vec<Solving>> {
        if self.tasks.is_empty() {
            ensure!(self.methods.is_empty(), "a method needs tasks; name a file with --tasks");
            return Ok(Vec::new());
        }
        let has_peers = self.boards.iter().any(|board| !board.peer.is_empty());
        let has_lengths = self.prompt_tokens.iter().chain(&self.depths).any(|tokens| tokens.0 > 0);
        ensure!(
            !(has_peers || has_lengths || self.profile || self.repetitions.is_some())
                && self.concurrency.is_empty()
                && self.drafts.is_empty(),
            "a sweep of tasks answers each once, and measures nothing else; leave out -p, -d, -c, -r, drafts, peers and --profile"
        );
        let (files, methods) =
            (solving::read_files(&self.tasks)?, solving::methods(&self.methods)?);
        Ok(iproduct!(files, methods).map(|(tasks, method)| Solving { tasks, method }).collect())
    }

    /// Every combination of a prompt's length, an answer's length and a number of requests.
    fn loads(&self, prompts: &[usize], answers: &[usize]) -> Result<Vec<Load>> {
        let prompts = prompts.iter().map(|&tokens| tokens.max(1)).unique();
        let answers = answers.iter().copied().filter(|&tokens| tokens > 0);
        let counts = self.concurrency.iter().map(|count| count.0).unique();
        let loads = iproduct!(prompts, answers, counts)
            .map(|(prompt_tokens, tokens, concurrency)| Load { concurrency, prompt_tokens, tokens })
            .take(MOST_CELLS + 1)
            .collect_vec();
        ensure!(loads.len() <= MOST_CELLS, "the sweep has too many cells; shorten its lists");
        ensure!(
            self.concurrency.is_empty() || !loads.is_empty(),
            "a load on a server needs tokens to generate; raise -n"
        );
        Ok(loads)
    }

    fn setups(&self) -> Result<Vec<Setup>> {
        let options = compute::engine_options(None, None, self.exact)?;
        let variants = Variant::all(&self.axes, self.exact).take(MOST_CELLS + 1);
        let setup = |variant: Variant| {
            let shaders = if variant.device() == Device::Cpu { None } else { replaced_shaders()? };
            Ok(Setup { options: variant.applied_to(options.clone())?, variant, shaders })
        };
        let most = cluster::ranks().unwrap_or(usize::MAX);
        variants.filter(|variant| variant.layout().ranks() <= most).map(setup).collect()
    }

    /// The fewest ranks with which every count of stages and of tensor ranks is in some cell.
    pub fn least_ranks(&self) -> usize {
        let [stages, tensor] = [PIPELINE, TENSOR].map(|axis| {
            let counts =
                self.axes.get(axis.plan_key).into_iter().flatten().flat_map(|it| it.parse());
            counts.minmax().into_option().unwrap_or((1usize, 1))
        });
        (stages.1 * tensor.0).max(stages.0 * tensor.1)
    }

    fn target(
        &self,
        planned: &PlannedBoard,
        candidates: &[Binary],
        method: Method,
    ) -> Result<Target> {
        let deadlines = Deadlines(method.time_limit());
        let host = planned.host.as_deref().unwrap_or(LOCAL);
        let ssh = (host != LOCAL)
            .then(|| Ssh::new(host, &planned.ssh_options, planned.folder.as_deref(), deadlines))
            .transpose()?;
        let is_this_binary =
            ssh.is_none() && planned.binary.is_none() && planned.launcher.is_empty();
        ensure!(
            is_this_binary || self.least_ranks() == 1,
            "several ranks run where mpirun starts them, so they do not go with the board {:?}; give its host to mpirun",
            planned.name()
        );
        let binaries = match (&planned.binary, &ssh) {
            (Some(path), _) => vec![Binary::open(path)?],
            (None, None) if planned.launcher.is_empty() => vec![Binary::this()?],
            (None, _) => candidates.to_vec(),
        };
        if is_this_binary {
            planned.kernels.as_deref().map(str::parse::<Kernels>).transpose()?;
            for name in self.axes.get(DEVICE.plan_key).into_iter().flatten() {
                name.parse::<Device>()?.adapter()?;
            }
        }
        let peers = Peer::parse_all(&planned.peer, ssh.is_none())?;
        let usual = Board::RECONNECT_SECONDS.min(method.time_limit_seconds);
        let reconnect_timeout =
            Duration::from_secs(self.reconnect_seconds.map_or(usual, |n| n.0 as u64));
        Ok(Target {
            board: Board {
                name: planned.name().into(),
                ssh,
                binaries,
                launcher: planned.launcher.clone(),
                reconnect_timeout,
                deadlines,
            },
            models: models(
                own_or(&planned.models, &self.models),
                own_or(&planned.quants, &self.quants),
            )?,
            threads: own_or(&planned.threads, &self.threads)
                .iter()
                .map(|n| n.0)
                .unique()
                .collect_vec(),
            kernels: planned.kernels.clone(),
            peers,
            emulated: planned.emulated,
            memory_bytes: planned.memory_mib.map(|mib| mib.0 << 20),
        })
    }
}

impl PlannedBoard {
    pub fn name(&self) -> &str {
        self.name
            .as_deref()
            .filter(|name| !name.trim().is_empty())
            .or(self.host.as_deref())
            .unwrap_or(LOCAL)
    }
}

/// Each once, or `default` for an empty list.
fn lengths(list: &[Tokens], default: usize) -> Vec<usize> {
    list.iter().map(|n| n.0).chain(list.is_empty().then_some(default)).unique().collect()
}

fn own_or<'a, T>(own: &'a [T], shared: &'a [T]) -> &'a [T] {
    if own.is_empty() { shared } else { own }
}

fn models(names: &[String], quants: &[String]) -> Result<Vec<Named>> {
    let names = names.iter().map(String::as_str).chain(names.is_empty().then_some(BUILTIN_NAME));
    let mut models = Vec::new();
    for model in names.map(Named::parse) {
        match model.quant.is_some() || quants.is_empty() {
            true => models.push(model),
            false => models.extend(quants.iter().map(|quant| model.with_quant(quant))),
        }
        ensure!(models.len() <= MOST_CELLS, "the sweep has too many cells; shorten its lists");
    }
    Ok(models.into_iter().unique().collect_vec())
}
