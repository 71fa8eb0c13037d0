//! The operations that read and write a sequence's cache.

use std::borrow::Cow;

use super::{Kernel, Pass, Slots, array, bias_of, find_or_add, parameter};
use crate::backend::feed::Feed;
use crate::graph::{
    Attention, Compression, Function, Indexer, Matrices, Node, Rule, SparseAttention,
};
use crate::kernels::Compute;
use crate::kernels::attention::{self, Heads, Sequence};
use crate::kernels::linear_attention::Recurrence;
use crate::kernels::recurrence::{Convolution, Decay, Selection};
use crate::kernels::sparse_attention::{self, Entries};
use crate::kernels::states::Memory;

pub fn attention(node: &Node, settings: &Attention, slots: &mut Slots) -> Kernel {
    let (layer, stores) = find_or_add(&mut slots.kv_layers, node.inputs[1..].to_vec());
    let heads = Heads {
        query: settings.heads,
        key_value: settings.kv_heads,
        key_dim: settings.key_dim,
        value_dim: settings.value_dim,
        scale: settings.scale,
        window: settings.window.unwrap_or(usize::MAX),
        score_cap: settings.score_cap,
        is_latent: settings.is_latent,
    };
    Box::new(move |pass, inputs, out| {
        let [queries, keys, values] = array(inputs);
        if stores {
            store(pass.feeds, heads, layer, keys, values);
        }
        let sequences: Vec<_> = pass
            .feeds
            .iter()
            .map(|feed| Sequence { pages: &feed.cache.pages, slots: feed.slots() })
            .collect();
        attention::attend(pass.compute, heads, layer, &sequences, queries, &mut out[0]);
    })
}

fn store(feeds: &mut [Feed<'_>], heads: Heads, layer: usize, mut keys: &[f32], mut values: &[f32]) {
    for feed in feeds {
        let count = feed.tokens.len() * heads.key_value;
        let keys = keys.split_off(..count * heads.key_dim).expect("the batch has these rows");
        let values = values.split_off(..count * heads.value_dim).expect("the batch has these rows");
        let keys: Cow<'_, [f32]> = match heads.is_latent {
            true => keys
                .chunks(heads.key_dim)
                .flat_map(|key| &key[heads.value_dim..])
                .copied()
                .collect(),
            false => keys.into(),
        };
        let first = feed.slots().start;
        feed.cache.pages.store(layer, first, &keys, values);
    }
}

fn memories<'a>(feeds: &'a mut [Feed<'_>], state: usize) -> Vec<Memory<'a>> {
    feeds.iter_mut().map(|feed| feed.cache.states.memory(state, feed.tokens.len())).collect()
}

pub fn convolution(node: &Node, function: Function, state: usize) -> Kernel {
    let convolution = Convolution::new(&node.weights[0], bias_of(node), function);
    Box::new(move |pass, inputs, out| {
        convolution.apply(pass.compute, &mut memories(pass.feeds, state), inputs[0], &mut out[0]);
    })
}

pub fn scan(node: &Node, state: usize) -> Kernel {
    let skip = bias_of(node).unwrap_or_else(|| vec![0.0; node.width]);
    let decay = Decay::new(&node.weights[0], skip);
    Box::new(move |pass, inputs, out| {
        let [input, steps, b, c, gate] = array(inputs);
        let rows = Selection { input, steps, gate, b, c };
        decay.scan(pass.compute, &mut memories(pass.feeds, state), rows, &mut out[0]);
    })
}

pub fn linear_attention(node: &Node, sizes: Matrices, rule: Rule, state: usize) -> Kernel {
    let recurrence = Recurrence::new(sizes, rule, |name| node.parameter(name));
    Box::new(move |pass, inputs, out| {
        recurrence.run(pass.compute, &mut memories(pass.feeds, state), inputs, &mut out[0]);
    })
}

/// An operation on one sequence after another, with its rows of the inputs and the output.
fn by_sequence(
    run: impl Fn(Compute<'_>, &mut Feed<'_>, &[&[f32]], &mut [f32]) + Send + Sync + 'static,
) -> Kernel {
    Box::new(move |Pass { compute, feeds, .. }, inputs, out| {
        let total: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let mut first = 0;
        for feed in feeds.iter_mut() {
            let end = first + feed.tokens.len();
            let own = |len: usize| len / total * first..len / total * end;
            let inputs: Vec<_> = inputs.iter().map(|all| &all[own(all.len())]).collect();
            let rows = own(out[0].len());
            run(*compute, feed, &inputs, &mut out[0][rows]);
            first = end;
        }
    })
}

pub fn compress(node: &Node, compression: Compression, state: usize) -> Kernel {
    let bias = parameter(node, "bias");
    by_sequence(move |compute, feed, inputs, out| {
        let past = (feed.slots(), feed.cache.states.memory(state, 0).values);
        sparse_attention::compress(compute, compression, &bias, past, array(inputs), out);
    })
}

pub fn select_entries(node: &Node, indexer: Indexer, slots: &mut Slots) -> Kernel {
    let (layer, _) = find_or_add(&mut slots.kv_layers, vec![node.id]);
    // Its history is empty, but has a place.
    slots.state();
    by_sequence(move |compute, feed, inputs, out| {
        let slots = feed.slots();
        let entries = Entries { pages: &mut feed.cache.pages, layer, rate: indexer.rate };
        sparse_attention::select(compute, indexer, slots, entries, array(inputs), out);
    })
}

pub fn sparse_attention(node: &Node, settings: SparseAttention, slots: &mut Slots) -> Kernel {
    let stored =
        settings.rate.map(|rate| (find_or_add(&mut slots.kv_layers, vec![node.id]).0, rate));
    let (sinks, state) = (parameter(node, "sink"), slots.state());
    by_sequence(move |compute, feed, inputs, out| {
        let past = (feed.slots(), feed.cache.states.memory(state, 0).values);
        let entries =
            stored.map(|(layer, rate)| Entries { pages: &mut feed.cache.pages, layer, rate });
        sparse_attention::attend(compute, settings, &sinks, past, entries, inputs, out);
    })
}
