//! Reads a model's configuration from `config.json`.

use std::path::Path;

use serde_json::Value;

use super::hf_defaults::{TYPES, defaults, sizes};
use super::json::{self, Fields};
use super::{hf_blocks, hf_rope, hf_unsupported, unimplemented, weight_files};
use crate::error::{self, Error, InFile};
use crate::model::config::{Config, Window, inverse_root, periodic};
use crate::model::family::Family;
use crate::model::hook::Point;
use crate::model::network::Slot;
use crate::model::rope::Rope;

/// A cap below this would leave too little to use.
const SHORTEST_STRAY_WINDOW: u64 = 1024;

pub(super) struct HfConfig {
    pub config: Config,
    pub stop_tokens: Vec<u32>,
    pub tied: bool,
    /// The weights file or index, if it is not the usual one.
    pub weights_name: Option<String>,
    attention_bias: bool,
    mlp_bias: bool,
    state_space_bias: bool,
    conv_bias: bool,
}

impl Config {
    /// Reads and checks the `config.json` in a folder, whether or not the weights are there yet.
    ///
    /// A quantized checkpoint, or an adapter in the folder, is an error.
    pub fn of_folder(folder: &Path) -> error::Result<Self> {
        Ok(HfConfig::open(folder)?.config)
    }
}

impl HfConfig {
    pub fn open(folder: &Path) -> error::Result<Self> {
        hf_unsupported::check_for_adapter(folder)?;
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
        hf_unsupported::check_settings(&given)?;
        let mut stop_tokens = given.token_ids("eos_token_id")?;
        let weights_name = weights_name(&given)?;
        let (tied, sizes) = (given.flag("tie_word_embeddings")?, sizes(model_type));
        if let Some(mut text) = given.object("text_config")?.filter(|_| model_type == "gemma3") {
            hf_unsupported::check_settings(&text)?;
            if let Some(ids) = given.0.remove("eos_token_id") {
                text.0.entry("eos_token_id").or_insert(ids);
            }
            given = text;
        }
        let fields = Fields(sizes.0.into_iter().chain(defaults.0.clone()).chain(given.0).collect());
        let optional = Fields(
            fields.0.clone().into_iter().filter(|(key, _)| defaults.0.contains_key(key)).collect(),
        );
        let mut config = config(family, &fields, &optional)?;
        config.extend_context_for_yarn();
        if let Some(length) = exact_length(&fields, &optional, &config)? {
            config.cap_context(length);
            config.check()?;
        }
        refuse_unimplemented(&fields, &optional, &config)?;
        stop_tokens.extend(fields.token_ids("eos_token_id")?);
        let flag = |key| Ok::<_, String>(optional.flag(key)?.unwrap_or(false));
        Ok(Self {
            config,
            stop_tokens,
            tied: tied.unwrap_or(defaults.0.contains_key("tie_word_embeddings")),
            weights_name,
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

fn weights_name(given: &Fields) -> Result<Option<String>, String> {
    let Some(name) = given.text("transformers_weights")? else { return Ok(None) };
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    if !is_weights || !weight_files::is_inside_folder(name.as_ref()) {
        return Err(format!(
            "`transformers_weights` is {name:.200?}, expected a .safetensors file or its index inside the model's folder"
        ));
    }
    Ok(Some(name.into()))
}

/// The length past which the model uses something that is not implemented, if it does.
fn exact_length(
    fields: &Fields,
    optional: &Fields,
    config: &Config,
) -> Result<Option<usize>, String> {
    let mut lengths = Vec::new();
    if !config.family.is_recurrent() && hf_rope::is_dynamic(fields) {
        lengths.push(fields.need("max_position_embeddings", Fields::count)?);
    }
    // Dual chunk attention keeps every distance within a chunk, and rescales scores past the
    // original length.
    if let Some(chunks) =
        fields.object("dual_chunk_attention_config")?.filter(|it| !it.0.is_empty())
    {
        lengths.push(chunks.need("chunk_size", Fields::count)?);
        lengths.extend(chunks.count("original_max_position_embeddings")?.filter(|&it| it > 0));
    }
    // transformers generates within such a window, but scores without it.
    let window = stray_window(fields, optional)
        .and_then(Value::as_u64)
        .filter(|&it| it >= SHORTEST_STRAY_WINDOW);
    lengths.extend(window.map(|it| it as usize).filter(|&it| it < config.context_length));
    Ok(lengths.into_iter().min())
}

/// A window in the settings of a model type that has none.
fn stray_window<'a>(fields: &'a Fields, optional: &Fields) -> Option<&'a Value> {
    let is_off = fields.get("use_sliding_window").is_some_and(|flag| flag == false);
    fields.get("sliding_window").filter(|_| !is_off && !optional.0.contains_key("sliding_window"))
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
    let is_used = !optional.0.contains_key("use_sliding_window")
        || optional.flag("use_sliding_window")? == Some(true);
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
        let slides = |kind: &Value| match kind.as_str()? {
            "full_attention" | "attention" => Some(false),
            "sliding_attention" => Some(true),
            _ => None,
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
        let is_tanh =
            ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"]
                .iter()
                .any(|name| value == name);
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
            "sliding_window" if stray_window(fields, optional).is_none() => true,
            "sliding_window" | "attention_chunk_size" => {
                value.as_u64().is_some_and(|window| window >= config.context_length as u64)
            }
            // The first Mambas' own setting, which transformers does not read.
            "rms_norm" => value == true,
            "layer_types" if family.is_recurrent() => true,
            "layer_types" => value.as_array().is_some_and(|kinds| {
                kinds.iter().all(|kind| kind == "full_attention" || kind == "attention")
            }),
            "per_layer_config" => value.as_object().is_some_and(|it| it.is_empty()),
            "configuration_files" => false,
            "attn_logit_softcapping" | "final_logit_softcapping" => false,
            _ => true,
        };
        if !harmless {
            return Err(unimplemented(key, value));
        }
    }
    Ok(())
}
