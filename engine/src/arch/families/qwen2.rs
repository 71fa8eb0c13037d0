//! Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window in the later layers.

use serde_json::{Value, json};

use super::llama;
use crate::arch::config::Config;
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::InHf;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen2",
    model_types: &["qwen2"],
    hf_defaults,
    read_hf,
    read_gguf: llama::read_dense_gguf,
    write_gguf: llama::write_dense_gguf,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    ..llama::ARCHITECTURE
};

const TENSORS: &[Stored] = &[
    tensor("q", "attn_q.weight", "self_attn.q_proj.weight").bias(InHf),
    tensor("k", "attn_k.weight", "self_attn.k_proj.weight").bias(InHf),
    tensor("v", "attn_v.weight", "self_attn.v_proj.weight").bias(InHf),
    tensor("q+k+v", "attn_qkv.weight", "self_attn.qkv_proj.weight").bias(InHf),
];

pub(super) fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    config.rope = hf.rope(&config)?;
    let first_sliding = hf.own.count("max_window_layers")?.unwrap_or(0);
    config.window = hf.window(config.layers, &config.rope, |layer| layer >= first_sliding)?;
    Ok(config)
}
