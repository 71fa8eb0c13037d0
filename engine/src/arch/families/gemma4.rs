//! Gemma 4: heads of two sizes, later layers that share earlier ones' keys and values, an embedding
//! for each layer, and in some models experts beside the MLP.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gemma2::LOGIT_CAP;
use super::{gemma, llama, qwen3, qwen3_moe};
use crate::arch::config::{Config, Experts, Window, check_multiple, check_size, inverse_root};
use crate::arch::gguf::{
    EXPERT_SIZE, FFN_SIZE, GgufReader, GgufWriter, KV_HEADS, Keys, RMS_EPSILON, RopeFactors,
    SLIDING_BASE, WINDOW_PATTERN, uniform,
};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::layers;
use crate::arch::middle::Middle;
use crate::arch::tensors::{Stored, Tensors, layer_of, tensor};
use crate::arch::{Architecture, Result, mixture};
use crate::format::gguf::value::{Metadata, Value as GgufValue};
use crate::format::stored::StoredTensors;
use crate::format::unimplemented;
use crate::graph::{Attention, Builder, Factor, Function, NodeId, Rope};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gemma4",
    model_types: &["gemma4_text", "gemma4_unified_text"],
    hf_defaults,
    read_hf,
    complete_gguf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, qwen3_moe::TENSORS, qwen3::TENSORS, llama::TENSORS],
        hf_respellings: &[(".experts.", ".mlp.experts.")],
        is_unused,
        ..llama::NAMING
    },
    build,
    ..gemma::ARCHITECTURE
};

/// [`Config`] has the heads of the layers without a window.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    sliding_head_dim: usize,
    sliding_kv_heads: usize,
    /// In the layers without a window, one projection makes both keys and values.
    keys_are_values: bool,
    /// So many last layers read the keys and values of the last earlier layer of their kind.
    shared_layers: usize,
    /// The width inside those layers' MLPs.
    shared_ffn_size: usize,
    /// The width of each layer's embedding; or 0.
    layer_input_size: usize,
}

const PERIOD: usize = 6;
const SHARED_LAYERS: &str = "attention.shared_kv_layers";
const LAYER_INPUT_SIZE: &str = "embedding_length_per_layer_input";
const SLIDING_DIMS: [&str; 3] =
    ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"];
/// Our own key. llama.cpp goes by the tensors.
const KEYS_ARE_VALUES: &str = "attention.k_eq_v";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let mut x = gemma::embed(g, c);
    let inputs = (own.layer_input_size > 0).then(|| layer_inputs(g, c, own.layer_input_size, x));
    // The latest keys and values without a window, and with one.
    let mut latest = [None; 2];
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let kept = &mut latest[usize::from(c.window_at(layer).is_some())];
        let shares = layer + own.shared_layers >= c.layers;
        kept.take_if(|_| !shares);
        let normed = g.rms_norm("attn_norm", x, c.norm_epsilon);
        let attended = attend(g, c, &own, layer, normed, kept);
        let attended = g.rms_norm("attn_out_norm", attended, c.norm_epsilon);
        x = g.add("resid_mid", &[x, attended]);

        let normed = g.rms_norm("ffn_norm", x, c.norm_epsilon);
        let size = if shares { own.shared_ffn_size } else { c.ffn_size };
        let act = Middle::of(c).build(g, "ffn", |g, role| g.matmul(role, normed, size));
        let fed = match c.experts_at(layer) {
            Some(experts) => with_experts(g, c, experts, x, act),
            None => g.matmul("ffn_out", act, c.hidden_size),
        };
        let fed = g.rms_norm("ffn_out_norm", fed, c.norm_epsilon);
        x = g.add("resid_ffn", &[x, fed]);

        if let Some(all) = inputs {
            let size = own.layer_input_size;
            let input = g.part_of_heads("layer_input", all, 1, layer * size..(layer + 1) * size);
            let gate = g.matmul("input_gate", x, size);
            let act = g.gated("input_act", Function::GeluTanh, gate, input);
            let out = g.matmul("input_out", act, c.hidden_size);
            let out = g.rms_norm("input_norm", out, c.norm_epsilon);
            x = g.add("resid_input", &[x, out]);
        }
        x = g.scale("resid_post", x, Factor::Learned);
    }
    layers::head(g, c, x);
}

