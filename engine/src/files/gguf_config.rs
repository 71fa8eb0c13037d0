//! A model's configuration as GGUF metadata, in both directions.

use super::gguf::settings::Settings;
use super::gguf::value::{Metadata, Value};
use super::gguf_rope::{self, TakeVector, USUAL_BETAS};
use super::{gguf_blocks, gguf_neutral, gguf_window};
use crate::model::config::{Config, inverse_root};
use crate::model::family::Family;
use crate::model::rope::RopeScaling;

/// Our own key for [`Config::context_is_capped`].
const CAPPED: &str = "context_is_capped";

pub(super) fn family(metadata: &Metadata) -> Result<Family, String> {
    if metadata.text("general.type")? == Some("adapter") || metadata.0.contains_key("adapter.type")
    {
        return Err(
            "found a LoRA adapter, expected a model; adapters are not implemented, so merge \
                    it into its base model with llama.cpp's `llama-export-lora`"
                .into(),
        );
    }
    let name = metadata.need("general.architecture", Metadata::text)?;
    if name == "clip" {
        return Err("found an image encoder (mmproj); name the language model's GGUF file".into());
    }
    Family::ALL.into_iter().find(|family| family.name() == name).ok_or_else(|| {
        let known = Family::ALL.map(Family::name).join(", ");
        format!(
            "the architecture is {name:.60?}, which is not implemented; expected one of {known}"
        )
    })
}

/// `embedding_rows` stands in for the vocabulary size, which older files leave out. `routers`
/// are the layers that have one.
pub(super) fn read(
    metadata: &Metadata,
    embedding_rows: Option<usize>,
    routers: &[usize],
    take: TakeVector<'_>,
) -> Result<Config, String> {
    let family = family(metadata)?;
    let mut settings = Settings::of(metadata, &family.name());
    let mut need = |setting| settings.need(setting, Metadata::count);
    let (hidden_size, layers) = (need("embedding_length")?, need("block_count")?);
    let sizes = [
        embedding_rows.map_or_else(|| need("vocab_size"), Ok)?,
        hidden_size,
        layers,
        need("context_length")?,
    ];
    let epsilon = settings.need("attention.layer_norm_rms_epsilon", Metadata::number)?;
    let mut config = Config::outline(family, sizes, epsilon as f32);
    let scanning = match family {
        Family::Mamba => config.check().map(|()| (0..layers).collect())?,
        _ => read_attention(&mut settings, &mut config, take)?,
    };
    config.experts = gguf_blocks::experts(&mut settings, &config, routers)?;
    config.state_space = gguf_blocks::state_space(&mut settings, scanning)?;
    config.extend_context_for_yarn();
    if settings.get(CAPPED, Metadata::flag)? == Some(true) {
        config.cap_context(sizes[3]);
    }
    settings.finish(|setting, value| gguf_neutral::is_neutral(setting, value, &config))?;
    config.check().map(|()| config)
}

/// Fills in what all but Mamba have, and returns the layers without attention.
fn read_attention(
    settings: &mut Settings<'_>,
    config: &mut Config,
    take: TakeVector<'_>,
) -> Result<Vec<usize>, String> {
    let family = config.family;
    config.ffn_size = settings.need("feed_forward_length", Metadata::count)?;
    config.heads = settings.need("attention.head_count", Metadata::count)?;
    let head_dim = settings.get("attention.key_length", Metadata::count)?;
    config.head_dim = head_dim.unwrap_or(config.hidden_size / config.heads.max(1));
    let without_attention;
    (config.kv_heads, without_attention) = gguf_blocks::kv_heads(settings, config)?;
    if !family.is_recurrent() {
        let channels = match family {
            Family::Phi3 => settings.get("rope.dimension_count", Metadata::count)?,
            _ => None,
        };
        config.rope = gguf_rope::read(
            settings,
            channels.unwrap_or(config.head_dim),
            config.context_length,
            take,
        )?;
    }
    // What follows is sized by these numbers.
    config.check()?;
    config.attention_scale = settings.factor("attention.scale")?.unwrap_or(implied_scale(config));
    if !family.is_recurrent() {
        config.window = gguf_window::read(settings, config)?;
    }
    let mut cap = |setting, usual| {
        let cap = settings
            .get(setting, Metadata::number)?
            .or((family == Family::Gemma2).then_some(usual));
        Ok::<_, String>(cap.map(|cap| cap as f32).filter(|cap| *cap != 0.0))
    };
    if family == Family::Gemma2 {
        config.score_cap = cap("attn_logit_softcapping", 50.0)?;
    }
    if family.norms_outputs() {
        config.logit_cap = cap("final_logit_softcapping", 30.0)?;
    }
    Ok(without_attention)
}

