//! Runs of operations that several families share. Their names are the hooks' names.

use super::config::Config;
use super::middle::Middle;
use super::mixture;
use crate::graph::{Attention, Builder, Function, NodeId};

/// The usual layers after the embedding `x`, and the logits. Each adds a mixer's output to the
/// stream and then a feed-forward block's, with an RMS norm before each. `mixer` gets the layer's
/// number and its normalised input.
pub(super) fn decoder(
    g: &mut Builder,
    c: &Config,
    mut x: NodeId,
    mixer: impl Fn(&mut Builder, usize, NodeId) -> NodeId,
) {
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let mixed = mixer(g, layer, normed);
        x = g.add("resid_mid", &[x, mixed]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let fed = feed_forward(g, c, layer, normed);
        x = g.add("resid_post", &[x, fed]);
    }
    head(g, c, x);
}

pub(super) fn project_qkv(g: &mut Builder, c: &Config, x: NodeId) -> [NodeId; 3] {
    let q = g.matmul("q", x, c.heads * c.head_dim);
    let k = g.matmul("k", x, c.kv_heads * c.head_dim);
    let v = g.matmul("v", x, c.kv_heads * c.head_dim);
    [q, k, v]
}

pub(super) fn norm_qk(g: &mut Builder, c: &Config, [q, k, v]: [NodeId; 3]) -> [NodeId; 3] {
    let q = g.head_norm("q_norm", q, c.head_dim, c.norm_epsilon);
    let k = g.head_norm("k_norm", k, c.head_dim, c.norm_epsilon);
    [q, k, v]
}

pub(super) fn rotate_qk(
    g: &mut Builder,
    c: &Config,
    layer: usize,
    [q, k, v]: [NodeId; 3],
) -> [NodeId; 3] {
    let rope = c.window_at(layer).map_or(&c.rope, |window| &window.rope);
    let q = g.rope("q_rope", q, rope, c.head_dim);
    let k = g.rope("k_rope", k, rope, c.head_dim);
    [q, k, v]
}

/// The settings of a layer's attention, as the configuration gives them.
pub(super) fn attention_at(c: &Config, layer: usize) -> Attention {
    Attention {
        heads: c.heads,
        kv_heads: c.kv_heads,
        key_dim: c.head_dim,
        value_dim: c.head_dim,
        scale: c.attention_scale,
        window: c.window_at(layer).map(|window| window.tokens),
        score_cap: c.score_cap,
        is_latent: false,
    }
}

/// Attention and its output projection.
pub(super) fn attend(g: &mut Builder, c: &Config, layer: usize, qkv: [NodeId; 3]) -> NodeId {
    let heads = g.attention("attn", qkv, attention_at(c, layer));
    g.matmul("attn_out", heads, c.hidden_size)
}

/// A mixture of experts in the layers that have one, and a gated MLP in the others.
pub(super) fn feed_forward(g: &mut Builder, c: &Config, layer: usize, x: NodeId) -> NodeId {
    match c.experts_at(layer) {
        Some(experts) => mixture::block(g, experts, Middle::of(c), x),
        None => dense(g, c, Middle::of(c), x),
    }
}

/// An MLP without a gate.
pub(super) fn mlp(g: &mut Builder, c: &Config, function: Function, x: NodeId) -> NodeId {
    dense(g, c, Middle::Plain(function), x)
}

fn dense(g: &mut Builder, c: &Config, middle: Middle, x: NodeId) -> NodeId {
    let act = middle.build(g, "ffn", |g, role| g.matmul(role, x, c.ffn_size));
    g.matmul("ffn_out", act, c.hidden_size)
}

/// The final RMS norm and the logits.
pub(super) fn head(g: &mut Builder, c: &Config, x: NodeId) {
    g.begin_logits();
    let normed = g.rms_norm("final_norm", x, c.norm_epsilon);
    g.logits(normed, c.vocab_size, c.logit_cap);
}
