//! A model's configuration as GGUF metadata, in both directions.

use super::gguf::value::{Metadata, Value};
use crate::model::config::Config;

/// The keys of a file's end-of-text, end-of-turn and end-of-message tokens.
const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

/// Settings that `read` uses, or that change nothing by themselves.
const UNDERSTOOD: [&str; 13] = [
    "vocab_size",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "block_count",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
];

/// `embedding_rows` stands in for the vocabulary size, which older files leave out.
pub(super) fn read(metadata: &Metadata, embedding_rows: Option<usize>) -> Result<Config, String> {
    let architecture = metadata.need("general.architecture", Metadata::text)?;
    if architecture != "llama" {
        return Err(format!("the architecture is {architecture:?}; only \"llama\" is implemented"));
    }
    let need = |key: &str| metadata.need(&format!("llama.{key}"), Metadata::count);
    let (hidden_size, heads) = (need("embedding_length")?, need("attention.head_count")?);
    let config = Config {
        vocab_size: embedding_rows.map_or_else(|| need("vocab_size"), Ok)?,
        hidden_size,
        ffn_size: need("feed_forward_length")?,
        layers: need("block_count")?,
        heads,
        kv_heads: metadata.count("llama.attention.head_count_kv")?.unwrap_or(heads),
        head_dim: metadata
            .count("llama.attention.key_length")?
            .unwrap_or(hidden_size / heads.max(1)),
        context_length: need("context_length")?,
        norm_epsilon: metadata.need("llama.attention.layer_norm_rms_epsilon", Metadata::number)?
            as f32,
        rope_base: metadata.number("llama.rope.freq_base")?.unwrap_or(10_000.0) as f32,
    }
    .validated()?;
    refuse_unimplemented(metadata, &config)?;
    Ok(config)
}

fn refuse_unimplemented(metadata: &Metadata, config: &Config) -> Result<(), String> {
    for (key, value) in &metadata.0 {
        let Some(setting) = key.strip_prefix("llama.") else { continue };
        let is = |neutral: usize| value.as_number() == Some(neutral as f64);
        let harmless = match setting {
            "attention.value_length" | "rope.dimension_count" => is(config.head_dim),
            "rope.scaling.type" => matches!(value.as_str(), Some("none" | "linear")),
            "rope.scaling.factor" | "rope.scale_linear" => is(0) || is(1),
            "attention.causal" => is(1),
            "expert_count" | "expert_used_count" | "pooling_type" | "attention.sliding_window" => {
                is(0)
            }
            _ => UNDERSTOOD.contains(&setting),
        };
        if !harmless {
            return Err(format!(
                "`{key}` is {value}, a setting that is not implemented; ignoring it would give wrong results"
            ));
        }
    }
    Ok(())
}

pub(super) fn stop_tokens(metadata: &Metadata) -> Result<Vec<u32>, String> {
    let ids = STOP_KEYS.iter().filter_map(|key| metadata.count(key).transpose());
    ids.map(|id| Ok(id? as u32)).collect()
}

pub(super) fn write(config: &Config, stop_tokens: &[u32], metadata: &mut Metadata) {
    metadata.set("general.architecture", Value::string("llama"));
    for (setting, value) in [
        ("vocab_size", Value::u32(config.vocab_size)),
        ("context_length", Value::u32(config.context_length)),
        ("embedding_length", Value::u32(config.hidden_size)),
        ("feed_forward_length", Value::u32(config.ffn_size)),
        ("block_count", Value::u32(config.layers)),
        ("attention.head_count", Value::u32(config.heads)),
        ("attention.head_count_kv", Value::u32(config.kv_heads)),
        ("attention.key_length", Value::u32(config.head_dim)),
        ("attention.value_length", Value::u32(config.head_dim)),
        ("attention.layer_norm_rms_epsilon", Value::f32(config.norm_epsilon)),
        ("rope.dimension_count", Value::u32(config.head_dim)),
        ("rope.freq_base", Value::f32(config.rope_base)),
    ] {
        metadata.set(&format!("llama.{setting}"), value);
    }
    for (key, &token) in STOP_KEYS.iter().zip(stop_tokens) {
        metadata.set(key, Value::u32(token as usize));
    }
}
