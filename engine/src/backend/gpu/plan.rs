//! Orders the work of the GPU and the CPU, and gives each value a region of the arena.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use super::dispatch::{Cached, Dispatch, RowTable, Value};
use super::ops::{Compiler, Target};
use crate::backend::cpu::jobs;
use crate::graph::{Graph, Node, keepers};
use crate::kernels::gpu::source::{MOST_WORKGROUPS, SPLITS};
use crate::kernels::kv::PAGE_TOKENS;

/// The rows of one dispatch. A step with more is cut into slabs.
pub(super) const MOST_ROWS: usize = 512;
/// llvmpipe ends a thread's loops after 65,535 turns in all, and says nothing.
const MOST_EMULATED_TURNS: usize = 50_000;

pub(super) enum Step {
    /// With its [place](Self::place).
    Gpu(Dispatch, usize),
    Cpu(CpuStep),
}

/// Neighbouring nodes that run on the CPU.
pub(super) struct CpuStep {
    pub nodes: Range<usize>,
    /// The number of their first job in the graph.
    pub first_job: usize,
    /// What they read that the GPU made, and what they make that it reads.
    pub downloads: Vec<Value>,
    pub uploads: Vec<Value>,
}

/// Where a value lies. Both parts of the arena are as long as their rows make them.
#[derive(Clone, Copy)]
pub(super) struct Region {
    /// In floats for each row.
    pub offset: usize,
    /// It is in the second part, which has only the rows that get logits.
    pub is_for_logits: bool,
}

pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub regions: HashMap<Value, Region>,
    /// The floats that a row has in each part of the arena.
    pub row_floats: [usize; 2],
    pub row_tables: Vec<RowTable>,
    /// The window of each page table that has layers on the GPU.
    pub windows: Vec<Option<usize>>,
    pub most_rows: usize,
}

impl Step {
    /// The place in the graph by which it is before or after the rows without logits are dropped.
    pub fn place(&self) -> usize {
        match self {
            Self::Gpu(_, place) => *place,
            Self::Cpu(step) => step.nodes.start,
        }
    }

    fn values(&self) -> impl Iterator<Item = Value> {
        let lists: [&[Value]; 2] = match self {
            Self::Gpu(dispatch, _) => [&dispatch.arguments.values, &[]],
            Self::Cpu(step) => [&step.downloads, &step.uploads],
        };
        lists.into_iter().flatten().copied()
    }
}

impl Plan {
    /// `is_on_gpu` is the same for all nodes of a job.
    pub fn new(target: Target<'_>, is_on_gpu: &dyn Fn(&Node) -> bool) -> Self {
        let graph = target.graph;
        let paged = keepers(graph.nodes()).filter(|node| node.has_pages() && is_on_gpu(node));
        let mut compiler = Compiler::new(target, paged.map(Node::window).unique().collect());
        let cuts = [graph.first_for_logits_only(), graph.first_declared_for_logits()];
        let numbered = jobs(graph.nodes()).enumerate().collect_vec();
        let is_alike = |(_, a): &(_, &[Node]), (_, b): &(_, &[Node])| {
            is_on_gpu(&a[0]) == is_on_gpu(&b[0]) && !cuts.contains(&b[0].id.index())
        };
        let mut steps = Vec::new();
        for run in numbered.chunk_by(is_alike) {
            let (first_job, first) = (run[0].0, &run[0].1[0]);
            if is_on_gpu(first) {
                run.iter().for_each(|(_, job)| compiler.compile(job));
                let dispatches = compiler.take().into_iter();
                steps.extend(dispatches.map(|dispatch| Step::Gpu(dispatch, first.id.index())));
            } else {
                let start = first.id.index();
                let end = start + run.iter().map(|(_, job)| job.len()).sum::<usize>();
                steps.push(Step::Cpu(CpuStep::new(graph, start..end, first_job, is_on_gpu)));
            }
        }
        let (regions, row_floats) = allocate(graph, &steps);
        let Compiler { row_tables, windows, .. } = compiler;
        let mut plan = Self { steps, regions, row_floats, row_tables, windows, most_rows: 0 };
        let most = plan.dispatches().map(|it| most_rows(it, target.adapter.emulated)).min();
        plan.most_rows = most.unwrap_or(MOST_ROWS);
        plan
    }

