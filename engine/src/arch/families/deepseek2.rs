//! DeepSeek V2, V3 and R1: latent attention, and experts in groups beside shared ones.
//!
//! The cache holds each token's latent, not its heads. The matrices that would make keys of it are
//! applied to the queries instead, and those that would make values, to the attention's output.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{llama, qwen3_moe};
use crate::arch::config::{Config, check_size, inverse_root};
use crate::arch::gguf::{
    DENSE_LAYERS, FFN_SIZE, GgufReader, GgufWriter, KV_HEADS, Keys, LOG_MULTIPLIER, RMS_EPSILON,
    RopeFactors, SHARED_COUNT, YARN_AMPLITUDE,
};
use crate::arch::hf::{HfReader, RopeReader, overriding};
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Format, Place, Slot, Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Value as GgufValue;
use crate::format::stored::StoredTensors;
use crate::format::unimplemented;
use crate::graph::{Attention, Builder, Node, NodeId, Placement, RopeScaling, Routing, Scoring};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "deepseek2",
    model_types: &["deepseek_v2", "deepseek_v3"],
    hf_defaults,
    hf_aliases: &[("num_local_experts", "n_routed_experts"), ("num_experts", "n_routed_experts")],
    read_hf,
    complete_gguf,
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

/// [`Config::head_dim`] is a query's: the channels without a position, and then those that turn.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    /// The width of the queries' low-rank form, if they have one.
    q_rank: Option<usize>,
    /// The width of the latent.
    kv_rank: usize,
    value_dim: usize,
    rope_pairs_neighbours: bool,
    /// Times the logarithm of YaRN's factor, plus 1, it multiplies both queries and keys.
    yarn_log_multiplier: f32,
}

/// transformers gives the two inner norms this, whatever the model's is.
const INNER_EPSILON: f32 = 1e-6;
const Q_RANK: &str = "attention.q_lora_rank";
const KV_RANK: &str = "attention.kv_lora_rank";
/// The sizes of a head of the cache, and of a head as it was trained.
const LATENT_DIMS: [&str; 2] = ["attention.key_length", "attention.value_length"];
const HEAD_DIMS: [&str; 2] = ["attention.key_length_mla", "attention.value_length_mla"];
/// Our own key.
const NEIGHBOURS: &str = "rope.neighbours";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| latent_attention(g, c, &own, layer, normed));
}

