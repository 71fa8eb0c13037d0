//! The rotary embedding in `config.json`, in the spellings of transformers 4 and 5.

use std::f32::consts::TAU;

use serde_json::Value;

use super::gguf_rope::USUAL_BETAS;
use super::json::Fields;
use super::unimplemented;
use crate::model::family::Family;
use crate::model::rope::{Rope, RopeScaling};

const TYPES: &str = "default, linear, dynamic, yarn, longrope, llama3 and proportional";
/// The divisor that keeps a pair of channels from turning, as in llama.cpp's files.
const NO_ROTATION: f32 = 1e30;

/// Whether some layer has dynamic NTK scaling, which begins past `max_position_embeddings`.
pub(super) fn is_dynamic(fields: &Fields) -> bool {
    fn has_dynamic(value: &Value) -> bool {
        let kind = value.get("rope_type").or(value.get("type"));
        kind.is_some_and(|kind| kind == "dynamic")
            || value
                .as_object()
                .is_some_and(|by_layer_type| by_layer_type.values().any(has_dynamic))
    }
    ["rope_scaling", "rope_parameters"].iter().filter_map(|key| fields.get(key)).any(has_dynamic)
}

/// The rotary embeddings of the layers without a window, and of the layers with one.
pub(super) fn read(fields: &Fields, family: Family, head_dim: usize) -> Result<[Rope; 2], String> {
    let scaling = fields.object("rope_scaling")?.filter(|it| !it.0.is_empty());
    let parameters = fields.object("rope_parameters")?.unwrap_or_default();
    let reader = Reader { fields, family, head_dim };
    if family != Family::Gemma3 {
        let rope = reader.rope(&scaling.unwrap_or(parameters), "rope_theta")?;
        return Ok([rope.clone(), rope]);
    }
    let mut global = parameters.object("full_attention")?.unwrap_or_default();
    global.0.extend(scaling.unwrap_or_default().0);
    let local = parameters.object("sliding_attention")?.unwrap_or_default();
    let ropes = [reader.rope(&global, "rope_theta")?, reader.rope(&local, "rope_local_base_freq")?];
    let is_neutral = |value: &Value| value.is_object() || value.is_null() || value == "default";
    match parameters.0.iter().find(|(_, value)| !is_neutral(value)) {
        Some((key, _)) => Err(format!(
            "`rope_parameters` has `{key}`, expected one object for each kind of layer"
        )),
        None if matches!(ropes[1].scaling, RopeScaling::LongRope { .. }) => {
            Err(unimplemented("rope_parameters", "longrope in sliding layers"))
        }
        None => Ok(ropes),
    }
}

struct Reader<'a> {
    fields: &'a Fields,
    family: Family,
    head_dim: usize,
}

