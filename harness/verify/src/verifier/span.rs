//! The operations that a trace leaves out before each hook that it has.

use std::collections::BTreeSet;

use tokscope_engine::{Graph, Node, NodeId};
use tokscope_trace::Trace;
use tokscope_trace::table::Table;

/// The nodes whose outputs the trace has, in the order of the pass.
pub fn recorded<'a>(
    graph: &'a Graph,
    trace: &'a Trace,
) -> impl Iterator<Item = (&'a Node, &'a Table)> {
    graph.nodes().iter().filter_map(|node| Some((node, trace.table(&node.name)?)))
}

/// What lies between a recorded hook and the recorded hooks before it.
#[derive(Default)]
pub struct Span {
    /// The nearest recorded hooks upstream.
    pub sources: BTreeSet<NodeId>,
    /// The operations in between, whose outputs the trace lacks.
    pub hidden: BTreeSet<NodeId>,
}

impl Span {
    pub fn ending_at(end: &Node, graph: &Graph, trace: &Trace) -> Self {
        let mut span = Self::default();
        let mut pending = end.inputs.clone();
        while let Some(input) = pending.pop() {
            if trace.has(&graph[input].name) {
                span.sources.insert(input);
            } else if span.hidden.insert(input) {
                pending.extend(&graph[input].inputs);
            }
        }
        span
    }

    pub fn describe(&self, end: &Node, graph: &Graph) -> String {
        let start = self.sources.last().map_or("the tokens", |&id| &graph[id].name);
        let first = self.hidden.first().map_or(end, |&id| &graph[id]);
        format!(
            "the fault lies between {start} and {end}, in one of the {} operations from {first} on; record their hooks to narrow it down",
            self.hidden.len() + 1
        )
    }
}
