//! DeepSeek V4: several residual streams, attention over a short window and over compressed entries
//! of the rest, and experts that the first layers look up by token.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{
    Config, Experts, Window, check_factor, check_multiple, check_size, layers_where,
};
use crate::arch::gguf::{
    EXPERT_SIZE, FFN_SIZE, GgufReader, GgufWriter, KV_HEADS, RMS_EPSILON, RopeFactors,
    SHARED_COUNT, YARN_AMPLITUDE,
};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::middle::Middle;
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Format, Place, Slot, Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, mixture};
use crate::format::gguf::value::{Metadata, Value as GgufValue};
use crate::format::json::Fields;
use crate::format::unimplemented;
use crate::graph::{
    Builder, Compression, Indexer, Node, NodeId, Op, Placement, Rope, Routing, Scoring, Sinkhorn,
    SparseAttention, Stretch,
};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "deepseek4",
    model_types: &["deepseek_v4"],
    hf_defaults,
    hf_aliases: &[
        ("num_local_experts", "n_routed_experts"),
        ("intermediate_size", "moe_intermediate_size"),
    ],
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS],
        hf_respellings: RESPELLINGS,
        rearrange,
        ..llama::NAMING
    },
    build,
    ..llama::ARCHITECTURE
};

/// [`Config::rope`] is that of the layers with entries, and the window's that of the others.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    q_rank: usize,
    /// The heads' outputs are first projected in so many groups, each to `output_rank`.
    output_groups: usize,
    output_rank: usize,
    /// For each layer, the tokens in an entry; or 0.
    compress_rates: Vec<usize>,
    /// The layers whose entries overlap, and are selected by an indexer.
    indexed_layers: Vec<usize>,
    index_heads: usize,
    index_dim: usize,
    index_count: usize,
    /// So many first layers look their experts up.
    hash_layers: usize,
    swiglu_limit: f32,
    hyper_connections: Sinkhorn,
}

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let (embedded, streams) =
        (g.embedding("embed", c.vocab_size, c.hidden_size, 1.0), own.hyper_connections.streams);
    let copy = Stretch { input: 0, start: 0, len: c.hidden_size };
    let mut x = g.gather("streams", &[embedded], std::iter::repeat_n(copy, streams));
    for (layer, &rate) in own.compress_rates.iter().enumerate().take(c.layers) {
        g.begin_layer(layer);
        let (Some(window), Some(experts)) = (c.window_at(layer), c.experts_at(layer)) else {
            continue;
        };
        let [weights, normed] = read_streams(g, c, &own, "attn", x, (2 + streams) * streams);
        let compression = Compression { rate, overlaps: own.indexed_layers.contains(&layer) };
        let attended = attend(g, c, &own, window, Some(compression).filter(|_| rate > 0), normed);
        x = g.write_streams("resid_mid", [x, weights, attended]);

        let [weights, normed] = read_streams(g, c, &own, "ffn", x, (2 + streams) * streams);
        let route = if layer < own.hash_layers {
            let scores = g.matmul("router", normed, experts.count);
            let chosen = g.expert_lookup("experts", c.vocab_size, experts.used);
            mixture::weigh(g, experts, scores, chosen)
        } else {
            mixture::route(g, experts, normed)
        };
        let fed = mixture::routed_and_shared(
            g,
            experts,
            Middle::Clamped(own.swiglu_limit),
            normed,
            route,
        );
        x = g.write_streams("resid_post", [x, weights, fed]);
    }
    g.begin_logits();
    let [_, normed] = read_streams(g, c, &own, "final", x, streams);
    g.logits(normed, c.vocab_size, None);
}

/// A hyper-connection's `count` weights, and the normalised input of its block.
fn read_streams(
    g: &mut Builder,
    c: &Config,
    own: &Own,
    block: &str,
    x: NodeId,
    count: usize,
) -> [NodeId; 2] {
    let role = |name: &str| format!("{block}_{name}");
    let normed = g.bare_norm(&role("streams_norm"), x, g.width(x), c.norm_epsilon);
    let mix = g.matmul(&role("mix"), normed, count);
    let weights = g.stream_weights(&role("mix_weights"), mix, own.hyper_connections);
    let input = g.read_streams(&role("in"), x, weights, c.hidden_size);
    [weights, g.rms_norm(&role("norm"), input, c.norm_epsilon)]
}

