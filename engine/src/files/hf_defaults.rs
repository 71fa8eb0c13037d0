//! The model types of transformers, and the settings that each has unless `config.json` says otherwise.

use serde_json::{Value, json};

use super::json::Fields;
use crate::model::family::Family;

pub(super) const TYPES: &str = "llama, mistral, ministral, mixtral, qwen2, qwen3, qwen3_moe, phi3, \
    gemma, gemma2, gemma3_text, gemma3, mamba, jamba";

/// The sizes that a `model_type` has in transformers unless it says otherwise. Those of the Gemmas
/// after the first, and of Mamba, are among their [`defaults`].
pub(super) fn sizes(model_type: &str) -> Fields {
    const KEYS: [&str; 5] = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    ];
    let sizes = match model_type {
        "llama" => [32000, 4096, 11008, 32, 32],
        "mistral" | "ministral" | "mixtral" => [32000, 4096, 14336, 32, 32],
        "qwen2" | "qwen3" => [151_936, 4096, 22016, 32, 32],
        "qwen3_moe" => [151_936, 2048, 6144, 24, 32],
        "phi3" => [32064, 3072, 8192, 32, 32],
        "gemma" => [256_000, 3072, 24576, 28, 16],
        "jamba" => [65536, 4096, 14336, 32, 32],
        _ => return Fields::default(),
    };
    Fields(KEYS.into_iter().map(String::from).zip(sizes.map(Value::from)).collect())
}

/// A `model_type`'s family, and its defaults in transformers. A type has an optional setting, such
/// as a window or a bias, only if it has a default for it here.
pub(super) fn defaults(model_type: &str) -> Option<(Family, Fields)> {
    let qwen = || {
        json!({"num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})
    };
    let gemma = || {
        json!({"head_dim": 256, "max_position_embeddings": 8192, "vocab_size": 256000,
        "tie_word_embeddings": true, "attention_bias": false, "eos_token_id": 1})
    };
    let gemma2 = || {
        json!({"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "layer_types": null})
    };
    let (family, layers) = match model_type {
        "llama" => (
            Family::Llama,
            vec![
                json!({"max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false}),
            ],
        ),
        "mistral" | "ministral" => (
            Family::Llama,
            vec![json!({"num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096, "layer_types": null})],
        ),
        "mixtral" => (
            Family::Llama,
            vec![json!({"num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null,
            "num_experts": 8, "num_local_experts": null, "num_experts_per_tok": 2})],
        ),
        "qwen3_moe" => (
            Family::Qwen3Moe,
            vec![json!({"num_key_value_heads": 4, "max_position_embeddings": 32768,
            "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
            "num_experts": 128, "num_local_experts": null, "num_experts_per_tok": 8,
            "intermediate_size": 6144, "moe_intermediate_size": 768, "norm_topk_prob": false,
            "decoder_sparse_step": 1, "mlp_only_layers": null})],
        ),
        "mamba" => (
            Family::Mamba,
            vec![json!({"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32,
            "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "eos_token_id": 0,
            "state_size": 16, "conv_kernel": 4, "expand": 2, "time_step_rank": "auto",
            "intermediate_size": null, "use_bias": false, "use_conv_bias": true})],
        ),
        "jamba" => (
            Family::Jamba,
            vec![json!({"num_key_value_heads": 8, "max_position_embeddings": 262144,
            "num_experts": 16, "num_local_experts": null, "num_experts_per_tok": 2,
            "expert_layer_period": 2, "expert_layer_offset": 1,
            "attn_layer_period": 8, "attn_layer_offset": 4,
            "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": "auto",
            "mamba_proj_bias": false, "mamba_conv_bias": true})],
        ),
        "qwen2" => (Family::Qwen2, vec![qwen()]),
        "qwen3" => (Family::Qwen3, vec![qwen(), json!({"head_dim": 128, "attention_bias": false})]),
        "phi3" => (
            Family::Phi3,
            vec![json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "sliding_window": null})],
        ),
        "gemma" => (Family::Gemma, vec![gemma(), json!({"num_key_value_heads": 16})]),
        "gemma2" => (
            Family::Gemma2,
            vec![
                gemma(),
                gemma2(),
                json!({"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
            ],
        ),
        "gemma3_text" | "gemma3" => (
            Family::Gemma3,
            vec![
                gemma(),
                gemma2(),
                json!({"vocab_size": 262208,
            "max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window_pattern": 6, "final_logit_softcapping": null}),
            ],
        ),
        _ => return None,
    };
    Some((
        family,
        Fields(layers.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect()),
    ))
}
