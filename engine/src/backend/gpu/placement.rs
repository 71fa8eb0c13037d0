//! Decides which nodes run on the GPU: those that have a kernel, in as many layers as fit.

use itertools::Itertools;
use tokscope_base::{Error, Result};

use super::ops::{Target, lacks_kernel};
use super::plan::{MOST_ROWS, Plan};
use crate::backend::cpu::jobs;
use crate::graph::{Graph, Node};
use crate::kernels::gpu::context::{Context, MIB};
use crate::kernels::gpu::source::MOST_VALUES;
use crate::kernels::kv::PAGE_TOKENS;

/// Memory is left for a cache of so many tokens.
const RESERVED_TOKENS: usize = 4096;
/// The prompt tokens in a step where memory is short.
const SHORT_CHUNK: usize = 128;
/// A step also has a token of each request that is decoding.
pub(super) const DECODING_ROWS: usize = 16;
/// The states of a sequence and of some checkpoints.
const RESERVED_STATES: usize = 8;

const DOES_NOT_FIT: &str = "does not fit in the GPU's memory";

pub(super) struct Placement {
    /// For each node, why it runs on the CPU, if it does.
    reasons: Vec<Option<String>>,
    pub prefill_chunk: usize,
}

impl Placement {
    pub fn choose(target: Target<'_>, context: &Context, tokens: usize) -> Result<(Self, Plan)> {
        let graph = target.graph;
        let reasons = graph.nodes().iter().map(|node| lacks_kernel(node, target)).collect();
        let mut placement = Self { reasons, prefill_chunk: MOST_ROWS };
        placement.keep_together(graph);
        let plan = Plan::new(target, &|node| placement.is_on_gpu(node));
        if plan.dispatches().next().is_none() {
            return Err(Error::Device("no operation of this model has a GPU kernel".into()));
        }

        let costs = layer_costs(graph, &plan, tokens.min(RESERVED_TOKENS));
        let [ample, activations] = [MOST_ROWS, SHORT_CHUNK].map(|it| activation_bytes(&plan, it));
        let [wanted, needed] = [ample, activations].map(|it| it + costs.iter().sum::<usize>());
        let available = context.available_bytes(wanted)?;
        if available < wanted {
            placement.prefill_chunk = SHORT_CHUNK;
        }
        if available >= needed {
            return Ok((placement, plan));
        }
        // The last layer, then the output matmul if it fits, then the layers before. The activations
        // cross over once.
        let (head, layers) = costs.split_last().expect("the last is the output's");
        let (last, earlier) = layers.split_last().expect("there is a layer");
        let Some(mut left) = available.checked_sub(activations + last) else {
            let [available, least, needed] =
                [available, activations + last, needed].map(|bytes| bytes as f64 / MIB as f64);
            return Err(Error::Device(format!(
                "{} has too little memory: {available:.1} MiB can be had, one layer needs \
                 {least:.1} and the whole model {needed:.1}; free or allow more, or use the CPU",
                context.adapter,
            )));
        };
        let mut take = |cost: usize| left.checked_sub(cost).map(|rest| left = rest).is_some();
        let has_head = take(*head);
        let first = earlier.len() - earlier.iter().rev().take_while(|&&cost| take(cost)).count();
        for node in graph.nodes() {
            let layer = layer_of(node, layers.len());
            if layer < first || layer == layers.len() && !has_head {
                placement.reasons[node.id.index()].get_or_insert_with(|| DOES_NOT_FIT.into());
            }
        }
        placement.keep_together(graph);
        let plan = Plan::new(target, &|node| placement.is_on_gpu(node));
        Ok((placement, plan))
    }

    /// The matmuls of a job run on one device, and so do the nodes that share keys and values.
    fn keep_together(&mut self, graph: &Graph) {
        let paged = graph.nodes().iter().filter(|node| node.has_pages());
        let sharing = paged.into_group_map_by(|node| graph.keeper_of(node).id).into_values();
        for group in jobs(graph.nodes()).map(Vec::from_iter).chain(sharing) {
            if let Some(reason) =
                group.iter().find_map(|node| self.reasons[node.id.index()].clone())
            {
                group.iter().for_each(|node| self.reasons[node.id.index()] = Some(reason.clone()));
            }
        }
    }

    pub fn is_on_gpu(&self, node: &Node) -> bool {
        self.reason(node).is_none()
    }

    pub fn reason(&self, node: &Node) -> Option<&str> {
        self.reasons[node.id.index()].as_deref()
    }

    /// One for each reason. Look-ups are meant to stay on the CPU, and need none.
    pub fn warnings(&self, graph: &Graph) -> Vec<String> {
        let computed = || graph.nodes().iter().filter(|node| !node.inputs.is_empty());
        let warning = |reason: &str| {
            let nodes = computed().filter(|node| self.reason(node) == Some(reason)).collect_vec();
            let what = match nodes.iter().filter_map(|node| node.layer).minmax().into_option() {
                Some((0, 0)) if reason == DOES_NOT_FIT => "layer 0".into(),
                Some((first, last)) if reason == DOES_NOT_FIT => {
                    format!("layers {first} to {last}")
                }
                _ => nodes.iter().map(|node| node.role()).unique().join(", "),
            };
            let (count, all) = (nodes.len(), graph.nodes().len());
            format!("{count} of {all} operations run on the CPU ({what}): {reason}")
        };
        computed().filter_map(|node| self.reason(node)).unique().map(warning).collect()
    }
}

/// Nodes before the layers go with the first, and those after them are one more.
fn layer_of(node: &Node, layers: usize) -> usize {
    node.layer.unwrap_or(if node.is_for_logits { layers } else { 0 })
}

/// The bytes of each layer's weights and cache.
fn layer_costs(graph: &Graph, plan: &Plan, tokens: usize) -> Vec<usize> {
    let layers =
        graph.nodes().iter().filter_map(|node| node.layer).max().map_or(1, |last| last + 1);
    let mut costs = vec![0; layers + 1];
    for dispatch in plan.dispatches() {
        let parameters = 4 * (MOST_VALUES + dispatch.arguments.constants.len());
        let weights = dispatch.weights.as_ref().map_or(0, |weights| weights.bytes());
        costs[layer_of(&graph[dispatch.nodes[0]], layers)] += parameters + weights;
    }
    for cached in plan.cached() {
        let count =
            if cached.table.is_some() { tokens.div_ceil(PAGE_TOKENS) } else { RESERVED_STATES };
        // A pool grows by up to a quarter more than it needs, into a new buffer.
        costs[layer_of(&graph[cached.keeper], layers)] += 4 * cached.floats * count * 3 / 2;
    }
    costs
}

/// The arena for a step in which every token gets logits, and as much again for reading results.
fn activation_bytes(plan: &Plan, chunk: usize) -> usize {
    2 * plan.arena_bytes(chunk + DECODING_ROWS, chunk + DECODING_ROWS)
}
