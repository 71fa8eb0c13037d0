//! Turns each operation into a call of the kernels, with its weights prepared.

use std::sync::Arc;

use crate::backend::feed::Feed;
use crate::format::tensor::Tensor;
use crate::graph::{Attention, Function, Node, NodeId, Op, Rope};
use crate::kernels::Compute;
use crate::kernels::attention::{self, Heads, Sequence};
use crate::kernels::buffer::Buffer;
use crate::kernels::matmul::{self, Batch, QuantizedInput};
use crate::kernels::moe::{self, Routes};
use crate::kernels::recurrence::{Convolution, Decay, Memory, Selection};
use crate::kernels::rope::Rotations;
use crate::kernels::rowwise::Rowwise;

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
    pub fn begin_pass(&mut self, ropes: &[Arc<Rope>], feeds: &[Feed<'_>]) {
        self.routed_by = None;
        self.rotations.resize_with(ropes.len(), Rotations::default);
        let rows = feeds.iter().flat_map(|feed| {
            feed.cache.positions[feed.slots()]
                .iter()
                .map(|&position| (position, feed.cache.is_long))
        });
        for (rope, rotations) in ropes.iter().zip(&mut self.rotations) {
            rotations.prepare(rope, rows.clone());
        }
    }
}

/// Numbers the tables and the parts of a cache that nodes use, in the order of the graph.
#[derive(Clone, Default)]
pub(super) struct Slots {
    pub ropes: Vec<Arc<Rope>>,
    kv_layers: usize,
    states: usize,
}

impl Slots {
    fn rope(&mut self, rope: &Arc<Rope>) -> usize {
        self.ropes.iter().position(|known| Arc::ptr_eq(known, rope)).unwrap_or_else(|| {
            self.ropes.push(rope.clone());
            self.ropes.len() - 1
        })
    }
}

fn next(counter: &mut usize) -> usize {
    std::mem::replace(counter, *counter + 1)
}

/// Whether its kernel overwrites its first input.
pub(super) fn works_in_place(op: &Op) -> bool {
    matches!(op, Op::Rope { .. } | Op::Add)
}