/// The files of the two Gemmas of 27 billion weights are known by their layer counts.
fn implied_scale(config: &Config) -> f32 {
    inverse_root(match (config.family, config.layers) {
        (Family::Gemma2, 46) | (Family::Gemma3, 62) => config.hidden_size / config.heads,
        _ => config.head_dim.max(1),
    } as f64)
}

pub(super) fn write(config: &Config, metadata: &mut Metadata) -> Result<(), String> {
    let Config { family, layers, .. } = *config;
    let mut settings = vec![
        ("vocab_size", Value::u32(config.vocab_size)),
        ("context_length", Value::u32(config.context_length)),
        ("embedding_length", Value::u32(config.hidden_size)),
        ("feed_forward_length", Value::u32(config.ffn_size)),
        ("block_count", Value::u32(layers)),
        ("attention.head_count", Value::u32(config.heads)),
        ("attention.layer_norm_rms_epsilon", Value::f32(config.norm_epsilon)),
    ];
    settings.extend(gguf_blocks::settings(config));
    if family != Family::Mamba {
        settings.extend(
            ["attention.key_length", "attention.value_length"]
                .map(|setting| (setting, Value::u32(config.head_dim))),
        );
    }
    if !config.rope.is_none() {
        settings.extend(gguf_rope::settings(&config.rope));
    }
    if config.attention_scale != implied_scale(config) {
        settings.push(("attention.scale", Value::f32(config.attention_scale)));
    }
    for (setting, cap) in [
        ("attn_logit_softcapping", config.score_cap),
        ("final_logit_softcapping", config.logit_cap),
    ] {
        if cap.is_some() || family == Family::Gemma2 {
            settings.push((setting, Value::f32(cap.unwrap_or(0.0))));
        }
    }
    settings.extend(gguf_window::settings(config));
    settings.extend(config.context_is_capped.then(|| (CAPPED, Value::bool(true))));
    metadata.set("general.architecture", Value::string(&family.name()));
    for (setting, value) in settings {
        metadata.set(&format!("{}.{setting}", family.name()), value);
    }
    let vectors = gguf_rope::vectors(&config.rope);
    let mut take = |name: &str| {
        Ok(vectors.iter().find(|(known, _)| *known == name).map(|(_, it)| it.to_vec()))
    };
    let routers = config.experts.as_ref().map_or(&[][..], |experts| &experts.layers);
    let lost = match read(metadata, None, routers, &mut take)? {
        found if found == *config => return Ok(()),
        found if found.kv_heads != config.kv_heads => {
            "key-value heads, since no layer has attention"
        }
        _ => "RoPE settings",
    };
    Err(format!("GGUF cannot express this model's {lost}; run the checkpoint itself"))
}

/// The settings that we write and llama.cpp does not follow.
pub(super) fn lost_on_llama_cpp(config: &Config) -> Vec<&'static str> {
    let family = config.family;
    let has_window = config.window.as_ref().is_some_and(|it| it.tokens < config.context_length);
    let odd_scaling = match config.rope.scaling {
        RopeScaling::Yarn { beta_fast, beta_slow, truncate, .. } => {
            [beta_fast, beta_slow] != USUAL_BETAS || !truncate
        }
        RopeScaling::Divided(_) => family != Family::Llama,
        RopeScaling::LongRope { .. } => !matches!(family, Family::Llama | Family::Phi3),
        _ => false,
    };
    let lost = [
        ("sliding window", has_window && gguf_window::implied_period(family) == 0),
        ("attention scale", config.attention_scale != implied_scale(config)),
        ("RoPE scaling", odd_scaling),
        ("cap on the context", config.context_is_capped),
        (
            "way of weighting experts",
            config
                .experts
                .as_ref()
                .is_some_and(|it| it.normalises != gguf_blocks::usually_normalises(family)),
        ),
        (
            "lack of soft caps",
            family == Family::Gemma2 && config.score_cap.and(config.logit_cap).is_none(),
        ),
    ];
    lost.into_iter().filter_map(|(name, is_lost)| is_lost.then_some(name)).collect()
}
