//! Time per operation, read off the clock at each hook, or from a GPU's timestamps.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tokscope_engine::internal::Timing;
use tokscope_engine::{Engine, Feed, Graph, KvCache, Logits, Node};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub name: String,
    /// For one token, over all layers.
    pub seconds: f64,
}

/// The row of the profile that a node counts for. Matmuls of one input run as one job, so they have
/// one time.
fn operation_of(graph: &Graph, node: &Node) -> String {
    let is_in_job = |other: &&Node| other.op.is_matmul() && other.inputs == node.inputs;
    match (node.kind(), node.role()) {
        _ if node.op.is_norm() => "norms".into(),
        ("rope", _) => "rope".into(),
        ("add", _) if node.layer.is_some() => "residual sums".into(),
        ("top_k" | "expert_weights", _) | (_, "router") => "routing".into(),
        _ if node.op.is_matmul() => {
            graph.nodes().iter().filter(is_in_job).map(Node::role).join(", ")
        }
        (_, role) => role.into(),
    }
}

/// The nodes at which the clock is read. A tap after the last attention would make a prefill compute
/// that layer's rest for every token, and not only for the last.
fn timed_nodes(graph: &Graph, step: usize) -> Vec<&str> {
    if step == 1 {
        return vec!["*"];
    }
    let for_logits = graph.first_for_logits_only();
    let is_timed = |node: &&Node| node.id.index() < for_logits || node.is_for_logits;
    graph.nodes().iter().filter(is_timed).map(|node| node.name.as_str()).collect()
}

/// Feeds `tokens` as [`Engine::forward`] would, `step` at a call.
pub fn measure(
    engine: &mut Engine,
    cache: &mut KvCache,
    tokens: &[u32],
    step: usize,
) -> Result<Vec<Operation>> {
    let model = engine.model().clone();
    let graph = model.graph();
    let timings = match engine.adapter() {
        Some(_) => engine.timed(|engine| {
            tokens.chunks(step).try_for_each(|call| engine.forward(cache, call).map(drop))
        })?,
        None => by_taps(engine, graph, cache, tokens, step)?,
    };
    let mut operations = Vec::<Operation>::new();
    for Timing { nodes, seconds } in timings {
        let seconds = seconds / tokens.len() as f64;
        let name = match engine.why_on_cpu(&graph[nodes[0]]) {
            Some(_) => "on the CPU".into(),
            None => {
                nodes.iter().map(|&node| operation_of(graph, &graph[node])).unique().join(" + ")
            }
        };
        match operations.iter_mut().find(|operation| operation.name == name) {
            Some(operation) => operation.seconds += seconds,
            None => operations.push(Operation { name, seconds }),
        }
    }
    Ok(operations)
}

fn by_taps(
    engine: &mut Engine,
    graph: &Graph,
    cache: &mut KvCache,
    tokens: &[u32],
    step: usize,
) -> Result<Vec<Timing>> {
    let taps = timed_nodes(graph, step);
    let mut seconds = vec![0.0; graph.nodes().len()];
    // Compiling the plan for these taps is no operation's time.
    let mut warm_up = engine.new_cache();
    engine.step_with_taps(&mut [Feed::new(&mut warm_up, &[0])], &taps, |_| Ok(()))?;
    let mut last = Instant::now();
    for call in tokens.chunks(step) {
        let mut chunks = call.chunks(engine.prefill_chunk()).peekable();
        while let Some(chunk) = chunks.next() {
            let logits = if chunks.peek().is_some() { Logits::None } else { Logits::Last };
            let feed = Feed::new(cache, chunk).logits(logits).disposable();
            engine.step_with_taps(&mut [feed], &taps, |tap| {
                let started = std::mem::replace(&mut last, Instant::now());
                seconds[tap.node().id.index()] += (last - started).as_secs_f64();
                Ok(())
            })?;
        }
    }
    let timed = graph.nodes().iter().zip(seconds);
    Ok(timed.map(|(node, seconds)| Timing { nodes: vec![node.id], seconds }).collect())
}
