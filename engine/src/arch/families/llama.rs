//! Llama 1 to 3, Mistral and Mixtral. Most other families start from this one.

use serde_json::{Value, json};

use crate::arch::config::Config;
use crate::arch::gguf::{GgufReader, GgufWriter, RMS_EPSILON, RopeFactors};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Bias::InHfIf;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::graph::{Builder, Function};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "llama",
    model_types: &["llama", "mistral", "ministral", "mixtral"],
    hf_defaults,
    hf_aliases: &[],
    read_hf,
    complete_gguf: |_, _| Ok(()),
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, MIXTRAL_TENSORS],
        gguf_interleaves_heads: true,
        ..NAMING
    },
    activation: Function::Silu,
    build,
};

fn build(g: &mut Builder, c: &Config) {
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        let qkv = layers::project_qkv(g, c, normed);
        let qkv = layers::rotate_qk(g, c, layer, qkv);
        layers::attend(g, c, layer, qkv)
    });
}

/// What the families that are named like Llama have in common.
pub(super) const NAMING: Tensors = Tensors {
    tables: &[TENSORS],
    hf_layers: "model.layers",
    hf_respellings: &[(".block_sparse_moe.", ".mlp.")],
    gguf_interleaves_heads: false,
    rearrange: |_, _, _, _, _| {},
    is_unused: |_, _| false,
};

#[rustfmt::skip]
pub(super) const TENSORS: &[Stored] = &[
    tensor("embed", "token_embd.weight", "model.embed_tokens.weight"),
    tensor("attn_norm", "attn_norm.weight", "input_layernorm.weight"),
    tensor("q", "attn_q.weight", "self_attn.q_proj.weight").bias(InHfIf("attention_bias")),
    tensor("k", "attn_k.weight", "self_attn.k_proj.weight").bias(InHfIf("attention_bias")),
    tensor("v", "attn_v.weight", "self_attn.v_proj.weight").bias(InHfIf("attention_bias")),
    tensor("q+k+v", "attn_qkv.weight", "self_attn.qkv_proj.weight").bias(InHfIf("attention_bias")),
    tensor("attn_out", "attn_output.weight", "self_attn.o_proj.weight").bias(InHfIf("attention_bias")),
    tensor("ffn_norm", "ffn_norm.weight", "post_attention_layernorm.weight"),
    tensor("ffn_gate", "ffn_gate.weight", "mlp.gate_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_up", "ffn_up.weight", "mlp.up_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("ffn_out", "ffn_down.weight", "mlp.down_proj.weight").bias(InHfIf("mlp_bias")),
    tensor("final_norm", "output_norm.weight", "model.norm.weight"),
    tensor("logits", "output.weight", "lm_head.weight"),
];

#[rustfmt::skip]
const MIXTRAL_TENSORS: &[Stored] = &[
    tensor("router", "ffn_gate_inp.weight", "mlp.gate.weight"),
    tensor("expert_gate", "ffn_gate_exps.weight", "mlp.experts.{expert}.w1.weight"),
    tensor("expert_up", "ffn_up_exps.weight", "mlp.experts.{expert}.w3.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "mlp.experts.{expert}.w2.weight"),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    tensor("expert_gate", "ffn_gate.{expert}.weight", ""),
    tensor("expert_up", "ffn_up.{expert}.weight", ""),
    tensor("expert_out", "ffn_down.{expert}.weight", "mlp.experts.down_proj"),
];

fn hf_defaults(model_type: &str) -> Value {
    match model_type {
        "llama" => json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "attention_bias": false, "mlp_bias": false,
        }),
        "mixtral" => json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "sliding_window": null,
            "num_experts": 8, "num_local_experts": null, "num_experts_per_tok": 2,
        }),
        _ => json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": null,
        }),
    }
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    config.rope = hf.rope(&config)?;
    config.window = hf.window(config.layers, &config.rope, |_| true)?;
    config.experts = hf.experts((0..config.layers).collect(), config.ffn_size, true)?;
    Ok(config)
}

/// For the families that have no experts.
pub(super) fn read_dense_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(RMS_EPSILON)?;
    config.rope = gguf.rope(&config)?;
    config.window = gguf.window(&config)?;
    Ok(config)
}

pub(super) fn write_dense_gguf(gguf: &mut GgufWriter<'_>, _: &Config) {
    gguf.transformer(RMS_EPSILON);
    gguf.window();
    gguf.rope(RopeFactors::None);
}

pub(super) fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = read_dense_gguf(gguf)?;
    config.experts = gguf.experts(&config, true)?;
    Ok(config)
}

pub(super) fn write_gguf(gguf: &mut GgufWriter<'_>, _: &Config) {
    gguf.transformer(RMS_EPSILON);
    gguf.window();
    gguf.rope(RopeFactors::All);
    gguf.experts(true);
}
