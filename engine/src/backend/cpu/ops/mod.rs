//! Turns each operation into a call of the kernels, with its weights prepared.

mod experts;
mod matrices;
mod rows;
mod sequences;

use std::sync::Arc;

use crate::backend::cache::KvCache;
use crate::backend::feed::Feed;
use crate::format::tensor::Tensor;
use crate::graph::{Function, Node, NodeId, Op, Rope};
use crate::kernels::Compute;
use crate::kernels::buffer::Buffer;
use crate::kernels::matmul::QuantizedInput;
use crate::kernels::moe::Routes;
use crate::kernels::rope::Rotations;
use crate::kernels::rowwise::Rowwise;
use crate::kernels::streams;

/// Reads the inputs and fills the outputs, which have a row for each token.
pub(super) type Kernel = Box<dyn Fn(&mut Pass<'_, '_>, &[&[f32]], &mut [Buffer]) + Send + Sync>;

/// What every kernel of one pass has at hand.
pub(super) struct Pass<'a, 'feed> {
    pub compute: Compute<'a>,
    /// Their caches have grown for the tokens already.
    pub feeds: &'a mut [Feed<'feed>],
    pub scratch: &'a mut Scratch,
}

/// What kernels share within a pass, and reuse from pass to pass.
#[derive(Default)]
pub(super) struct Scratch {
    quantized: QuantizedInput,
    routes: Routes,
    /// The choice of experts that `routes` is for.
    routed_by: Option<NodeId>,
    /// One for each of [`Slots::ropes`].
    rotations: Vec<Rotations>,
}