/// The last channels of a head turn, each with its neighbour.
fn placement(rope: &Rope, dim: usize) -> Placement {
    Placement { first: dim - rope.channels, pairs_neighbours: true, ..Default::default() }
}

fn attend(
    g: &mut Builder,
    c: &Config,
    own: &Own,
    window: &Window,
    compression: Option<Compression>,
    x: NodeId,
) -> NodeId {
    let (dim, rope) = (c.head_dim, if compression.is_some() { &c.rope } else { &window.rope });
    let low = g.matmul("q_low", x, own.q_rank);
    let kv = g.matmul("kv", x, dim);
    let low = g.rms_norm("q_low_norm", low, c.norm_epsilon);
    let q = g.matmul("q", low, c.heads * dim);
    let q = g.bare_norm("q_norm", q, dim, c.norm_epsilon);
    let q = g.placed_rope("q_rope", q, rope, dim, placement(rope, dim));
    let kv = g.rms_norm("kv_norm", kv, c.norm_epsilon);
    let mut inputs = vec![q, g.placed_rope("kv_rope", kv, rope, dim, placement(rope, dim))];
    if let Some(compression) = compression {
        inputs.push(entries(g, c, ["entry"; 2], compression, dim, x));
        inputs.extend(compression.overlaps.then(|| select(g, c, own, compression, x, low)));
    }
    let rate = compression.map(|it| it.rate);
    let settings = SparseAttention {
        heads: c.heads,
        dim,
        scale: c.attention_scale,
        window: window.tokens,
        rate,
    };
    let attended = g.sparse_attention("attn", &inputs, settings);
    // The values were keys, and so were rotated.
    let back = Placement { is_inverse: true, ..placement(rope, dim) };
    let attended = g.placed_rope("attn_unrotated", attended, rope, dim, back);
    let grouped = g.head_matmul("attn_groups", attended, own.output_groups, own.output_rank);
    g.matmul("attn_out", grouped, c.hidden_size)
}

/// The two names start the roles of the projections, and of what is made from them.
fn entries(
    g: &mut Builder,
    c: &Config,
    [source, name]: [&str; 2],
    compression: Compression,
    dim: usize,
    x: NodeId,
) -> NodeId {
    let width = dim << usize::from(compression.overlaps);
    let rows = g.matmul(&format!("{source}_kv"), x, width);
    let gates = g.matmul(&format!("{source}_gate"), x, width);
    let pooled = g.compress(name, rows, gates, compression);
    let normed = g.rms_norm(&format!("{name}_norm"), pooled, c.norm_epsilon);
    let placement = Placement { group: Some(compression.rate), ..placement(&c.rope, dim) };
    g.placed_rope(&format!("{name}_rope"), normed, &c.rope, dim, placement)
}

fn select(
    g: &mut Builder,
    c: &Config,
    own: &Own,
    compression: Compression,
    x: NodeId,
    low: NodeId,
) -> NodeId {
    let (heads, dim) = (own.index_heads, own.index_dim);
    let keys = entries(g, c, ["index", "index_entry"], compression, dim, x);
    let q = g.matmul("index_q", low, heads * dim);
    let q = g.placed_rope("index_q_rope", q, &c.rope, dim, placement(&c.rope, dim));
    let weights = g.matmul("index_weights", x, heads);
    let indexer = Indexer { heads, dim, rate: compression.rate };
    g.select_entries("selected", [q, keys, weights], indexer, own.index_count)
}

