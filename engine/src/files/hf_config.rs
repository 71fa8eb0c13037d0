//! Reads a model's configuration from `config.json`.

use std::path::Path;

use serde_json::Value;

use super::hf_defaults::{TYPES, defaults};
use super::json::{self, Fields};
use super::{hf_blocks, hf_rope, unimplemented};
use crate::error::{self, Error, InFile};
use crate::model::config::{Config, Window, inverse_root, periodic};
use crate::model::family::Family;
use crate::model::hook::Point;
use crate::model::network::Slot;
use crate::model::rope::Rope;

pub(super) struct HfConfig {
    pub config: Config,
    pub stop_tokens: Vec<u32>,
    pub tied: bool,
    attention_bias: bool,
    mlp_bias: bool,
    state_space_bias: bool,
    conv_bias: bool,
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
            state_space_bias: flag("use_bias")? || flag("mamba_proj_bias")?,
            conv_bias: flag("use_conv_bias")? || flag("mamba_conv_bias")?,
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
            Point::Q | Point::K | Point::V | Point::AttnOut => Some(self.attention_bias),
            Point::SsmIn | Point::SsmGate | Point::SsmOut => Some(self.state_space_bias),
            Point::SsmConv => Some(self.conv_bias),
            point => Some(point == Point::SsmDt),
        }
    }
}

fn config(family: Family, fields: &Fields, optional: &Fields) -> Result<Config, String> {
    let need = |key| fields.need(key, Fields::count);
    let cap = |key| Ok::<_, String>(optional.number(key)?.map(|cap| cap as f32));
    let (context_length, epsilon) = match family {
        Family::Mamba => (hf_blocks::ENDLESS_CONTEXT, "layer_norm_epsilon"),
        _ => (need("max_position_embeddings")?, "rms_norm_eps"),
    };
    let sizes =
        [need("vocab_size")?, need("hidden_size")?, need("num_hidden_layers")?, context_length];
    let mut config = Config::outline(family, sizes, fields.number(epsilon)?.unwrap_or(1e-6) as f32);
    if family != Family::Mamba {
        (config.ffn_size, config.heads) =
            (need("intermediate_size")?, need("num_attention_heads")?);
        config.kv_heads = fields.count("num_key_value_heads")?.unwrap_or(config.heads);
        config.head_dim =
            fields.count("head_dim")?.unwrap_or(config.hidden_size / config.heads.max(1));
        let scaled_for = optional.number("query_pre_attn_scalar")?;
        config.attention_scale = inverse_root(scaled_for.unwrap_or(config.head_dim as f64));
        (config.score_cap, config.logit_cap) =
            (cap("attn_logit_softcapping")?, cap("final_logit_softcapping")?);
    }
    if !family.is_recurrent() {
        config.rope = Rope::plain(1e4, config.head_dim / 2 * 2);
    }
    // What follows is sized by these numbers.
    config.check()?;
    config.experts = hf_blocks::experts(optional, &config)?;
    config.state_space = hf_blocks::state_space(optional, &config)?;
    if family.is_recurrent() {
        return config.check().map(|()| config);
    }
    let local;
    [config.rope, local] = hf_rope::read(fields, family, config.head_dim)?;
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
            "rope_scaling" | "rope_parameters" => !family.is_recurrent(),
            // The first Mambas' own settings, which transformers does not read.
            "ssm_cfg" => value.as_object().is_some_and(|it| it.is_empty()),
            "rms_norm" => value == true,
            "layer_types" if family.is_recurrent() => true,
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