fn over_root(size: usize) -> Factor {
    Factor::Fixed(inverse_root(size as f64))
}

/// Every layer's embedding, side by side.
fn layer_inputs(g: &mut Builder, c: &Config, size: usize, embedded: NodeId) -> NodeId {
    let looked_up = g.embedding("layer_embed", c.vocab_size, c.layers * size, (size as f32).sqrt());
    let projected = g.matmul("layer_proj", embedded, c.layers * size);
    let projected = g.scale("layer_proj_scaled", projected, over_root(c.hidden_size));
    let projected = g.head_norm("layer_proj_norm", projected, size, c.norm_epsilon);
    let sum = g.add("layer_sum", &[projected, looked_up]);
    g.scale("layer_inputs", sum, over_root(2))
}

/// Makes keys and values unless `kept` has them.
fn attend(
    g: &mut Builder,
    c: &Config,
    own: &Own,
    layer: usize,
    x: NodeId,
    kept: &mut Option<[NodeId; 2]>,
) -> NodeId {
    let window = c.window_at(layer);
    let (dim, kv_heads, rope) = match window {
        Some(window) => (own.sliding_head_dim, own.sliding_kv_heads, &window.rope),
        None => (c.head_dim, c.kv_heads, &c.rope),
    };
    let q = g.matmul("q", x, c.heads * dim);
    let projected = kept.is_none().then(|| {
        let k = g.matmul("k", x, kv_heads * dim);
        let has_own_values = window.is_some() || !own.keys_are_values;
        [k, if has_own_values { g.matmul("v", x, kv_heads * dim) } else { k }]
    });
    let q = g.head_norm("q_norm", q, dim, c.norm_epsilon);
    let normed = projected.map(|[k, v]| {
        [
            g.head_norm("k_norm", k, dim, c.norm_epsilon),
            g.bare_norm("v_norm", v, dim, c.norm_epsilon),
        ]
    });
    let q = g.rope("q_rope", q, rope, dim);
    let made = normed.map(|[k, v]| [g.rope("k_rope", k, rope, dim), v]);
    let [k, v] = *kept.insert(made.or(*kept).expect("they were kept or made"));
    let settings =
        Attention { kv_heads, key_dim: dim, value_dim: dim, ..layers::attention_at(c, layer) };
    let attended = g.attention("attn", [q, k, v], settings);
    g.matmul("attn_out", attended, c.hidden_size)
}

