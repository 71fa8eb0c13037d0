//! Rewrites a model's graph into one rank's: some layers, and of their nodes some channels.
//!
//! Nodes keep their names. The graph has no operation that communicates: a rank taps the nodes that
//! it receives, adds up or sends, so every back end runs a shard as it runs a model.

mod division;
mod narrowing;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use tokscope_engine::internal::{Builder, Held, Portion, Stretch};
use tokscope_engine::{Graph, Model, Node, NodeId};

pub(crate) use division::Division;
use narrowing::{input_portion, narrow, width_of};

pub(crate) struct Shard {
    pub model: Model,
    /// One for each of its nodes.
    pub duties: Vec<Duty>,
}

/// What a rank does with a node's rows, in this order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Duty {
    /// They come from the stage before.
    pub is_received: bool,
    /// The node of the whole model that it computes some of.
    pub origin: Option<NodeId>,
    pub is_reduced: bool,
    /// They go on to the next stage.
    pub is_sent: bool,
}

/// The nodes of some layers. Those before the first layer go with it, and so for the last.
pub(crate) fn nodes_of(graph: &Graph, layers: Range<usize>) -> Range<usize> {
    let start = |layer| match layer {
        0 => 0,
        _ => {
            let first = graph.nodes().iter().position(|node| node.layer >= Some(layer));
            first.unwrap_or(graph.nodes().len())
        }
    };
    start(layers.start)..start(layers.end)
}

/// The nodes before this place that are read from there on.
pub(crate) fn crossing(graph: &Graph, place: usize) -> BTreeSet<NodeId> {
    let inputs = graph.nodes()[place..].iter().flat_map(|node| &node.inputs);
    inputs.filter(|input| input.index() < place).copied().collect()
}

impl Shard {
    /// `position` is the rank's within its stage.
    pub fn new(model: &Model, division: &Division, layers: Range<usize>, position: usize) -> Self {
        let graph = model.graph();
        let held = |node: &Node| &division.held(node)[position];
        let (nodes, mut builder) = (nodes_of(graph, layers.clone()), Builder::default());
        let sent = crossing(graph, nodes.end);
        let mut duties = Vec::new();
        // Our node for each of the model's, and for each portion that has been cut out of one.
        let mut ours: HashMap<(NodeId, Option<Portion>), NodeId> = HashMap::new();

        builder.begin_layer(layers.start);
        for id in crossing(graph, nodes.start) {
            let node = &graph[id];
            let input = builder.input(&format!("received {node}"), width_of(node, held(node)));
            ours.insert((id, None), input);
            duties.push(Duty { is_received: true, is_sent: sent.contains(&id), ..Duty::default() });
        }
        for node in &graph.nodes()[nodes] {
            let mut inputs = Vec::new();
            for (index, input) in graph.inputs(node).enumerate() {
                let wanted = input_portion(graph, node, held(node), index);
                let stretches = wanted.as_ref().and_then(|it| cut(input, held(input), it));
                let all = ours[&(input.id, None)];
                inputs.push(match wanted.zip(stretches) {
                    None => all,
                    Some((wanted, stretches)) => {
                        let role = format!("{input}[{:?}]", wanted.range);
                        *ours.entry((input.id, Some(wanted))).or_insert_with(|| {
                            duties.push(Duty::default());
                            builder.gather(&role, &[all], stretches.into_iter())
                        })
                    }
                });
            }
            let copy = builder.copy(node, inputs);
            narrow(graph, node, held(node), position == 0, copy);
            ours.insert((node.id, None), copy.id);
            duties.push(Duty {
                is_received: false,
                origin: Some(node.id),
                is_reduced: division.is_reduced(node),
                is_sent: sent.contains(&node.id),
            });
        }
        Self { model: model.shard(builder.finish()), duties }
    }
}

/// The stretches that take `wanted` out of what a rank has. `None` if that is just what it has.
fn cut(node: &Node, held: &Held, wanted: &Portion) -> Option<Vec<Stretch>> {
    let has = match held {
        Held::Channels(portion) => portion.range.clone(),
        Held::Whole | Held::Term(_) => 0..wanted.span,
    };
    let stretch = |index| Stretch {
        input: 0,
        start: index * has.len() + wanted.range.start - has.start,
        len: wanted.range.len(),
    };
    (has != wanted.range).then(|| (0..node.width / wanted.span).map(stretch).collect())
}
