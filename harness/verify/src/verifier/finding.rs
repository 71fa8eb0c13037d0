//! What one of the two checks concluded about each hook.

use std::collections::BTreeMap;

use rayon::prelude::*;
use tokscope_engine::{Graph, Node, NodeId};
use tokscope_trace::Trace;
use tokscope_trace::table::Table;

use super::causes::Search;
use super::span::recorded;
use crate::verdict::score::Score;
use crate::verdict::{Failure, MOST_DIAGNOSED};

/// A fruitless search is the slowest, so after so many in hooks of one role, nothing is inferred there.
const MOST_IN_VAIN: usize = 2;

/// One of the two whose rows are compared. An error is a share of the row of the side that is right.
#[derive(Clone, Copy)]
pub enum Side {
    Engine,
    Trace,
}

#[derive(Default)]
pub struct Findings {
    /// Hooks that were left unjudged have none.
    pub scores: BTreeMap<NodeId, Score>,
    pub failures: BTreeMap<NodeId, Failure>,
    /// Whether the oracle found the trace to be the wrong side at some hook.
    pub blames_trace: bool,
    /// Whether a coarser precision's limits would let an unexplained failure pass.
    pub may_be_rounding: bool,
    pub notes: Vec<String>,
    pub unchecked: Option<String>,
}

impl Findings {
    /// Takes another run's failures, at the hooks that have none yet. `when` says which run it was.
    pub fn add_failures(&mut self, mut other: Self, when: &str) {
        other.failures.retain(|hook, _| !self.failures.contains_key(hook));
        other.scores.retain(|hook, _| other.failures.contains_key(hook));
        for failure in other.failures.values_mut() {
            failure.detail = format!("only {when}; {}", failure.detail);
        }
        self.failures.append(&mut other.failures);
        self.scores.append(&mut other.scores);
    }

    pub fn wants_causes(&self) -> bool {
        self.failures.len() < MOST_DIAGNOSED
    }

    pub fn search_at(&self, node: &Node, graph: &Graph) -> Search {
        let alike = self.failures.iter().filter(|(id, _)| graph[**id].role() == node.role());
        let unexplained = alike.filter(|(_, failure)| failure.cause.is_none()).count();
        if unexplained < MOST_IN_VAIN { Search::Full } else { Search::Listed }
    }

    /// The failing hooks for which a cause was sought.
    pub fn diagnosed(&self) -> impl Iterator<Item = NodeId> {
        self.failures.keys().take(MOST_DIAGNOSED).copied()
    }
}

/// The hooks of a trace that hold NaN or infinity anywhere.
pub fn non_finite_hooks(graph: &Graph, trace: &Trace) -> Vec<NodeId> {
    let is_finite = |table: &Table| {
        (0..trace.sequence.len())
            .all(|token| table.row(token).iter().fold(true, |all, value| all & value.is_finite()))
    };
    let all = Vec::from_iter(recorded(graph, trace)).into_par_iter();
    all.filter(|(_, table)| !is_finite(table)).map(|(node, _)| node.id).collect()
}
