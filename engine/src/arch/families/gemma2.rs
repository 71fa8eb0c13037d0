//! Gemma 2: a norm after each block too, soft caps, and a window in every other layer.

use serde_json::{Value, json};

use super::{gemma, llama};
use crate::arch::config::{Config, Window, inverse_root};
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON, RopeFactors, SLIDING_BASE};
use crate::arch::hf::{HfReader, overriding};
use crate::arch::tensors::HfForm::LessOne;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Metadata;
use crate::graph::{Builder, Function, NodeId, Rope};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gemma2",
    model_types: &["gemma2"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, gemma::TENSORS, llama::TENSORS], ..llama::NAMING },
    build: |g, c| build(g, c, layers::project_qkv),
    ..gemma::ARCHITECTURE
};

/// The last layer of each such period has no window.
const PERIOD: usize = 2;
const SCORE_CAP: &str = "attn_logit_softcapping";
pub(super) const LOGIT_CAP: &str = "final_logit_softcapping";

pub(super) fn build(
    g: &mut Builder,
    c: &Config,
    project_qkv: fn(&mut Builder, &Config, NodeId) -> [NodeId; 3],
) {
    let mut x = gemma::embed(g, c);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let qkv = project_qkv(g, c, normed);
        let qkv = layers::rotate_qk(g, c, layer, qkv);
        let attended = layers::attend(g, c, layer, qkv);
        let attended = g.rms_norm("attn_out_norm", attended, c.norm_epsilon);
        x = g.add("resid_mid", &[x, attended]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let fed = layers::feed_forward(g, c, layer, normed);
        let fed = g.rms_norm("ffn_out_norm", fed, c.norm_epsilon);
        x = g.add("resid_post", &[x, fed]);
    }
    layers::head(g, c, x);
}

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("attn_out_norm", "post_attention_norm.weight", "post_attention_layernorm.weight").in_hf(LessOne),
    tensor("ffn_norm", "ffn_norm.weight", "pre_feedforward_layernorm.weight").in_hf(LessOne),
    tensor("ffn_out_norm", "post_ffw_norm.weight", "post_feedforward_layernorm.weight").in_hf(LessOne),
];

/// Those that Gemma 3 has too.
pub(super) fn shared_hf_defaults() -> Value {
    let own = json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "layer_types": null,
    });
    overriding(gemma::hf_defaults("gemma"), own)
}

fn hf_defaults(_: &str) -> Value {
    overriding(shared_hf_defaults(), json!({SCORE_CAP: 50, LOGIT_CAP: 30}))
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = read_hf_sizes(hf)?;
    config.rope = hf.rope(&config)?;
    config.window = read_hf_window(hf, &config, &config.rope, PERIOD)?;
    Ok(config)
}

pub(super) fn read_hf_sizes(hf: &HfReader) -> Result<Config> {
    hf.expect_activation("hidden_activation", &[Function::GeluTanh])?;
    let mut config = hf.transformer("rms_norm_eps")?;
    if let Some(size) = hf.own.number("query_pre_attn_scalar")? {
        config.attention_scale = inverse_root(size);
    }
    config.score_cap = hf.factor(SCORE_CAP)?;
    config.logit_cap = hf.factor(LOGIT_CAP)?;
    Ok(config)
}

pub(super) fn read_hf_window(
    hf: &HfReader,
    config: &Config,
    rope: &Rope,
    period: usize,
) -> Result<Option<Window>> {
    let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
    if hf.own.get("sliding_window").is_none()
        && hf.sliding_layers(config.layers, slides)?.contains(&true)
    {
        return Err(
            "`sliding_window` is null, but some layers slide; expected a whole number".into()
        );
    }
    hf.window(config.layers, rope, slides)
}

/// llama.cpp knows the model of 27 billion weights, which is scaled differently, by its layers.
pub(super) fn implied_scale(config: &Config, layers_of_27b: usize) -> f32 {
    let is_27b = config.layers == layers_of_27b;
    inverse_root(if is_27b { config.hidden_size / config.heads } else { config.head_dim } as f64)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(RMS_EPSILON)?;
    config.attention_scale = gguf.attention_scale(implied_scale(&config, 46))?;
    config.rope = gguf.rope(&config)?;
    let base = gguf.settings.factor(SLIDING_BASE)?.unwrap_or(config.rope.base);
    let local = Rope { base, ..config.rope.clone() };
    config.window = gguf.periodic_window(&config, &local, PERIOD, Some(4096))?;
    let mut cap = |setting, usual| -> Result<_> {
        let cap = gguf.settings.get(setting, Metadata::number)?.unwrap_or(usual) as f32;
        Ok(Some(cap).filter(|&cap| cap != 0.0))
    };
    config.score_cap = cap(SCORE_CAP, 50.0)?;
    config.logit_cap = cap(LOGIT_CAP, 30.0)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.outline(RMS_EPSILON);
    gguf.attention(implied_scale(config, 46));
    gguf.rope(RopeFactors::None);
    gguf.periodic_window(PERIOD);
    gguf.number(SCORE_CAP, config.score_cap.unwrap_or(0.0));
    gguf.number(LOGIT_CAP, config.logit_cap.unwrap_or(0.0));
    gguf.llama_cpp_ignores("lack of soft caps", config.score_cap.and(config.logit_cap).is_none());
}
