//! Compiles a graph into steps: which nodes run as one job, in which buffers, and where it is tapped.

#[cfg(not(feature = "planted-faults"))]
use super::ops::compile;
use super::ops::{self, Angles, Kernel, Slots};
#[cfg(feature = "planted-faults")]
use super::planted_faults::compile;
use crate::backend::taps::Taps;
use crate::graph::{Graph, Node, NodeId, Op};

pub(super) const MOST_INPUTS: usize = 8;
pub(super) const MOST_OUTPUTS: usize = 6;
/// The buffer of the last node, and of no other.
pub(super) const LOGITS: usize = 0;

/// A buffer's number, and the values in each of its rows.
type Rows = (usize, usize);

pub(super) enum Step {
    /// A kernel that works in place finds its first input in its output, not among its inputs.
    Run {
        /// Its place in [`Compiled::kernels`].
        kernel: usize,
        inputs: Vec<usize>,
        outputs: Vec<Rows>,
    },
    /// Before a kernel that works in place, if its first input is needed again or is not in the
    /// buffer that the result must be in.
    Copy {
        from: usize,
        to: usize,
    },
    /// Drops the rows of the tokens that get no logits from the buffers still in use.
    KeepLogitRows {
        live: Vec<Rows>,
    },
    Tap {
        node: NodeId,
        buffer: usize,
    },
}

/// What all plans of a graph share, so that weights are prepared once whatever is tapped.
pub(super) struct Compiled {
    /// One for each job.
    pub kernels: Vec<Kernel>,
    /// The rotary embeddings whose angles a pass needs.
    pub ropes: Vec<Angles>,
}

impl Compiled {
    pub fn new(nodes: &[Node]) -> Self {
        let mut slots = Slots::default();
        let kernels = jobs(nodes).map(|job| compile(job, &mut slots)).collect();
        Self { kernels, ropes: slots.ropes }
    }
}

pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub buffer_count: usize,
    /// Whether a rotation follows [`Step::KeepLogitRows`].
    pub rotates_logit_rows: bool,
}

impl Plan {
    pub fn new(graph: &Graph, taps: &Taps) -> Self {
        let mut steps = Vec::new();
        let mut buffers = Buffers::new(graph);
        let first_cut = first_for_logits_only(graph, taps);
        let mut cut = Some(first_cut);
        for (kernel, job) in jobs(graph.nodes()).enumerate() {
            let first = &job[0];
            if cut.take_if(|cut| first.id.index() >= *cut).is_some() {
                steps.push(Step::KeepLogitRows { live: buffers.live() });
            }
            let mut inputs: Vec<_> = first.inputs.iter().map(|&id| buffers.of(id)).collect();
            if ops::works_in_place(&first.op) {
                let from = inputs.remove(0);
                let is_last_use = buffers.last_reader[first.inputs[0].index()] == first.id;
                if is_last_use && !inputs.contains(&from) && first.id != graph.logits().id {
                    buffers.holders[from] = Some(first.id);
                } else {
                    steps.push(Step::Copy { from, to: buffers.allocate(first) });
                }
            } else {
                job.iter().for_each(|node| _ = buffers.allocate(node));
            }
            let outputs: Vec<_> =
                job.iter().map(|node| (buffers.of(node.id), node.width)).collect();
            assert!(inputs.len() <= MOST_INPUTS, "{first} has too many inputs");
            steps.push(Step::Run { kernel, inputs, outputs });
            let tapped = job.iter().filter(|node| taps.contains(node.id));
            steps.extend(
                tapped.map(|node| Step::Tap { node: node.id, buffer: buffers.of(node.id) }),
            );
            buffers.release_after(job[job.len() - 1].id);
        }
        let rotates_logit_rows =
            graph.nodes()[first_cut..].iter().any(|node| matches!(node.op, Op::Rope { .. }));
        Self { steps, buffer_count: buffers.holders.len(), rotates_logit_rows }
    }
}

/// The place of the first node that is computed only for the tokens that get logits.
pub(crate) fn first_for_logits_only(graph: &Graph, taps: &Taps) -> usize {
    let (nodes, earliest) = (graph.nodes(), graph.first_for_logits_only());
    let declared = graph.first_declared_for_logits();
    let is_tapped = nodes[earliest..declared].iter().any(|node| taps.wants_all_rows(node.id));
    if is_tapped { declared } else { earliest }
}

