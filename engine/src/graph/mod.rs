//! A model as data: its operations in the order in which they run.
//!
//! A family builds the graph once. A back end compiles it, and the verifier walks it.
#![forbid(unsafe_code)]

mod builder;
mod heads;
mod op;
mod rope;
mod settings;

use std::collections::HashMap;

use globset::{Glob, GlobSet};
use itertools::Itertools;
use tokscope_base::{Error, Hook, Result};

use crate::format::tensor::Tensor;
pub use builder::Builder;
pub use heads::{Operand, head_size, operand_of};
pub use op::{Op, State};
pub(crate) use rope::USUAL_BETAS;
pub use rope::{Rope, RopeScaling};
pub use settings::{
    Attention, Compression, Factor, Function, Indexer, Mamba3, Matrices, Placement, Routing, Rule,
    Scoring, Sinkhorn, SparseAttention, Stretch,
};

/// A node's place in its [`Graph`]. Nodes run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(usize);

impl NodeId {
    /// The index in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// One operation of a model. Its output, a row for each token, is the hook of the same name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// Its place in the graph.
    pub id: NodeId,
    /// Such as `embed` or `layers.3.q_rope`.
    pub name: String,
    /// The layer, for a node inside one.
    pub layer: Option<usize>,
    /// The name as a [`Hook`], if it is among those that [`Point`](crate::Point) lists.
    pub hook: Option<Hook>,
    /// The nodes whose outputs it reads. They all come before it.
    pub inputs: Vec<NodeId>,
    /// Values in one row of its output.
    pub width: usize,
    /// None, one, or one for each expert or head. For a scan they are Mamba's A.
    #[doc(hidden)]
    pub weights: Vec<Tensor>,
    /// For a scan it is Mamba's D.
    #[doc(hidden)]
    pub bias: Option<Tensor>,
    /// What an adapter adds to a matmul.
    #[doc(hidden)]
    pub lora: Option<Lora>,
    /// Further small tensors, each flat, in the order of `parameter_shapes`.
    pub(crate) parameters: Vec<Tensor>,
    pub(crate) parameter_shapes: Vec<(&'static str, Vec<usize>)>,
    /// Whether its weights are those of the token embedding.
    pub is_tied: bool,
    /// Whether a tap on it sees only the tokens that get logits.
    pub is_for_logits: bool,
    #[doc(hidden)]
    pub op: Op,
    #[doc(hidden)]
    pub state: Option<State>,
    pub(crate) shape: Option<WeightShape>,
}

/// `scale × b × a` is added to a matmul's weights. Both are f32.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Lora {
    pub a: Tensor,
    pub b: Tensor,
    pub scale: f32,
}

/// The weights that a node needs from a file.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WeightShape {
    Vector(usize),
    Matrix { rows: usize, columns: usize },
    Experts { count: usize, rows: usize, columns: usize },
}

impl WeightShape {
    /// How many tensors there are.
    pub fn count(self) -> usize {
        match self {
            Self::Vector(_) | Self::Matrix { .. } => 1,
            Self::Experts { count, .. } => count,
        }
    }

    /// The dimensions of each.
    pub fn dims(self) -> Vec<usize> {
        match self {
            Self::Vector(len) => vec![len],
            Self::Matrix { rows, columns } | Self::Experts { rows, columns, .. } => {
                vec![rows, columns]
            }
        }
    }
}

impl Node {
    /// The name without its layer, such as `q_rope`.
    pub fn role(&self) -> &str {
        let parts = if self.layer.is_some() { 3 } else { 1 };
        self.name.splitn(parts, '.').last().unwrap_or_default()
    }

    /// The kind of operation, such as `matmul` or `rms_norm`.
    pub fn kind(&self) -> &'static str {
        self.op.name()
    }

    /// Its weights, one for each expert where there are experts, and then any bias and parameters.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.weights.iter().chain(&self.bias).chain(&self.parameters)
    }

    /// The values of one of the parameters that its [`Op`] names, if it has that one.
    #[doc(hidden)]
    pub fn parameter(&self, name: &str) -> Option<Vec<f32>> {
        let index = self.parameter_shapes.iter().position(|(known, _)| *known == name)?;
        Some(self.parameters[index].to_vec())
    }

    /// Whether it reads paged keys and values.
    #[cfg(feature = "gpu")]
    pub(crate) fn has_pages(&self) -> bool {
        matches!(self.state, Some(State::Kv { .. }))
    }

    /// The tokens that it sees of those, unless it sees all.
    pub(crate) fn window(&self) -> Option<usize> {
        if let Some(State::Kv { window, .. }) = self.state { window } else { None }
    }

    /// [`tensors`](Self::tensors), without weights that are the embedding's.
    pub(crate) fn own_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.weights.iter().filter(|_| !self.is_tied).chain(&self.bias).chain(&self.parameters)
    }
}

impl std::fmt::Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.name)
    }
}

