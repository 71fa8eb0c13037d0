//! Mamba-2: Mamba with heads, one decay for each, and B and C for each group of them.

use serde_json::{Value, json};

use super::{llama, mamba};
use crate::arch::config::{Config, StateSpace};
use crate::arch::gguf::{GgufReader, GgufWriter, HEADS, RMS_EPSILON};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::HfForm::LogOfNegative;
use crate::arch::tensors::{Format, Place, Slot, Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Metadata;
use crate::graph::{Builder, Function, Node, NodeId, Rule};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "mamba2",
    model_types: &["mamba2"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, mamba::TENSORS],
        rearrange,
        ..mamba::ARCHITECTURE.tensors
    },
    build,
    ..llama::ARCHITECTURE
};

const UNLIMITED: [f32; 2] = [0.0, f32::INFINITY];
/// Our own keys.
const STEP_LIMITS: [&str; 2] = ["ssm.time_step_min", "ssm.time_step_max"];

fn build(g: &mut Builder, c: &Config) {
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let Some(space) = &c.state_space else { continue };
        let mixed = mixer(g, c, space, normed);
        x = g.add("resid_post", &[x, mixed]);
    }
    layers::head(g, c, x);
}

pub(super) fn mixer(g: &mut Builder, c: &Config, space: &StateSpace, x: NodeId) -> NodeId {
    let sizes = space.matrices();
    let input = g.matmul("ssm_in", x, space.inner_size + 2 * sizes.key_heads * sizes.key_dim);
    let gate = g.matmul("ssm_gate", x, space.inner_size);
    let step = g.matmul("ssm_step", x, sizes.heads);
    let input = g.conv("ssm_conv", input, space.conv_size, Function::Silu);
    let rule = Rule::Mamba2 { step_limits: space.step_limits.unwrap_or(UNLIMITED) };
    let scanned = g.linear_attention("ssm_scan", &[input, step], sizes, rule);
    let gated = g.gated("ssm_gated", Function::Silu, gate, scanned);
    let normed =
        g.group_norm("ssm_norm", gated, space.inner_size / sizes.key_heads, c.norm_epsilon);
    g.matmul("ssm_out", normed, c.hidden_size)
}

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("ssm_gate+ssm_in+ssm_step", "ssm_in.weight", "mixer.in_proj.weight").bias(InHfIf("use_bias")),
    tensor("ssm_conv", "ssm_conv1d.weight", "mixer.conv1d.weight").bias(InHfIf("use_conv_bias")),
    tensor("ssm_scan.dt_bias", "ssm_dt.bias", "mixer.dt_bias"),
    tensor("ssm_scan.a", "ssm_a", "mixer.A_log").in_hf(LogOfNegative),
    tensor("ssm_scan.d", "ssm_d", "mixer.D"),
    tensor("ssm_norm", "ssm_norm.weight", "mixer.norm.weight"),
    tensor("ssm_out", "ssm_out.weight", "mixer.out_proj.weight").bias(InHfIf("use_bias")),
];

/// llama.cpp wants these vectors as matrices.
pub(super) fn rearrange(c: &Config, format: Format, node: &Node, _: Slot, place: &mut Place) {
    let Some(space) = c.state_space.as_ref().filter(|_| format == Format::Gguf) else { return };
    let groups = space.matrices().key_heads;
    match node.role() {
        "ssm_scan" if !place.name.ends_with(".bias") => place.shape.push(1),
        "ssm_norm" => place.shape = vec![groups, space.inner_size / groups],
        _ => {}
    }
}

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64,
        "layer_norm_epsilon": 1e-5, "eos_token_id": 2, "layer_types": null,
        "num_heads": 128, "head_dim": 64, "state_size": 128, "n_groups": 8, "conv_kernel": 4,
        "use_bias": false, "use_conv_bias": true,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.outline(mamba::ENDLESS_CONTEXT, "layer_norm_epsilon")?;
    let keys = ["num_heads", "n_groups", "state_size", "conv_kernel"];
    let inner_size = hf.count("num_heads")?.saturating_mul(hf.count("head_dim")?);
    config.state_space = read_hf_sizes(hf, keys, inner_size, (0..config.layers).collect())?;
    Ok(config)
}

/// `None` if there are no such layers.
pub(super) fn read_hf_sizes(
    hf: &HfReader,
    [heads, groups, state, conv]: [&str; 4],
    inner_size: usize,
    layers: Vec<usize>,
) -> Result<Option<StateSpace>> {
    if layers.is_empty() {
        return Ok(None);
    }
    Ok(Some(StateSpace {
        inner_size,
        state_size: hf.count(state)?,
        conv_size: hf.count(conv)?,
        step_rank: hf.count(heads)?,
        groups: Some(hf.count(groups)?),
        step_limits: read_hf_limits(hf)?.filter(|&limits| limits != UNLIMITED),
        layers,
    }))
}

fn read_hf_limits(hf: &HfReader) -> Result<Option<[f32; 2]>> {
    let Some(given) = hf.all.get("time_step_limit") else { return Ok(None) };
    let number = |value: &Value| match value.get("__float__").unwrap_or(value) {
        // Writers of strict JSON turn infinity into either.
        Value::Null => Some(f32::INFINITY),
        Value::String(text) => text.parse().ok(),
        other => other.as_f64().map(|number| number as f32),
    };
    let limits =
        given.as_array().and_then(|all| all.iter().map(number).collect::<Option<Vec<_>>>());
    match limits.and_then(|limits| limits.try_into().ok()) {
        None => {
            Err(format!("`time_step_limit` is {:.60}, expected two numbers", given.to_string()))
        }
        limits => Ok(limits),
    }
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    config.state_space = read_gguf_sizes(gguf, (0..config.layers).collect())?;
    Ok(config)
}

pub(super) fn read_gguf_sizes(
    gguf: &mut GgufReader<'_>,
    layers: Vec<usize>,
) -> Result<Option<StateSpace>> {
    if layers.is_empty() {
        return Ok(None);
    }
    let mut limits = UNLIMITED;
    for (limit, key) in limits.iter_mut().zip(STEP_LIMITS) {
        *limit = gguf.settings.get(key, Metadata::number)?.map_or(*limit, |it| it as f32);
    }
    Ok(Some(StateSpace {
        groups: Some(gguf.count(mamba::GROUPS)?),
        step_limits: Some(limits).filter(|&limits| limits != UNLIMITED),
        ..mamba::read_gguf_sizes(gguf, layers)?
    }))
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.outline(RMS_EPSILON);
    // Some versions of llama.cpp look for the state space's heads here.
    let heads = config.state_space.as_ref().map_or(0, |space| space.step_rank);
    gguf.count(HEADS, heads);
    write_gguf_sizes(gguf, config);
}

pub(super) fn write_gguf_sizes(gguf: &mut GgufWriter<'_>, config: &Config) {
    let Some(space) = &config.state_space else { return };
    mamba::write_gguf_sizes(gguf, space);
    for (key, limit) in STEP_LIMITS.into_iter().zip(space.step_limits.into_iter().flatten()) {
        gguf.number(key, limit);
    }
    gguf.llama_cpp_ignores("limits of the time step", space.step_limits.is_some());
    gguf.llama_cpp_refuses(
        "an inner size that is no multiple of its state size",
        !space.inner_size.is_multiple_of(space.state_size),
    );
}
