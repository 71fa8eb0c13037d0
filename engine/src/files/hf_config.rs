//! Reads a model's configuration from `config.json`.

use std::path::Path;

use serde_json::{Value, json};

use super::gguf_config::periodic;
use super::json::{self, Fields};
use super::{hf_rope, unimplemented};
use crate::error::{self, Error, InFile};
use crate::model::config::{Config, Window, inverse_root};
use crate::model::family::Family;
use crate::model::hook::Point;
use crate::model::network::Slot;
use crate::model::rope::Rope;

const TYPES: &str = "llama, mistral, qwen2, qwen3, phi3, gemma, gemma2, gemma3_text, gemma3";

/// A `model_type`'s family, and its defaults in transformers. A type has an optional setting, such
/// as a window or a bias, only if it has a default for it here.
fn defaults(model_type: &str) -> Option<(Family, Fields)> {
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

pub(super) struct HfConfig {
    pub config: Config,
    pub stop_tokens: Vec<u32>,
    pub tied: bool,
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
        Self::read(json::read(&path, json::SETTINGS_BYTES)?).in_file(&path)
    }

    fn read(mut given: Fields) -> Result<Self, String> {
        let model_type = given.need("model_type", Fields::text)?;
        let (family, defaults) = defaults(model_type).ok_or_else(|| {
            format!("`model_type` is {model_type:.60?}, which is not implemented; expected one of {TYPES}")
        })?;
        let mut stop_tokens = given.token_ids("eos_token_id")?;
        if model_type == "gemma3" {
            given.0.extend(given.object("text_config")?.unwrap_or_default().0);
        }
        let fields = Fields(defaults.0.clone().into_iter().chain(given.0).collect());
        let optional = Fields(
            fields.0.clone().into_iter().filter(|(key, _)| defaults.0.contains_key(key)).collect(),
        );
        let config = config(family, &fields, &optional)?;
        refuse_unimplemented(&fields, &optional, &config)?;
        stop_tokens.extend(fields.token_ids("eos_token_id")?);
        let flag = |key| Ok::<_, String>(optional.flag(key)?.unwrap_or(false));
        Ok(Self {
            config,
            stop_tokens,
            tied: fields.flag("tie_word_embeddings")?.unwrap_or(family.is_gemma()),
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
            Point::Q | Point::K | Point::V if self.config.family == Family::Qwen2 => Some(true),
            _ => Some(self.attention_bias),
        }
    }
}

fn config(family: Family, fields: &Fields, optional: &Fields) -> Result<Config, String> {
    let need = |key| fields.need(key, Fields::count);
    let cap = |key| Ok::<_, String>(optional.number(key)?.map(|cap| cap as f32));
    let (hidden_size, heads) = (need("hidden_size")?, need("num_attention_heads")?);
    let head_dim = fields.count("head_dim")?.unwrap_or(hidden_size / heads.max(1));
    let mut config = Config {
        family,
        vocab_size: need("vocab_size")?,
        hidden_size,
        ffn_size: need("intermediate_size")?,
        layers: need("num_hidden_layers")?,
        heads,
        kv_heads: fields.count("num_key_value_heads")?.unwrap_or(heads),
        head_dim,
        context_length: need("max_position_embeddings")?,
        norm_epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        rope: Rope::plain(1e4, head_dim / 2 * 2),
        window: None,
        attention_scale: inverse_root(
            optional.number("query_pre_attn_scalar")?.unwrap_or(head_dim as f64),
        ),
        score_cap: cap("attn_logit_softcapping")?,
        logit_cap: cap("final_logit_softcapping")?,
    };
    // What follows is sized by these numbers.
    config.check()?;
    let local;
    [config.rope, local] = hf_rope::read(fields, family, head_dim)?;
    let is_used = optional.flag("use_sliding_window")? != Some(false);
    if let Some(tokens) = optional.count("sliding_window")?.filter(|_| is_used) {
        config.window = Window::of(tokens, sliding_layers(optional, &config)?.into_iter(), local);
    } else if family.norms_outputs() && sliding_layers(optional, &config)?.contains(&true) {
        return Err(
            "`sliding_window` is null, but some layers slide; expected a whole number".into()
        );
    }
    config.check().map(|()| config)
}

fn sliding_layers(
    optional: &Fields,
    &Config { family, layers, .. }: &Config,
) -> Result<Vec<bool>, String> {
    if let Some(types) = optional.get("layer_types") {
        let slides = |kind: &Value| {
            ["full_attention", "sliding_attention"]
                .iter()
                .position(|it| kind == it)
                .map(|at| at == 1)
        };
        let listed = types.as_array().filter(|types| types.len() == layers);
        return listed.and_then(|types| types.iter().map(slides).collect()).ok_or_else(|| {
            format!(
                "`layer_types` is {:.60}, expected {layers} of full_attention or sliding_attention",
                types.to_string()
            )
        });
    }
    let period = optional.count("sliding_window_pattern")?;
    Ok(match optional.count("max_window_layers")? {
        Some(first) => (0..layers).map(|layer| layer >= first).collect(),
        None => periodic(period.unwrap_or(if family == Family::Gemma2 { 2 } else { 0 }), layers),
    })
}

fn refuse_unimplemented(fields: &Fields, optional: &Fields, config: &Config) -> Result<(), String> {
    let family = config.family;
    for (key, value) in
        fields.0.iter().filter(|(key, value)| !value.is_null() && !optional.0.contains_key(*key))
    {
        let is_tanh = value == "gelu_pytorch_tanh" || value == "gelu_new";
        let harmless = match key.as_str() {
            "hidden_act" if family.norms_outputs() => true,
            // The first Gemma's files say gelu, and mean its tanh form.
            "hidden_act" | "hidden_activation" if family == Family::Gemma => {
                is_tanh || value == "gelu"
            }
            "hidden_activation" if family.is_gemma() => is_tanh,
            "hidden_act" => value == "silu" || value == "swish",
            "rope_interleaved" | "use_bidirectional_attention" => value == false,
            "is_causal" => value == true,
            "sliding_window" | "attention_chunk_size" => {
                value.as_u64().is_some_and(|window| window >= config.context_length as u64)
            }
            "layer_types" => value
                .as_array()
                .is_some_and(|kinds| kinds.iter().all(|kind| kind == "full_attention")),
            "quantization_config"
            | "quantization"
            | "dual_chunk_attention_config"
            | "per_layer_config" => false,
            "attn_logit_softcapping" | "final_logit_softcapping" => false,
            _ => true,
        };
        if !harmless {
            return Err(unimplemented(key, value));
        }
    }
    Ok(())
}
