//! GPT-2: learned positions, LayerNorm, an MLP without a gate, and a bias on everything.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, inverse_root};
use crate::arch::gguf::{GgufReader, GgufWriter, LAYER_NORM_EPSILON};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::Required;
use crate::arch::tensors::HfForm::Transposed;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::unimplemented;
use crate::graph::{Builder, Function};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gpt2",
    model_types: &["gpt2"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS], hf_layers: "transformer.h", ..llama::NAMING },
    activation: Function::GeluTanh,
    build,
    ..llama::ARCHITECTURE
};

const SCALES_BY_LAYER: &str = "scale_attn_by_inverse_layer_idx";

#[derive(Default, Serialize, Deserialize)]
struct Own {
    activation: Function,
    /// Layer `n` divides its scores by `n + 1` too.
    scales_by_layer: bool,
}

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let tokens = g.embedding("token_embed", c.vocab_size, c.hidden_size, 1.0);
    let positions = g.position_embedding("position_embed", c.context_length, c.hidden_size);
    let mut x = g.add("embed", &[tokens, positions]);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.layer_norm("attn_norm", x, c.norm_epsilon);
        let qkv = layers::project_qkv(g, c, normed);
        let mut attention = layers::attention_at(c, layer);
        if own.scales_by_layer {
            attention.scale /= (layer + 1) as f32;
        }
        let heads = g.attention("attn", qkv, attention);
        let attended = g.matmul("attn_out", heads, c.hidden_size);
        x = g.add("resid_mid", &[x, attended]);

        let normed = g.layer_norm("ffn_norm", x, c.norm_epsilon);
        let fed = layers::mlp(g, c, own.activation, normed);
        x = g.add("resid_post", &[x, fed]);
    }
    g.begin_logits();
    let normed = g.layer_norm("final_norm", x, c.norm_epsilon);
    g.logits(normed, c.vocab_size, None);
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("token_embed", "token_embd.weight", "transformer.wte.weight"),
    tensor("position_embed", "position_embd.weight", "transformer.wpe.weight"),
    tensor("attn_norm", "attn_norm.weight", "ln_1.weight").bias(Required),
    tensor("q+k+v", "attn_qkv.weight", "attn.c_attn.weight").bias(Required).in_hf(Transposed),
    tensor("attn_out", "attn_output.weight", "attn.c_proj.weight").bias(Required).in_hf(Transposed),
    tensor("ffn_norm", "ffn_norm.weight", "ln_2.weight").bias(Required),
    tensor("ffn_up", "ffn_up.weight", "mlp.c_fc.weight").bias(Required).in_hf(Transposed),
    tensor("ffn_out", "ffn_down.weight", "mlp.c_proj.weight").bias(Required).in_hf(Transposed),
    tensor("final_norm", "output_norm.weight", "transformer.ln_f.weight").bias(Required),
    tensor("logits", "output.weight", "lm_head.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "eos_token_id": 50256,
        "scale_attn_weights": true, SCALES_BY_LAYER: false, "add_cross_attention": false,
        "hidden_act": null,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    if hf.flag("add_cross_attention")? {
        return Err(unimplemented("add_cross_attention", true));
    }
    // transformers takes the names that other families use too, and lets them win.
    let count = |usual, own| hf.all.count(usual)?.map_or_else(|| hf.count(own), Ok);
    let sizes = [
        hf.count("vocab_size")?,
        count("hidden_size", "n_embd")?,
        count("num_hidden_layers", "n_layer")?,
        count("max_position_embeddings", "n_positions")?,
    ];
    let epsilon = hf.all.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32;
    let mut config = Config::outline(hf.family, sizes, epsilon)?;
    config.ffn_size = hf.all.count("n_inner")?.unwrap_or(4 * config.hidden_size);
    config.split_into_heads(count("num_attention_heads", "n_head")?)?;
    if hf.flag("scale_attn_weights")? {
        config.attention_scale = inverse_root(config.head_dim as f64);
    }
    config.cap_context(config.context_length);
    config.set_own(Own {
        activation: hf.activation("activation_function")?.unwrap_or(ARCHITECTURE.activation),
        scales_by_layer: hf.flag(SCALES_BY_LAYER)?,
    });
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(LAYER_NORM_EPSILON)?;
    config.cap_context(config.context_length);
    config.set_own(Own {
        activation: gguf.activation()?,
        scales_by_layer: gguf.flag(SCALES_BY_LAYER)?.unwrap_or(false),
    });
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.transformer(LAYER_NORM_EPSILON);
    gguf.activation(own.activation);
    if own.scales_by_layer {
        gguf.flag(SCALES_BY_LAYER, true);
        gguf.llama_cpp_ignores("scaling of attention by layer", true);
    }
}
