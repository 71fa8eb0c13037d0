//! Measures what one tensor costs: the KL divergence of the model with only that tensor replaced.

use rayon::prelude::*;
use tokscope_base::Result;
use tokscope_engine::internal::{Activations, StageRunner};
use tokscope_engine::{Graph, Model, Node, Tensor};

use crate::stream::{Stream, not_finite, owner_of, runner_for};

/// The start of a window is not scored. Its tokens have little past, and the first is an attention
/// sink, whose prediction a few tensors change far more than any other.
const UNSCORED_ONE_IN: usize = 8;

/// The original's predictions on some windows, and its activations so far.
pub struct Probe<'a> {
    graph: &'a Graph,
    runner: StageRunner,
    original: Stream,
    /// For each window, a row for each token that is scored.
    logprobs: Vec<Vec<f32>>,
}

impl<'a> Probe<'a> {
    pub fn new(model: &'a Model, windows: &[Vec<u32>]) -> Result<Self> {
        let (graph, runner, original) = (model.graph(), runner_for(model)?, Stream::new(windows));
        let logprobs = run_to_logits(&runner, graph.nodes(), original.clone(), |_, logits| {
            logits.par_chunks(graph.logits().width).flat_map_iter(log_softmax).collect()
        });
        Ok(Self { graph, runner, original, logprobs })
    }

    /// The mean divergence from the original with other weights for `node`, and for a node that is
    /// tied to it. Nodes in the graph's order are quickest, since those before them run only once.
    pub fn cost_of(&mut self, node: &Node, weights: &[Tensor]) -> Result<f64> {
        let mut nodes = self.graph.nodes().to_vec();
        let first = owner_of(self.graph, node);
        self.original.go_to(&self.runner, &nodes, first.index());
        for node in nodes.iter_mut().filter(|node| owner_of(self.graph, node) == first) {
            node.weights = weights.to_vec();
        }
        let width = self.graph.logits().width;
        let divergences =
            run_to_logits(&self.runner, &nodes, self.original.clone(), |window, logits| {
                let rows = self.logprobs[window].par_chunks(width).zip(logits.par_chunks(width));
                rows.map(|(original, logits)| divergence(original, logits)).collect::<Vec<_>>()
            });
        let divergences = divergences.concat();
        let mean = divergences.iter().sum::<f64>() / divergences.len() as f64;
        // Rounding can take a divergence of zero a hair below it.
        mean.is_finite().then_some(mean.max(0.0)).ok_or_else(|| not_finite(self.graph.logits()))
    }
}

/// How many nodes run to find this one's cost.
pub fn work_of(model: &Model, node: &Node) -> usize {
    model.graph().nodes().len() - owner_of(model.graph(), node).index()
}

/// Takes a stream to the end, and shows the scored rows of each window's logits to `read`.
fn run_to_logits<T>(
    runner: &StageRunner,
    nodes: &[Node],
    mut stream: Stream,
    read: impl Fn(usize, &[f32]) -> T,
) -> Vec<T> {
    let output = &nodes[nodes.len() - 1];
    stream.go_to(runner, nodes, output.id.index());
    // Logits are wide, so there are those of only one window at a time.
    let finish = |(index, mut window): (usize, Activations)| {
        runner.run(std::slice::from_ref(output), std::slice::from_mut(&mut window));
        let unscored = window.tokens().len() / UNSCORED_ONE_IN;
        read(index, &window.hook(output.id)[unscored * output.width..])
    };
    stream.windows.into_iter().enumerate().map(finish).collect()
}

/// Logprobs below this have too little probability to count.
const NEGLIGIBLE: f32 = -18.0;

fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    // NaN is kept, so that it shows in the result.
    let counted =
        logits.iter().map(|logit| logit - peak).filter(|&it| it > NEGLIGIBLE || it.is_nan());
    f64::from(peak) + counted.map(|it| f64::from(it.exp())).sum::<f64>().ln()
}

fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f32> {
    let total = log_sum_exp(logits);
    logits.iter().map(move |&logit| (f64::from(logit) - total) as f32)
}

/// As a sum of terms that are never negative, so that those left out cannot cancel others.
fn divergence(original: &[f32], logits: &[f32]) -> f64 {
    let pairs = original.iter().zip(log_softmax(logits));
    let counted = pairs.filter(|&(&p, q)| p.max(q) > NEGLIGIBLE || (p + q).is_nan());
    counted.map(|(&p, q)| f64::from(p.exp() * (p - q - 1.0) + q.exp())).sum()
}
