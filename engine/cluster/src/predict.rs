//! The speed of a layout that was not measured, from one that was and from the link.
//!
//! Every rank is taken to be like the measured ones, with its own cores, memory and link.

use serde::{Deserialize, Serialize};
use tokscope_engine::{Model, Node};

use crate::layout::Layout;
use crate::link::LONG_REDUCTION;
use crate::shard::{Division, crossing, nodes_of};
use crate::stages::work_of;

/// Between rank 0 and the rank that is slowest to reach.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkSpeed {
    /// One way, of a short message.
    pub latency_seconds: f64,
    /// One way, of a long one.
    pub bytes_per_second: f64,
}

impl LinkSpeed {
    fn seconds(self, floats: f64) -> f64 {
        self.latency_seconds + 4.0 * floats / self.bytes_per_second
    }
}

/// One call of the engine for one sequence, with logits for its last token.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// 1 is decode.
    pub tokens: usize,
    /// See [`Engine::prefill_chunk`](tokscope_engine::Engine::prefill_chunk).
    pub prefill_chunk: usize,
    /// What all ranks of the measured layout computed for, together.
    pub computing_seconds: f64,
    /// That layout's ranks in a stage.
    pub tensor: usize,
}

/// Tokens a second. `None` if the model cannot be divided so.
pub fn predict(model: &Model, measured: Workload, link: LinkSpeed, layout: &Layout) -> Option<f64> {
    let (graph, layers) = (model.graph(), model.config().layers);
    let (stages, tensor) = (layout.pipeline, layout.tensor);
    let known = Division::new(graph, measured.tensor).ok()?;
    let division = Division::new(graph, tensor).ok().filter(|_| stages <= layers)?;
    let tokens = measured.tokens as f64;
    let work = |node: &Node| work_of(graph, node) * if node.is_for_logits { 1.0 } else { tokens };
    let shares = |node| (0..measured.tensor).map(|it| known.share(node, it)).sum::<f64>();
    let measured_work: f64 = graph.nodes().iter().map(|node| work(node) * shares(node)).sum();

    let batch = if stages > 1 { measured.prefill_chunk / 2 } else { measured.prefill_chunk };
    let batches = measured.tokens.div_ceil(batch) as f64;
    let (rows, others) = (tokens / batches, tensor as f64 - 1.0);
    let reduction = |node: &Node| match rows * node.width as f64 {
        _ if !division.is_reduced(node) => 0.0,
        floats if tensor == 2 || floats < LONG_REDUCTION as f64 => link.seconds(others * floats),
        floats => 2.0 * link.seconds(others * floats / tensor as f64),
    };
    // A rank waits at each reduction for the one with the largest share.
    let computing = |node: &Node| {
        let share = (0..tensor).map(|it| division.share(node, it)).fold(0.0, f64::max);
        work(node) * share / measured_work * measured.computing_seconds
    };
    let of_stage = |stage: usize| {
        let nodes = nodes_of(graph, stage * layers / stages..(stage + 1) * layers / stages);
        let received: usize = crossing(graph, nodes.start).iter().map(|&it| graph[it].width).sum();
        let transfer = if stage > 0 { link.seconds(rows * received as f64) } else { 0.0 };
        let own = graph.nodes()[nodes].iter().filter(|node| !node.is_for_logits);
        transfer + own.map(|node| computing(node) / batches + reduction(node)).sum::<f64>()
    };
    let per_batch = Vec::from_iter((0..stages).map(of_stage));
    let slowest = per_batch.iter().copied().fold(0.0, f64::max);
    let remote_share = if stages > 1 { 1.0 } else { others / tensor as f64 };
    let logits =
        computing(graph.logits()) + link.seconds(remote_share * graph.logits().width as f64);
    // In a stage of several ranks, the order has to arrive before the first reduction can end.
    let order = if tensor > 1 { link.latency_seconds } else { 0.0 };
    Some(tokens / (order + per_batch.iter().sum::<f64>() + (batches - 1.0) * slowest + logits))
}
