//! The rotary embedding in `config.json`, in the spellings of transformers 4 and 5.

use std::f32::consts::TAU;

use serde_json::Value;

use crate::format::json::Fields;
use crate::format::unimplemented;
use crate::graph::{Rope, RopeScaling, USUAL_BETAS};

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

/// Families differ in what they allow; start from [`RopeReader::new`] and set fields.
#[derive(Clone, Copy)]
pub(crate) struct RopeReader<'a> {
    pub fields: &'a Fields,
    pub head_dim: usize,
    /// Where the base is if it is not among the RoPE parameters.
    pub base_key: &'static str,
    /// The same for the share of a head that turns.
    pub share_key: &'static str,
    /// Whether that share may be less than all.
    pub may_be_partial: bool,
    /// Other values of `rope_type` that mean LongRoPE.
    pub longrope_aliases: &'static [&'static str],
    /// Whether the parameters are those of one kind of layer.
    pub is_of_layer_type: bool,
    /// Those of the parameters that most families refuse, and this one deals with.
    pub known: &'static [&'static str],
}

impl<'a> RopeReader<'a> {
    pub fn new(fields: &'a Fields, head_dim: usize) -> Self {
        Self {
            fields,
            head_dim,
            base_key: "rope_theta",
            share_key: "partial_rotary_factor",
            may_be_partial: false,
            longrope_aliases: &[],
            is_of_layer_type: false,
            known: &[],
        }
    }

    pub fn read(self) -> Result<Rope, String> {
        self.rope(&self.parameters()?)
    }

    /// The RoPE parameters, under either name.
    pub fn parameters(&self) -> Result<Fields, String> {
        let parameters = self.fields.object("rope_parameters")?.unwrap_or_default();
        Ok(self.older_scaling()?.unwrap_or(parameters))
    }

    /// The rotary embeddings of the layers without a window, and of the layers with one.
    pub fn read_by_layer_type(self) -> Result<[Rope; 2], String> {
        let parameters = self.fields.object("rope_parameters")?.unwrap_or_default();
        let mut global = parameters.object("full_attention")?.unwrap_or_default();
        global.0.extend(self.older_scaling()?.unwrap_or_default().0);
        let reader = Self { is_of_layer_type: true, ..self };
        let global = reader.rope(&global)?;
        let local = parameters.object("sliding_attention")?.unwrap_or_default();
        let local = Self { base_key: "rope_local_base_freq", ..reader }.rope(&local)?;
        let is_neutral = |value: &Value| value.is_object() || value.is_null() || value == "default";
        match parameters.0.iter().find(|(_, value)| !is_neutral(value)) {
            Some((key, _)) => Err(format!(
                "`rope_parameters` has `{key}`, expected one object for each kind of layer"
            )),
            None if matches!(local.scaling, RopeScaling::LongRope { .. }) => {
                Err(unimplemented("rope_parameters", "longrope in sliding layers"))
            }
            None => Ok([global, local]),
        }
    }

    /// Where transformers 4 keeps the parameters.
    fn older_scaling(&self) -> Result<Option<Fields>, String> {
        Ok(self.fields.object("rope_scaling")?.filter(|scaling| !scaling.0.is_empty()))
    }

    pub fn rope(&self, given: &Fields) -> Result<Rope, String> {
        if let Some((key, _)) = given
            .0
            .iter()
            .filter(|(key, _)| !self.known.contains(&key.as_str()))
            .find(|(key, value)| value.is_object() || UNIMPLEMENTED.contains(&key.as_str()))
        {
            return Err(unimplemented(key, "among the RoPE parameters"));
        }
        let base =
            given.number("rope_theta")?.or(self.fields.number(self.base_key)?).unwrap_or(1e4);
        let share =
            given.number("partial_rotary_factor")?.or(self.fields.number(self.share_key)?);
        let kind = given.text("rope_type")?.or(given.text("type")?).unwrap_or("default");
        let kind = if self.longrope_aliases.contains(&kind) { "longrope" } else { kind };
        let channels = match share {
            Some(share) if !(0.0..=1.0).contains(&share) && kind == "proportional" => {
                return Err(format!("`partial_rotary_factor` is {share:?}, expected 0 to 1"));
            }
            _ if kind == "proportional" => self.head_dim,
            Some(share) if self.may_be_partial => (self.head_dim as f64 * share) as usize,
            Some(1.0) | None => self.head_dim,
            Some(share) => return Err(unimplemented("partial_rotary_factor", share)),
        };
        let mut rope = Rope::plain(base as f32, channels);
        rope.check(self.head_dim)?;

        let context = self.fields.need("max_position_embeddings", Fields::count)?;
        let original = |fields: &Fields| fields.count("original_max_position_embeddings");
        // transformers lets the outer setting win, except over that of a kind of layer.
        let outer = original(self.fields)?.filter(|_| !self.is_of_layer_type);
        let original_context = outer.or(original(given)?).unwrap_or(context);
        let stretch = given.number("factor")?.unwrap_or(context as f64 / original_context as f64);
        let need = |key| given.need(key, Fields::number);
        let nonzero = |key| Ok::<_, String>(given.number(key)?.filter(|it| *it != 0.0));
        let mut amplitude = |usual: f64| {
            given.number("attention_factor").map(|it| rope.amplitude = it.unwrap_or(usual) as f32)
        };
        let scaling = match kind {
            // The context is capped where dynamic scaling would begin.
            "default" | "dynamic" => RopeScaling::None,
            "proportional" => {
                let turning = (share.unwrap_or(1.0) * channels as f64 / 2.0) as usize;
                let factor = given.number("factor")?.unwrap_or(1.0) as f32;
                let divisor = |pair| if pair < turning { factor } else { NO_ROTATION };
                RopeScaling::Divided((0..channels / 2).map(divisor).collect())
            }
            "linear" if need("factor")? == 1.0 => RopeScaling::None,
            "linear" => RopeScaling::Linear(need("factor")? as f32),
            "llama3" => {
                let band = [need("low_freq_factor")?, need("high_freq_factor")?];
                let (factor, plain) = (need("factor")? as f32, Rope::plain(base as f32, channels));
                let divisor = |pair| {
                    llama3_divisor(plain.frequency(pair, false), factor, band, original_context)
                };
                RopeScaling::Divided((0..channels / 2).map(divisor).collect())
            }
            "longrope" => {
                amplitude((1.0 + stretch.max(1.0).log(original_context as f64)).sqrt())?;
                let [short, long] =
                    ["short_factor", "long_factor"].map(|key| given.need(key, Fields::numbers));
                RopeScaling::LongRope { original_context, short: short?, long: long? }
            }
            "yarn" => {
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
                    // transformers does not look for this inside the object for a kind of layer.
                    truncate: self.is_of_layer_type
                        || given.flag("truncate")?.unwrap_or(!given.0.contains_key("truncate")),
                }
            }
            other => {
                let problem = unimplemented("rope_type", format!("{other:?}"));
                return Err(format!("{problem}. The types that run are {TYPES}"));
            }
        };
        if rope.amplitude > MOST_AMPLITUDE {
            return Err(format!(
                "`attention_factor` or `mscale` makes RoPE's amplitude {:e}, expected at most {MOST_AMPLITUDE}",
                rope.amplitude
            ));
        }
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

/// Real ones are under 2.
const MOST_AMPLITUDE: f32 = 1e4;

const UNIMPLEMENTED: [&str; 4] =
    ["mrope_section", "llama_4_scaling_beta", "short_mscale", "long_mscale"];
