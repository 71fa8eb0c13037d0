//! LFM2: a short convolution between two gates in most layers, and attention in the rest.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, check_size, layers_where};
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON, RopeFactors};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::graph::{Builder, Function, NodeId};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "lfm2",
    model_types: &["lfm2"],
    hf_defaults,
    hf_aliases: &[("tie_embedding", "tie_word_embeddings"), ("block_ff_dim", "intermediate_size")],
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, llama::TENSORS], ..llama::NAMING },
    build,
    ..llama::ARCHITECTURE
};

#[derive(Default, Serialize, Deserialize)]
struct Own {
    conv_size: usize,
    conv_layers: Vec<usize>,
}

const CONV_SIZE: &str = "shortconv.l_cache";

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        if own.conv_layers.contains(&layer) {
            short_convolution(g, c.hidden_size, own.conv_size, normed)
        } else {
            let qkv = layers::project_qkv(g, c, normed);
            let qkv = layers::norm_qk(g, c, qkv);
            let qkv = layers::rotate_qk(g, c, layer, qkv);
            layers::attend(g, c, layer, qkv)
        }
    });
}

fn short_convolution(g: &mut Builder, width: usize, size: usize, x: NodeId) -> NodeId {
    let [b, c, x] = ["conv_b", "conv_c", "conv_x"].map(|role| g.matmul(role, x, width));
    let input = g.gated("conv_in", Function::Identity, b, x);
    let convolved = g.conv("conv", input, size, Function::Identity);
    let gated = g.gated("conv_gated", Function::Identity, c, convolved);
    g.matmul("conv_out", gated, width)
}

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("attn_norm", "attn_norm.weight", "operator_norm.weight"),
    tensor("conv_b+conv_c+conv_x", "shortconv.in_proj.weight", "conv.in_proj.weight").bias(InHfIf("conv_bias")),
    tensor("conv", "shortconv.conv.weight", "conv.conv.weight").bias(InHfIf("conv_bias")),
    tensor("conv_out", "shortconv.out_proj.weight", "conv.out_proj.weight").bias(InHfIf("conv_bias")),
    tensor("q_norm", "attn_q_norm.weight", "self_attn.q_layernorm.weight"),
    tensor("k_norm", "attn_k_norm.weight", "self_attn.k_layernorm.weight"),
    tensor("attn_out", "attn_output.weight", "self_attn.out_proj.weight"),
    tensor("ffn_norm", "ffn_norm.weight", "ffn_norm.weight"),
    tensor("ffn_gate", "ffn_gate.weight", "feed_forward.w1.weight"),
    tensor("ffn_up", "ffn_up.weight", "feed_forward.w3.weight"),
    tensor("ffn_out", "ffn_down.weight", "feed_forward.w2.weight"),
    tensor("final_norm", "token_embd_norm.weight", "model.embedding_norm.weight"),
];

pub(super) fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "eos_token_id": 2, "conv_bias": false, "conv_L_cache": 3,
        "layer_types": null, "full_attn_idxs": null,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = read_hf_mixers(hf)?;
    if hf.flag("block_auto_adjust_ff_dim")? {
        config.ffn_size = 2 * config.ffn_size / 3;
        if let Some(multiplier) = hf.own.number("block_ffn_dim_multiplier")? {
            let size = (multiplier * config.ffn_size as f64) as usize;
            config.ffn_size =
                size.checked_next_multiple_of(hf.count("block_multiple_of")?).unwrap_or(0);
        }
        config.check_transformer()?;
    }
    Ok(config)
}

/// All but the settings of the feed-forward blocks.
pub(super) fn read_hf_mixers(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("norm_eps")?;
    config.rope = hf.rope(&config)?;
    let kinds = [("conv", true), ("full_attention", false)];
    let listed = hf.layer_kinds("layer_types", config.layers, &kinds)?;
    let attending = hf.own.numbers("full_attn_idxs")?;
    let conv_layers = layers_where(config.layers, |layer| match &listed {
        Some(convolves) => convolves[layer],
        None => attending.as_ref().is_some_and(|all| !all.contains(&(layer as f32))),
    });
    with_own(config, Own { conv_size: hf.count("conv_L_cache")?, conv_layers })
}

fn with_own(mut config: Config, own: Own) -> Result<Config> {
    check_size("size of the convolution", own.conv_size, 1 << 8)?;
    config.set_own(own);
    Ok(config)
}

pub(super) fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let (mut config, conv_layers) = gguf.hybrid()?;
    config.rope = gguf.rope(&config)?;
    with_own(config, Own { conv_size: gguf.count(CONV_SIZE)?, conv_layers })
}

pub(super) fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.transformer(RMS_EPSILON);
    gguf.rope(RopeFactors::None);
    gguf.attending_layers(|layer| !own.conv_layers.contains(&layer));
    gguf.count(CONV_SIZE, own.conv_size);
}