/// Under DeepSeek's own names, as published.
#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("embed", "token_embd.weight", "model.embed.weight"),
    tensor("attn_mix", "hc_attn_fn.weight", "hc_attn_fn"),
    tensor("attn_mix_weights.base", "hc_attn_base.weight", "hc_attn_base"),
    tensor("attn_mix_weights.scale", "hc_attn_scale.weight", "hc_attn_scale"),
    tensor("attn_norm", "attn_norm.weight", "attn_norm.weight"),
    tensor("q_low", "attn_q_a.weight", "attn.wq_a.weight"),
    tensor("q_low_norm", "attn_q_a_norm.weight", "attn.q_norm.weight"),
    tensor("q", "attn_q_b.weight", "attn.wq_b.weight"),
    tensor("kv", "attn_kv.weight", "attn.wkv.weight"),
    tensor("kv_norm", "attn_kv_a_norm.weight", "attn.kv_norm.weight"),
    tensor("entry_kv", "attn_compressor_kv.weight", "attn.compressor.wkv.weight"),
    tensor("entry_gate", "attn_compressor_gate.weight", "attn.compressor.wgate.weight"),
    tensor("entry.bias", "attn_compressor_ape.weight", "attn.compressor.ape"),
    tensor("entry_norm", "attn_compressor_norm.weight", "attn.compressor.norm.weight"),
    tensor("index_kv", "indexer_compressor_kv.weight", "attn.indexer.compressor.wkv.weight"),
    tensor("index_gate", "indexer_compressor_gate.weight", "attn.indexer.compressor.wgate.weight"),
    tensor("index_entry.bias", "indexer_compressor_ape.weight", "attn.indexer.compressor.ape"),
    tensor("index_entry_norm", "indexer_compressor_norm.weight", "attn.indexer.compressor.norm.weight"),
    tensor("index_q", "indexer.attn_q_b.weight", "attn.indexer.wq_b.weight"),
    tensor("index_weights", "indexer.proj.weight", "attn.indexer.weights_proj.weight"),
    tensor("attn.sink", "attn_sinks.weight", "attn.attn_sink"),
    tensor("attn_groups", "attn_output_a.weight", "attn.wo_a.weight"),
    tensor("attn_out", "attn_output_b.weight", "attn.wo_b.weight"),
    tensor("ffn_mix", "hc_ffn_fn.weight", "hc_ffn_fn"),
    tensor("ffn_mix_weights.base", "hc_ffn_base.weight", "hc_ffn_base"),
    tensor("ffn_mix_weights.scale", "hc_ffn_scale.weight", "hc_ffn_scale"),
    tensor("ffn_norm", "ffn_norm.weight", "ffn_norm.weight"),
    tensor("router", "ffn_gate_inp.weight", "ffn.gate.weight"),
    tensor("experts.bias", "exp_probs_b.bias", "ffn.gate.bias"),
    tensor("experts.table", "ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
    tensor("expert_gate", "ffn_gate_exps.weight", "ffn.experts.{expert}.w1.weight"),
    tensor("expert_up", "ffn_up_exps.weight", "ffn.experts.{expert}.w3.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "ffn.experts.{expert}.w2.weight"),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "ffn.experts.gate_up_proj"),
    tensor("expert_out", "", "ffn.experts.down_proj"),
    tensor("shared_gate", "ffn_gate_shexp.weight", "ffn.shared_experts.w1.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_up", "ffn_up_shexp.weight", "ffn.shared_experts.w3.weight").bias(InHfIf("mlp_bias")),
    tensor("shared_out", "ffn_down_shexp.weight", "ffn.shared_experts.w2.weight").bias(InHfIf("mlp_bias")),
    tensor("final_mix", "output_hc_fn.weight", "model.hc_head_fn"),
    tensor("final_mix_weights.base", "output_hc_base.weight", "model.hc_head_base"),
    tensor("final_mix_weights.scale", "output_hc_scale.weight", "model.hc_head_scale"),
    tensor("final_norm", "output_norm.weight", "model.norm.weight"),
    tensor("logits", "output.weight", "head.weight"),
];

/// From the names of transformers' modules, in this order.
const RESPELLINGS: &[(&str, &str)] = &[
    ("embed_tokens.", "embed."),
    ("lm_head.", "head."),
    ("hc_head.hc_", "hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".attn.norm.", ".attn.kv_norm."),
    (".position_bias", ".ape"),
    (".sinks", ".attn_sink"),
    (".q_a_proj.", ".wq_a."),
    (".q_a_norm.", ".q_norm."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".e_score_correction_bias", ".bias"),
    (".shared_experts.gate_proj.", ".shared_experts.w1."),
    (".shared_experts.down_proj.", ".shared_experts.w2."),
    (".shared_experts.up_proj.", ".shared_experts.w3."),
];

/// The groups' matrices are stored as one.
fn rearrange(_: &Config, _: Format, node: &Node, _: Slot, place: &mut Place) {
    if let (Op::HeadMatmul, &[groups, rows, columns]) = (&node.op, &place.shape[..]) {
        place.shape = vec![groups * rows, columns];
    }
}

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43,
        "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024,
        "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "layer_types": null,
        "max_position_embeddings": 1048576, "rope_theta": 1e4, "compress_rope_theta": 160000,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "eos_token_id": 1,
        "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
        "scoring_func": "sqrtsoftplus", "norm_topk_prob": true, "routed_scaling_factor": 1.5,
        "swiglu_limit": 10, "num_hash_layers": 3, "mlp_layer_types": null, "mlp_bias": false,
    })
}

