//! Qwen3: Qwen2 with a norm on each head of Q and K in place of their biases.

use serde_json::{Value, json};

use super::{llama, qwen2};
use crate::arch::config::Config;
use crate::arch::hf::overriding;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, layers};
use crate::graph::Builder;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3",
    model_types: &["qwen3"],
    hf_defaults,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    build,
    ..qwen2::ARCHITECTURE
};

fn build(g: &mut Builder, c: &Config) {
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        let qkv = layers::project_qkv(g, c, normed);
        let qkv = layers::norm_qk(g, c, qkv);
        let qkv = layers::rotate_qk(g, c, layer, qkv);
        layers::attend(g, c, layer, qkv)
    });
}

pub(super) const TENSORS: &[Stored] = &[
    tensor("q_norm", "attn_q_norm.weight", "self_attn.q_norm.weight"),
    tensor("k_norm", "attn_k_norm.weight", "self_attn.k_norm.weight"),
];

fn hf_defaults(model_type: &str) -> Value {
    overriding(qwen2::hf_defaults(model_type), json!({"head_dim": 128, "attention_bias": false}))
}
