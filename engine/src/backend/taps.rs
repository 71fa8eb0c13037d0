//! The hooks that a caller listens to, and what it is shown there.

use std::sync::Arc;

use tokscope_base::{Error, Result};

use crate::graph::{Graph, Node, NodeId};

/// What a hook's callback returns. An error ends the step as [`Error::Hook`].
pub type TapResult = std::result::Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// The output of one operation in one step.
#[derive(Debug)]
pub struct Tap<'a> {
    pub(crate) node: &'a Node,
    pub(crate) rows: &'a [Row],
    pub(crate) values: &'a mut [f32],
}

/// The token that a row of a [`Tap`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The place of its feed among those of the step. In a session, that may change from step to step.
    pub feed: usize,
    /// Its place in its sequence. A token that is computed again comes with the same index.
    pub index: usize,
    /// Its id.
    pub token: u32,
    /// Its position, which is `index` unless the feed gave another.
    pub position: u32,
}

impl<'a> Tap<'a> {
    /// The hook's name, such as `layers.3.attn`.
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// The operation.
    pub fn node(&self) -> &'a Node {
        self.node
    }

    /// Whose each row is. At the final norm and the logits, only the tokens that get logits have one.
    pub fn rows(&self) -> &'a [Row] {
        self.rows
    }

    /// The rows, one after another, each [`Node::width`] long.
    pub fn values(&self) -> &[f32] {
        self.values
    }

    /// The same, to be overwritten. The rest of the pass uses what is left here.
    pub fn values_mut(&mut self) -> &mut [f32] {
        self.values
    }

    /// Each token with its row, to be overwritten.
    pub fn rows_mut(&mut self) -> impl Iterator<Item = (Row, &mut [f32])> {
        self.rows.iter().copied().zip(self.values.chunks_exact_mut(self.node.width))
    }

    /// Calls `hook`, and names this hook in its error.
    pub(crate) fn show_to(self, hook: &mut dyn FnMut(Tap<'_>) -> TapResult) -> Result<()> {
        let node = self.node;
        hook(self).map_err(|cause| Error::Hook { name: node.name.clone(), cause })
    }
}

/// For each node of a graph, whether someone listens to it.
#[derive(Clone, PartialEq)]
pub(crate) struct Taps(Arc<[Wanted]>);

/// The rows that a listener wants of a node.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// It does not listen there.
    None,
    /// Those that later nodes read, as when ranks add up their terms.
    Computed,
    /// Every token's.
    All,
}

impl Taps {
    pub fn of(graph: &Graph, is_tapped: impl Fn(&Node) -> bool) -> Self {
        Self::wanting(graph, |node| if is_tapped(node) { Wanted::All } else { Wanted::None })
    }

    pub fn wanting(graph: &Graph, wanted: impl Fn(&Node) -> Wanted) -> Self {
        Self(graph.nodes().iter().map(wanted).collect())
    }

    /// See [`Graph::matching`].
    pub fn matching(graph: &Graph, patterns: &[&str]) -> Result<Self> {
        let chosen = graph.matching(patterns)?;
        Ok(Self::of(graph, |node| chosen.binary_search_by_key(&node.id, |it| it.id).is_ok()))
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.0[node.index()] != Wanted::None
    }

    pub fn wants_all_rows(&self, node: NodeId) -> bool {
        self.0[node.index()] == Wanted::All
    }
}