    /// The longest sequence that attention's loops get through on an emulated GPU.
    pub fn most_emulated_tokens(&self) -> usize {
        let turns = self.dispatches().map(|dispatch| dispatch.turns_per_page).max().unwrap_or(0);
        MOST_EMULATED_TURNS.checked_div(turns).map_or(usize::MAX, |it| it * SPLITS * PAGE_TOKENS)
    }

    pub fn dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.steps.iter().filter_map(|step| match step {
            Step::Gpu(dispatch, _) => Some(dispatch),
            Step::Cpu(_) => None,
        })
    }

    pub fn cached(&self) -> impl Iterator<Item = Cached> {
        self.dispatches().filter_map(|dispatch| dispatch.cached).unique_by(|cached| cached.keeper)
    }

    /// In a row's record: its slot, its page tables and its row tables.
    pub fn row_words(&self) -> usize {
        1 + self.windows.len() + self.row_tables.iter().map(RowTable::words).sum::<usize>()
    }

    pub fn arena_bytes(&self, rows: usize, logit_rows: usize) -> usize {
        4 * (rows * self.row_floats[0] + logit_rows * self.row_floats[1])
    }
}

impl CpuStep {
    fn new(
        graph: &Graph,
        nodes: Range<usize>,
        first_job: usize,
        is_on_gpu: &dyn Fn(&Node) -> bool,
    ) -> Self {
        let inputs = graph.nodes()[nodes.clone()].iter().flat_map(|node| graph.inputs(node));
        let later = graph.nodes()[nodes.end..].iter().filter(|node| is_on_gpu(node));
        let read_later = later.flat_map(|node| graph.inputs(node));
        let uploads = read_later.filter(|input| nodes.contains(&input.id.index()));
        Self {
            downloads: inputs.filter(|input| is_on_gpu(input)).map(Value::of).unique().collect(),
            uploads: uploads.map(Value::of).unique().collect(),
            nodes,
            first_job,
        }
    }
}

fn most_rows(dispatch: &Dispatch, is_emulated: bool) -> usize {
    let items = dispatch.variants.iter().map(|variant| variant.height.items()).max();
    let turns = if is_emulated { dispatch.turns_per_token + 32 } else { 1 };
    (MOST_WORKGROUPS / items.unwrap_or(1)).min(MOST_EMULATED_TURNS / turns).clamp(1, MOST_ROWS)
}

/// A value has the first gap that is wide enough, from the first step that names it to the last. So
/// no step writes where it reads, which the rows of a fused kernel rely on: they run at any pace.
fn allocate(graph: &Graph, steps: &[Step]) -> (HashMap<Value, Region>, [usize; 2]) {
    let uses =
        steps.iter().enumerate().flat_map(|(at, step)| step.values().map(move |it| (it, at)));
    let last_use: HashMap<Value, usize> = uses.collect();
    let mut regions = HashMap::new();
    let mut live: [Vec<(Range<usize>, Value)>; 2] = Default::default();
    let mut row_floats = [0; 2];
    for (at, step) in steps.iter().enumerate() {
        for value in step.values() {
            regions.entry(value).or_insert_with(|| {
                let is_for_logits = graph[value.node].is_for_logits;
                let (part, width) = (usize::from(is_for_logits), value.width.next_multiple_of(4));
                let mut offset = 0;
                let place = live[part].iter().position(|(taken, _)| {
                    let fits = offset + width <= taken.start;
                    offset = if fits { offset } else { taken.end };
                    fits
                });
                let place = place.unwrap_or(live[part].len());
                live[part].insert(place, (offset..offset + width, value));
                row_floats[part] = row_floats[part].max(offset + width);
                Region { offset, is_for_logits }
            });
        }
        live.iter_mut().for_each(|part| part.retain(|(_, value)| last_use[value] > at));
    }
    (regions, row_floats)
}
