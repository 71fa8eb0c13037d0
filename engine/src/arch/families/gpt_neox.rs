//! GPT-NeoX and Pythia: LayerNorm, a rotary embedding over part of a head, and attention and the
//! MLP side by side.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, inverse_root};
use crate::arch::gguf::{GgufReader, GgufWriter, LAYER_NORM_EPSILON, RopeFactors};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::tensors::Bias::{InHfIf, Required};
use crate::arch::tensors::HfForm::HeadByHead;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Metadata;
use crate::graph::{Builder, Function};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gptneox",
    model_types: &["gpt_neox"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS],
        hf_layers: "gpt_neox.layers",
        hf_respellings: &[("lm_head.", "embed_out.")],
        ..llama::NAMING
    },
    activation: Function::GeluErf,
    build,
    ..llama::ARCHITECTURE
};

const IS_PARALLEL: &str = "use_parallel_residual";

#[derive(Default, Serialize, Deserialize)]
struct Own {
    activation: Function,
    /// The MLP reads the layer's input, not the stream after attention.
    parallel_residual: bool,
}

fn build(g: &mut Builder, c: &Config) {
    let own: Own = c.own();
    let mut x = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    for layer in 0..c.layers {
        g.begin_layer(layer);
        let normed = g.layer_norm("attn_norm", x, c.norm_epsilon);
        let qkv = layers::project_qkv(g, c, normed);
        let qkv = layers::rotate_qk(g, c, layer, qkv);
        let attended = layers::attend(g, c, layer, qkv);
        if !own.parallel_residual {
            x = g.add("resid_mid", &[x, attended]);
        }

        let normed = g.layer_norm("ffn_norm", x, c.norm_epsilon);
        let fed = layers::mlp(g, c, own.activation, normed);
        x = match own.parallel_residual {
            true => g.add("resid_post", &[x, attended, fed]),
            false => g.add("resid_post", &[x, fed]),
        };
    }
    g.begin_logits();
    let normed = g.layer_norm("final_norm", x, c.norm_epsilon);
    g.logits(normed, c.vocab_size, None);
}

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("embed", "token_embd.weight", "gpt_neox.embed_in.weight"),
    tensor("attn_norm", "attn_norm.weight", "input_layernorm.weight").bias(Required),
    tensor("q+k+v", "attn_qkv.weight", "attention.query_key_value.weight")
        .bias(InHfIf("attention_bias"))
        .in_hf(HeadByHead),
    tensor("attn_out", "attn_output.weight", "attention.dense.weight").bias(InHfIf("attention_bias")),
    tensor("ffn_norm", "ffn_norm.weight", "post_attention_layernorm.weight").bias(Required),
    tensor("ffn_up", "ffn_up.weight", "mlp.dense_h_to_4h.weight").bias(Required),
    tensor("ffn_out", "ffn_down.weight", "mlp.dense_4h_to_h.weight").bias(Required),
    tensor("final_norm", "output_norm.weight", "gpt_neox.final_layer_norm.weight").bias(Required),
    tensor("logits", "output.weight", "embed_out.weight"),
];

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576,
        "num_hidden_layers": 44, "num_attention_heads": 64, "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5, "hidden_act": "gelu", "eos_token_id": 2, "rotary_pct": 0.25,
        "attention_bias": true, IS_PARALLEL: true,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.outline(hf.count("max_position_embeddings")?, "layer_norm_eps")?;
    config.ffn_size = hf.count("intermediate_size")?;
    config.split_into_heads(hf.count("num_attention_heads")?)?;
    config.attention_scale = inverse_root(config.head_dim as f64);
    let usual = RopeReader::new(&hf.all, config.head_dim);
    config.rope = RopeReader {
        base_key: "rotary_emb_base",
        share_key: "rotary_pct",
        may_be_partial: true,
        ..usual
    }
    .read()?;
    config.set_own(Own {
        activation: hf.activation("hidden_act")?.unwrap_or(ARCHITECTURE.activation),
        parallel_residual: hf.flag(IS_PARALLEL)?,
    });
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(LAYER_NORM_EPSILON)?;
    config.rope = gguf.partial_rope(&config)?;
    config.set_own(Own {
        activation: gguf.activation()?,
        parallel_residual: gguf.settings.need(IS_PARALLEL, Metadata::flag)?,
    });
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    let own: Own = config.own();
    gguf.transformer(LAYER_NORM_EPSILON);
    gguf.rope(RopeFactors::None);
    gguf.activation(own.activation);
    gguf.flag(IS_PARALLEL, own.parallel_residual);
}
