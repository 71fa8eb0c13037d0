//! Experts and state-space layers in a GGUF file, in both directions.

use super::gguf::settings::Settings;
use super::gguf::value::{Metadata, Value};
use crate::model::config::{Config, Experts, StateSpace, layers_where};
use crate::model::family::Family;

const KV_HEADS: &str = "attention.head_count_kv";
const NORMALISES: &str = "expert_weights_norm";
const EXPERT_SIZE: &str = "expert_feed_forward_length";
const STATE_SPACE: [&str; 4] =
    ["ssm.inner_size", "ssm.state_size", "ssm.conv_kernel", "ssm.time_step_rank"];

/// What llama.cpp does, whatever the file says.
pub(super) fn usually_normalises(family: Family) -> bool {
    family != Family::Jamba
}

/// Only its tensors say whether a layer has a router.
pub(super) fn experts(
    settings: &mut Settings<'_>,
    config: &Config,
    routers: &[usize],
) -> Result<Option<Experts>, String> {
    if !matches!(config.family, Family::Llama | Family::Qwen3Moe | Family::Jamba) {
        return Ok(None);
    }
    let mut count = |setting| Ok::<_, String>(settings.get(setting, Metadata::count)?.unwrap_or(0));
    let (count, used, size) =
        (count("expert_count")?, count("expert_used_count")?, count(EXPERT_SIZE)?);
    let normalises =
        settings.get(NORMALISES, Metadata::flag)?.unwrap_or(usually_normalises(config.family));
    let layers = match config.family {
        Family::Llama => layers_where(config.layers, |_| count > 0),
        _ => layers_where(config.layers, |layer| routers.contains(&layer)),
    };
    let ffn_size = match (size, config.family) {
        (0, Family::Qwen3Moe) => config.ffn_size / used.max(1),
        (0, _) => config.ffn_size,
        _ => size,
    };
    Ok((!layers.is_empty()).then_some(Experts { count, used, ffn_size, normalises, layers }))
}

/// The key-value heads, and the layers that have none.
pub(super) fn kv_heads(
    settings: &mut Settings<'_>,
    config: &Config,
) -> Result<(usize, Vec<usize>), String> {
    let listed = settings.get(KV_HEADS, Metadata::numbers).ok().flatten();
    let Some(counts) = listed.filter(|_| config.family == Family::Jamba) else {
        let count = settings.get(KV_HEADS, Metadata::count)?.unwrap_or(config.heads);
        return Ok((count, Vec::new()));
    };
    let most = counts.iter().copied().fold(0.0, f64::max);
    if counts.len() != config.layers
        || counts.iter().any(|&count| count != 0.0 && count != most.trunc())
    {
        let layers = config.layers;
        return Err(format!(
            "`{KV_HEADS}` is a list of another form than expected: 0, or one whole number, for each of {layers} layers"
        ));
    }
    let without = layers_where(counts.len(), |layer| counts[layer] == 0.0);
    Ok((if most == 0.0 { config.heads } else { most as usize }, without))
}

pub(super) fn state_space(
    settings: &mut Settings<'_>,
    layers: Vec<usize>,
) -> Result<Option<StateSpace>, String> {
    if layers.is_empty() {
        return Ok(None);
    }
    let [inner_size, state_size, conv_size, step_rank] =
        STATE_SPACE.map(|setting| settings.need(setting, Metadata::count));
    Ok(Some(StateSpace {
        inner_size: inner_size?,
        state_size: state_size?,
        conv_size: conv_size?,
        step_rank: step_rank?,
        layers,
    }))
}

pub(super) fn settings(config: &Config) -> Vec<(&'static str, Value)> {
    let mut settings = vec![(KV_HEADS, Value::u32(config.kv_heads))];
    if let Some(it) = &config.experts {
        settings.extend([
            ("expert_count", Value::u32(it.count)),
            ("expert_used_count", Value::u32(it.used)),
        ]);
        settings.extend(
            (config.family == Family::Qwen3Moe).then(|| (EXPERT_SIZE, Value::u32(it.ffn_size))),
        );
        let is_unusual = it.normalises != usually_normalises(config.family);
        settings.extend(is_unusual.then(|| (NORMALISES, Value::bool(it.normalises))));
    }
    if let Some(it) = &config.state_space {
        let sizes = [it.inner_size, it.state_size, it.conv_size, it.step_rank];
        settings.extend(STATE_SPACE.into_iter().zip(sizes.map(Value::u32)));
        if config.family == Family::Jamba {
            let count = |layer| if it.layers.contains(&layer) { 0 } else { config.kv_heads as i32 };
            settings[0].1 = Value::i32s(&Vec::from_iter((0..config.layers).map(count)));
        }
    }
    settings
}
