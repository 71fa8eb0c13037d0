//! Takes a text through a model, stopping at each matrix's input.

use tokscope_base::{Error, Result};
use tokscope_engine::internal::{Activations, Op, StageRunner};
use tokscope_engine::{Graph, Model, Node, NodeId};

/// Some windows of text, all at the same point of a model. Clones share their activations.
#[derive(Clone)]
pub struct Stream {
    pub windows: Vec<Activations>,
    /// How many nodes they have been through.
    done: usize,
}

impl Stream {
    pub fn new(windows: &[Vec<u32>]) -> Self {
        Self { windows: windows.iter().map(|tokens| Activations::new(tokens)).collect(), done: 0 }
    }

    /// Stops before `nodes[next]`. To go back, it starts again.
    pub fn go_to(&mut self, runner: &StageRunner, nodes: &[Node], next: usize) {
        if next < self.done {
            self.windows.iter_mut().for_each(|it| *it = Activations::new(it.tokens()));
            self.done = 0;
        }
        for layer in nodes[self.done..next].chunk_by(|a, b| a.layer == b.layer) {
            runner.run(layer, &mut self.windows);
        }
        self.done = next;
    }

    /// A hook in rows of `width`.
    pub fn rows(&self, hook: NodeId, width: usize) -> impl Iterator<Item = &[f32]> {
        self.windows.iter().flat_map(move |window| window.hook(hook).chunks(width))
    }

    /// What one of a matmul's matrices is multiplied by: for an expert, the tokens that chose it.
    pub fn inputs_of(&self, graph: &Graph, node: &Node, expert: usize) -> Vec<&[f32]> {
        let (input, columns) = (&graph[node.inputs[0]], node.weights[0].columns());
        if node.op == Op::HeadMatmul {
            return self.rows(input.id, columns).skip(expert).step_by(node.weights.len()).collect();
        }
        if node.op != Op::ExpertMatmul {
            return self.rows(input.id, columns).collect();
        }
        let choice = &graph[node.inputs[1]];
        let tokens = self.rows(input.id, input.width).zip(self.rows(choice.id, choice.width));
        let routed = tokens.filter_map(|(row, chosen)| {
            let slot = chosen.iter().position(|&it| it as usize == expert)?;
            // There is one input for all of a token's experts, or one for each.
            row.chunks(columns).cycle().nth(slot)
        });
        routed.collect()
    }
}

pub fn runner_for(model: &Model) -> Result<StageRunner> {
    // In a quantized original, any change would draw all later int8 rounding anew, and that noise
    // is more than most tensors cost.
    let exact = model.tensors().any(|tensor| !tensor.dtype().is_float());
    StageRunner::new(model.graph(), rayon::current_num_threads(), exact)
}

/// The runs of matmuls that share their input, such as Q, K and V.
pub fn matmul_groups(graph: &Graph) -> impl Iterator<Item = &[Node]> {
    let is_alike =
        |a: &Node, b: &Node| a.op.is_matmul() && b.op.is_matmul() && a.inputs == b.inputs;
    graph.nodes().chunk_by(is_alike).filter(|group| group[0].op.is_matmul())
}

/// The node that a file stores `node`'s weights for.
pub fn owner_of(graph: &Graph, node: &Node) -> NodeId {
    if node.is_tied { graph.token_embedding().id } else { node.id }
}

pub fn not_finite(node: &Node) -> Error {
    Error::Argument(format!(
        "found NaN or infinity at {node}; `tokscope verify` finds where that starts"
    ))
}
