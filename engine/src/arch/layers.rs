//! Runs of operations that several families share. Their names are the hooks' names.

use super::config::{Config, Experts};
use crate::graph::{Attention, Builder, Function, NodeId};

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
    }
}

/// Attention and its output projection.
pub(super) fn attend(g: &mut Builder, c: &Config, layer: usize, qkv: [NodeId; 3]) -> NodeId {
    let heads = g.attention("attn", qkv, attention_at(c, layer));
    g.matmul("attn_out", heads, c.hidden_size)
}

/// A mixture of experts in the layers that have one, and a gated MLP in the others.
pub(super) fn feed_forward(g: &mut Builder, c: &Config, layer: usize, x: NodeId) -> NodeId {
    let function = c.family.architecture().activation;
    match &c.experts {
        Some(experts) if experts.layers.binary_search(&layer).is_ok() => {
            mixture(g, c, experts, function, x)
        }
        _ => gated_mlp(g, c, function, x),
    }
}

/// An MLP without a gate.
pub(super) fn mlp(g: &mut Builder, c: &Config, function: Function, x: NodeId) -> NodeId {
    let up = g.matmul("ffn_up", x, c.ffn_size);
    let act = g.activation("ffn_act", function, up);
    g.matmul("ffn_out", act, c.hidden_size)
}

fn gated_mlp(g: &mut Builder, c: &Config, function: Function, x: NodeId) -> NodeId {
    let gate = g.matmul("ffn_gate", x, c.ffn_size);
    let up = g.matmul("ffn_up", x, c.ffn_size);
    let act = g.gated("ffn_act", function, gate, up);
    g.matmul("ffn_out", act, c.hidden_size)
}

fn mixture(
    g: &mut Builder,
    c: &Config,
    experts: &Experts,
    function: Function,
    x: NodeId,
) -> NodeId {
    let scores = g.matmul("router", x, experts.count);
    let chosen = g.top_k("experts", scores, experts.used);
    let weights = g.expert_weights("expert_weights", chosen, experts.normalises);
    let gate = g.expert_matmul("expert_gate", x, chosen, [experts.ffn_size, c.hidden_size]);
    let up = g.expert_matmul("expert_up", x, chosen, [experts.ffn_size, c.hidden_size]);
    let act = g.gated("expert_act", function, gate, up);
    let outputs = g.expert_matmul("expert_out", act, chosen, [c.hidden_size, experts.ffn_size]);
    g.expert_sum("ffn_out", outputs, weights)
}

/// The final RMS norm and the logits.
pub(super) fn head(g: &mut Builder, c: &Config, x: NodeId) {
    g.begin_logits();
    let normed = g.rms_norm("final_norm", x, c.norm_epsilon);
    g.logits(normed, c.vocab_size, c.logit_cap);
}
