//! Mamba-3: a complex state, the trapezoidal rule, and one or several inputs and outputs for each
//! head. Some layers may have attention in its place, and latent experts in place of their MLP.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{llama, mamba, nemotron_h};
use crate::arch::config::{
    Config, StateSpace, check_factor, check_multiple, check_size, inverse_root, layers_where,
};
use crate::arch::gguf::{FFN_SIZE, GgufReader, GgufWriter, HEADS, RMS_EPSILON, RopeFactors};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::InHfUnless;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers, mixture};
use crate::graph::{Builder, Mamba3, Matrices, NodeId, Rope, Rule};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "mamba3",
    model_types: &["mamba3"],
    hf_defaults,
    hf_aliases: &[
        ("d_model", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("tie_embeddings", "tie_word_embeddings"),
    ],
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, nemotron_h::EXPERT_TENSORS, mamba::TENSORS],
        hf_respellings: &[
            ("backbone.embedding.", "backbone.embeddings."),
            (".mlp.gate.", ".mixer.gate."),
            (".mlp.experts.", ".mixer.experts."),
            (".mlp.shared_experts.", ".mixer.shared_experts."),
            (".mlp.fc1_latent", ".mixer.fc1_latent"),
            (".mlp.fc2_latent", ".mixer.fc2_latent"),
        ],
        ..mamba::ARCHITECTURE.tensors
    },
    build,
    ..llama::ARCHITECTURE
};

#[derive(Default, Serialize, Deserialize)]
struct Own {
    /// Pairs of the state's channels that turn.
    angles: usize,
    /// `None` for a single input and output.
    mimo_rank: Option<usize>,
    decay_floor: f32,
    has_output_norm: bool,
}

const EPSILON: f32 = 1e-5;
const ANGLES: &str = "ssm.angle_count";
const MIMO_RANK: &str = "ssm.mimo_rank";
const DECAY_FLOOR: &str = "ssm.decay_floor";
const HAS_NORM: &str = "ssm.has_norm";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let mixed = match c.state_space_at(layer) {
            Some(space) => mixer(g, c, &own, space, normed),
            None => {
                let qkv = layers::project_qkv(g, c, normed);
                let qkv = if c.rope.is_none() { qkv } else { layers::rotate_qk(g, c, layer, qkv) };
                layers::attend(g, c, layer, qkv)
            }
        };
        if c.ffn_size == 0 && c.experts_at(layer).is_none() {
            x = g.add("resid_post", &[x, mixed]);
            continue;
        }
        x = g.add("resid_mid", &[x, mixed]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let fed = match c.experts_at(layer) {
            Some(experts) => mixture::block(g, experts, nemotron_h::EXPERTS, normed),
            None => layers::feed_forward(g, c, layer, normed),
        };
        x = g.add("resid_post", &[x, fed]);
    }
    layers::head(g, c, x);
}

