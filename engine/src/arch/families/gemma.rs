//! The first Gemma: Llama with a scaled embedding and GELU.

use serde_json::{Value, json};

use super::llama;
use crate::arch::config::Config;
use crate::arch::hf::HfReader;
use crate::arch::tensors::HfForm::LessOne;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::graph::{Builder, Function, NodeId};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gemma",
    model_types: &["gemma"],
    hf_defaults,
    read_hf,
    read_gguf: llama::read_dense_gguf,
    write_gguf: llama::write_dense_gguf,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    activation: Function::GeluTanh,
    build,
    ..llama::ARCHITECTURE
};

fn build(g: &mut Builder, c: &Config) {
    let embedded = embed(g, c);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        let qkv = layers::project_qkv(g, c, normed);
        let qkv = layers::rotate_qk(g, c, layer, qkv);
        layers::attend(g, c, layer, qkv)
    });
}

pub(super) fn embed(g: &mut Builder, c: &Config) -> NodeId {
    g.embedding("embed", c.vocab_size, c.hidden_size, (c.hidden_size as f32).sqrt())
}

pub(super) const TENSORS: &[Stored] = &[
    tensor("attn_norm", "attn_norm.weight", "input_layernorm.weight").in_hf(LessOne),
    tensor("ffn_norm", "ffn_norm.weight", "post_attention_layernorm.weight").in_hf(LessOne),
    tensor("final_norm", "output_norm.weight", "model.norm.weight").in_hf(LessOne),
];

pub(super) fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16,
        "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "attention_bias": false, "eos_token_id": 1, "hidden_act": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    // Its files say gelu, and mean the tanh form.
    for key in ["hidden_act", "hidden_activation"] {
        hf.expect_activation(key, &[Function::GeluTanh, Function::GeluErf])?;
    }
    let mut config = hf.transformer("rms_norm_eps")?;
    config.rope = hf.rope(&config)?;
    Ok(config)
}