/// The operations of a model, in the order in which they run.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
/// let model = tokscope_engine::Model::open(path)?;
/// let graph = model.graph();
/// let attention = graph.node("layers.0.attn").unwrap();
/// let inputs: Vec<_> = graph.inputs(attention).map(|input| input.role()).collect();
/// assert_eq!(inputs, ["q_rope", "k_rope", "v"]);
/// assert_eq!(graph.matching(&["layers.*.attn"])?.len(), model.config().layers);
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    by_name: HashMap<String, NodeId>,
}

impl Graph {
    /// Every node.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node of this name.
    pub fn node(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name).map(|&id| &self[id])
    }

    /// The nodes that `node` reads.
    pub fn inputs<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        node.inputs.iter().map(|&id| &self[id])
    }

    /// The node that looks tokens up.
    pub fn token_embedding(&self) -> &Node {
        &self.nodes[0]
    }

    /// The node whose output a step returns.
    pub fn logits(&self) -> &Node {
        &self.nodes[self.nodes.len() - 1]
    }

    /// The place from which only the rows of tokens that get logits are ever read. It follows the
    /// last node that remembers a token.
    #[doc(hidden)]
    pub fn first_for_logits_only(&self) -> usize {
        let before = &self.nodes[..self.first_declared_for_logits()];
        keepers(before).last().map_or(before.len(), |node| node.id.0 + 1)
    }

    /// The place of the first node at which a tap sees only those rows.
    pub(crate) fn first_declared_for_logits(&self) -> usize {
        self.nodes.partition_point(|node| !node.is_for_logits)
    }

    /// The attention that stores the keys and values which this one reads.
    #[cfg(feature = "gpu")]
    pub(crate) fn keeper_of<'a>(&'a self, attention: &'a Node) -> &'a Node {
        let mut later = self.nodes[attention.inputs[1].0..].iter();
        later
            .find(|it| it.has_pages() && it.inputs[1..] == attention.inputs[1..])
            .unwrap_or(attention)
    }

    /// The nodes whose names fit any of these names or globs, such as `layers.{0,1}.*`, in the
    /// order in which they run. A pattern that fits none is an error.
    pub fn matching(&self, patterns: &[impl AsRef<str>]) -> Result<Vec<&Node>> {
        let mut is_chosen = vec![false; self.nodes.len()];
        for pattern in patterns {
            self.fitting(pattern.as_ref())?.into_iter().for_each(|id| is_chosen[id.0] = true);
        }
        Ok(self.nodes.iter().filter(|node| is_chosen[node.id.0]).collect())
    }

    fn fitting(&self, pattern: &str) -> Result<Vec<NodeId>> {
        if let Some(node) = self.node(pattern) {
            return Ok(vec![node.id]);
        }
        let invalid = |cause: globset::Error| Error::Argument(cause.to_string());
        let glob = GlobSet::new([Glob::new(pattern).map_err(invalid)?]).map_err(invalid)?;
        let fitting = self.nodes.iter().filter(|node| glob.is_match(&node.name));
        let found: Vec<_> = fitting.map(|node| node.id).collect();
        if found.is_empty() {
            return Err(Error::Argument(format!(
                "{pattern:.200?} matches no hook; this model has {}",
                self.describe_names()
            )));
        }
        Ok(found)
    }

    /// Each role once, after the layers that have it.
    fn describe_names(&self) -> String {
        let outside = self.nodes.iter().filter(|node| node.layer.is_none()).map(Node::role);
        let inside = || self.nodes.iter().filter_map(|node| Some((node.role(), node.layer?)));
        let last = inside().next_back().map_or(0, |(_, layer)| layer);
        let layers_of = inside().into_group_map();
        let roles: Vec<_> = inside().map(|(role, _)| role).unique().collect();
        let groups = roles.iter().map(|role| &layers_of[role]).unique().map(|layers| {
            let mut alike = roles.iter().filter(|role| layers_of[*role] == *layers);
            let place = match layers.len() > last {
                true => format!("layers.0 to layers.{last}"),
                false => format!("layers.{{{}}}", layers.iter().join(",")),
            };
            format!("in {place}: {}", alike.join(", "))
        });
        std::iter::once(outside.format(", ").to_string()).chain(groups).join("; ")
    }
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

/// The full name of the node that has this role in this layer.
pub(crate) fn name_in(layer: Option<usize>, role: &str) -> String {
    layer.map_or_else(|| role.to_owned(), |layer| format!("layers.{layer}.{role}"))
}

/// The nodes that have a state of their own, in order.
pub(crate) fn keepers(nodes: &[Node]) -> impl Iterator<Item = &Node> {
    let shared = |node: &&Node| match node.state {
        Some(State::Kv { .. }) => node.inputs[1..].to_vec(),
        _ => vec![node.id],
    };
    nodes.iter().filter(|node| node.state.is_some()).unique_by(shared)
}