/// The kinds of attention, each with its usual tokens for an entry.
const KINDS: [(&str, usize); 3] = [
    ("sliding_attention", 0),
    ("compressed_sparse_attention", INDEXED),
    ("heavily_compressed_attention", HEAVY),
];
const INDEXED: usize = 4;
const HEAVY: usize = 128;

fn read_hf(hf: &HfReader) -> Result<Config> {
    hf.expect("num_key_value_heads", 1)?;
    hf.expect("n_shared_experts", 1)?;
    hf.expect("norm_topk_prob", true)?;
    let size = hf.count("moe_intermediate_size")?;
    let mut config = hf.with("intermediate_size", size).transformer("rms_norm_eps")?;
    let layers = config.layers;
    let [plain, compressed] = read_hf_ropes(hf, config.head_dim)?;
    config.rope = compressed;
    config.window = Window::of(hf.count("sliding_window")?, &vec![true; layers], &plain);
    let scoring = match hf.all.need("scoring_func", Fields::text)? {
        "sqrtsoftplus" => Scoring::SqrtSoftplus,
        "sigmoid" => Scoring::Sigmoid,
        other => return Err(unimplemented("scoring_func", format!("{other:.60?}"))),
    };
    let experts =
        hf.routed_experts((0..layers).collect(), Routing { scoring, ..Routing::BIASED })?;
    config.experts = experts.map(|experts| Experts { shared_size: Some(size), ..experts });

    let kinds = read_hf_kinds(hf, layers)?;
    let rates = hf.all.object("compress_rates")?.unwrap_or_default();
    let rate_of = |&kind: &usize| {
        let (name, older) = match kind {
            0 => return Ok(0),
            INDEXED => (KINDS[1].0, "compress_rate_csa"),
            _ => (KINDS[2].0, "compress_rate_hca"),
        };
        let rate = hf.all.count(older)?.or(rates.count(name)?).unwrap_or(kind);
        check_size("count of tokens in an entry", rate, 1 << 12).map(|()| rate)
    };
    let hash_layers =
        match hf.layer_kinds("mlp_layer_types", layers, &[("hash_moe", true), ("moe", false)])? {
            Some(hashes) if hashes.iter().rev().is_sorted() => hashes.partition_point(|&it| it),
            Some(_) => return Err(unimplemented("mlp_layer_types", "hash_moe after moe")),
            None => hf.count("num_hash_layers")?.min(layers),
        };
    let own = Own {
        q_rank: hf.count("q_lora_rank")?,
        output_groups: hf.count("o_groups")?,
        output_rank: hf.count("o_lora_rank")?,
        compress_rates: kinds.iter().map(rate_of).collect::<Result<_>>()?,
        indexed_layers: layers_where(layers, |layer| kinds[layer] == INDEXED),
        index_heads: hf.count("index_n_heads")?,
        index_dim: hf.count("index_head_dim")?,
        index_count: hf.count("index_topk")?,
        hash_layers,
        swiglu_limit: hf.factor("swiglu_limit")?.unwrap_or(0.0),
        hyper_connections: Sinkhorn {
            streams: hf.count("hc_mult")?,
            iterations: hf.count("hc_sinkhorn_iters")?,
            epsilon: hf.factor("hc_eps")?.unwrap_or(0.0),
        },
    };
    finish(config, own)
}

