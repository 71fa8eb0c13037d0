//! Nemotron-H: each layer is one block, which is Mamba-2, attention without positions, an MLP
//! without a gate, or experts that may work on a narrower projection of the stream.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{llama, mamba, mamba2};
use crate::arch::config::{Config, Experts, layers_where};
use crate::arch::gguf::{
    FFN_SIZE, GgufReader, GgufWriter, Keys, LAYER_NORM_EPSILON, RMS_EPSILON, SHARED_SIZE, uniform,
};
use crate::arch::hf::{HfReader, overriding};
use crate::arch::layers;
use crate::arch::middle::Middle;
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Family, Result, mixture};
use crate::format::stored::StoredTensors;
use crate::graph::{Builder, Function, Routing, Scoring};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "nemotron_h",
    model_types: &["nemotron_h"],
    hf_defaults,
    hf_aliases: &[
        ("layer_types", "layers_block_type"),
        ("num_local_experts", "n_routed_experts"),
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_dt_limit", "time_step_limit"),
        ("mamba_conv_bias", "use_conv_bias"),
    ],
    read_hf,
    complete_gguf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, EXPERT_TENSORS, mamba2::TENSORS, mamba::TENSORS],
        hf_layers: "backbone.layers",
        hf_respellings: &[("model.", "backbone."), (".embedding.", ".embeddings.")],
        rearrange: mamba2::rearrange,
        ..llama::ARCHITECTURE.tensors
    },
    activation: Function::ReluSquared,
    build,
};

/// The layers that are none of these, nor Mamba's, nor the experts', have attention.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    mlp_layers: Vec<usize>,
}

pub(super) const EXPERTS: Middle = Middle::Plain(Function::ReluSquared);
const LATENT_SIZE: &str = "moe_latent_size";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let block = if let Some(space) = c.state_space_at(layer) {
            mamba2::mixer(g, c, space, normed)
        } else if let Some(experts) = c.experts_at(layer) {
            mixture::block(g, experts, EXPERTS, normed)
        } else if own.mlp_layers.contains(&layer) {
            layers::mlp(g, c, Function::ReluSquared, normed)
        } else {
            let qkv = layers::project_qkv(g, c, normed);
            layers::attend(g, c, layer, qkv)
        };
        x = g.add("resid_post", &[x, block]);
    }
    layers::head(g, c, x);
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("q", "attn_q.weight", "mixer.q_proj.weight"),
    tensor("k", "attn_k.weight", "mixer.k_proj.weight"),
    tensor("v", "attn_v.weight", "mixer.v_proj.weight"),
    tensor("attn_out", "attn_output.weight", "mixer.o_proj.weight"),
    tensor("ffn_up", "ffn_up.weight", "mixer.up_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_out", "ffn_down.weight", "mixer.down_proj.weight").bias(InHfIf("mlp_bias")),
];

