//! Qwen3.5 with a mixture of experts, and a shared one, in every layer.

use serde_json::{Value, json};

use super::qwen35;
use crate::arch::Architecture;
use crate::arch::hf::overriding;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen35moe",
    model_types: &["qwen3_5_moe_text"],
    hf_defaults,
    ..qwen35::ARCHITECTURE
};

pub(super) fn hf_defaults(model_type: &str) -> Value {
    let own = json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
        "num_experts": 256, "num_local_experts": null, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    overriding(qwen35::hf_defaults(model_type), own)
}
