//! Granite 3 and 4: Llama with four multipliers, and perhaps with experts, Mamba-2 layers or no
//! positions. As in GGUF, which of its three families a model is in depends on what it has.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{llama, mamba2};
use crate::arch::config::{Config, check_factor, layers_where};
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON, RopeFactors, SHARED_SIZE};
use crate::arch::hf::{HfReader, overriding};
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Family, Result, layers};
use crate::format::unimplemented;
use crate::graph::{Builder, Factor, NodeId};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "granite",
    model_types: &["granite"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, mamba2::TENSORS, llama::TENSORS],
        hf_respellings: &[
            (".mamba.", ".mixer."),
            (".router.weight", ".router.layer.weight"),
            (".experts.gate_up_proj", ".input_linear.weight"),
            (".experts.down_proj", ".output_linear.weight"),
        ],
        rearrange: mamba2::rearrange,
        ..llama::ARCHITECTURE.tensors
    },
    build,
    ..llama::ARCHITECTURE
};

#[derive(Serialize, Deserialize)]
struct Own {
    embedding_multiplier: f32,
    residual_multiplier: f32,
    /// Divides the logits.
    logits_scaling: f32,
}

impl Default for Own {
    fn default() -> Self {
        Self { embedding_multiplier: 1.0, residual_multiplier: 1.0, logits_scaling: 1.0 }
    }
}

const MULTIPLIERS: [&str; 3] = ["embedding_scale", "residual_scale", "logit_scale"];
/// llama.cpp has given this key another meaning here.
const HAS_ROPE: &str = "rope.scaling.finetuned";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, own.embedding_multiplier);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let mixed = match c.state_space_at(layer) {
            Some(space) => mamba2::mixer(g, c, space, normed),
            None => {
                let qkv = layers::project_qkv(g, c, normed);
                let qkv = if c.rope.is_none() { qkv } else { layers::rotate_qk(g, c, layer, qkv) };
                layers::attend(g, c, layer, qkv)
            }
        };
        let mixed = scaled(g, "mixer_scaled", mixed, own.residual_multiplier);
        x = g.add("resid_mid", &[x, mixed]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let fed = layers::feed_forward(g, c, layer, normed);
        let fed = scaled(g, "ffn_scaled", fed, own.residual_multiplier);
        x = g.add("resid_post", &[x, fed]);
    }
    g.begin_logits();
    let normed = g.rms_norm("final_norm", x, c.norm_epsilon);
    // The same as dividing the logits, on fewer values.
    let normed = scaled(g, "final_scaled", normed, own.logits_scaling.recip());
    g.logits(normed, c.vocab_size, None);
}

fn scaled(g: &mut Builder, role: &str, x: NodeId, factor: f32) -> NodeId {
    if factor == 1.0 { x } else { g.scale(role, x, Factor::Fixed(factor)) }
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("ssm_gate+ssm_in+ssm_step", "ssm_in.weight", "mixer.in_proj.weight").bias(InHfIf("mamba_proj_bias")),
    tensor("ssm_conv", "ssm_conv1d.weight", "mixer.conv1d.weight").bias(InHfIf("mamba_conv_bias")),
    tensor("ssm_out", "ssm_out.weight", "mixer.out_proj.weight").bias(InHfIf("mamba_proj_bias")),
    tensor("ffn_gate", "ffn_gate.weight", "mlp.gate_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_up", "ffn_up.weight", "mlp.up_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_out", "ffn_down.weight", "mlp.down_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_gate+ffn_up", "", "shared_mlp.input_linear.weight"),
    tensor("ffn_out", "", "shared_mlp.output_linear.weight"),
    tensor("router", "ffn_gate_inp.weight", "block_sparse_moe.router.layer.weight"),
    tensor("expert_gate", "ffn_gate_exps.weight", ""),
    tensor("expert_up", "ffn_up_exps.weight", ""),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "block_sparse_moe.input_linear.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "block_sparse_moe.output_linear.weight"),
    tensor("shared_gate", "ffn_gate_shexp.weight", ""),
    tensor("shared_up", "ffn_up_shexp.weight", ""),
    tensor("shared_gate+shared_up", "", "shared_mlp.input_linear.weight"),
    tensor("shared_out", "ffn_down_shexp.weight", "shared_mlp.output_linear.weight"),
];

