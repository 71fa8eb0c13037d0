//! Experts and state-space layers in `config.json`.

use super::json::Fields;
use crate::model::config::{Config, Experts, StateSpace, layers_where};
use crate::model::family::Family;

/// Mamba has no positions, and states no length. This is what llama.cpp's files say.
pub(super) const ENDLESS_CONTEXT: usize = 1 << 20;

/// `settings` are those that the model's type has.
pub(super) fn experts(settings: &Fields, config: &Config) -> Result<Option<Experts>, String> {
    // transformers takes either name, and writes the first.
    let Some(count) = settings.count("num_local_experts")?.or(settings.count("num_experts")?)
    else {
        return Ok(None);
    };
    let need = |key| settings.need(key, Fields::count);
    let (layers, ffn_size, normalises) = match config.family {
        Family::Qwen3Moe => {
            let (step, dense) = (
                need("decoder_sparse_step")?,
                settings.numbers("mlp_only_layers")?.unwrap_or_default(),
            );
            if step == 0 {
                return Err("`decoder_sparse_step` is 0, expected 1 or more".into());
            }
            let routes = |layer: usize| {
                count > 0 && (layer + 1).is_multiple_of(step) && !dense.contains(&(layer as f32))
            };
            let normalises = settings.flag("norm_topk_prob")?.unwrap_or(false);
            (layers_where(config.layers, routes), need("moe_intermediate_size")?, normalises)
        }
        Family::Jamba => {
            let routes = periodic(settings, ["expert_layer_period", "expert_layer_offset"])?;
            (
                layers_where(config.layers, |layer| count > 1 && routes(layer)),
                config.ffn_size,
                false,
            )
        }
        _ => ((0..config.layers).collect(), config.ffn_size, true),
    };
    let used = need("num_experts_per_tok")?;
    Ok((!layers.is_empty()).then_some(Experts { count, used, ffn_size, normalises, layers }))
}

pub(super) fn state_space(
    settings: &Fields,
    config: &Config,
) -> Result<Option<StateSpace>, String> {
    let ([state, conv, expand, rank], layers) = match config.family {
        Family::Mamba => (
            ["state_size", "conv_kernel", "expand", "time_step_rank"],
            (0..config.layers).collect(),
        ),
        Family::Jamba => {
            let attends = periodic(settings, ["attn_layer_period", "attn_layer_offset"])?;
            let keys = ["mamba_d_state", "mamba_d_conv", "mamba_expand", "mamba_dt_rank"];
            (keys, layers_where(config.layers, |layer| !attends(layer)))
        }
        _ => return Ok(None),
    };
    let need = |key| settings.need(key, Fields::count);
    let is_automatic = settings.get(rank).is_some_and(|value| value == "auto");
    let expanded = settings.need(expand, Fields::number)? * config.hidden_size as f64;
    let found = StateSpace {
        inner_size: settings.count("intermediate_size")?.unwrap_or(expanded as usize),
        state_size: need(state)?,
        conv_size: need(conv)?,
        step_rank: if is_automatic { config.hidden_size.div_ceil(16) } else { need(rank)? },
        layers,
    };
    Ok(Some(found).filter(|it| !it.layers.is_empty()))
}

fn periodic(settings: &Fields, keys: [&str; 2]) -> Result<impl Fn(usize) -> bool + use<>, String> {
    let (period, offset) =
        (settings.need(keys[0], Fields::count)?, settings.need(keys[1], Fields::count)?);
    match offset < period {
        true => Ok(move |layer| layer % period == offset),
        false => {
            Err(format!("`{}` is {offset}, expected less than `{}`, {period}", keys[1], keys[0]))
        }
    }
}