impl Reader<'_> {
    fn rope(&self, given: &Fields, base_key: &str) -> Result<Rope, String> {
        if let Some((key, _)) = given
            .0
            .iter()
            .find(|(key, value)| value.is_object() || UNIMPLEMENTED.contains(&key.as_str()))
        {
            return Err(unimplemented(key, "among the RoPE parameters"));
        }
        let base = given.number("rope_theta")?.or(self.fields.number(base_key)?).unwrap_or(1e4);
        let share = given
            .number("partial_rotary_factor")?
            .or(self.fields.number("partial_rotary_factor")?);
        let kind = given.text("rope_type")?.or(given.text("type")?).unwrap_or("default");
        let channels = match share {
            _ if kind == "proportional" => self.head_dim,
            Some(share) if self.family == Family::Phi3 => (self.head_dim as f64 * share) as usize,
            Some(1.0) | None => self.head_dim,
            Some(share) => return Err(unimplemented("partial_rotary_factor", share)),
        };
        let mut rope = Rope::plain(base as f32, channels);
        rope.check(self.head_dim)?;

        let context = self.fields.need("max_position_embeddings", Fields::count)?;
        let original = |fields: &Fields| fields.count("original_max_position_embeddings");
        // transformers lets the outer setting win, except over that of a kind of layer.
        let outer = original(self.fields)?.filter(|_| self.family != Family::Gemma3);
        let original_context = outer.or(original(given)?).unwrap_or(context);
        let stretch = given.number("factor")?.unwrap_or(context as f64 / original_context as f64);
        let need = |key| given.need(key, Fields::number);
        let nonzero = |key| Ok::<_, String>(given.number(key)?.filter(|it| *it != 0.0));
        let mut amplitude = |usual: f64| {
            given.number("attention_factor").map(|it| rope.amplitude = it.unwrap_or(usual) as f32)
        };
        let scaling = match (kind, self.family) {
            // The context is capped where dynamic scaling would begin.
            ("default" | "dynamic", _) => RopeScaling::None,
            ("proportional", _) => {
                let turning = (share.unwrap_or(1.0) * channels as f64 / 2.0) as usize;
                let factor = given.number("factor")?.unwrap_or(1.0) as f32;
                let divisor = |pair| if pair < turning { factor } else { NO_ROTATION };
                RopeScaling::Divided((0..channels / 2).map(divisor).collect())
            }
            ("linear", _) if need("factor")? == 1.0 => RopeScaling::None,
            ("linear", _) => RopeScaling::Linear(need("factor")? as f32),
            ("llama3", _) => {
                let band = [need("low_freq_factor")?, need("high_freq_factor")?];
                let (factor, plain) = (need("factor")? as f32, Rope::plain(base as f32, channels));
                let divisor = |pair| {
                    llama3_divisor(plain.frequency(pair, false), factor, band, original_context)
                };
                RopeScaling::Divided((0..channels / 2).map(divisor).collect())
            }
            ("longrope", _) | ("su" | "yarn", Family::Phi3) => {
                amplitude((1.0 + stretch.max(1.0).log(original_context as f64)).sqrt())?;
                let [short, long] =
                    ["short_factor", "long_factor"].map(|key| given.need(key, Fields::numbers));
                RopeScaling::LongRope { original_context, short: short?, long: long? }
            }
            ("yarn", _) => {
                let (above, below) =
                    nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).unwrap_or((1.0, 0.0));
                amplitude(
                    Rope::yarn_amplitude(stretch, above) / Rope::yarn_amplitude(stretch, below),
                )?;
                RopeScaling::Yarn {
                    factor: stretch as f32,
                    original_context,
                    beta_fast: nonzero("beta_fast")?.map_or(USUAL_BETAS[0], |it| it as f32),
                    beta_slow: nonzero("beta_slow")?.map_or(USUAL_BETAS[1], |it| it as f32),
                    // transformers does not look for this inside Gemma 3's object for a kind of layer.
                    truncate: self.family == Family::Gemma3
                        || given.flag("truncate")?.unwrap_or(!given.0.contains_key("truncate")),
                }
            }
            (other, _) => {
                let problem = unimplemented("rope_type", format!("{other:?}"));
                return Err(format!("{problem}. The types that run are {TYPES}"));
            }
        };
        Ok(Rope { scaling, ..rope })
    }
}

/// Pairs that turn under `low` times in the original context are slowed by `factor`, and those that
/// turn over `high` times not at all. The f32 steps are those of transformers, for far positions.
fn llama3_divisor(frequency: f32, factor: f32, [low, high]: [f64; 2], context: usize) -> f32 {
    let turns = (frequency.recip() * TAU).recip() * context as f32;
    let kept = (turns - low as f32) / (high - low) as f32;
    match kept {
        ..=0.0 => factor,
        1.0.. => 1.0,
        _ => frequency / ((1.0 - kept) * frequency / factor + kept * frequency),
    }
}

const UNIMPLEMENTED: [&str; 4] =
    ["mrope_section", "llama_4_scaling_beta", "short_mscale", "long_mscale"];