fn hf_defaults(model_type: &str) -> Value {
    let dense = json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "eos_token_id": 2, "attention_bias": false, "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
    });
    let own = match model_type {
        "granite" => json!({"mlp_bias": false}),
        "granitemoe" => json!({"num_local_experts": 8, "num_experts_per_tok": 2}),
        "granitemoeshared" => {
            json!({"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 0})
        }
        _ => json!({
            "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
            "position_embedding_type": null, "layer_types": null,
            "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
            "mamba_expand": 2, "mamba_conv_bias": true, "mamba_proj_bias": false,
        }),
    };
    overriding(dense, own)
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    config.attention_scale = hf.factor("attention_multiplier")?.unwrap_or(config.attention_scale);
    let is_hybrid = hf.model_type == "granitemoehybrid";
    let positions = hf.own.text("position_embedding_type")?;
    if let Some(other) = positions.filter(|it| !["rope", "nope"].contains(it)) {
        return Err(unimplemented("position_embedding_type", format!("{other:.60?}")));
    }
    if !is_hybrid || positions == Some("rope") {
        config.rope = hf.rope(&config)?;
    }
    if is_hybrid {
        let kinds = [
            ("mamba", true),
            ("attention", false),
            ("linear_attention", true),
            ("full_attention", false),
        ];
        let listed = hf.layer_kinds("layer_types", config.layers, &kinds)?;
        let layers =
            layers_where(config.layers, |layer| listed.as_ref().is_none_or(|it| it[layer]));
        let inner_size =
            (hf.factor("mamba_expand")?.unwrap_or(0.0) * config.hidden_size as f32) as usize;
        let keys = ["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"];
        config.state_space = mamba2::read_hf_sizes(hf, keys, inner_size, layers)?;
    }
    let shared_size = hf.own.count("shared_intermediate_size")?.filter(|&size| size > 0);
    if hf.expert_count()? > Some(0) {
        config.experts = hf.experts((0..config.layers).collect(), config.ffn_size, true)?;
        config.experts.iter_mut().for_each(|experts| experts.shared_size = shared_size);
    } else if let Some(size) = shared_size {
        config.ffn_size = size;
        config.check_transformer()?;
    }
    config.family = match (&config.state_space, &config.experts) {
        (Some(_), _) => Family::GraniteHybrid,
        (None, Some(_)) => Family::GraniteMoe,
        (None, None) => Family::Granite,
    };
    let keys = ["embedding_multiplier", "residual_multiplier", "logits_scaling"];
    with_multipliers(config, keys.map(|key| hf.factor(key)))
}

fn with_multipliers(mut config: Config, found: [Result<Option<f32>>; 3]) -> Result<Config> {
    let [embedding, residual, logits] = found.map(|it| it.map(|it| it.unwrap_or(1.0)));
    let [embedding, residual, logits] = [
        ("embedding multiplier", embedding),
        ("residual multiplier", residual),
        ("scaling of the logits", logits),
    ]
    .map(|(name, it)| it.and_then(|it| check_factor(name, it).map(|()| it)));
    config.set_own(Own {
        embedding_multiplier: embedding?,
        residual_multiplier: residual?,
        logits_scaling: logits?,
    });
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let (mut config, scanning) = gguf.hybrid()?;
    if gguf.flag(HAS_ROPE)?.unwrap_or(true) {
        config.rope = gguf.partial_rope(&config)?;
    }
    config.state_space = mamba2::read_gguf_sizes(gguf, scanning)?;
    config.experts = gguf.experts(&config, true)?;
    let shared_size = gguf.positive_count(SHARED_SIZE)?;
    config.experts.iter_mut().for_each(|experts| experts.shared_size = shared_size);
    with_multipliers(config, MULTIPLIERS.map(|key| gguf.settings.factor(key)))
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.outline(RMS_EPSILON);
    gguf.attention(config.attention_scale);
    gguf.number("attention.scale", config.attention_scale);
    let multipliers = [own.embedding_multiplier, own.residual_multiplier, own.logits_scaling];
    MULTIPLIERS.into_iter().zip(multipliers).for_each(|(key, it)| gguf.number(key, it));
    gguf.flag(HAS_ROPE, !config.rope.is_none());
    if !config.rope.is_none() {
        gguf.rope(RopeFactors::All);
    }
    if config.state_space.is_some() {
        mamba2::write_gguf_sizes(gguf, config);
        gguf.attending_layers(|layer| config.state_space_at(layer).is_none());
    }
    gguf.experts(true);
    if let Some(size) = config.experts.as_ref().and_then(|experts| experts.shared_size) {
        gguf.count(SHARED_SIZE, size);
    }
}
