//! Where each node's matrices lie in the file.

use std::collections::HashMap;

use tokscope_engine::internal::FileTensor;
use tokscope_engine::{DType, Graph, Node, NodeId};

use crate::stream::owner_of;

/// A matrix's place in the file.
#[derive(Clone, Copy)]
pub struct Slot {
    pub tensor: usize,
    pub part: usize,
    pub dtype: DType,
}

/// The matrices that may be quantized, by node and expert.
pub struct Layout<'a> {
    graph: &'a Graph,
    slots: HashMap<(NodeId, usize), Slot>,
}

impl<'a> Layout<'a> {
    pub fn new(graph: &'a Graph, tensors: &[FileTensor]) -> Self {
        let mut slots = HashMap::new();
        for (tensor, it) in tensors.iter().enumerate().filter(|(_, it)| it.may_be_quantized) {
            for (part, owner) in it.parts.iter().map(|part| part.owner).enumerate() {
                slots.extend(owner.map(|owner| (owner, Slot { tensor, part, dtype: it.dtype })));
            }
        }
        Self { graph, slots }
    }

    pub fn slot(&self, node: &Node, expert: usize) -> Option<Slot> {
        self.slots.get(&(owner_of(self.graph, node), expert)).copied()
    }

    /// Its slot, if that has a quantized type, and not the one that the matrix has already.
    pub fn to_fit(&self, node: &Node, expert: usize) -> Option<Slot> {
        let is_new = |slot: &Slot| slot.dtype != node.weights[expert].dtype();
        self.slot(node, expert).filter(|slot| slot.dtype.scheme().is_some() && is_new(slot))
    }
}

pub fn weights_in(nodes: &[Node]) -> usize {
    nodes.iter().flat_map(|node| &node.weights).map(|it| it.rows() * it.columns()).sum()
}