/// The sum of the MLP and of experts, which read the stream through norms of their own.
fn with_experts(
    g: &mut Builder,
    c: &Config,
    experts: &Experts,
    stream: NodeId,
    act: NodeId,
) -> NodeId {
    let dense = g.matmul("mlp_out", act, c.hidden_size);
    let dense = g.rms_norm("mlp_out_norm", dense, c.norm_epsilon);
    let normed = g.rms_norm("router_norm", stream, c.norm_epsilon);
    let scaled = g.scale("router_scaled", normed, over_root(c.hidden_size));
    let route @ [_, weights] = mixture::route(g, experts, scaled);
    g.scale_by_expert(weights);
    let normed = g.rms_norm("expert_norm", stream, c.norm_epsilon);
    let sum = mixture::routed(g, experts, Middle::of(c), normed, route, "expert_sum");
    let sum = g.rms_norm("expert_sum_norm", sum, c.norm_epsilon);
    g.add("ffn_out", &[dense, sum])
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("layer_embed", "per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"),
    tensor("layer_proj", "per_layer_model_proj.weight", "model.per_layer_model_projection.weight"),
    tensor("layer_proj_norm", "per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"),
    tensor("attn_out_norm", "post_attention_norm.weight", "post_attention_layernorm.weight"),
    tensor("ffn_norm", "ffn_norm.weight", "pre_feedforward_layernorm.weight"),
    tensor("mlp_out", "ffn_down.weight", "mlp.down_proj.weight"),
    tensor("mlp_out_norm", "post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight"),
    tensor("router_norm", "ffn_gate_inp.scale", "router.scale"),
    tensor("router", "ffn_gate_inp.weight", "router.proj.weight"),
    tensor("expert_weights.scale", "ffn_down_exps.scale", "router.per_expert_scale"),
    tensor("expert_norm", "pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight"),
    tensor("expert_sum_norm", "post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight"),
    tensor("ffn_out_norm", "post_ffw_norm.weight", "post_feedforward_layernorm.weight"),
    tensor("input_gate", "inp_gate.weight", "per_layer_input_gate.weight"),
    tensor("input_out", "proj.weight", "per_layer_projection.weight"),
    tensor("input_norm", "post_norm.weight", "post_per_layer_input_norm.weight"),
    tensor("resid_post", "layer_output_scale.weight", "layer_scalar"),
];

/// Checkpoints have keys and values for the layers that share others'.
fn is_unused(c: &Config, name: &str) -> bool {
    const UNUSED: [&str; 4] = ["attn_k", "attn_v", "self_attn.k_", "self_attn.v_"];
    layer_of(name).is_some_and(|(layer, rest)| {
        UNUSED.iter().any(|start| rest.starts_with(start))
            && (c.layers - c.own::<Own>().shared_layers..c.layers).contains(&layer)
    })
}

