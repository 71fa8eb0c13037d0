//! Reads a model's configuration from `config.json`. Defaults are those of transformers.

use std::path::Path;

use super::json::{self, Fields};
use crate::error::{self, Error, InFile};
use crate::model::config::Config;
use crate::model::hook::Point;
use crate::model::network::Slot;

pub(super) struct HfConfig {
    pub config: Config,
    pub stop_tokens: Vec<u32>,
    tied: bool,
    attention_bias: bool,
    mlp_bias: bool,
}

impl Config {
    /// Reads and checks the `config.json` in a folder, whether or not the weights are there yet.
    pub fn of_folder(folder: &Path) -> error::Result<Self> {
        Ok(HfConfig::open(folder)?.config)
    }
}

impl HfConfig {
    pub fn open(folder: &Path) -> error::Result<Self> {
        let path = folder.join("config.json");
        if !path.exists() {
            let problem = "this file is missing, and a checkpoint's weights cannot be run without \
                           it; download it too, or name a .gguf file";
            return Err(Error::file(&path, problem));
        }
        Self::read(&json::read(&path)?).in_file(&path)
    }

    fn read(fields: &Fields) -> Result<Self, String> {
        match fields.text("model_type")? {
            Some("llama") => {}
            Some(other) => {
                return Err(format!("`model_type` is {other:?}; only \"llama\" is implemented"));
            }
            None => {
                return Err("`model_type` is missing; expected a transformers configuration".into());
            }
        }
        let need = |key: &str| {
            fields.count(key)?.ok_or_else(|| format!("`{key}` is missing, expected a whole number"))
        };
        let (hidden_size, heads) = (need("hidden_size")?, need("num_attention_heads")?);
        let config = Config {
            vocab_size: need("vocab_size")?,
            hidden_size,
            ffn_size: need("intermediate_size")?,
            layers: need("num_hidden_layers")?,
            heads,
            kv_heads: fields.count("num_key_value_heads")?.unwrap_or(heads),
            head_dim: fields.count("head_dim")?.unwrap_or(hidden_size / heads.max(1)),
            context_length: fields.count("max_position_embeddings")?.unwrap_or(2048),
            norm_epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope_base: rope_base(fields)? as f32,
        }
        .validated()?;
        refuse_unimplemented(fields, &config)?;
        let flag = |key| Ok::<_, String>(fields.flag(key)?.unwrap_or(false));
        Ok(Self {
            config,
            stop_tokens: fields.token_ids("eos_token_id")?,
            tied: flag("tie_word_embeddings")?,
            attention_bias: flag("attention_bias")?,
            mlp_bias: flag("mlp_bias")?,
        })
    }

    /// Whether the configuration calls for an optional tensor; `None` if its presence decides.
    pub fn declares(&self, slot: Slot) -> Option<bool> {
        match slot.hook.point() {
            Point::Logits if slot.is_bias => Some(false),
            // transformers does not tie weights when the checkpoint has both.
            Point::Logits => (!self.tied).then_some(true),
            Point::FfnGate | Point::FfnUp | Point::FfnOut => Some(self.mlp_bias),
            _ => Some(self.attention_bias),
        }
    }
}

/// transformers 5 keeps in `rope_parameters` what was in `rope_scaling` and `rope_theta`.
fn rope_base(fields: &Fields) -> Result<f64, String> {
    let mut base = fields.number("rope_theta")?;
    for key in ["rope_parameters", "rope_scaling"] {
        let Some(rope) = fields.object(key)? else { continue };
        let kind = rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default");
        if kind != "default" {
            return Err(unimplemented(key, &format!("of type {kind:?}")));
        }
        if let Some(share) = rope.number("partial_rotary_factor")?.filter(|&share| share != 1.0) {
            return Err(unimplemented("partial_rotary_factor", &share));
        }
        base = rope.number("rope_theta")?.or(base);
    }
    Ok(base.unwrap_or(10_000.0))
}

fn refuse_unimplemented(fields: &Fields, config: &Config) -> Result<(), String> {
    for (key, value) in fields.0.iter().filter(|(_, value)| !value.is_null()) {
        let harmless = match key.as_str() {
            "hidden_act" => value == "silu" || value == "swish",
            "partial_rotary_factor" => value == 1.0,
            "rope_interleaved" => value == false,
            "is_causal" => value == true,
            "sliding_window" | "attention_chunk_size" => {
                value.as_u64().is_some_and(|window| window >= config.context_length as u64)
            }
            "layer_types" => value
                .as_array()
                .is_some_and(|kinds| kinds.iter().all(|kind| kind == "full_attention")),
            "quantization_config"
            | "quantization"
            | "attn_logit_softcapping"
            | "final_logit_softcapping" => false,
            _ => true,
        };
        if !harmless {
            return Err(unimplemented(key, &format!("{:.60}", value.to_string())));
        }
    }
    Ok(())
}

fn unimplemented(key: &str, value: &dyn std::fmt::Display) -> String {
    format!(
        "`{key}` is {value}, a setting that is not implemented; ignoring it would give wrong results"
    )
}
