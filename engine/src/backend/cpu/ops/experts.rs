//! Choosing experts, and finding their weights.

use super::{Kernel, array, parameter, rowwise};
use crate::graph::{Node, Routing};
use crate::kernels::moe;

pub fn top_k(node: &Node, routing: Routing) -> Kernel {
    let bias = parameter(node, "bias");
    rowwise(node.width, move |_, [outputs], chosen| moe::choose(routing, &bias, outputs, chosen))
}

pub fn lookup(node: &Node) -> Kernel {
    let (table, used) = (parameter(node, "table"), node.width);
    Box::new(move |pass, _, out| {
        let tokens = pass.feeds.iter().flat_map(|feed| feed.tokens);
        for (&token, chosen) in tokens.zip(out[0].chunks_exact_mut(used)) {
            chosen.copy_from_slice(&table[token as usize * used..][..used]);
        }
    })
}

pub fn weights(node: &Node, routing: Routing, normalises: bool) -> Kernel {
    let (scales, used) = (node.parameter("scale"), node.width);
    Box::new(move |pass, inputs, out| {
        let [scores, chosen] = array(inputs);
        let tokens =
            scores.chunks_exact(scores.len() * used / chosen.len()).zip(chosen.chunks_exact(used));
        for ((scores, chosen), weights) in tokens.zip(out[0].chunks_exact_mut(used)) {
            moe::routing_weights(pass.compute.isa, scores, chosen, routing, normalises, weights);
        }
        if let Some(scales) = &scales {
            for (weight, &number) in out[0].iter_mut().zip(chosen) {
                *weight *= scales[moe::expert_of(number, scales.len())];
            }
        }
    })
}