fn hf_defaults(model_type: &str) -> Value {
    let is_unified = model_type == "gemma4_unified_text";
    json!({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": null,
        "max_position_embeddings": if is_unified { 262144 } else { 131072 },
        "sliding_window": if is_unified { 1024 } else { 512 },
        "hidden_size_per_layer_input": if is_unified { 0 } else { 256 },
        "vocab_size_per_layer_input": 262144, "tie_word_embeddings": true, "eos_token_id": 1,
        "attention_bias": false, "attention_k_eq_v": false, "use_bidirectional_attention": null,
        "layer_types": null, "per_layer_config": null, LOGIT_CAP: null,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "enable_moe_block": false,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    hf.expect_activation("hidden_activation", &[Function::GeluTanh])?;
    hf.expect("use_bidirectional_attention", "vision")?;
    let mut config = hf.transformer("rms_norm_eps")?;
    let mut slides = hf.sliding_layers(config.layers, |layer| (layer + 1) % PERIOD != 0)?;
    // transformers insists on this.
    slides[config.layers - 1] = false;

    let keys_are_values = hf.flag("attention_k_eq_v")?;
    let usual = [config.head_dim, config.kv_heads];
    let [sliding_head_dim, sliding_kv_heads] = heads_of(hf, &slides, true, usual)?;
    [config.head_dim, config.kv_heads] = match hf.own.get("per_layer_config") {
        Some(_) => heads_of(hf, &slides, false, usual)?,
        None => {
            let kv_heads = hf.own.count("num_global_key_value_heads")?.filter(|_| keys_are_values);
            [hf.count("global_head_dim")?, kv_heads.unwrap_or(config.kv_heads)]
        }
    };
    let layer_input_size = hf.own.count("hidden_size_per_layer_input")?.unwrap_or(0);
    if layer_input_size > 0 {
        hf.expect("vocab_size_per_layer_input", config.vocab_size)?;
    }
    let own = Own {
        sliding_head_dim,
        sliding_kv_heads,
        keys_are_values,
        shared_layers: hf.count("num_kv_shared_layers")?,
        shared_ffn_size: config.ffn_size << usize::from(hf.flag("use_double_wide_mlp")?),
        layer_input_size,
    };
    finish(&mut config, own, &slides)?;

    [config.rope, _] = RopeReader::new(&hf.all, config.head_dim).read_by_layer_type()?;
    let [_, local] = RopeReader::new(&hf.all, sliding_head_dim).read_by_layer_type()?;
    config.window = Window::of(hf.count("sliding_window")?, &slides, &local);
    config.logit_cap = hf.factor(LOGIT_CAP)?;
    if hf.flag("enable_moe_block")? {
        let [count, used, size] =
            ["num_experts", "top_k_experts", "moe_intermediate_size"].map(|key| hf.count(key));
        config.experts = Experts::new([count?, used?, size?], true, (0..config.layers).collect());
    }
    Ok(config)
}

/// The head size and the key-value heads of one kind of layer, where transformers 5 saves them.
fn heads_of(
    hf: &HfReader,
    slides: &[bool],
    sliding: bool,
    usual: [usize; 2],
) -> Result<[usize; 2]> {
    const KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let mut sizes = vec![usual; slides.len()];
    let listed = hf.own.object("per_layer_config")?.unwrap_or_default();
    for layer in listed.0.keys() {
        let changes = listed.object(layer)?.unwrap_or_default();
        let sizes = layer.parse().ok().and_then(|layer: usize| sizes.get_mut(layer));
        let is_known = changes.0.keys().all(|key| KEYS.contains(&key.as_str()));
        let sizes = sizes
            .filter(|_| is_known)
            .ok_or_else(|| unimplemented("per_layer_config", &listed.0[layer]))?;
        for (size, key) in sizes.iter_mut().zip(KEYS) {
            *size = changes.count(key)?.unwrap_or(*size);
        }
    }
    let of_kind = || sizes.iter().zip(slides).filter(|(_, slides)| **slides == sliding);
    let [dim, heads] =
        [0, 1].map(|key| uniform("per_layer_config", of_kind().map(|(it, _)| it[key])));
    Ok([dim?.unwrap_or(usual[0]), heads?.unwrap_or(usual[1])])
}

/// Checks the family's own settings, and keeps them.
fn finish(config: &mut Config, mut own: Own, slides: &[bool]) -> Result<()> {
    config.check_transformer()?;
    config.attention_scale = 1.0;
    if !slides.contains(&true) {
        (own.sliding_head_dim, own.sliding_kv_heads) = (config.head_dim, config.kv_heads);
    }
    if own.shared_layers == 0 {
        own.shared_ffn_size = config.ffn_size;
    }
    check_size("head size of the sliding layers", own.sliding_head_dim, config.head_dim)?;
    check_multiple(
        "head count",
        config.heads,
        "key-value heads of the sliding layers",
        own.sliding_kv_heads,
    )?;
    check_size("feed-forward size", own.shared_ffn_size, 1 << 23)?;
    check_size("width of a layer's embedding", own.layer_input_size.max(1), 1 << 16)?;
    let (making, sharing) = slides.split_at(config.layers.saturating_sub(own.shared_layers));
    if !sharing.iter().all(|kind| making.contains(kind)) {
        return Err(format!(
            "the last {} layers share keys and values, but no earlier layer of their kind has any; \
             a drafter of Gemma 4 cannot run alone",
            own.shared_layers
        ));
    }
    config.set_own(own);
    Ok(())
}

fn complete_gguf(keys: &mut Keys<'_>, tensors: &StoredTensors) -> Result<()> {
    let lacks_values = |name: &str| {
        name.ends_with(".attn_k.weight") && tensors.get(&name.replace("attn_k", "attn_v")).is_none()
    };
    if tensors.iter().any(|tensor| lacks_values(&tensor.name)) {
        keys.set(KEYS_ARE_VALUES, GgufValue::bool(true));
    }
    Ok(())
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.outline(RMS_EPSILON)?;
    let sliding_head_dim = gguf.count(SLIDING_DIMS[0])?;
    for key in SLIDING_DIMS {
        uniform(key, gguf.optional_count(key)?.into_iter().chain([sliding_head_dim]))?;
    }
    let local = Rope::plain(gguf.settings.factor(SLIDING_BASE)?.unwrap_or(1e4), sliding_head_dim);
    config.window = gguf.periodic_window(&config, &local, PERIOD, None)?;
    let layers = config.layers;
    let slides: Vec<_> = (0..layers).map(|layer| config.window_at(layer).is_some()).collect();

    let shared_layers = gguf.optional_count(SHARED_LAYERS)?.unwrap_or(0);
    let mut in_layers = |key, is_chosen: &dyn Fn(usize) -> bool| {
        let counts = gguf.by_layer(key, layers)?.unwrap_or_default().into_iter().enumerate();
        uniform(key, counts.filter(|(layer, _)| is_chosen(*layer)).map(|(_, count)| count))
    };
    let shares = |layer: usize| layer.saturating_add(shared_layers) >= layers;
    let kv_heads = in_layers(KV_HEADS, &|layer| !slides[layer])?;
    let sliding_kv_heads = in_layers(KV_HEADS, &|layer| slides[layer])?;
    let shared_ffn_size = in_layers(FFN_SIZE, &shares)?.unwrap_or(0);
    config.ffn_size = in_layers(FFN_SIZE, &|layer| !shares(layer))?.unwrap_or(shared_ffn_size);
    config = gguf.with_attention(config, kv_heads)?;
    let own = Own {
        sliding_head_dim,
        sliding_kv_heads: sliding_kv_heads.unwrap_or(config.heads),
        keys_are_values: gguf.flag(KEYS_ARE_VALUES)?.unwrap_or(false),
        shared_layers,
        shared_ffn_size,
        layer_input_size: gguf.optional_count(LAYER_INPUT_SIZE)?.unwrap_or(0),
    };
    finish(&mut config, own, &slides)?;
    config.attention_scale = gguf.attention_scale(1.0)?;
    config.rope = gguf.rope(&config)?;
    let cap = gguf.settings.get(LOGIT_CAP, Metadata::number)?.unwrap_or(30.0) as f32;
    config.logit_cap = Some(cap).filter(|&cap| cap != 0.0);
    config.experts = gguf.experts(&config, true)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    let slides = |layer| config.window_at(layer).is_some();
    gguf.outline(RMS_EPSILON);
    gguf.attention(1.0);
    gguf.rope(RopeFactors::All);
    gguf.by_layer(
        KV_HEADS,
        |layer| if slides(layer) { own.sliding_kv_heads } else { config.kv_heads },
    );
    let shares = |layer| layer + own.shared_layers >= config.layers;
    gguf.by_layer(
        FFN_SIZE,
        |layer| if shares(layer) { own.shared_ffn_size } else { config.ffn_size },
    );
    SLIDING_DIMS.into_iter().for_each(|key| gguf.count(key, own.sliding_head_dim));
    gguf.periodic_window(PERIOD);
    gguf.set(WINDOW_PATTERN, GgufValue::bools(&Vec::from_iter((0..config.layers).map(slides))));
    if let Some(window) = &config.window {
        gguf.number(SLIDING_BASE, window.rope.base);
    }
    gguf.count(SHARED_LAYERS, own.shared_layers);
    gguf.count(LAYER_INPUT_SIZE, own.layer_input_size);
    gguf.number(LOGIT_CAP, config.logit_cap.unwrap_or(0.0));
    if own.keys_are_values {
        gguf.flag(KEYS_ARE_VALUES, true);
    }
    gguf.experts(true);
    config.experts.iter().for_each(|experts| gguf.count(EXPERT_SIZE, experts.ffn_size));
}
