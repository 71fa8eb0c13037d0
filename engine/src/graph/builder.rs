//! Adds nodes to a graph, working out their widths, weights and state.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Attention, Function, Graph, Node, NodeId, Op, Rope, State, WeightShape, name_in};

/// Each method adds one node under the given role, and returns it for later ones to read.
///
/// The first node must be the token embedding, and the last the logits.
#[derive(Debug, Default)]
pub struct Builder {
    nodes: Vec<Node>,
    layer: Option<usize>,
    is_for_logits: bool,
    /// Layers share these, and their tables of angles.
    ropes: Vec<Arc<Rope>>,
}

#[allow(missing_docs)] // `Op` describes each.
impl Builder {
    /// The nodes that follow are named `layers.N.…`.
    pub fn begin_layer(&mut self, layer: usize) {
        self.layer = Some(layer);
    }

    /// The nodes that follow are in no layer, and run only on the tokens that get logits.
    pub fn begin_logits(&mut self) {
        self.layer = None;
        self.is_for_logits = true;
    }

    pub fn embedding(&mut self, role: &str, tokens: usize, width: usize, scale: f32) -> NodeId {
        let node = self.push(role, Op::Embedding { scale }, &[], width);
        node.with(WeightShape::Matrix { rows: tokens, columns: width })
    }

    pub fn position_embedding(&mut self, role: &str, positions: usize, width: usize) -> NodeId {
        let node = self.push(role, Op::PositionEmbedding, &[], width);
        node.with(WeightShape::Matrix { rows: positions, columns: width })
    }

    pub fn rms_norm(&mut self, role: &str, x: NodeId, epsilon: f32) -> NodeId {
        self.head_norm(role, x, self.width(x), epsilon)
    }

    /// An RMS norm of each head alone, with the same weights.
    pub fn head_norm(&mut self, role: &str, x: NodeId, head_dim: usize, epsilon: f32) -> NodeId {
        let node = self.push(role, Op::RmsNorm { epsilon }, &[x], self.width(x));
        node.with(WeightShape::Vector(head_dim))
    }

    pub fn layer_norm(&mut self, role: &str, x: NodeId, epsilon: f32) -> NodeId {
        let width = self.width(x);
        self.push(role, Op::LayerNorm { epsilon }, &[x], width).with(WeightShape::Vector(width))
    }

    /// Neighbouring matmuls of one input run as one job.
    pub fn matmul(&mut self, role: &str, x: NodeId, width: usize) -> NodeId {
        let shape = WeightShape::Matrix { rows: width, columns: self.width(x) };
        self.push(role, Op::Matmul { soft_cap: None }, &[x], width).with(shape)
    }

    /// The last matmul. Where a file has no matrix for it, it is tied to the token embedding.
    pub fn logits(&mut self, x: NodeId, tokens: usize, soft_cap: Option<f32>) -> NodeId {
        let shape = WeightShape::Matrix { rows: tokens, columns: self.width(x) };
        self.push("logits", Op::Matmul { soft_cap }, &[x], tokens).with(shape)
    }

    pub fn rope(&mut self, role: &str, x: NodeId, rope: &Rope, head_dim: usize) -> NodeId {
        let known = self.ropes.iter().position(|known| **known == *rope).unwrap_or_else(|| {
            self.ropes.push(rope.clone().into());
            self.ropes.len() - 1
        });
        let op = Op::Rope { rope: self.ropes[known].clone(), head_dim };
        self.push(role, op, &[x], self.width(x)).id
    }

