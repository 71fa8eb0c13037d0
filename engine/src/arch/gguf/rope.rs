//! The rotary embedding in a GGUF file, in both directions. Its divisors are stored as tensors.

use crate::format::gguf::settings::Settings;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::unimplemented;
use crate::graph::{Rope, RopeScaling, USUAL_BETAS};

const DIVISORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// Removes a vector from the file's tensors, if it is there.
pub(super) type TakeVector<'a> = &'a mut dyn FnMut(&str) -> Result<Option<Vec<f32>>, String>;

pub(super) fn read(
    settings: &mut Settings<'_>,
    channels: usize,
    context_length: usize,
    take: TakeVector<'_>,
) -> Result<Rope, String> {
    let base = settings.factor("rope.freq_base")?.unwrap_or(10_000.0);
    let kind = settings.get("rope.scaling.type", Metadata::text)?.unwrap_or("linear");
    let factor = settings.factor("rope.scaling.factor")?.or(settings.factor("rope.scale_linear")?);
    let factor = factor.filter(|_| kind != "none").unwrap_or(1.0);
    let original = settings.get("rope.scaling.original_context_length", Metadata::count)?;
    let original_context = original.filter(|&length| length > 0).unwrap_or(context_length);
    let mut rope = Rope::plain(base, channels);
    let [each, short, long] = DIVISORS.map(take);
    rope.scaling = match (kind, each?, short?, long?) {
        ("none" | "linear", None, None, None) if factor == 1.0 => RopeScaling::None,
        ("linear", None, None, None) => RopeScaling::Linear(factor),
        ("none" | "linear", Some(divisors), None, None) => {
            RopeScaling::Divided(divisors.into_iter().map(|divisor| divisor * factor).collect())
        }
        ("none" | "linear" | "longrope", None, Some(short), Some(long)) if factor == 1.0 => {
            rope.amplitude = settings.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
            RopeScaling::LongRope { original_context, short, long }
        }
        ("yarn", None, None, None) => {
            let extra = settings.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
            let usual = Rope::yarn_amplitude(factor.into(), 1.0) as f32;
            let stated = settings.factor("rope.scaling.yarn_attn_factor")?;
            // DeepSeek-R1-0528 has the inverse of the usual amplitude here, from a setting that
            // neither transformers nor llama.cpp applies.
            let stated = stated.filter(|value| (value * usual - 1.0).abs() > 1e-4);
            rope.amplitude = stated.unwrap_or(usual * extra);
            RopeScaling::Yarn {
                factor,
                original_context,
                beta_fast: settings
                    .factor("rope.scaling.yarn_beta_fast")?
                    .unwrap_or(USUAL_BETAS[0]),
                beta_slow: settings
                    .factor("rope.scaling.yarn_beta_slow")?
                    .unwrap_or(USUAL_BETAS[1]),
                truncate: settings
                    .get("rope.scaling.yarn_truncate", Metadata::flag)?
                    .unwrap_or(true),
            }
        }
        _ => {
            return Err(unimplemented(
                "rope.scaling.type",
                format!("{kind:?} with this file's factors"),
            ));
        }
    };
    Ok(rope)
}

pub(super) fn settings(rope: &Rope) -> Vec<(&'static str, Value)> {
    let mut settings = vec![
        ("rope.dimension_count", Value::u32(rope.channels)),
        ("rope.freq_base", Value::f32(rope.base)),
    ];
    let kind = |name| ("rope.scaling.type", Value::string(name));
    let original = |length| ("rope.scaling.original_context_length", Value::u32(length));
    match rope.scaling {
        RopeScaling::None | RopeScaling::Divided(_) => {}
        RopeScaling::Linear(factor) => {
            settings.extend([kind("linear"), ("rope.scaling.factor", Value::f32(factor))]);
        }
        RopeScaling::LongRope { original_context, .. } => {
            let amplitude = ("rope.scaling.attn_factor", Value::f32(rope.amplitude));
            settings.extend([kind("longrope"), original(original_context), amplitude]);
        }
        RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, truncate } => {
            // llama.cpp reads only this multiple of the usual amplitude.
            let extra = rope.amplitude / Rope::yarn_amplitude(factor.into(), 1.0) as f32;
            settings.extend([
                kind("yarn"),
                original(original_context),
                ("rope.scaling.factor", Value::f32(factor)),
                ("rope.scaling.attn_factor", Value::f32(extra)),
                ("rope.scaling.yarn_attn_factor", Value::f32(rope.amplitude)),
                ("rope.scaling.yarn_beta_fast", Value::f32(beta_fast)),
                ("rope.scaling.yarn_beta_slow", Value::f32(beta_slow)),
                ("rope.scaling.yarn_truncate", Value::bool(truncate)),
            ]);
        }
    }
    settings
}

pub(crate) fn vectors(rope: &Rope) -> Vec<(&'static str, &[f32])> {
    match &rope.scaling {
        RopeScaling::Divided(divisors) => vec![(DIVISORS[0], divisors)],
        RopeScaling::LongRope { short, long, .. } => {
            vec![(DIVISORS[1], short), (DIVISORS[2], long)]
        }
        _ => Vec::new(),
    }
}