/// Each layer's kind, as its number in [`KINDS`].
fn read_hf_kinds(hf: &HfReader, layers: usize) -> Result<Vec<usize>> {
    if let Some(listed) = hf.layer_kinds("layer_types", layers, &KINDS)? {
        return Ok(listed);
    }
    let Some(ratios) = hf.all.numbers("compress_ratios")? else {
        return Ok((0..layers)
            .map(|layer| if layer > 2 && layer % 2 == 1 { INDEXED } else { HEAVY })
            .collect());
    };
    let kind = |ratio: &f32| Some(KINDS.iter().find(|(_, usual)| *usual as f32 == *ratio)?.1);
    ratios.get(..layers).and_then(|ratios| ratios.iter().map(kind).collect()).ok_or_else(|| {
        format!("`compress_ratios` has another form than expected: 0, {INDEXED} or {HEAVY} for each of {layers} layers")
    })
}

/// The rotary embeddings of the layers without entries, and of those with them.
fn read_hf_ropes(hf: &HfReader, head_dim: usize) -> Result<[Rope; 2]> {
    let turning = hf.all.count("qk_rope_head_dim")?.map_or(0.125, |it| it as f64 / head_dim as f64);
    let hf = hf
        .with("partial_rotary_factor", hf.all.number("partial_rotary_factor")?.unwrap_or(turning));
    let reader = RopeReader {
        may_be_partial: true,
        is_of_layer_type: true,
        ..RopeReader::new(&hf.all, head_dim)
    };
    let mut given = reader.parameters()?;
    let kinds = ["main", "compress"];
    if kinds.iter().any(|kind| given.get(kind).is_some()) {
        let [plain, compressed] = kinds.map(|kind| match given.object(kind)? {
Some(own) if own.get("rope_theta").is_some() => reader.rope(&own),
_ => Err(format!("`rope_parameters.{kind}.rope_theta` is missing; give the RoPE base of both kinds of layer")),
});
        return Ok([plain?, compressed?]);
    }
    given.0.retain(|key, _| key != "rope_theta" && key != "partial_rotary_factor");
    given.0.entry("attention_factor").or_insert(1.into());
    let compressed = RopeReader { base_key: "compress_rope_theta", ..reader }.rope(&given)?;
    Ok([reader.rope(&Fields::default())?, compressed])
}

/// Checks the family's own settings, and keeps them.
fn finish(mut config: Config, own: Own) -> Result<Config> {
    let Sinkhorn { streams, iterations, epsilon } = own.hyper_connections;
    check_size("rank of the queries", own.q_rank, 1 << 20)?;
    check_size("rank of the output", own.output_rank, 1 << 20)?;
    check_size("count of output groups", own.output_groups, 1 << 12)?;
    check_multiple(
        "width of the heads",
        config.heads * config.head_dim,
        "output groups",
        own.output_groups,
    )?;
    check_size("sliding window", config.window.as_ref().map_or(0, |it| it.tokens), 1 << 16)?;
    check_size("count of residual streams", streams, 1 << 6)?;
    check_size("count of Sinkhorn's iterations", iterations, 1 << 10)?;
    check_factor("epsilon of the hyper-connections", epsilon)?;
    check_factor("limit of SwiGLU", own.swiglu_limit)?;
    own.compress_rates
        .iter()
        .try_for_each(|&rate| check_size("count of tokens in an entry", rate.max(1), 1 << 12))?;
    if !own.indexed_layers.is_empty() {
        check_size("head count of the indexer", own.index_heads, 1 << 12)?;
        check_size("head size of the indexer", own.index_dim, 1 << 14)?;
        check_size("count of selected entries", own.index_count, 1 << 16)?;
        config.rope.check(own.index_dim)?;
    }
    if config.experts.as_ref().is_none_or(|experts| experts.layers.len() < config.layers) {
        return Err("some layers have no router, expected experts in all".into());
    }
    config.set_own(own);
    Ok(config)
}

const RATES: &str = "attention.compress_ratios";
const COMPRESSED_BASE: &str = "attention.compress_rope_freq_base";
const LIMITS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];
const EPSILON: &str = "hyper_connection.epsilon";
/// Our own key, for where they are not the layers of the usual rate.
const INDEXED_LAYERS: &str = "attention.indexer.layers";