    pub fn attention(&mut self, role: &str, qkv: [NodeId; 3], attention: Attention) -> NodeId {
        let Attention { heads, kv_heads, key_dim, value_dim, window, .. } = attention;
        let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim];
        assert_eq!(qkv.map(|id| self.width(id)), widths, "the widths of {role}'s inputs");
        let node = self.push(role, Op::Attention(attention), &qkv, heads * value_dim);
        node.state = Some(State::Kv { heads: kv_heads, key_dim, value_dim, window });
        node.id
    }

    pub fn activation(&mut self, role: &str, function: Function, x: NodeId) -> NodeId {
        self.push(role, Op::Activation(function), &[x], self.width(x)).id
    }

    pub fn gated(&mut self, role: &str, function: Function, gate: NodeId, up: NodeId) -> NodeId {
        self.elementwise(role, Op::GatedActivation(function), &[gate, up])
    }

    pub fn add(&mut self, role: &str, terms: &[NodeId]) -> NodeId {
        self.elementwise(role, Op::Add, terms)
    }

    /// It sees `size` tokens, each token itself included.
    pub fn conv(&mut self, role: &str, x: NodeId, size: usize) -> NodeId {
        let channels = self.width(x);
        let node = self.push(role, Op::Conv, &[x], channels);
        node.state = Some(State::Conv { channels, history: size.saturating_sub(1) });
        node.with(WeightShape::Matrix { rows: channels, columns: size })
    }

    pub fn scan(&mut self, role: &str, inputs: [NodeId; 5]) -> NodeId {
        let [channels, _, size, ..] = inputs.map(|id| self.width(id));
        let node = self.push(role, Op::Scan, &inputs, channels);
        node.state = Some(State::Recurrent { channels, size });
        node.with(WeightShape::Matrix { rows: channels, columns: size })
    }

    pub fn top_k(&mut self, role: &str, scores: NodeId, count: usize) -> NodeId {
        self.push(role, Op::TopK, &[scores], count).id
    }

    pub fn expert_weights(&mut self, role: &str, experts: NodeId, normalises: bool) -> NodeId {
        let inputs = [self.scores_of(experts), experts];
        self.push(role, Op::ExpertWeights { normalises }, &inputs, self.width(experts)).id
    }

    /// Each expert's matrix is `[rows, columns]`.
    pub fn expert_matmul(
        &mut self,
        role: &str,
        x: NodeId,
        experts: NodeId,
        [rows, columns]: [usize; 2],
    ) -> NodeId {
        let count = self.width(self.scores_of(experts));
        let node = self.push(role, Op::ExpertMatmul, &[x, experts], self.width(experts) * rows);
        node.with(WeightShape::Experts { count, rows, columns })
    }

    pub fn expert_sum(&mut self, role: &str, outputs: NodeId, weights: NodeId) -> NodeId {
        let width = self.width(outputs) / self.width(weights).max(1);
        self.push(role, Op::ExpertSum, &[outputs, weights], width).id
    }

    /// The graph, whose nodes have no weights yet.
    pub fn finish(self) -> Graph {
        let by_name: HashMap<_, _> =
            self.nodes.iter().map(|node| (node.name.clone(), node.id)).collect();
        assert_eq!(by_name.len(), self.nodes.len(), "two nodes have the same name");
        Graph { nodes: self.nodes, by_name }
    }

    fn width(&self, id: NodeId) -> usize {
        self.nodes[id.0].width
    }

    fn scores_of(&self, top_k: NodeId) -> NodeId {
        self.nodes[top_k.0].inputs[0]
    }

    fn elementwise(&mut self, role: &str, op: Op, inputs: &[NodeId]) -> NodeId {
        let width = self.width(inputs[0]);
        assert!(inputs.iter().all(|&id| self.width(id) == width), "the widths of {role}'s inputs");
        self.push(role, op, inputs, width).id
    }

    fn push(&mut self, role: &str, op: Op, inputs: &[NodeId], width: usize) -> &mut Node {
        let id = NodeId(self.nodes.len());
        let name = name_in(self.layer, role);
        self.nodes.push(Node {
            id,
            hook: name.parse().ok(),
            name,
            layer: self.layer,
            inputs: inputs.to_vec(),
            width,
            weights: Vec::new(),
            bias: None,
            is_tied: false,
            is_for_logits: self.is_for_logits,
            op,
            state: None,
            shape: None,
        });
        &mut self.nodes[id.0]
    }
}

impl Node {
    fn with(&mut self, shape: WeightShape) -> NodeId {
        self.shape = Some(shape);
        self.id
    }
}
