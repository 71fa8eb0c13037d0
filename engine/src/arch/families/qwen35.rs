//! Qwen3.5: a gated delta net in most layers, and attention with a gate in the rest.

use serde_json::{Value, json};

use super::{llama, mamba, qwen3_moe};
use crate::arch::config::{Config, StateSpace, layers_where, periodic};
use crate::arch::gguf::{
    EXPERT_SIZE, GgufReader, GgufWriter, RMS_EPSILON, RopeFactors, SHARED_SIZE,
};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::layers;
use crate::arch::middle::Middle;
use crate::arch::tensors::HfForm::{LessOne, LogOfNegative};
use crate::arch::tensors::{Format, Place, Slot, Stored, Tensors, tensor};
use crate::arch::{Architecture, Family, Result, mixture};
use crate::format::gguf::value::Value as GgufValue;
use crate::format::tensor::RowOrder;
use crate::graph::{Builder, Function, Matrices, Node, NodeId, Rule, Stretch};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen35",
    model_types: &["qwen3_5_text"],
    hf_defaults,
    read_hf,
    complete_gguf: qwen3_moe::complete_gguf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, qwen3_moe::TENSORS, llama::TENSORS],
        rearrange,
        ..llama::NAMING
    },
    build,
    ..llama::ARCHITECTURE
};

const INTERVAL: &str = "full_attention_interval";
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
const SECTIONS: &str = "rope.dimension_sections";

fn build(g: &mut Builder, c: &Config) {
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let mixed = match c.state_space_at(layer) {
            Some(sizes) => delta_net(g, c, sizes, normed),
            None => gated_attention(g, c, layer, normed),
        };
        x = g.add("resid_mid", &[x, mixed]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let fed = feed_forward(g, c, layer, normed);
        x = g.add("resid_post", &[x, fed]);
    }
    layers::head(g, c, x);
}

fn delta_net(g: &mut Builder, c: &Config, space: &StateSpace, x: NodeId) -> NodeId {
    let sizes @ Matrices { heads, key_heads, key_dim, value_dim, .. } = space.matrices();
    let q = g.matmul("ssm_q", x, key_heads * key_dim);
    let k = g.matmul("ssm_k", x, key_heads * key_dim);
    let v = g.matmul("ssm_v", x, space.inner_size);
    let gate = g.matmul("ssm_gate", x, space.inner_size);
    let [beta, alpha] = if c.family == Family::Qwen3Next {
        let (both, members) = (g.matmul("ssm_ba", x, 2 * heads), heads / key_heads);
        [("ssm_beta", 0..members), ("ssm_alpha", members..2 * members)]
            .map(|(role, part)| g.part_of_heads(role, both, key_heads, part))
    } else {
        ["ssm_beta", "ssm_alpha"].map(|role| g.matmul(role, x, heads))
    };
    let [q, k, v] = [("ssm_q_conv", q), ("ssm_k_conv", k), ("ssm_v_conv", v)]
        .map(|(role, x)| g.conv(role, x, space.conv_size, Function::Silu));
    let scanned = g.linear_attention("ssm_scan", &[q, k, v, beta, alpha], sizes, Rule::GatedDelta);
    let normed = g.head_norm("ssm_norm", scanned, value_dim, c.norm_epsilon);
    let mut gated = g.gated("ssm_gated", Function::Silu, gate, normed);
    // Quantized columns cannot be put back in order, so the input takes on theirs.
    if let Some(order) = tiling(c, 1) {
        let mut sources: Vec<_> = (0..heads).collect();
        sources.sort_by_key(|&head| order.stored(head));
        let stretch = |head| Stretch { input: 0, start: head * value_dim, len: value_dim };
        gated = g.gather("ssm_tiled", &[gated], sources.into_iter().map(stretch));
    }
    g.matmul("ssm_out", gated, c.hidden_size)
}

fn gated_attention(g: &mut Builder, c: &Config, layer: usize, x: NodeId) -> NodeId {
    let both = g.matmul("q", x, 2 * c.heads * c.head_dim);
    let k = g.matmul("k", x, c.kv_heads * c.head_dim);
    let v = g.matmul("v", x, c.kv_heads * c.head_dim);
    let q = g.part_of_heads("query", both, c.heads, 0..c.head_dim);
    let gate = g.part_of_heads("attn_gate", both, c.heads, c.head_dim..2 * c.head_dim);
    let qkv = layers::norm_qk(g, c, [q, k, v]);
    let qkv = layers::rotate_qk(g, c, layer, qkv);
    let attended = g.attention("attn", qkv, layers::attention_at(c, layer));
    let gated = g.gated("attn_gated", Function::Sigmoid, gate, attended);
    g.matmul("attn_out", gated, c.hidden_size)
}