impl Scratch {
    pub fn begin_pass(&mut self, ropes: &[Angles], feeds: &[Feed<'_>]) {
        self.routed_by = None;
        self.rotations.resize_with(ropes.len().max(self.rotations.len()), Rotations::default);
        for (angles, rotations) in ropes.iter().zip(&mut self.rotations) {
            let rows =
                feeds.iter().flat_map(|feed| feed.slots().map(|slot| angles.of(feed.cache, slot)));
            rotations.prepare(&angles.rope, rows);
        }
    }
}

/// What a table of angles is made from.
#[derive(Clone, PartialEq)]
pub(crate) struct Angles {
    pub rope: Arc<Rope>,
    /// As in [`Placement`](crate::graph::Placement).
    pub group: Option<usize>,
}

impl Angles {
    /// The position that turns the token in this slot, and whether its sequence is a long one.
    pub fn of(&self, cache: &KvCache, slot: usize) -> (u32, bool) {
        let in_group = self.group.map(|size| (slot - slot % size) as u32);
        (in_group.unwrap_or(cache.positions[slot]), cache.is_long)
    }
}

/// Numbers the tables and the parts of a cache that nodes use, in the order of the graph.
#[derive(Clone, Default)]
pub(super) struct Slots {
    pub ropes: Vec<Angles>,
    /// For each layer of the pages, the nodes whose outputs it holds.
    kv_layers: Vec<Vec<NodeId>>,
    states: usize,
}

impl Slots {
    fn state(&mut self) -> usize {
        self.states += 1;
        self.states - 1
    }
}

/// The index of `item`, and whether it had to be added.
fn find_or_add<T: PartialEq>(all: &mut Vec<T>, item: T) -> (usize, bool) {
    match all.iter().position(|known| *known == item) {
        Some(index) => (index, false),
        None => {
            all.push(item);
            (all.len() - 1, true)
        }
    }
}

/// Whether its kernel overwrites its first input.
pub(super) fn works_in_place(op: &Op) -> bool {
    matches!(op, Op::Rope { .. } | Op::Add | Op::Scale(_))
}

/// Runs a job outside a plan, into new buffers.
pub(super) fn run_apart(
    kernel: &Kernel,
    job: &[Node],
    pass: &mut Pass<'_, '_>,
    mut inputs: Vec<&[f32]>,
) -> Vec<Buffer> {
    let rows: usize = pass.feeds.iter().map(|feed| feed.tokens.len()).sum();
    let mut outputs: Vec<_> = job.iter().map(|_| Buffer::default()).collect();
    for (out, node) in outputs.iter_mut().zip(job) {
        out.sized(rows * node.width);
    }
    if works_in_place(&job[0].op) {
        outputs[0].copy_from_slice(inputs.remove(0));
    }
    kernel(pass, &inputs, &mut outputs);
    outputs
}

/// Only matmuls have several nodes in a job.
pub(super) fn compile(job: &[Node], slots: &mut Slots) -> Kernel {
    let node = &job[0];
    match &node.op {
        &Op::Embedding { scale } => rows::embedding(node.weights[0].clone(), scale),
        Op::PositionEmbedding => rows::position_embedding(node.weights[0].clone()),
        &Op::RmsNorm { epsilon, span } => {
            let weight = node.weights.first().map_or_else(|| vec![1.0; span], Tensor::to_vec);
            rowwise(weight.len(), move |isa, [x], out| {
                for ((x, weight), out) in
                    x.chunks(span).zip(weight.chunks(span)).zip(out.chunks_mut(span))
                {
                    isa.rms_norm(x, weight, epsilon, out);
                }
            })
        }
        &Op::LayerNorm { epsilon } => {
            let weight = node.weights[0].to_vec();
            let bias = bias_of(node).unwrap_or_else(|| vec![0.0; node.width]);
            rowwise(node.width, move |isa, [x], out| {
                isa.layer_norm(x, &weight, &bias, epsilon, out)
            })
        }
        Op::Matmul { .. } => match job {
            [a, b, c, d, e, f] => matrices::matmuls([a, b, c, d, e, f]),
            [a, b, c, d, e] => matrices::matmuls([a, b, c, d, e]),
            [a, b, c, d] => matrices::matmuls([a, b, c, d]),
            [a, b, c] => matrices::matmuls([a, b, c]),
            [a, b] => matrices::matmuls([a, b]),
            _ => matrices::matmuls([node]),
        },
        Op::HeadMatmul => matrices::head_matmul(node),
        &Op::Rope { ref rope, head_dim, placement } => {
            let angles = Angles { rope: rope.clone(), group: placement.group };
            let (table, _) = find_or_add(&mut slots.ropes, angles);
            rows::rotation(table, node.width, head_dim, placement)
        }
        Op::Attention(settings) => sequences::attention(node, settings, slots),
        &Op::Activation(function) => {
            rowwise(node.width, move |isa, [x], out| isa.activation(function, x, out))
        }
        &Op::GatedActivation(function) => {
            rowwise(node.width, move |isa, [gate, up], out| match function {
                Function::Silu => isa.swiglu(gate, up, out),
                Function::GeluTanh => isa.geglu(gate, up, out),
                _ => {
                    isa.activation(function, gate, out);
                    isa.multiply(out, up);
                }
            })
        }
        &Op::ClampedSwiglu { limit } => rowwise(node.width, move |isa, [gate, up], out| {
            let gate: Vec<_> = gate.iter().map(|it| it.clamp(f32::NEG_INFINITY, limit)).collect();
            let up: Vec<_> = up.iter().map(|it| it.clamp(-limit, limit)).collect();
            isa.swiglu(&gate, &up, out);
        }),
        Op::Add => rows::sum(node.width),
        &Op::Scale(factor) => rows::scale(node, factor),
        Op::Gather(stretches) => rows::gather(node.width, stretches.clone()),
        &Op::Conv(function) => sequences::convolution(node, function, slots.state()),
        Op::Scan => sequences::scan(node, slots.state()),
        &Op::LinearAttention(sizes, rule) => {
            sequences::linear_attention(node, sizes, rule, slots.state())
        }
        &Op::TopK(routing) => experts::top_k(node, routing),
        Op::ExpertLookup => experts::lookup(node),
        &Op::ExpertWeights { routing, normalises } => experts::weights(node, routing, normalises),
        Op::ExpertMatmul => match job {
            [a, b] => matrices::expert_matmuls([a, b]),
            _ => matrices::expert_matmuls([node]),
        },
        &Op::StreamWeights(sinkhorn) => {
            let [base, scales] = ["base", "scale"].map(|name| parameter(node, name));
            rowwise(node.width, move |_, [x], out| {
                streams::weights(sinkhorn, x, &base, &scales, out)
            })
        }
        Op::ExpertSum | Op::ReadStreams => rowwise(node.width, streams::weighted_sum),
        Op::WriteStreams => rowwise(node.width, streams::write),
        &Op::Compress(compression) => sequences::compress(node, compression, slots.state()),
        &Op::SelectEntries(indexer) => sequences::select_entries(node, indexer, slots),
        &Op::SparseAttention(settings) => sequences::sparse_attention(node, settings, slots),
    }
}

/// Empty if the node lacks it.
fn parameter(node: &Node, name: &str) -> Vec<f32> {
    node.parameter(name).unwrap_or_default()
}

fn bias_of(node: &Node) -> Option<Vec<f32>> {
    node.bias.as_ref().map(Tensor::to_vec)
}

fn array<'a, const N: usize>(inputs: &[&'a [f32]]) -> [&'a [f32]; N] {
    inputs.try_into().expect("the builder gave it these inputs")
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

/// An operation on each stretch of `len` outputs alone, which reads as large a share of each input.
fn rowwise<const N: usize>(
    len: usize,
    run: impl Fn(&dyn Rowwise, [&[f32]; N], &mut [f32]) + Send + Sync + 'static,
) -> Kernel {
    Box::new(move |pass, inputs, out| {
        let isa = pass.compute.isa.rowwise();
        let count = out[0].len() / len;
        let inputs = array::<N>(inputs).map(|all| (all, all.len() / count));
        pass.compute.for_rows(&mut out[0], len, |row, out| {
            run(isa, inputs.map(|(all, len)| &all[row * len..][..len]), out);
        });
    })
}
