//! Sliding windows in a GGUF file, in both directions.

use super::gguf::settings::Settings;
use super::gguf::value::{Metadata, Value};
use crate::model::config::{Config, Window, periodic};
use crate::model::family::Family;
use crate::model::rope::Rope;

const PATTERN: &str = "attention.sliding_window_pattern";

/// The last layer of each such period has no window; with 0, all have.
pub(super) fn implied_period(family: Family) -> usize {
    match family {
        Family::Gemma2 => 2,
        Family::Gemma3 => 6,
        _ => 0,
    }
}

pub(super) fn read(settings: &mut Settings<'_>, config: &Config) -> Result<Option<Window>, String> {
    let Config { family, layers, .. } = *config;
    let tokens = settings.get("attention.sliding_window", Metadata::count)?;
    let tokens = tokens.or((family == Family::Gemma2).then_some(4096)).filter(|&it| it > 0);
    let slides = match settings.get(PATTERN, Metadata::numbers) {
        Ok(Some(flags)) if flags.len() == layers => flags.iter().map(|&it| it != 0.0).collect(),
        Ok(Some(flags)) => {
            return Err(format!("`{PATTERN}` has {} entries, expected {layers}", flags.len()));
        }
        _ => periodic(
            settings.get(PATTERN, Metadata::count)?.unwrap_or(implied_period(family)),
            layers,
        ),
    };
    let rope = match family {
        Family::Gemma3 => {
            Rope::plain(settings.factor("rope.freq_base_swa")?.unwrap_or(1e4), config.head_dim)
        }
        Family::Gemma2 => Rope {
            base: settings.factor("rope.freq_base_swa")?.unwrap_or(config.rope.base),
            ..config.rope.clone()
        },
        _ => config.rope.clone(),
    };
    Ok(tokens.and_then(|tokens| Window::of(tokens, slides.into_iter(), rope)))
}

pub(super) fn settings(config: &Config) -> Vec<(&'static str, Value)> {
    let (family, layers, mut settings) = (config.family, config.layers, Vec::new());
    let slides: Vec<_> = (0..layers).map(|layer| config.window_at(layer).is_some()).collect();
    if (config.window.is_some() || family == Family::Gemma2)
        && slides != periodic(implied_period(family), layers)
    {
        // Older versions of llama.cpp take only a period.
        let period = (0..=layers).find(|&period| periodic(period, layers) == slides);
        settings.push((PATTERN, period.map_or_else(|| Value::bools(&slides), Value::u32)));
    }
    if let Some(window) = &config.window {
        settings.push(("attention.sliding_window", Value::u32(window.tokens)));
        settings.extend(
            (family == Family::Gemma3)
                .then(|| ("rope.freq_base_swa", Value::f32(window.rope.base))),
        );
    }
    settings
}
