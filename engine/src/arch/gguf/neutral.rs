//! The GGUF keys that are not read, and the values with which they cannot change the logits.

use crate::arch::config::Config;
use crate::format::gguf::value::Value;

/// An unknown key is not neutral.
pub(super) fn is_neutral(setting: &str, value: &Value, config: &Config) -> bool {
    // A list has a value for each layer.
    let numbers = value.as_numbers().or_else(|| Some(vec![value.as_number()?]));
    let is = |neutral: f32| {
        numbers.as_ref().is_some_and(|all| all.iter().all(|&number| number as f32 == neutral))
    };
    let is_under = |prefixes: &[&str]| prefixes.iter().any(|prefix| setting.starts_with(prefix));
    match setting {
        // The tensors decide these: shared experts, if there were any, would have no place.
        "vocab_size"
        | "tensor_data_layout"
        | "expert_shared_count"
        | "expert_shared_feed_forward_length" => true,
        // Notes, settings of embeddings, and the epsilon of the other kind of norm. Converters have
        // written `use_parallel_residual` for families that llama.cpp does not read it for.
        "rope.scaling.finetuned"
        | "pooling_type"
        | "attention.layer_norm_epsilon"
        | "attention.layer_norm_rms_epsilon"
        | "use_parallel_residual" => true,
        _ if setting.ends_with("_token_id") => true,

        // Settings of parts that this model lacks. With YaRN, its keys have been read.
        _ if is_under(&["rope."]) && config.rope.is_none() => true,
        _ if is_under(&[
            "attention.head_",
            "attention.key_",
            "attention.value_",
            "feed_forward_",
        ]) && config.heads == 0 =>
        {
            true
        }
        _ if is_under(&["ssm."]) && config.state_space.is_none() => true,
        "expert_count" => is(0.0) || is(1.0),
        _ if is_under(&["expert_", "leading_dense_"]) && config.experts.is_none() => true,
        "rope.scaling.yarn_attn_factor"
        | "rope.scaling.yarn_beta_fast"
        | "rope.scaling.yarn_beta_slow"
        | "rope.scaling.yarn_truncate" => true,
        "rope.freq_base_swa" => config.window.is_none() || is(config.rope.base),

        // Settings that repeat another.
        "attention.head_dim"
        | "attention.value_length"
        | "attention.key_length_swa"
        | "attention.value_length_swa" => is(config.head_dim as f32),
        "rope.dimension_count" | "rope.dimension_count_swa" => is(config.rope.channels as f32),
        "embedding_length_out" => is(0.0) || is(config.hidden_size as f32),
        "embedding_scale" => is(0.0) || is(config.embedding_scale()),

        // Features that are switched off.
        "attention.causal" | "rope.scaling.attn_factor" => is(1.0),
        "rope.scaling.yarn_ext_factor" => is(1.0) || is(-1.0) || !config.rope.is_yarn(),
        "expert_weights_scale"
        | "expert_group_count"
        | "expert_group_used_count"
        | "expert_gating_func"
        | "ssm.group_count"
        | "logit_scale"
        | "residual_scale" => is(0.0) || is(1.0),
        "attn_logit_softcapping"
        | "final_logit_softcapping"
        | "router_logit_softcapping"
        | "attention.max_alibi_bias"
        | "attention.clamp_kqv"
        | "attention.shared_kv_layers"
        | "attention.sliding_window"
        | "attention.temperature_scale"
        | "rope.dimension_sections"
        | "rope.mrope_section"
        | "rope.scaling.alpha"
        | "rope.scaling.yarn_log_multiplier"
        | "leading_dense_block_count"
        | "nextn_predict_layers"
        | "n_deepstack_layers"
        | "embedding_length_per_layer_input"
        | "swin_norm"
        | "ssm.dt_b_c_rms" => is(0.0),
        _ => false,
    }
}