/// The shared expert has a weight of its own.
fn feed_forward(g: &mut Builder, c: &Config, layer: usize, x: NodeId) -> NodeId {
    let shared = c.experts_at(layer).and_then(|experts| Some((experts, experts.shared_size?)));
    let Some((experts, size)) = shared else { return layers::feed_forward(g, c, layer, x) };
    let route = mixture::route(g, experts, x);
    let sum = mixture::routed(g, experts, Middle::of(c), x, route, "expert_sum");
    let score = g.matmul("shared_score", x, 1);
    let shared = mixture::shared(g, size, Middle::of(c), x);
    let weight = g.activation("shared_weight", Function::Sigmoid, score);
    let weighted = g.expert_sum("shared_weighted", shared, weight);
    g.add("ffn_out", &[sum, weighted])
}

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("attn_norm", "attn_norm.weight", "input_layernorm.weight").in_hf(LessOne),
    tensor("ssm_q+ssm_k+ssm_v", "attn_qkv.weight", "linear_attn.in_proj_qkv.weight"),
    tensor("ssm_gate", "attn_gate.weight", "linear_attn.in_proj_z.weight"),
    tensor("ssm_q+ssm_k+ssm_v+ssm_gate", "ssm_in.weight", "linear_attn.in_proj_qkvz.weight"),
    tensor("ssm_beta", "ssm_beta.weight", "linear_attn.in_proj_b.weight"),
    tensor("ssm_alpha", "ssm_alpha.weight", "linear_attn.in_proj_a.weight"),
    tensor("ssm_ba", "ssm_ba.weight", "linear_attn.in_proj_ba.weight"),
    tensor("ssm_q_conv+ssm_k_conv+ssm_v_conv", "ssm_conv1d.weight", "linear_attn.conv1d.weight"),
    tensor("ssm_scan.dt_bias", "ssm_dt.bias", "linear_attn.dt_bias"),
    tensor("ssm_scan.a", "ssm_a", "linear_attn.A_log").in_hf(LogOfNegative),
    tensor("ssm_norm", "ssm_norm.weight", "linear_attn.norm.weight"),
    tensor("ssm_out", "ssm_out.weight", "linear_attn.out_proj.weight"),
    tensor("q_norm", "attn_q_norm.weight", "self_attn.q_norm.weight").in_hf(LessOne),
    tensor("k_norm", "attn_k_norm.weight", "self_attn.k_norm.weight").in_hf(LessOne),
    tensor("ffn_norm", "post_attention_norm.weight", "post_attention_layernorm.weight").in_hf(LessOne),
    tensor("shared_score", "ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight"),
    tensor("shared_gate", "ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"),
    tensor("shared_up", "ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"),
    tensor("shared_out", "ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"),
    tensor("final_norm", "output_norm.weight", "model.norm.weight").in_hf(LessOne),
];

/// The order of the value heads in GGUF, for heads of `size` rows, if it is not their own.
fn tiling(c: &Config, size: usize) -> Option<RowOrder> {
    let Matrices { heads, key_heads, .. } = c.state_space.as_ref()?.matrices();
    let order = RowOrder::Tiled { size, groups: key_heads, members: heads / key_heads };
    (heads > key_heads && c.family != Family::Qwen3Next).then_some(order)
}

fn rearrange(c: &Config, format: Format, node: &Node, slot: Slot, place: &mut Place) {
    let Some(space) = c.state_space.as_ref().filter(|_| slot != Slot::Bias) else { return };
    let Matrices { key_heads, value_dim, .. } = space.matrices();
    let tiled = |size| tiling(c, size).unwrap_or(RowOrder::Natural);
    match (format, node.role()) {
        // Qwen3-Next has all four parts for one key head, and then for the next.
        _ if place.name.ends_with("in_proj_qkvz.weight")
            || place.name.ends_with("ssm_in.weight") =>
        {
            let (run, period) = (node.width / key_heads, place.shape[0] / key_heads);
            place.first /= key_heads;
            place.order = RowOrder::Spaced { run, period };
        }
        (Format::Gguf, "ssm_v" | "ssm_v_conv" | "ssm_gate") => place.order = tiled(value_dim),
        (Format::Gguf, "ssm_beta" | "ssm_alpha" | "ssm_scan") => place.order = tiled(1),
        (Format::Hf, "ssm_out") => place.node_columns = tiled(value_dim),
        _ => {}
    }
}

