//! Adds nodes to a graph, working out their widths, weights and state.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::{
    Attention, Compression, Factor, Function, Graph, Indexer, Matrices, Node, NodeId, Op,
    Placement, Rope, Routing, Rule, Sinkhorn, SparseAttention, State, Stretch, WeightShape,
    name_in,
};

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
        let node = self.push(role, Op::RmsNorm { epsilon, span: head_dim }, &[x], self.width(x));
        node.with(WeightShape::Vector(head_dim))
    }

    /// An RMS norm of each `span` channels alone, with a weight for every channel.
    pub fn group_norm(&mut self, role: &str, x: NodeId, span: usize, epsilon: f32) -> NodeId {
        let width = self.width(x);
        self.push(role, Op::RmsNorm { epsilon, span }, &[x], width).with(WeightShape::Vector(width))
    }

    /// The same without weights.
    pub fn bare_norm(&mut self, role: &str, x: NodeId, span: usize, epsilon: f32) -> NodeId {
        self.push(role, Op::RmsNorm { epsilon, span }, &[x], self.width(x)).id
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

    /// Each head's output is `rows` wide.
    pub fn head_matmul(&mut self, role: &str, x: NodeId, heads: usize, rows: usize) -> NodeId {
        let shape = WeightShape::Experts { count: heads, rows, columns: self.width(x) / heads };
        self.push(role, Op::HeadMatmul, &[x], heads * rows).with(shape)
    }

    /// The last matmul. Where a file has no matrix for it, it is tied to the token embedding.
    pub fn logits(&mut self, x: NodeId, tokens: usize, soft_cap: Option<f32>) -> NodeId {
        let shape = WeightShape::Matrix { rows: tokens, columns: self.width(x) };
        self.push("logits", Op::Matmul { soft_cap }, &[x], tokens).with(shape)
    }

    pub fn rope(&mut self, role: &str, x: NodeId, rope: &Rope, head_dim: usize) -> NodeId {
        self.placed_rope(role, x, rope, head_dim, Placement::default())
    }

    pub fn placed_rope(
        &mut self,
        role: &str,
        x: NodeId,
        rope: &Rope,
        head_dim: usize,
        placement: Placement,
    ) -> NodeId {
        let known = self.ropes.iter().position(|known| **known == *rope).unwrap_or_else(|| {
            self.ropes.push(rope.clone().into());
            self.ropes.len() - 1
        });
        let op = Op::Rope { rope: self.ropes[known].clone(), head_dim, placement };
        self.push(role, op, &[x], self.width(x)).id
    }

    pub fn attention(&mut self, role: &str, qkv: [NodeId; 3], attention: Attention) -> NodeId {
        let Attention { heads, kv_heads, key_dim, value_dim, window, .. } = attention;
        let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim];
        assert_eq!(qkv.map(|id| self.width(id)), widths, "the widths of {role}'s inputs");
        let node = self.push(role, Op::Attention(attention), &qkv, heads * value_dim);
        let key_dim = attention.own_key_dim();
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

    pub fn clamped_swiglu(&mut self, role: &str, limit: f32, gate: NodeId, up: NodeId) -> NodeId {
        self.elementwise(role, Op::ClampedSwiglu { limit }, &[gate, up])
    }

    pub fn scale(&mut self, role: &str, x: NodeId, factor: Factor) -> NodeId {
        let node = self.push(role, Op::Scale(factor), &[x], self.width(x));
        if factor == Factor::Learned { node.with(WeightShape::Vector(1)) } else { node.id }
    }

    pub fn gather(
        &mut self,
        role: &str,
        inputs: &[NodeId],
        stretches: impl Iterator<Item = Stretch>,
    ) -> NodeId {
        let stretches: Arc<[_]> = stretches.collect();
        let width = stretches.iter().map(|stretch| stretch.len).sum();
        self.push(role, Op::Gather(stretches), inputs, width).id
    }

    /// The same channels of each head.
    pub fn part_of_heads(
        &mut self,
        role: &str,
        x: NodeId,
        heads: usize,
        part: Range<usize>,
    ) -> NodeId {
        let size = self.width(x) / heads;
        let stretch = |head| Stretch { input: 0, start: head * size + part.start, len: part.len() };
        self.gather(role, &[x], (0..heads).map(stretch))
    }

    /// Each head of the result is that head of every part in turn.
    pub fn join_heads(&mut self, role: &str, parts: &[NodeId], heads: usize) -> NodeId {
        let sizes: Vec<_> = parts.iter().map(|&part| self.width(part) / heads).collect();
        let stretches = (0..heads).flat_map(|head| {
            sizes.iter().enumerate().map(move |(input, &len)| Stretch {
                input,
                start: head * len,
                len,
            })
        });
        self.gather(role, parts, stretches)
    }

    /// It sees `size` tokens, each token itself included.
    pub fn conv(&mut self, role: &str, x: NodeId, size: usize, function: Function) -> NodeId {
        let channels = self.width(x);
        let node = self.push(role, Op::Conv(function), &[x], channels);
        node.state = Some(State::Conv { channels, history: size.saturating_sub(1) });
        node.with(WeightShape::Matrix { rows: channels, columns: size })
    }

    pub fn scan(&mut self, role: &str, inputs: [NodeId; 5]) -> NodeId {
        let [channels, _, size, ..] = inputs.map(|id| self.width(id));
        let node = self.push(role, Op::Scan, &inputs, channels);
        node.state = Some(State::Recurrent { channels, size });
        node.with(WeightShape::Matrix { rows: channels, columns: size })
    }

    pub fn linear_attention(
        &mut self,
        role: &str,
        inputs: &[NodeId],
        sizes: Matrices,
        rule: Rule,
    ) -> NodeId {
        let Matrices { heads, key_dim, value_dim, rank, .. } = sizes;
        let node = self.push(role, Op::LinearAttention(sizes, rule), inputs, heads * value_dim);
        node.state = Some(State::Matrices(sizes));
        match rule {
            Rule::GatedDelta => node.needs(&["dt_bias", "a"], &[heads]),
            Rule::Mamba2 { .. } => node.needs(&["dt_bias", "a", "d"], &[heads]),
            Rule::Mamba3(settings) => {
                if settings.is_mimo {
                    node.needs(&["mimo_x", "mimo_z", "mimo_o"], &[heads, rank, value_dim]);
                }
                if settings.norm_epsilon.is_some() {
                    node.needs(&["norm"], &[heads * value_dim]);
                }
                node.needs(&["b_bias", "c_bias"], &[heads, rank, key_dim]);
                node.needs(&["dt_bias", "d"], &[heads])
            }
        }
    }

    pub fn top_k(&mut self, role: &str, scores: NodeId, used: usize, routing: Routing) -> NodeId {
        let count = self.width(scores);
        let node = self.push(role, Op::TopK(routing), &[scores], used);
        if routing.has_bias { node.needs(&["bias"], &[count]) } else { node.id }
    }

    pub fn expert_lookup(&mut self, role: &str, tokens: usize, used: usize) -> NodeId {
        self.push(role, Op::ExpertLookup, &[], used).needs(&["table"], &[tokens, used])
    }

    pub fn expert_weights(
        &mut self,
        role: &str,
        [scores, experts]: [NodeId; 2],
        routing: Routing,
        normalises: bool,
    ) -> NodeId {
        let op = Op::ExpertWeights { routing, normalises };
        self.push(role, op, &[scores, experts], self.width(experts)).id
    }

    /// Gives the weights a learned scale for each expert.
    pub fn scale_by_expert(&mut self, weights: NodeId) {
        let count = self.width(self.nodes[weights.0].inputs[0]);
        self.nodes[weights.0].needs(&["scale"], &[count]);
    }

    /// There are `count` experts, and each one's matrix is `[rows, columns]`.
    pub fn expert_matmul(
        &mut self,
        role: &str,
        x: NodeId,
        experts: NodeId,
        [count, rows, columns]: [usize; 3],
    ) -> NodeId {
        let node = self.push(role, Op::ExpertMatmul, &[x, experts], self.width(experts) * rows);
        node.with(WeightShape::Experts { count, rows, columns })
    }

    pub fn expert_sum(&mut self, role: &str, outputs: NodeId, weights: NodeId) -> NodeId {
        let width = self.width(outputs) / self.width(weights).max(1);
        self.push(role, Op::ExpertSum, &[outputs, weights], width).id
    }

    pub fn stream_weights(&mut self, role: &str, x: NodeId, sinkhorn: Sinkhorn) -> NodeId {
        let width = self.width(x);
        let node = self.push(role, Op::StreamWeights(sinkhorn), &[x], width);
        node.needs(&["base"], &[width]);
        node.needs(&["scale"], &[if width == sinkhorn.streams { 1 } else { 3 }])
    }

    pub fn read_streams(
        &mut self,
        role: &str,
        streams: NodeId,
        weights: NodeId,
        width: usize,
    ) -> NodeId {
        self.push(role, Op::ReadStreams, &[streams, weights], width).id
    }

    /// The inputs are the streams, the weights and the block's output.
    pub fn write_streams(&mut self, role: &str, inputs: [NodeId; 3]) -> NodeId {
        self.push(role, Op::WriteStreams, &inputs, self.width(inputs[0])).id
    }

    pub fn compress(
        &mut self,
        role: &str,
        rows: NodeId,
        gates: NodeId,
        compression: Compression,
    ) -> NodeId {
        let (width, groups) = (self.width(rows), 1 + usize::from(compression.overlaps));
        let node = self.push(role, Op::Compress(compression), &[rows, gates], width / groups);
        let history = groups * compression.rate - 1;
        node.state = Some(State::Conv { channels: 2 * width, history });
        node.needs(&["bias"], &[compression.rate, width])
    }

    pub fn select_entries(
        &mut self,
        role: &str,
        inputs: [NodeId; 3],
        indexer: Indexer,
        count: usize,
    ) -> NodeId {
        let node = self.push(role, Op::SelectEntries(indexer), &inputs, count);
        node.state = Some(State::Entries { channels: indexer.dim, rate: indexer.rate, history: 0 });
        node.id
    }

    /// The inputs are the queries, the rows, any entries, and any selection of those.
    pub fn sparse_attention(
        &mut self,
        role: &str,
        inputs: &[NodeId],
        attention: SparseAttention,
    ) -> NodeId {
        let SparseAttention { heads, dim: channels, window, rate, .. } = attention;
        let node = self.push(role, Op::SparseAttention(attention), inputs, heads * channels);
        let history = window - 1;
        node.state = Some(match rate {
            Some(rate) => State::Entries { channels, rate, history },
            None => State::Conv { channels, history },
        });
        node.needs(&["sink"], &[heads])
    }

    /// A node of another graph, with its name and weights, for the caller to narrow.
    pub fn copy(&mut self, node: &Node, inputs: Vec<NodeId>) -> &mut Node {
        (self.layer, self.is_for_logits) = (node.layer, node.is_for_logits);
        let id = NodeId(self.nodes.len());
        self.nodes.push(Node { id, inputs, shape: None, ..node.clone() });
        &mut self.nodes[id.0]
    }

    /// A gather of nothing, whose rows a tap has to fill.
    pub fn input(&mut self, role: &str, width: usize) -> NodeId {
        self.push(role, Op::Gather(Arc::new([])), &[], width).id
    }

    /// The graph. Only copied nodes have their weights.
    pub fn finish(self) -> Graph {
        let by_name: HashMap<_, _> =
            self.nodes.iter().map(|node| (node.name.clone(), node.id)).collect();
        assert_eq!(by_name.len(), self.nodes.len(), "two nodes have the same name");
        Graph { nodes: self.nodes, by_name }
    }

    /// Values in a row of a node's output.
    pub fn width(&self, id: NodeId) -> usize {
        self.nodes[id.0].width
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
            lora: None,
            parameters: Vec::new(),
            parameter_shapes: Vec::new(),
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

    fn needs(&mut self, parameters: &[&'static str], dims: &[usize]) -> NodeId {
        self.parameter_shapes.extend(parameters.iter().map(|&name| (name, dims.to_vec())));
        self.id
    }
}
