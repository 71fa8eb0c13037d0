//! Qwen3 with a mixture of experts in some layers or all.

use serde_json::{Value, json};

use super::{llama, qwen3};
use crate::arch::config::{Config, Experts, layers_where};
use crate::arch::gguf::{EXPERT_SIZE, FFN_SIZE, GgufReader, GgufWriter, Keys};
use crate::arch::hf::HfReader;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result};
use crate::format::gguf::value::Value as GgufValue;
use crate::format::stored::StoredTensors;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3moe",
    model_types: &["qwen3_moe"],
    hf_defaults,
    read_hf,
    complete_gguf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, qwen3::TENSORS, llama::TENSORS], ..llama::NAMING },
    ..qwen3::ARCHITECTURE
};

pub(super) const TENSORS: &[Stored] = &[
    tensor("router", "ffn_gate_inp.weight", "mlp.gate.weight"),
    tensor("expert_gate", "ffn_gate_exps.weight", "mlp.experts.{expert}.gate_proj.weight"),
    tensor("expert_up", "ffn_up_exps.weight", "mlp.experts.{expert}.up_proj.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "mlp.experts.{expert}.down_proj.weight"),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    tensor("expert_gate", "ffn_gate.{expert}.weight", ""),
    tensor("expert_up", "ffn_up.{expert}.weight", ""),
    tensor("expert_out", "ffn_down.{expert}.weight", "mlp.experts.down_proj"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "attention_bias": false,
        "use_sliding_window": false, "sliding_window": 4096,
        "num_experts": 128, "num_local_experts": null, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": false,
        "decoder_sparse_step": 1, "mlp_only_layers": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    config.rope = hf.rope(&config)?;
    config.window = hf.window(config.layers, &config.rope, |_| true)?;
    config.experts = read_hf_experts(hf, config.layers, hf.flag("norm_topk_prob")?)?;
    Ok(config)
}

pub(super) fn read_hf_experts(
    hf: &HfReader,
    layers: usize,
    normalises: bool,
) -> Result<Option<Experts>> {
    let step = hf.own.count("decoder_sparse_step")?.unwrap_or(1);
    if step == 0 {
        return Err("`decoder_sparse_step` is 0, expected 1 or more".into());
    }
    let dense = hf.own.numbers("mlp_only_layers")?.unwrap_or_default();
    let has_experts = hf.expert_count()? > Some(0);
    let layers = layers_where(layers, |layer| {
        has_experts && (layer + 1).is_multiple_of(step) && !dense.contains(&(layer as f32))
    });
    hf.experts(layers, hf.count("moe_intermediate_size")?, normalises)
}

/// Only the tensors may say how wide an expert is, and without dense layers their width may be 0.
pub(super) fn complete_gguf(keys: &mut Keys<'_>, tensors: &StoredTensors) -> Result<()> {
    let down = tensors.iter().find(|tensor| tensor.name.ends_with(".ffn_down_exps.weight"));
    if let Some(&size) = down.and_then(|tensor| tensor.shape.last()) {
        for setting in [EXPERT_SIZE, FFN_SIZE] {
            if keys.count(setting)?.unwrap_or(0) == 0 {
                keys.set(setting, GgufValue::u32(size));
            }
        }
    }
    Ok(())
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = llama::read_dense_gguf(gguf)?;
    config.experts = gguf.experts(&config, true)?;
    if let Some(experts) = &mut config.experts {
        experts.ffn_size =
            gguf.positive_count(EXPERT_SIZE)?.unwrap_or(config.ffn_size / experts.used.max(1));
    }
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    llama::write_dense_gguf(gguf, config);
    gguf.experts(true);
    if let Some(experts) = &config.experts {
        gguf.count(EXPERT_SIZE, experts.ffn_size);
    }
}
