//! What a sampler is asked to do.

use tokscope_base::{Error, Result};

use crate::model::Model;

/// How tokens are picked. Start from the default, or from [`Sampling::greedy`], and set fields.
///
/// As in transformers, the penalties apply first, then the temperature, `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always picks the likeliest token. The default is 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. The default is 40.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities reach this sum. The default is 0.95.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest. The default is 0.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens that are in the
    /// prompt or have been picked. The default is 1.
    pub repetition_penalty: f32,
    /// Only this many of the latest tokens count for it. The default is all.
    pub repetition_window: usize,
    /// Taken once off the logit of each token that has been picked. The default is 0.
    pub presence_penalty: f32,
    /// Taken off once for each time that it was picked. The default is 0.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens, after the penalties. The default is none.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same picks from the same logits. The default is 0.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: usize::MAX,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// These settings, but for those that `model` recommends in its `generation_config.json` or its
    /// GGUF metadata: the temperature, `top_k`, `top_p`, `min_p` and the repetition penalty.
    pub fn with_defaults_of(self, model: &Model) -> Result<Self> {
        let [temperature, top_k, top_p, min_p, penalty] = model.recommended_sampling()?;
        let or = |theirs: Option<f64>, ours| theirs.map_or(ours, |value| value as f32);
        let sampling = Self {
            temperature: or(temperature, self.temperature),
            top_k: top_k.map_or(self.top_k, |count| count as usize),
            top_p: or(top_p, self.top_p),
            min_p: or(min_p, self.min_p),
            repetition_penalty: or(penalty, self.repetition_penalty),
            ..self
        };
        let blame = |cause| Error::Argument(format!("in the model's own defaults, {cause}"));
        sampling.check().map_err(blame).map(|()| sampling)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some((token, bias)) = self.logit_bias.iter().find(|it| it.1.is_nan() || it.1 > 1e6) {
            return Err(Error::Argument(format!(
                "the bias of token {token} is {bias}, expected at most a million"
            )));
        }
        let Sampling { temperature, top_p, min_p, repetition_penalty, .. } = *self;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Argument(format!(
                "the temperature is {temperature}, expected 0 or more"
            )));
        }
        for (name, value, range) in [
            ("top-p", top_p, 0.0..=1.0),
            ("min-p", min_p, 0.0..=1.0),
            ("the repetition penalty", repetition_penalty, 0.001..=1000.0),
            ("the presence penalty", self.presence_penalty, -1000.0..=1000.0),
            ("the frequency penalty", self.frequency_penalty, -1000.0..=1000.0),
        ] {
            if !range.contains(&value) {
                let (low, high) = range.into_inner();
                return Err(Error::Argument(format!(
                    "{name} is {value}, expected {low} to {high}"
                )));
            }
        }
        Ok(())
    }
}
