//! Mamba: each layer is a causal convolution and a selective scan, with no attention.

use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, StateSpace};
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::{InHf, InHfIf};
use crate::arch::tensors::HfForm::LogOfNegative;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::json::Fields;
use crate::graph::{Builder, Function, NodeId};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "mamba",
    model_types: &["mamba"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS],
        hf_layers: "backbone.layers",
        hf_respellings: &[("backbone.embedding.", "backbone.embeddings.")],
        ..llama::NAMING
    },
    build,
    ..llama::ARCHITECTURE
};

/// Mamba has no positions, and states no length. This is what llama.cpp's files say.
pub(super) const ENDLESS_CONTEXT: usize = 1 << 20;
pub(super) const GROUPS: &str = "ssm.group_count";
const GGUF_KEYS: [&str; 4] =
    ["ssm.inner_size", "ssm.state_size", "ssm.conv_kernel", "ssm.time_step_rank"];

fn build(g: &mut Builder, c: &Config) {
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let Some(sizes) = &c.state_space else { continue };
        let mixed = mixer(g, c, sizes, normed, false);
        x = g.add("resid_post", &[x, mixed]);
    }
    layers::head(g, c, x);
}

/// With `has_norms`, the time step, B and C are normalised, as in Jamba.
pub(super) fn mixer(
    g: &mut Builder,
    config: &Config,
    sizes: &StateSpace,
    x: NodeId,
    has_norms: bool,
) -> NodeId {
    let input = g.matmul("ssm_in", x, sizes.inner_size);
    let gate = g.matmul("ssm_gate", x, sizes.inner_size);
    let input = g.conv("ssm_conv", input, sizes.conv_size, Function::Silu);
    let mut step = g.matmul("ssm_dt_low", input, sizes.step_rank);
    let mut b = g.matmul("ssm_b", input, sizes.state_size);
    let mut c = g.matmul("ssm_c", input, sizes.state_size);
    if has_norms {
        step = g.rms_norm("ssm_dt_norm", step, config.norm_epsilon);
        b = g.rms_norm("ssm_b_norm", b, config.norm_epsilon);
        c = g.rms_norm("ssm_c_norm", c, config.norm_epsilon);
    }
    let step = g.matmul("ssm_dt", step, sizes.inner_size);
    let scanned = g.scan("ssm_scan", [input, step, b, c, gate]);
    g.matmul("ssm_out", scanned, config.hidden_size)
}

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("embed", "token_embd.weight", "backbone.embeddings.weight"),
    tensor("attn_norm", "attn_norm.weight", "norm.weight"),
    tensor("ssm_in+ssm_gate", "ssm_in.weight", "mixer.in_proj.weight").bias(InHfIf("use_bias")),
    tensor("ssm_conv", "ssm_conv1d.weight", "mixer.conv1d.weight").bias(InHfIf("use_conv_bias")),
    tensor("ssm_dt_low+ssm_b+ssm_c", "ssm_x.weight", "mixer.x_proj.weight"),
    tensor("ssm_dt", "ssm_dt.weight", "mixer.dt_proj.weight").bias(InHf),
    tensor("ssm_scan", "ssm_a", "mixer.A_log").in_hf(LogOfNegative).bias_named("ssm_d", "mixer.D"),
    tensor("ssm_out", "ssm_out.weight", "mixer.out_proj.weight").bias(InHfIf("use_bias")),
    tensor("final_norm", "output_norm.weight", "backbone.norm_f.weight"),
    tensor("logits", "output.weight", "lm_head.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "eos_token_id": 0,
        "state_size": 16, "conv_kernel": 4, "expand": 2, "time_step_rank": "auto",
        "use_bias": false, "use_conv_bias": true, "layer_types": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.outline(ENDLESS_CONTEXT, "layer_norm_epsilon")?;
    let keys = ["expand", "state_size", "conv_kernel", "time_step_rank"];
    let mut sizes = read_hf_sizes(hf, keys, config.hidden_size, (0..config.layers).collect())?;
    sizes.inner_size = hf.all.count("intermediate_size")?.unwrap_or(sizes.inner_size);
    config.state_space = Some(sizes);
    Ok(config)
}

pub(super) fn read_hf_sizes(
    hf: &HfReader,
    [expand, state, conv, rank]: [&str; 4],
    hidden_size: usize,
    layers: Vec<usize>,
) -> Result<StateSpace> {
    let is_automatic = hf.all.get(rank).is_some_and(|value| value == "auto");
    Ok(StateSpace {
        inner_size: (hf.all.need(expand, Fields::number)? * hidden_size as f64) as usize,
        state_size: hf.count(state)?,
        conv_size: hf.count(conv)?,
        step_rank: if is_automatic { hidden_size.div_ceil(16) } else { hf.count(rank)? },
        groups: None,
        step_limits: None,
        layers,
    })
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    config.state_space = Some(read_gguf_sizes(gguf, (0..config.layers).collect())?);
    Ok(config)
}

pub(super) fn read_gguf_sizes(gguf: &mut GgufReader<'_>, layers: Vec<usize>) -> Result<StateSpace> {
    let [inner_size, state_size, conv_size, step_rank] = GGUF_KEYS.map(|key| gguf.count(key));
    Ok(StateSpace {
        inner_size: inner_size?,
        state_size: state_size?,
        conv_size: conv_size?,
        step_rank: step_rank?,
        groups: None,
        step_limits: None,
        layers,
    })
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.outline(RMS_EPSILON);
    config.state_space.iter().for_each(|sizes| write_gguf_sizes(gguf, sizes));
}

pub(super) fn write_gguf_sizes(gguf: &mut GgufWriter<'_>, sizes: &StateSpace) {
    let values = [sizes.inner_size, sizes.state_size, sizes.conv_size, sizes.step_rank];
    GGUF_KEYS.into_iter().zip(values).for_each(|(key, value)| gguf.count(key, value));
    if let Some(groups) = sizes.groups {
        gguf.count(GROUPS, groups);
    }
}
