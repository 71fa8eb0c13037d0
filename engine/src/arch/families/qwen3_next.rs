//! Qwen3-Next, which Qwen3.5 came from. It fuses more of the delta net's projections, and its GGUF
//! files keep the value heads in their own order.

use serde_json::{Value, json};

use super::{qwen35, qwen35_moe};
use crate::arch::Architecture;
use crate::arch::hf::overriding;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3next",
    model_types: &["qwen3_next"],
    hf_defaults,
    ..qwen35::ARCHITECTURE
};

fn hf_defaults(model_type: &str) -> Value {
    let own = json!({
        "vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48,
        "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
        "decoder_sparse_step": 1, "mlp_only_layers": null,
    });
    overriding(qwen35_moe::hf_defaults(model_type), own)
}
