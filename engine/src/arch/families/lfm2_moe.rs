//! LFM2 with a mixture of experts after its first few layers.

use serde_json::{Value, json};

use super::{lfm2, llama};
use crate::arch::config::Config;
use crate::arch::gguf::{DENSE_LAYERS, GgufReader, GgufWriter};
use crate::arch::hf::{HfReader, overriding};
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result};
use crate::graph::{Routing, Scoring};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "lfm2moe",
    model_types: &["lfm2_moe"],
    hf_defaults,
    hf_aliases: &[("tie_embedding", "tie_word_embeddings")],
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { tables: &[TENSORS, lfm2::TENSORS, llama::TENSORS], ..llama::NAMING },
    ..lfm2::ARCHITECTURE
};

const ROUTING: Routing = Routing { epsilon: 1e-6, ..Routing::BIASED };
/// Our own key, for a model whose routers have none.
const HAS_BIAS: &str = "expert_has_bias";

#[rustfmt::skip]
const TENSORS: &[Stored] = &[
    tensor("router", "ffn_gate_inp.weight", "feed_forward.gate.weight"),
    tensor("experts.bias", "exp_probs_b.bias", "feed_forward.expert_bias"),
    tensor("expert_gate", "ffn_gate_exps.weight", "feed_forward.experts.{expert}.w1.weight"),
    tensor("expert_up", "ffn_up_exps.weight", "feed_forward.experts.{expert}.w3.weight"),
    tensor("expert_out", "ffn_down_exps.weight", "feed_forward.experts.{expert}.w2.weight"),
    tensor("expert_gate+expert_up", "ffn_gate_up_exps.weight", "feed_forward.experts.gate_up_proj"),
    tensor("expert_out", "", "feed_forward.experts.down_proj"),
];

fn hf_defaults(model_type: &str) -> Value {
    let own = json!({
        "hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792,
        "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
        "use_expert_bias": true, "routed_scaling_factor": 1.0, "norm_topk_prob": true,
    });
    overriding(lfm2::hf_defaults(model_type), own)
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = lfm2::read_hf_mixers(hf)?;
    let layers = (hf.count("num_dense_layers")?..config.layers).collect();
    let routing = Routing { has_bias: hf.flag("use_expert_bias")?, ..ROUTING };
    config.experts = hf.routed_experts(layers, routing)?;
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = lfm2::read_gguf(gguf)?;
    config.experts = gguf.routed_experts(&config, Scoring::Sigmoid, true)?;
    if let Some(experts) = &mut config.experts {
        experts.routing.epsilon = ROUTING.epsilon;
        experts.routing.has_bias &= gguf.flag(HAS_BIAS)?.unwrap_or(true);
    }
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    lfm2::write_gguf(gguf, config);
    gguf.routed_experts();
    let Some(experts) = &config.experts else { return };
    gguf.count(DENSE_LAYERS, experts.layers[0]);
    if !experts.routing.has_bias {
        gguf.flag(HAS_BIAS, false);
    }
    gguf.llama_cpp_refuses("no bias for its choice of experts", !experts.routing.has_bias);
    let is_usual = experts.normalises && Routing { has_bias: true, ..experts.routing } == ROUTING;
    gguf.llama_cpp_ignores("way of weighting experts", !is_usual);
}