/// Only matmuls have several nodes in a job.
pub(super) fn compile(job: &[Node], slots: &mut Slots) -> Kernel {
    let node = &job[0];
    match &node.op {
        &Op::Embedding { scale } => embedding(node.weights[0].clone(), scale),
        Op::PositionEmbedding => position_embedding(node.weights[0].clone()),
        &Op::RmsNorm { epsilon } => {
            let weight = node.weights[0].to_vec();
            rowwise(weight.len(), move |isa, [x], out| isa.rms_norm(x, &weight, epsilon, out))
        }
        &Op::LayerNorm { epsilon } => {
            let weight = node.weights[0].to_vec();
            let bias = bias_of(node).unwrap_or_else(|| vec![0.0; node.width]);
            rowwise(node.width, move |isa, [x], out| {
                isa.layer_norm(x, &weight, &bias, epsilon, out)
            })
        }
        Op::Matmul { .. } => match job {
            [a, b, c] => matmuls([a, b, c]),
            [a, b] => matmuls([a, b]),
            _ => matmuls([node]),
        },
        Op::Rope { rope, head_dim } => rotation(slots.rope(rope), node.width, *head_dim),
        Op::Attention(settings) => attention(settings, next(&mut slots.kv_layers)),
        &Op::Activation(function) => {
            rowwise(node.width, move |isa, [x], out| isa.activation(function, x, out))
        }
        &Op::GatedActivation(function) => {
            rowwise(node.width, move |isa, [gate, up], out| match function {
                Function::Silu => isa.swiglu(gate, up, out),
                Function::GeluTanh => isa.geglu(gate, up, out),
                Function::GeluErf => {
                    isa.activation(function, gate, out);
                    out.iter_mut().zip(up).for_each(|(out, up)| *out *= up);
                }
            })
        }
        Op::Add => sum(node.width),
        Op::Conv => {
            let convolution = Convolution::new(&node.weights[0], bias_of(node));
            let state = next(&mut slots.states);
            Box::new(move |pass, inputs, out| {
                convolution.apply(
                    pass.compute,
                    &mut memories(pass.feeds, state),
                    inputs[0],
                    &mut out[0],
                );
            })
        }
        Op::Scan => {
            let skip = bias_of(node).unwrap_or_else(|| vec![0.0; node.width]);
            let decay = Decay::new(&node.weights[0], skip);
            let state = next(&mut slots.states);
            Box::new(move |pass, inputs, out| {
                let [input, steps, b, c, gate] = array(inputs);
                let rows = Selection { input, steps, gate, b, c };
                decay.scan(pass.compute, &mut memories(pass.feeds, state), rows, &mut out[0]);
            })
        }
        Op::TopK => top_k(node.width),
        &Op::ExpertWeights { normalises } => expert_weights(node.width, normalises),
        Op::ExpertMatmul => match job {
            [a, b] => expert_matmuls([a, b]),
            _ => expert_matmuls([node]),
        },
        Op::ExpertSum => expert_sum(node.width),
    }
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

fn memories<'a>(feeds: &'a mut [Feed<'_>], state: usize) -> Vec<Memory<'a>> {
    feeds.iter_mut().map(|feed| feed.cache.states.memory(state, feed.tokens.len())).collect()
}

/// An operation on each stretch of `len` values alone.
fn rowwise<const N: usize>(
    len: usize,
    run: impl Fn(&dyn Rowwise, [&[f32]; N], &mut [f32]) + Send + Sync + 'static,
) -> Kernel {
    Box::new(move |pass, inputs, out| {
        let isa = pass.compute.isa.rowwise();
        let inputs = array::<N>(inputs);
        pass.compute.for_rows(&mut out[0], len, |row, out| {
            run(isa, inputs.map(|all| &all[row * len..][..len]), out);
        });
    })
}

fn embedding(table: Tensor, scale: f32) -> Kernel {
    Box::new(move |pass, _, out| {
        let exact = pass.compute.exact;
        let tokens: Vec<u32> = pass.feeds.iter().flat_map(|feed| feed.tokens).copied().collect();
        pass.compute.for_rows(&mut out[0], table.columns(), |row, out| match exact {
            true => table.read_row(tokens[row] as usize, out),
            false => table.read_resident_row(tokens[row] as usize, out),
        });
        if scale != 1.0 {
            out[0].iter_mut().for_each(|value| *value *= scale);
        }
    })
}

fn position_embedding(table: Tensor) -> Kernel {
    Box::new(move |pass, _, out| {
        let positions = pass.feeds.iter().flat_map(|feed| &feed.cache.positions[feed.slots()]);
        for (&position, out) in positions.zip(out[0].chunks_exact_mut(table.columns())) {
            // Only a draft model is let past its last position.
            table.read_row((position as usize).min(table.rows() - 1), out);
        }
    })
}

fn matmuls<const N: usize>(nodes: [&Node; N]) -> Kernel {
    let matrices = nodes.map(|node| node.weights[0].clone());
    let biases = nodes.map(bias_of);
    let soft_caps =
        nodes.map(|node| if let Op::Matmul { soft_cap } = node.op { soft_cap } else { None });
    Box::new(move |pass, inputs, outputs| {
        let compute = pass.compute;
        let mut free = outputs.iter_mut();
        let matmuls =
            matrices.each_ref().map(|matrix| (matrix, &mut free.next().expect("each has one")[..]));
        matmul::matmul(
            compute,
            &mut pass.scratch.quantized,
            &mut [Batch { input: inputs[0], matmuls }],
        );
        for (index, out) in outputs.iter_mut().enumerate() {
            if let Some(bias) = &biases[index] {
                compute.for_rows(out, bias.len(), |_, out| add(out, bias));
            }
            if let Some(cap) = soft_caps[index] {
                let isa = compute.isa.rowwise();
                compute.for_rows(out, matrices[index].rows(), |_, out| isa.soft_cap(out, cap));
            }
        }
    })
}

fn rotation(table: usize, width: usize, head_dim: usize) -> Kernel {
    Box::new(move |pass, _, out| {
        let rotations = &pass.scratch.rotations[table];
        pass.compute
            .for_rows(&mut out[0], width, |row, heads| rotations.apply(row, heads, head_dim));
    })
}

fn attention(settings: &Attention, layer: usize) -> Kernel {
    let heads = Heads {
        query: settings.heads,
        key_value: settings.kv_heads,
        key_dim: settings.key_dim,
        value_dim: settings.value_dim,
        scale: settings.scale,
        window: settings.window.unwrap_or(usize::MAX),
        score_cap: settings.score_cap,
    };
    Box::new(move |pass, inputs, out| {
        let [queries, mut keys, mut values] = array(inputs);
        for feed in pass.feeds.iter_mut() {
            let count = feed.tokens.len() * heads.key_value;
            let keys = keys.split_off(..count * heads.key_dim).expect("the batch has these rows");
            let values =
                values.split_off(..count * heads.value_dim).expect("the batch has these rows");
            let first = feed.slots().start;
            feed.cache.pages.store(layer, first, keys, values);
        }
        let sequences: Vec<_> = pass
            .feeds
            .iter()
            .map(|feed| Sequence { pages: &feed.cache.pages, slots: feed.slots() })
            .collect();
        attention::attend(pass.compute, heads, layer, &sequences, queries, &mut out[0]);
    })
}

fn sum(width: usize) -> Kernel {
    Box::new(move |pass, terms, out| {
        pass.compute.for_rows(&mut out[0], width, |row, sums| {
            terms.iter().for_each(|term| add(sums, &term[row * width..]));
        });
    })
}

fn top_k(used: usize) -> Kernel {
    Box::new(move |pass, inputs, out| {
        let count = inputs[0].len() * used / out[0].len();
        pass.compute.for_rows(&mut out[0], used, |token, chosen| {
            moe::top_k(&inputs[0][token * count..][..count], chosen);
        });
    })
}

fn expert_weights(used: usize, normalises: bool) -> Kernel {
    Box::new(move |pass, inputs, out| {
        let [scores, chosen] = array(inputs);
        let tokens =
            scores.chunks_exact(scores.len() * used / chosen.len()).zip(chosen.chunks_exact(used));
        for ((scores, chosen), weights) in tokens.zip(out[0].chunks_exact_mut(used)) {
            moe::routing_weights(pass.compute.isa, scores, chosen, normalises, weights);
        }
    })
}

fn expert_matmuls<const N: usize>(nodes: [&Node; N]) -> Kernel {
    let matrices = nodes.map(|node| node.weights.clone());
    let choice = nodes[0].inputs[1];
    Box::new(move |pass, inputs, outputs| {
        let [input, chosen] = array(inputs);
        let Scratch { quantized, routes, routed_by, .. } = pass.scratch;
        if routed_by.replace(choice) != Some(choice) {
            routes.plan(chosen.iter().map(|&it| moe::expert_of(it, matrices[0].len())).collect());
        }
        let mut free = outputs.iter_mut();
        let matmuls =
            matrices.each_ref().map(|experts| (&experts[..], free.next().expect("each has one")));
        routes.matmul(pass.compute, input, quantized, matmuls);
    })
}

fn expert_sum(width: usize) -> Kernel {
    Box::new(move |pass, inputs, out| {
        let [outputs, weights] = array(inputs);
        let used = outputs.len() / out[0].len();
        pass.compute.for_rows(&mut out[0], width, |token, sums| {
            sums.fill(0.0);
            for choice in token * used..(token + 1) * used {
                for (sum, value) in sums.iter_mut().zip(&outputs[choice * width..]) {
                    *sum += weights[choice] * value;
                }
            }
        });
    })
}