#[rustfmt::skip]
pub(super) const EXPERT_TENSORS: &[Stored] = &[
    tensor("router", "ffn_gate_inp.weight", "mixer.gate.weight"),
    tensor("experts.bias", "exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    tensor("latent_in", "ffn_latent_down.weight", "mixer.fc1_latent_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("expert_up", "ffn_up_exps.weight", "mixer.experts.{expert}.up_proj.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "mixer.experts.{expert}.down_proj.weight"),
    tensor("expert_up", "", "mixer.experts.up_proj"),
    tensor("expert_out", "", "mixer.experts.down_proj"),
    tensor("latent_out", "ffn_latent_up.weight", "mixer.fc2_latent_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_up", "ffn_up_shexp.weight", "mixer.shared_experts.up_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_out", "ffn_down_shexp.weight", "mixer.shared_experts.down_proj.weight").bias(InHfIf("mlp_bias")),
];

pub(super) fn expert_defaults() -> Value {
    json!({
        "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688, LATENT_SIZE: null,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0,
    })
}

fn hf_defaults(_: &str) -> Value {
    let own = json!({
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "eos_token_id": 2,
        "layers_block_type": null, "hybrid_override_pattern": "ME*-", "mlp_bias": false,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
        "conv_kernel": 4, "use_conv_bias": true, "use_bias": false,
    });
    overriding(expert_defaults(), own)
}

/// A letter for each layer.
fn read_hf_pattern(hf: &HfReader) -> Result<Vec<char>> {
    const KINDS: [(&str, char); 6] = [
        ("mamba", 'M'),
        ("attention", '*'),
        ("mlp", '-'),
        ("moe", 'E'),
        ("linear_attention", 'M'),
        ("full_attention", '*'),
    ];
    let count = hf.own.get("layers_block_type").and_then(Value::as_array).map_or(1, Vec::len);
    if let Some(listed) = hf.layer_kinds("layers_block_type", count, &KINDS)? {
        return Ok(listed);
    }
    let pattern = hf.own.text("hybrid_override_pattern")?.unwrap_or_default();
    match pattern.chars().all(|letter| KINDS.iter().any(|(_, known)| *known == letter)) {
        true => Ok(pattern.chars().collect()),
        false => {
            Err(format!("`hybrid_override_pattern` is {pattern:.60?}, expected only M, *, - and E"))
        }
    }
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    hf.expect_activation("mlp_hidden_act", &[Function::ReluSquared])?;
    hf.expect_activation("mamba_hidden_act", &[Function::Silu])?;
    let pattern = read_hf_pattern(hf)?;
    let layers_of = |kind| layers_where(pattern.len(), |layer| pattern[layer] == kind);
    let hf = &hf.with("num_hidden_layers", pattern.len());
    let mut config = hf.transformer("layer_norm_epsilon")?;
    let inner_size = hf.count("mamba_num_heads")?.saturating_mul(hf.count("mamba_head_dim")?);
    let keys = ["mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel"];
    config.state_space = mamba2::read_hf_sizes(hf, keys, inner_size, layers_of('M'))?;
    config.experts = read_hf_experts(hf, layers_of('E'))?;
    if config.experts.is_some() {
        config.family = Family::NemotronHMoe;
    }
    Ok(with_mlps(config, layers_of('-')))
}

pub(super) fn read_hf_experts(hf: &HfReader, layers: Vec<usize>) -> Result<Option<Experts>> {
    let Some(experts) = hf.routed_experts(layers, Routing::BIASED)? else { return Ok(None) };
    let shared_size = Some(hf.count("moe_shared_expert_intermediate_size")?);
    Ok(Some(Experts { shared_size, latent_size: hf.own.count(LATENT_SIZE)?, ..experts }))
}

/// Without MLPs, GGUF does not keep their width.
fn with_mlps(mut config: Config, mlp_layers: Vec<usize>) -> Config {
    if mlp_layers.is_empty() {
        config.ffn_size = config.experts.as_ref().map_or(1, |experts| experts.ffn_size);
    }
    config.set_own(Own { mlp_layers });
    config
}

/// The converter takes transformers' key for that of a LayerNorm.
fn complete_gguf(keys: &mut Keys<'_>, _: &StoredTensors) -> Result<()> {
    if let Some(epsilon) = keys.remove(LAYER_NORM_EPSILON) {
        keys.set(RMS_EPSILON, epsilon);
    }
    Ok(())
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut outline = gguf.outline(RMS_EPSILON)?;
    let sizes = gguf.by_layer(FFN_SIZE, outline.layers)?.unwrap_or(vec![0; outline.layers]);
    let mlp_layers =
        layers_where(sizes.len(), |layer| sizes[layer] > 0 && !gguf.routers.contains(&layer));
    outline.ffn_size =
        uniform(FFN_SIZE, mlp_layers.iter().map(|&layer| sizes[layer]))?.unwrap_or(1);
    let (mut config, mut scanning) = gguf.with_attention_in_some(outline)?;
    scanning.retain(|&layer| sizes[layer] == 0);
    config.state_space = mamba2::read_gguf_sizes(gguf, scanning)?;
    config.experts = read_gguf_experts(gguf, &config)?;
    Ok(with_mlps(config, mlp_layers))
}

pub(super) fn read_gguf_experts(
    gguf: &mut GgufReader<'_>,
    config: &Config,
) -> Result<Option<Experts>> {
    let latent_size = gguf.positive_count(LATENT_SIZE)?;
    let Some(experts) = gguf.routed_experts(config, Scoring::Sigmoid, false)? else {
        return Ok(None);
    };
    Ok(Some(Experts { shared_size: Some(gguf.count(SHARED_SIZE)?), latent_size, ..experts }))
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    let size = |layer| match config.experts_at(layer) {
        Some(experts) => experts.ffn_size,
        None if own.mlp_layers.contains(&layer) => config.ffn_size,
        None => 0,
    };
    gguf.transformer(RMS_EPSILON);
    // llama.cpp asks for both.
    gguf.number(LAYER_NORM_EPSILON, config.norm_epsilon);
    gguf.by_layer(FFN_SIZE, size);
    gguf.llama_cpp_refuses(
        "both plain MLPs and experts",
        config.experts.is_some() && !own.mlp_layers.is_empty(),
    );
    gguf.attending_layers(|layer| size(layer) == 0 && config.state_space_at(layer).is_none());
    mamba2::write_gguf_sizes(gguf, config);
    write_gguf_experts(gguf, config);
}

pub(super) fn write_gguf_experts(gguf: &mut GgufWriter<'_>, config: &Config) {
    let Some(experts) = &config.experts else { return };
    gguf.routed_experts();
    gguf.count(SHARED_SIZE, experts.shared_size.unwrap_or(0));
    gguf.count(LATENT_SIZE, experts.latent_size.unwrap_or(0));
}