pub(super) fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "attention_bias": false,
        "partial_rotary_factor": 0.25, "layer_types": null, INTERVAL: 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    hf.expect("attn_output_gate", true)?;
    let mut config = hf.transformer("rms_norm_eps")?;
    // The three axes of an image's positions are the same in a text.
    let rope = RopeReader::new(&hf.all, config.head_dim);
    config.rope = RopeReader { may_be_partial: true, known: &["mrope_section"], ..rope }.read()?;

    let kinds = [("linear_attention", true), ("full_attention", false)];
    let listed = hf.layer_kinds("layer_types", config.layers, &kinds)?;
    let recurs = listed.unwrap_or(periodic(hf.count(INTERVAL)?, config.layers));
    let heads = hf.count("linear_num_value_heads")?;
    let space = StateSpace {
        inner_size: heads.saturating_mul(hf.count("linear_value_head_dim")?),
        state_size: hf.count("linear_key_head_dim")?,
        conv_size: hf.count("linear_conv_kernel_dim")?,
        step_rank: heads,
        groups: Some(hf.count("linear_num_key_heads")?),
        step_limits: None,
        layers: layers_where(config.layers, |layer| recurs[layer]),
    };
    config.state_space = Some(space).filter(|space| !space.layers.is_empty());

    if hf.expert_count()?.is_some() {
        let normalises = hf.own.flag("norm_topk_prob")?.unwrap_or(true);
        config.experts = qwen3_moe::read_hf_experts(hf, config.layers, normalises)?;
    }
    if let Some(experts) = &mut config.experts {
        experts.shared_size = Some(hf.count("shared_expert_intermediate_size")?);
    }
    config.forget_dense_size();
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(RMS_EPSILON)?;
    config.rope = gguf.partial_rope(&config)?;
    gguf.ignore(&[SECTIONS]);

    let interval = gguf.optional_count(INTERVAL)?.unwrap_or(4);
    let listed = gguf.layer_flags(RECURRENT_LAYERS, config.layers)?;
    let recurs = listed.unwrap_or(periodic(interval, config.layers));
    let layers = layers_where(config.layers, |layer| recurs[layer]);
    if !layers.is_empty() {
        let groups = Some(gguf.count(mamba::GROUPS)?);
        config.state_space = Some(StateSpace { groups, ..mamba::read_gguf_sizes(gguf, layers)? });
    }

    config.experts = gguf.experts(&config, true)?;
    if let Some(experts) = &mut config.experts {
        experts.shared_size = Some(gguf.optional_count(SHARED_SIZE)?.unwrap_or(config.ffn_size));
    }
    config.forget_dense_size();
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.transformer(RMS_EPSILON);
    gguf.rope(RopeFactors::None);
    if config.family != Family::Qwen3Next {
        let pairs = config.rope.channels as i32 / 2;
        gguf.set(SECTIONS, GgufValue::i32s(&[(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]));
    }

    let recurs: Vec<_> = (0..config.layers).map(|it| config.state_space_at(it).is_some()).collect();
    match (1..=config.layers + 1).find(|&interval| periodic(interval, config.layers) == recurs) {
        Some(interval) => gguf.count(INTERVAL, interval),
        None => gguf.set(RECURRENT_LAYERS, GgufValue::bools(&recurs)),
    }
    if let Some(space) = &config.state_space {
        mamba::write_gguf_sizes(gguf, space);
        let Matrices { key_dim, value_dim, .. } = space.matrices();
        gguf.llama_cpp_refuses(
            "keys and values of different sizes in its delta net",
            key_dim != value_dim,
        );
    }

    gguf.experts(true);
    if let Some(experts) = &config.experts {
        gguf.count(EXPERT_SIZE, experts.ffn_size);
        gguf.count(SHARED_SIZE, experts.shared_size.unwrap_or(0));
    }
}
