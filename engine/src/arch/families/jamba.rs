//! Jamba: Mamba's mixer in most layers and attention without positions in the rest, each followed
//! by an MLP or a mixture of experts.

use serde_json::{Value, json};

use super::{llama, mamba};
use crate::arch::config::{Config, layers_where};
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::{InHf, InHfIf};
use crate::arch::tensors::HfForm::LogOfNegative;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::graph::Builder;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "jamba",
    model_types: &["jamba"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    build,
    ..llama::ARCHITECTURE
};

fn build(g: &mut Builder, c: &Config) {
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| match c.state_space_at(layer) {
        Some(sizes) => mamba::mixer(g, c, sizes, normed, true),
        None => {
            let qkv = layers::project_qkv(g, c, normed);
            layers::attend(g, c, layer, qkv)
        }
    });
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("ssm_in+ssm_gate", "ssm_in.weight", "mamba.in_proj.weight").bias(InHfIf("mamba_proj_bias")),
    tensor("ssm_conv", "ssm_conv1d.weight", "mamba.conv1d.weight").bias(InHfIf("mamba_conv_bias")),
    tensor("ssm_dt_low+ssm_b+ssm_c", "ssm_x.weight", "mamba.x_proj.weight"),
    tensor("ssm_dt_norm", "ssm_dt_norm.weight", "mamba.dt_layernorm.weight"),
    tensor("ssm_b_norm", "ssm_b_norm.weight", "mamba.b_layernorm.weight"),
    tensor("ssm_c_norm", "ssm_c_norm.weight", "mamba.c_layernorm.weight"),
    tensor("ssm_dt", "ssm_dt.weight", "mamba.dt_proj.weight").bias(InHf),
    tensor("ssm_scan", "ssm_a", "mamba.A_log").in_hf(LogOfNegative).bias_named("ssm_d", "mamba.D"),
    tensor("ssm_out", "ssm_out.weight", "mamba.out_proj.weight").bias(InHfIf("mamba_proj_bias")),
    tensor("ffn_norm", "ffn_norm.weight", "pre_ff_layernorm.weight"),
    tensor("ffn_gate", "ffn_gate.weight", "feed_forward.gate_proj.weight"),
    tensor("ffn_up", "ffn_up.weight", "feed_forward.up_proj.weight"),
    tensor("ffn_out", "ffn_down.weight", "feed_forward.down_proj.weight"),
    tensor("router", "ffn_gate_inp.weight", "feed_forward.router.weight"),
    tensor("expert_gate", "ffn_gate_exps.weight", "feed_forward.experts.{expert}.gate_proj.weight"),
    tensor("expert_up", "ffn_up_exps.weight", "feed_forward.experts.{expert}.up_proj.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "feed_forward.experts.{expert}.down_proj.weight"),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "feed_forward.experts.gate_up_proj"),
    tensor("expert_gate", "ffn_gate.{expert}.weight", ""),
    tensor("expert_up", "ffn_up.{expert}.weight", ""),
    tensor("expert_out", "ffn_down.{expert}.weight", "feed_forward.experts.down_proj"),
    tensor("final_norm", "output_norm.weight", "model.final_layernorm.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 262144, "layer_types": null,
        "num_experts": 16, "num_local_experts": null, "num_experts_per_tok": 2,
        "expert_layer_period": 2, "expert_layer_offset": 1,
        "attn_layer_period": 8, "attn_layer_offset": 4,
        "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": "auto",
        "mamba_proj_bias": false, "mamba_conv_bias": true,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    let routes = periodic(hf, "expert_layer_period", "expert_layer_offset")?;
    let has_experts = hf.expert_count()? > Some(1);
    let routing = layers_where(config.layers, |layer| has_experts && routes(layer));
    config.experts = hf.experts(routing, config.ffn_size, false)?;

    let attends = periodic(hf, "attn_layer_period", "attn_layer_offset")?;
    let scanning = layers_where(config.layers, |layer| !attends(layer));
    let keys = ["mamba_expand", "mamba_d_state", "mamba_d_conv", "mamba_dt_rank"];
    let sizes = mamba::read_hf_sizes(hf, keys, config.hidden_size, scanning)?;
    config.state_space = Some(sizes).filter(|sizes| !sizes.layers.is_empty());
    Ok(config)
}

fn periodic(hf: &HfReader, period_key: &str, offset_key: &str) -> Result<impl Fn(usize) -> bool> {
    let period = hf.count(period_key)?;
    let offset = hf.count(offset_key)?;
    if offset >= period {
        return Err(format!(
            "`{offset_key}` is {offset}, expected less than `{period_key}`, {period}"
        ));
    }
    Ok(move |layer| layer % period == offset)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let (mut config, scanning) = gguf.hybrid()?;
    if !scanning.is_empty() {
        config.state_space = Some(mamba::read_gguf_sizes(gguf, scanning)?);
    }
    config.experts = gguf.experts(&config, false)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.transformer(RMS_EPSILON);
    gguf.experts(false);
    if let Some(sizes) = &config.state_space {
        mamba::write_gguf_sizes(gguf, sizes);
        gguf.attending_layers(|layer| !sizes.layers.contains(&layer));
    }
}