impl Own {
    fn counts(&mut self) -> [(&'static str, &mut usize); 9] {
        [
            ("attention.q_lora_rank", &mut self.q_rank),
            ("attention.output_group_count", &mut self.output_groups),
            ("attention.output_lora_rank", &mut self.output_rank),
            ("attention.indexer.head_count", &mut self.index_heads),
            ("attention.indexer.key_length", &mut self.index_dim),
            ("attention.indexer.top_k", &mut self.index_count),
            ("hash_layer_count", &mut self.hash_layers),
            ("hyper_connection.count", &mut self.hyper_connections.streams),
            ("hyper_connection.sinkhorn_iterations", &mut self.hyper_connections.iterations),
        ]
    }
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    config.ffn_size = gguf.positive_count(EXPERT_SIZE)?.unwrap_or(0);
    config = gguf.with_attention(config, Some(1))?;
    gguf.ignore(&[FFN_SIZE, KV_HEADS]);
    let (layers, rope) = (config.layers, gguf.partial_rope(&config)?);
    config.window =
        gguf.periodic_window(&config, &Rope::plain(rope.base, rope.channels), 0, None)?;
    let base = gguf.settings.need(COMPRESSED_BASE, Metadata::number)? as f32;
    let amplitude = gguf.settings.factor(YARN_AMPLITUDE)?.unwrap_or(1.0);
    config.rope = Rope { base, amplitude, ..rope };
    let shared_size = Some(config.ffn_size.saturating_mul(gguf.count(SHARED_COUNT)?));
    let experts = gguf.routed_experts(&config, Scoring::SqrtSoftplus, true)?;
    config.experts = experts.map(|experts| Experts { shared_size, ..experts });

    let mut own = Own::default();
    for (key, count) in own.counts() {
        *count = gguf.count(key)?;
    }
    own.hyper_connections.epsilon = gguf.settings.need(EPSILON, Metadata::number)? as f32;
    let rates = gguf.settings.need(RATES, Metadata::numbers)?;
    let rates = rates
        .get(..layers)
        .ok_or_else(|| format!("`{RATES}` has {} entries, expected {layers}", rates.len()))?;
    own.compress_rates = rates.iter().map(|&rate| rate as usize).collect();
    let listed = gguf.layer_flags(INDEXED_LAYERS, layers)?;
    own.indexed_layers = layers_where(layers, |layer| {
        listed.as_ref().map_or(own.compress_rates[layer] == INDEXED, |it| it[layer])
    });
    let mut limits = gguf.settings.need(LIMITS[0], Metadata::numbers)?;
    limits.extend(gguf.settings.get(LIMITS[1], Metadata::numbers)?.unwrap_or_default());
    limits.dedup();
    let [limit] = limits[..] else {
        return Err(unimplemented(LIMITS[0], "not the same in every layer"));
    };
    own.swiglu_limit = limit as f32;
    finish(config, own)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let mut own: Own = config.own();
    gguf.transformer(RMS_EPSILON);
    gguf.rope(RopeFactors::None);
    gguf.number("rope.scaling.attn_factor", 1.0);
    gguf.number(COMPRESSED_BASE, config.rope.base);
    gguf.periodic_window(0);
    config.window.iter().for_each(|it| gguf.number("rope.freq_base", it.rope.base));
    gguf.routed_experts();
    gguf.count(SHARED_COUNT, 1);
    own.counts().into_iter().for_each(|(key, count)| gguf.count(key, *count));
    gguf.number(EPSILON, own.hyper_connections.epsilon);
    gguf.by_layer(RATES, |layer| own.compress_rates[layer]);
    let is_usual = |rate: &usize| [0, INDEXED, HEAVY].contains(rate);
    gguf.llama_cpp_refuses(
        "compression by other rates than 4 and 128",
        !own.compress_rates.iter().all(is_usual),
    );
    if own.indexed_layers
        != layers_where(config.layers, |layer| own.compress_rates[layer] == INDEXED)
    {
        let flags: Vec<_> = (0..config.layers).map(|it| own.indexed_layers.contains(&it)).collect();
        gguf.set(INDEXED_LAYERS, GgufValue::bools(&flags));
    }
    LIMITS
        .into_iter()
        .for_each(|key| gguf.set(key, GgufValue::f32s(&vec![own.swiglu_limit; config.layers])));
}