fn mixer(g: &mut Builder, config: &Config, own: &Own, space: &StateSpace, x: NodeId) -> NodeId {
    let Matrices { heads, key_heads: groups, key_dim, .. } = space.matrices();
    let rank = own.mimo_rank.unwrap_or(1);
    let [input, gate] = ["ssm_in", "ssm_gate"].map(|role| g.matmul(role, x, space.inner_size));
    let [b, c] = ["ssm_b", "ssm_c"].map(|role| g.matmul(role, x, rank * groups * key_dim));
    let [step, decay, trap] =
        ["ssm_step", "ssm_decay", "ssm_trap"].map(|role| g.matmul(role, x, heads));
    let angles = g.matmul("ssm_angles", x, own.angles);
    let b = g.head_norm("ssm_b_norm", b, key_dim, config.norm_epsilon);
    let c = g.head_norm("ssm_c_norm", c, key_dim, config.norm_epsilon);
    let sizes = Matrices { key_heads: heads, rank, angles: own.angles, ..space.matrices() };
    let rule = Rule::Mamba3(Mamba3 {
        groups,
        is_mimo: own.mimo_rank.is_some(),
        decay_floor: own.decay_floor,
        norm_epsilon: own.has_output_norm.then_some(config.norm_epsilon),
    });
    let inputs = [input, gate, b, c, step, decay, trap, angles];
    let scanned = g.linear_attention("ssm_scan", &inputs, sizes, rule);
    g.matmul("ssm_out", scanned, config.hidden_size)
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("ssm_gate+ssm_in+ssm_b+ssm_c+ssm_step+ssm_decay+ssm_trap+ssm_angles", "ssm_in.weight", "mixer.in_proj.weight"),
    tensor("ssm_b_norm", "ssm_b_norm.weight", "mixer.B_norm.weight"),
    tensor("ssm_c_norm", "ssm_c_norm.weight", "mixer.C_norm.weight"),
    tensor("ssm_scan.dt_bias", "ssm_dt.bias", "mixer.dt_bias"),
    tensor("ssm_scan.d", "ssm_d", "mixer.D"),
    tensor("ssm_scan.b_bias", "ssm_b.bias", "mixer.B_bias"),
    tensor("ssm_scan.c_bias", "ssm_c.bias", "mixer.C_bias"),
    tensor("ssm_scan.mimo_x", "ssm_mimo_x", "mixer.mimo_x"),
    tensor("ssm_scan.mimo_z", "ssm_mimo_z", "mixer.mimo_z"),
    tensor("ssm_scan.mimo_o", "ssm_mimo_o", "mixer.mimo_o"),
    tensor("ssm_scan.norm", "ssm_norm.weight", "mixer.norm.weight"),
    tensor("q+k+v", "attn_qkv.weight", "mixer.in_proj.weight").bias(InHfUnless("attn_cfg", "qkv_proj_bias")),
    tensor("attn_out", "attn_output.weight", "mixer.out_proj.weight").bias(InHfUnless("attn_cfg", "out_proj_bias")),
    tensor("ffn_norm", "ffn_norm.weight", "norm2.weight"),
    tensor("ffn_gate", "ffn_gate.weight", ""),
    tensor("ffn_up", "ffn_up.weight", ""),
    tensor("ffn_up+ffn_gate", "", "mlp.fc1.weight"),
    tensor("ffn_out", "ffn_down.weight", "mlp.fc2.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 50277, "pad_vocab_size_multiple": 8, "hidden_size": 2560,
        "num_hidden_layers": 64, "d_intermediate": 0, "tie_word_embeddings": true,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let padded =
        hf.count("vocab_size")?.checked_next_multiple_of(hf.count("pad_vocab_size_multiple")?);
    let hf = &hf.with("vocab_size", padded.unwrap_or(0)).with("epsilon", EPSILON);
    let mut config = hf.outline(mamba::ENDLESS_CONTEXT, "epsilon")?;
    config.ffn_size = hf.count("d_intermediate")?.min(1 << 30).next_multiple_of(128);
    let [attending, routing] = ["attn_layer_idx", "moe_layer_idx"].map(|key| {
        let listed = hf.all.numbers(key)?.unwrap_or_default();
        let layers = layers_where(config.layers, |layer| listed.contains(&(layer as f32)));
        match layers.len() == listed.len() {
            true => Ok(layers),
            false => Err(format!(
                "`{key}` has another form than expected: different numbers below {}",
                config.layers
            )),
        }
    });
    let attending = attending?;
    if !attending.is_empty() {
        read_hf_attention(hf, &mut config)?;
    }
    config.experts = nemotron_h::read_hf_experts(
        &hf.nested("moe_cfg", nemotron_h::expert_defaults())?,
        routing?,
    )?;

    let defaults = json!({
        "layer": "Mamba3", "d_state": 128, "expand": 2, "headdim": 64, "ngroups": 1,
        "rope_fraction": 0.5, "A_floor": 1e-4, "is_outproj_norm": false, "is_mimo": false, "mimo_rank": 4,
        // These are for training, or choose among kernels.
        "dt_min": null, "dt_max": null, "dt_init_floor": null, "dropout": null, "chunk_size": null,
        "fuse_pregate_headwise_norm": null,
    });
    let ssm = hf.nested("ssm_cfg", defaults)?;
    ssm.expect("layer", "Mamba3")?;
    let share = |key, size: usize| {
        Ok::<_, String>((ssm.all.number(key)?.unwrap_or(0.0) * size as f64) as usize)
    };
    let (inner_size, state_size) = (share("expand", config.hidden_size)?, ssm.count("d_state")?);
    check_multiple(
        "inner size of the state space",
        inner_size,
        "channels of a head",
        ssm.count("headdim")?,
    )?;
    config.state_space = Some(StateSpace {
        inner_size,
        state_size,
        conv_size: 1,
        step_rank: inner_size / ssm.count("headdim")?,
        groups: Some(ssm.count("ngroups")?),
        step_limits: None,
        layers: layers_where(config.layers, |layer| !attending.contains(&layer)),
    });
    let own = Own {
        angles: share("rope_fraction", state_size)? / 2,
        mimo_rank: ssm.flag("is_mimo")?.then_some(ssm.count("mimo_rank")?),
        decay_floor: ssm.factor("A_floor")?.unwrap_or(0.0),
        has_output_norm: ssm.flag("is_outproj_norm")?,
    };
    finish(config, own)
}

fn read_hf_attention(hf: &HfReader, config: &mut Config) -> Result<()> {
    let defaults = json!({
        "num_heads": null, "num_heads_kv": null, "head_dim": null, "softmax_scale": null,
        "qkv_proj_bias": true, "out_proj_bias": true, "causal": false, "d_conv": 0, "mlp_dim": 0,
        "rotary_emb_dim": 0, "rotary_emb_base": 1e4, "rotary_emb_interleaved": false,
    });
    let given = hf.nested("attn_cfg", defaults)?;
    given.expect("causal", true)?;
    given.expect("rotary_emb_interleaved", false)?;
    ["d_conv", "mlp_dim"].into_iter().try_for_each(|key| given.expect(key, 0))?;
    config.heads = given.count("num_heads")?;
    config.kv_heads = given.all.count("num_heads_kv")?.unwrap_or(config.heads);
    config.head_dim =
        given.all.count("head_dim")?.unwrap_or(config.hidden_size / config.heads.max(1));
    Config { ffn_size: 1, ..config.clone() }.check_transformer()?;
    config.attention_scale =
        given.factor("softmax_scale")?.unwrap_or(inverse_root(config.head_dim as f64));
    if let channels @ 1.. = given.count("rotary_emb_dim")? {
        config.rope = Rope::plain(given.factor("rotary_emb_base")?.unwrap_or(1e4), channels);
    }
    Ok(())
}

/// Checks the family's own settings, and keeps them.
fn finish(mut config: Config, own: Own) -> Result<Config> {
    let state_size = config.state_space.as_ref().map_or(0, |space| space.state_size);
    check_multiple("state size", state_size, "parts of a complex number", 2)?;
    check_size("count of the state's angles", own.angles, state_size / 2)?;
    check_size("rank of the inputs and outputs", own.mimo_rank.unwrap_or(1), 1 << 6)?;
    check_size("feed-forward size", config.ffn_size.max(1), 1 << 22)?;
    check_factor("floor of A", own.decay_floor)?;
    config.set_own(own);
    Ok(config)
}

/// llama.cpp has no such architecture, so these keys are our own.
fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    let mut scanning = (0..config.layers).collect();
    if gguf.count(HEADS)? > 0 {
        (config, scanning) = gguf.with_attention_in_some(Config { ffn_size: 1, ..config })?;
        if gguf.optional_count("rope.dimension_count")? > Some(0) {
            config.rope = gguf.partial_rope(&config)?;
        }
    }
    config.ffn_size = gguf.count(FFN_SIZE)?;
    config.experts = nemotron_h::read_gguf_experts(gguf, &config)?;
    let groups = Some(gguf.count(mamba::GROUPS)?);
    config.state_space = Some(StateSpace { groups, ..mamba::read_gguf_sizes(gguf, scanning)? });
    let own = Own {
        angles: gguf.count(ANGLES)?,
        mimo_rank: Some(gguf.count(MIMO_RANK)?).filter(|&rank| rank > 0),
        decay_floor: gguf.settings.factor(DECAY_FLOOR)?.unwrap_or(0.0),
        has_output_norm: gguf.flag(HAS_NORM)?.unwrap_or(false),
    };
    finish(config, own)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.outline(RMS_EPSILON);
    if config.heads > 0 {
        gguf.attention(inverse_root(config.head_dim as f64));
        gguf.attending_layers(|layer| config.state_space_at(layer).is_none());
    }
    gguf.rope(RopeFactors::None);
    nemotron_h::write_gguf_experts(gguf, config);
    config.state_space.iter().for_each(|space| mamba::write_gguf_sizes(gguf, space));
    gguf.count(ANGLES, own.angles);
    gguf.count(MIMO_RANK, own.mimo_rank.unwrap_or(0));
    gguf.number(DECAY_FLOOR, own.decay_floor);
    gguf.flag(HAS_NORM, own.has_output_norm);
}