fn latent_attention(g: &mut Builder, c: &Config, own: &Own, layer: usize, x: NodeId) -> NodeId {
    let (turning, unturned) = (c.rope.channels, c.head_dim - c.rope.channels);
    let mut q = match own.q_rank {
        Some(rank) => g.matmul("q_low", x, rank),
        None => g.matmul("q", x, c.heads * c.head_dim),
    };
    let latent = g.matmul("kv_latent", x, own.kv_rank);
    let k_pe = g.matmul("k_pe", x, turning);
    if own.q_rank.is_some() {
        let normed = g.rms_norm("q_low_norm", q, INNER_EPSILON);
        q = g.matmul("q", normed, c.heads * c.head_dim);
    }
    let latent = g.rms_norm("kv_norm", latent, INNER_EPSILON);
    let q_nope = g.part_of_heads("q_nope", q, c.heads, 0..unturned);
    let q_pe = g.part_of_heads("q_pe", q, c.heads, unturned..c.head_dim);
    let placement = Placement { pairs_neighbours: own.rope_pairs_neighbours, ..Default::default() };
    let q_rope = g.placed_rope("q_rope", q_pe, &c.rope, turning, placement);
    let k_rope = g.placed_rope("k_rope", k_pe, &c.rope, turning, placement);
    let absorbed = g.head_matmul("q_absorbed", q_nope, c.heads, own.kv_rank);
    let query = g.join_heads("query", &[absorbed, q_rope], c.heads);
    let key = g.join_heads("key", &[latent, k_rope], 1);
    let settings = Attention {
        key_dim: own.kv_rank + turning,
        value_dim: own.kv_rank,
        is_latent: true,
        ..layers::attention_at(c, layer)
    };
    let attended = g.attention("attn", [query, key, latent], settings);
    let values = g.head_matmul("attn_values", attended, c.heads, own.value_dim);
    g.matmul("attn_out", values, c.hidden_size)
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("q_low", "attn_q_a.weight", "self_attn.q_a_proj.weight").bias(InHfIf("attention_bias")),
    tensor("q_low_norm", "attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight"),
    tensor("q", "attn_q.weight", "self_attn.q_proj.weight"),
    tensor("kv_latent+k_pe", "attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight").bias(InHfIf("attention_bias")),
    tensor("kv_norm", "attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight"),
    tensor("q_absorbed", "attn_k_b.weight", ""),
    tensor("attn_values", "attn_v_b.weight", ""),
    tensor("q_absorbed+attn_values", "attn_kv_b.weight", "self_attn.kv_b_proj.weight"),
    tensor("experts.bias", "exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    tensor("shared_gate", "ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_up", "ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_out", "ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight").bias(InHfIf("mlp_bias")),
];

fn rearrange(c: &Config, _: Format, node: &Node, slot: Slot, place: &mut Place) {
    match (node.role(), slot) {
        ("q", _) if c.own::<Own>().q_rank.is_some() => {
            place.name = place.name.replace("attn_q.", "attn_q_b.").replace("q_proj", "q_b_proj");
        }
        // Each head has its rows for keys, and then those for values.
        (role, Slot::Weights(head)) if place.name.contains("kv_b") => {
            let (own, keys) = (c.own::<Own>(), c.head_dim - c.rope.channels);
            place.shape = vec![c.heads * (keys + own.value_dim), own.kv_rank];
            place.is_transposed = role == "q_absorbed";
            place.first =
                head * (keys + own.value_dim) + if place.is_transposed { 0 } else { keys };
        }
        _ => {}
    }
}

fn hf_defaults(model_type: &str) -> Value {
    let common = json!({
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "attention_bias": false,
    });
    let own = match model_type {
        "deepseek_v2" => json!({
            "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "eos_token_id": 2, "mlp_bias": false, "first_k_dense_replace": 0,
            "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407,
            "topk_method": "greedy", "n_group": null, "topk_group": null, "routed_scaling_factor": 1.0,
        }),
        _ => json!({
            "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
            "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
            "eos_token_id": 1, "rope_interleave": true, "first_k_dense_replace": 3,
            "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048,
            "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5,
        }),
    };
    overriding(common, own)
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let turning = hf.count("qk_rope_head_dim")?;
    let head_dim = hf.count("qk_nope_head_dim")?.saturating_add(turning);
    let mut config = hf.with("head_dim", head_dim).transformer("rms_norm_eps")?;
    let rope = RopeReader::new(&hf.all, turning);
    config.rope = rope.read()?;
    let strength = rope.parameters()?.number("mscale_all_dim")?.unwrap_or(0.0);
    if strength != 0.0
        && !matches!(config.rope.scaling, RopeScaling::None | RopeScaling::Yarn { .. })
    {
        return Err(unimplemented("mscale_all_dim", "without YaRN"));
    }
    let is_v2 = hf.model_type == "deepseek_v2";
    let own = Own {
        q_rank: hf.own.count("q_lora_rank")?,
        kv_rank: hf.count("kv_lora_rank")?,
        value_dim: hf.count("v_head_dim")?,
        rope_pairs_neighbours: is_v2 || hf.flag("rope_interleave")?,
        yarn_log_multiplier: (0.1 * strength) as f32,
    };

    hf.expect("moe_layer_freq", 1)?;
    hf.expect("scoring_func", if is_v2 { "softmax" } else { "sigmoid" })?;
    let layers = (hf.count("first_k_dense_replace")?..config.layers).collect();
    config.experts =
        hf.routed_experts(layers, if is_v2 { Routing::PLAIN } else { Routing::BIASED })?;
    if let Some(experts) = &mut config.experts {
        experts.shared_size = shared_size(experts.ffn_size, hf.count("n_shared_experts")?);
        match hf.own.text("topk_method")? {
            Some("greedy") => {
                experts.routing = Routing { groups: 1, groups_used: 1, ..experts.routing }
            }
            Some("group_limited_greedy") | None => {}
            Some(other) => return Err(unimplemented("topk_method", format!("{other:.60?}"))),
        }
        // transformers ignores it here, and DeepSeek's own code does not.
        is_v2.then(|| hf.expect("norm_topk_prob", false)).transpose()?;
    }
    finish(config, own)
}

fn shared_size(expert_size: usize, count: usize) -> Option<usize> {
    (count > 0).then(|| expert_size.saturating_mul(count))
}

/// Checks the family's own settings, and keeps them.
fn finish(mut config: Config, mut own: Own) -> Result<Config> {
    let unturned = config.head_dim.saturating_sub(config.rope.channels);
    check_size("count of a head's channels without a position", unturned, 1 << 14)?;
    check_size("rank of the queries", own.q_rank.unwrap_or(1), 1 << 20)?;
    check_size("rank of the keys and values", own.kv_rank, 1 << 14)?;
    check_size("size of a head's values", own.value_dim, 1 << 14)?;
    config.kv_heads = 1;
    config.attention_scale = inverse_root(config.head_dim as f64);
    match config.rope.scaling {
        RopeScaling::Yarn { factor, .. } => {
            config.attention_scale *=
                (1.0 + own.yarn_log_multiplier * factor.max(1.0).ln()).powi(2);
        }
        _ => own.yarn_log_multiplier = 0.0,
    }
    config.set_own(own);
    Ok(config)
}

/// Files from before llama.cpp cached the latent state the heads as they were trained.
fn complete_gguf(keys: &mut Keys<'_>, _: &StoredTensors) -> Result<()> {
    let (Some(rank), Some(turning)) = (keys.count(KV_RANK)?, keys.count("rope.dimension_count")?)
    else {
        return Ok(());
    };
    if !keys.has(HEAD_DIMS[0]) {
        for ((head, latent), size) in
            HEAD_DIMS.into_iter().zip(LATENT_DIMS).zip([rank.saturating_add(turning), rank])
        {
            keys.remove(latent).into_iter().for_each(|trained| keys.set(head, trained));
            keys.set(latent, GgufValue::u32(size.min(u32::MAX as usize)));
        }
        keys.set(KV_HEADS, GgufValue::u32(1));
    }
    Ok(())
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    config.ffn_size = gguf.count(FFN_SIZE)?;
    config = gguf.with_attention(config, Some(1))?;
    gguf.ignore(&[KV_HEADS, LATENT_DIMS[1]]);
    config.head_dim = gguf.count(HEAD_DIMS[0])?;
    config.check_transformer()?;
    config.rope = gguf.partial_rope(&config)?;
    let multiplier = gguf.settings.factor(LOG_MULTIPLIER)?;
    if multiplier.is_some() && gguf.settings.factor(YARN_AMPLITUDE)?.is_none() {
        config.rope.amplitude = 1.0;
    }
    let own = Own {
        q_rank: gguf.positive_count(Q_RANK)?,
        kv_rank: gguf.count(KV_RANK)?,
        value_dim: gguf.count(HEAD_DIMS[1])?,
        rope_pairs_neighbours: gguf.flag(NEIGHBOURS)?.unwrap_or(true),
        yarn_log_multiplier: multiplier.unwrap_or(0.0),
    };
    config.experts = gguf.routed_experts(&config, Scoring::Softmax, false)?;
    if let Some(experts) = &mut config.experts {
        experts.shared_size = shared_size(experts.ffn_size, gguf.count(SHARED_COUNT)?);
    }
    let mut config = finish(config, own)?;
    config.attention_scale = gguf.attention_scale(config.attention_scale)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.outline(RMS_EPSILON);
    gguf.count(LATENT_DIMS[0], own.kv_rank + config.rope.channels);
    gguf.count(LATENT_DIMS[1], own.kv_rank);
    gguf.count(HEAD_DIMS[0], config.head_dim);
    gguf.count(HEAD_DIMS[1], own.value_dim);
    gguf.count(Q_RANK, own.q_rank.unwrap_or(0));
    gguf.count(KV_RANK, own.kv_rank);
    gguf.rope(RopeFactors::None);
    if config.rope.is_yarn() {
        gguf.number("rope.scaling.attn_factor", 1.0);
        gguf.number(LOG_MULTIPLIER, own.yarn_log_multiplier);
        let is_usual = own.yarn_log_multiplier != 0.0 && config.rope.amplitude == 1.0;
        gguf.llama_cpp_ignores("amplitude of YaRN", !is_usual);
    }
    if !own.rope_pairs_neighbours {
        gguf.flag(NEIGHBOURS, false);
        gguf.llama_cpp_ignores("pairing of RoPE's channels", true);
    }
    gguf.routed_experts();
    let Some(experts) = &config.experts else { return };
    gguf.count(DENSE_LAYERS, experts.layers[0]);
    gguf.count(SHARED_COUNT, experts.shared_size.unwrap_or(0) / experts.ffn_size);
    let goes_by_the_best =
        experts.routing.groups > 1 && experts.routing.scoring == Scoring::Softmax;
    gguf.llama_cpp_ignores("way of ranking groups of experts", goes_by_the_best);
}