/// Neighbouring matmuls of one input are one job, which quantizes that input once.
pub(crate) fn jobs(nodes: &[Node]) -> impl Iterator<Item = &[Node]> {
    let fuses = |a: &Node, b: &Node| {
        let is_alike = match (&a.op, &b.op) {
            (Op::Matmul { .. }, Op::Matmul { .. }) => true,
            (Op::ExpertMatmul, Op::ExpertMatmul) => a.width == b.width,
            _ => false,
        };
        is_alike && a.inputs == b.inputs && a.is_for_logits == b.is_for_logits
    };
    nodes.chunk_by(fuses).flat_map(|run| match run[0].op {
        Op::ExpertMatmul => run.chunks(2),
        _ => run.chunks(MOST_OUTPUTS),
    })
}

/// For each node, the last one that reads it, or else itself.
pub(super) fn last_readers(graph: &Graph) -> Vec<NodeId> {
    let mut last_reader: Vec<_> = graph.nodes().iter().map(|node| node.id).collect();
    for node in graph.nodes() {
        node.inputs.iter().for_each(|input| last_reader[input.index()] = node.id);
    }
    last_reader
}

/// Gives a buffer to each node's output for as long as it is needed.
struct Buffers<'a> {
    graph: &'a Graph,
    last_reader: Vec<NodeId>,
    /// For each buffer, the node whose output it holds now.
    holders: Vec<Option<NodeId>>,
    /// For each buffer, its widest row so far.
    widths: Vec<usize>,
}

impl<'a> Buffers<'a> {
    fn new(graph: &'a Graph) -> Self {
        let last_reader = last_readers(graph);
        let logits = graph.logits();
        Self { graph, last_reader, holders: vec![Some(logits.id)], widths: vec![logits.width] }
    }

    fn of(&self, node: NodeId) -> usize {
        self.holders.iter().position(|&holder| holder == Some(node)).expect("it is still needed")
    }

    fn live(&self) -> Vec<Rows> {
        let held = self.holders.iter().enumerate().filter(|(buffer, _)| *buffer != LOGITS);
        held.filter_map(|(buffer, &holder)| Some((buffer, self.graph[holder?].width))).collect()
    }

    /// The narrowest free buffer that is wide enough, or else the widest, which then grows.
    fn allocate(&mut self, node: &Node) -> usize {
        if node.id == self.graph.logits().id {
            return LOGITS;
        }
        let free = (0..self.holders.len()).filter(|&buffer| self.holders[buffer].is_none());
        let best = free.min_by_key(|&buffer| {
            let width = self.widths[buffer];
            (width < node.width, width.abs_diff(node.width))
        });
        let buffer = best.unwrap_or_else(|| {
            self.holders.push(None);
            self.widths.push(0);
            self.holders.len() - 1
        });
        self.holders[buffer] = Some(node.id);
        self.widths[buffer] = self.widths[buffer].max(node.width);
        buffer
    }

    fn release_after(&mut self, done: NodeId) {
        for holder in &mut self.holders {
            holder.take_if(|node| self.last_reader[node.index()] <= done);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Model;

    fn open(name: &str) -> Model {
        Model::open(format!("{}/../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn a_llama_fuses_its_projections_and_reuses_six_buffers() {
        let model = open("builtin/model.gguf");
        let graph = model.graph();
        let fused = jobs(graph.nodes()).filter(|job| job.len() > 1 && job[0].layer == Some(0));
        let roles: Vec<Vec<_>> = fused.map(|job| job.iter().map(Node::role).collect()).collect();
        assert_eq!(roles, [&["q", "k", "v"][..], &["ffn_gate", "ffn_up"]]);
        let plan = Plan::new(graph, &Taps::of(graph, |_| false));
        assert_eq!(plan.buffer_count, 6);
        assert!(
            !plan.steps.iter().any(|step| matches!(step, Step::Copy { .. } | Step::Tap { .. }))
        );
    }

    #[test]
    fn rows_without_logits_end_at_the_last_attention_unless_they_are_tapped() {
        let model = open("builtin/model.gguf");
        let graph = model.graph();
        for (tap, first) in
            [("layers.1.attn", "layers.1.attn_out"), ("layers.1.ffn_up", "final_norm")]
        {
            let cut =
                first_for_logits_only(graph, &Taps::matching(graph, &[tap, "logits"]).unwrap());
            assert_eq!(graph.nodes()[cut].name, first);
        }
    }

    #[test]
    fn only_the_chosen_nodes_are_tapped() {
        let model = open("jamba");
        let graph = model.graph();
        let plan = Plan::new(graph, &Taps::matching(graph, &["logits", "layers.0.ssm_?"]).unwrap());
        let tapped = plan.steps.iter().filter_map(|step| match step {
            Step::Tap { node, .. } => Some(graph[*node].name.as_str()),
            _ => None,
        });
        assert_eq!(Vec::from_iter(tapped), ["layers.0.ssm_b", "layers.0.ssm_c", "logits"]);
    }
}
