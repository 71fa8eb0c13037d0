//! Phi-3 and Phi-4: Llama with stacked projections, and a rotary embedding over part of a head.

use serde_json::{Value, json};

use super::llama;
use crate::arch::config::Config;
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON, RopeFactors};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "phi3",
    model_types: &["phi3"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    ..llama::ARCHITECTURE
};

const TENSORS: &[Stored] = &[
    tensor("q+k+v", "attn_qkv.weight", "self_attn.qkv_proj.weight"),
    tensor("q", "attn_q.weight", "self_attn.q_proj.weight"),
    tensor("k", "attn_k.weight", "self_attn.k_proj.weight"),
    tensor("v", "attn_v.weight", "self_attn.v_proj.weight"),
    // In GGUF the stack has the name that up has elsewhere.
    tensor("ffn_gate+ffn_up", "ffn_up.weight", "mlp.gate_up_proj.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    let usual = RopeReader::new(&hf.all, config.head_dim);
    config.rope =
        RopeReader { may_be_partial: true, longrope_aliases: &["su", "yarn"], ..usual }.read()?;
    config.window = hf.window(config.layers, &config.rope, |_| true)?;
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(RMS_EPSILON)?;
    config.rope = gguf.partial_rope(&config)?;
    config.window = gguf.window(&config)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, _: &Config) {
    gguf.transformer(RMS_EPSILON);
    gguf.window();
    gguf.rope(RopeFactors::LongRope);
}
