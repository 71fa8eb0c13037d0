//! The sizes and constants that describe a model.

use super::family::Family;
use super::hook::{Hook, Point};
use super::rope::Rope;

/// A model's sizes and constants, the same whichever file format they came from.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Config {
    /// Says which operations there are.
    pub family: Family,
    /// Tokens in the vocabulary.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Width inside the feed-forward block.
    pub ffn_size: usize,
    /// Number of layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key-value heads; they divide the query heads.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub context_length: usize,
    /// Added to the mean square in every norm.
    pub norm_epsilon: f32,
    /// The rotary embedding of the layers that have no window.
    #[serde(flatten)]
    pub rope: Rope,
    /// The layers that see only the latest tokens, if there are any.
    pub window: Option<Window>,
    /// Multiplies `q · k`.
    pub attention_scale: f32,
    /// Attention's scores become `cap × tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// The same for the logits.
    pub logit_cap: Option<f32>,
}

/// A sliding window of attention.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Window {
    /// A token sees this many, itself included.
    pub tokens: usize,
    /// The layers that have it, in order.
    pub layers: Vec<usize>,
    /// Their rotary embedding.
    #[serde(flatten)]
    pub rope: Rope,
}

impl Window {
    /// `None` if no layer slides.
    pub(crate) fn of(
        tokens: usize,
        slides: impl Iterator<Item = bool>,
        rope: Rope,
    ) -> Option<Self> {
        let layers: Vec<_> =
            slides.enumerate().filter_map(|(layer, slides)| slides.then_some(layer)).collect();
        (!layers.is_empty()).then_some(Self { tokens, layers, rope })
    }
}

/// The usual attention scale, for heads of this size.
pub(crate) fn inverse_root(size: f64) -> f32 {
    size.sqrt().recip() as f32
}

impl Config {
    /// Every hook, in the order of the pass.
    pub fn hooks(&self) -> Vec<Hook> {
        let in_layer = |point: &&Point| point.is_in_layer() && self.has(**point);
        let layers = (0..self.layers)
            .flat_map(|layer| Point::ALL.iter().filter(in_layer).map(move |point| point.at(layer)));
        [Hook::EMBED].into_iter().chain(layers).chain([Hook::FINAL_NORM, Hook::LOGITS]).collect()
    }

    /// Whether the model has the operation that produces a point.
    pub fn has(&self, point: Point) -> bool {
        match point {
            Point::QNorm | Point::KNorm => self.family.norms_heads(),
            Point::AttnOutNorm | Point::FfnOutNorm => self.family.norms_outputs(),
            _ => true,
        }
    }

    /// A layer's window, if it has one.
    pub fn window_at(&self, layer: usize) -> Option<&Window> {
        self.window.as_ref().filter(|window| window.layers.binary_search(&layer).is_ok())
    }

    /// Multiplies a token's row of the embedding.
    pub fn embedding_scale(&self) -> f32 {
        if self.family.is_gemma() { (self.hidden_size as f32).sqrt() } else { 1.0 }
    }

    /// Values in one token's row at a point.
    pub fn width(&self, point: Point) -> usize {
        use Point::*;
        match point {
            Q | QNorm | QRope | Attn => self.heads * self.head_dim,
            K | KNorm | KRope | V => self.kv_heads * self.head_dim,
            FfnGate | FfnUp | FfnAct => self.ffn_size,
            Logits => self.vocab_size,
            Embed | AttnNorm | AttnOut | ResidMid | FfnNorm | FfnOut | ResidPost | FinalNorm
            | AttnOutNorm | FfnOutNorm => self.hidden_size,
        }
    }

    /// Rejects values that no real model has, before anything is allocated for them.
    pub(crate) fn check(&self) -> Result<(), String> {
        let sizes = [
            ("vocabulary size", self.vocab_size, 1 << 24),
            ("hidden size", self.hidden_size, 1 << 20),
            ("feed-forward size", self.ffn_size, 1 << 22),
            ("layer count", self.layers, 1 << 12),
            ("head count", self.heads, 1 << 12),
            ("key-value head count", self.kv_heads, 1 << 12),
            ("head size", self.head_dim, 1 << 14),
            ("context length", self.context_length, 1 << 31),
            ("sliding window", self.window.as_ref().map_or(1, |window| window.tokens), 1 << 31),
        ];
        for (name, value, limit) in sizes {
            if !(1..=limit).contains(&value) {
                return Err(format!("the {name} is {value}, expected 1 to {limit}"));
            }
        }
        let Self { heads, kv_heads, head_dim, norm_epsilon, .. } = *self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!(
                "there are {heads} heads, expected a multiple of the {kv_heads} key-value heads"
            ));
        }
        if !(norm_epsilon.is_finite() && norm_epsilon >= 0.0) {
            return Err(format!("the norm epsilon is {norm_epsilon}, expected 0 or more"));
        }
        let factors = [Some(self.attention_scale), self.score_cap, self.logit_cap];
        if let Some(wrong) = factors.into_iter().flatten().find(|it| !(it.is_finite() && *it > 0.0))
        {
            return Err(format!(
                "the attention scale or a soft cap is {wrong}, expected a positive number"
            ));
        }
        self.rope.check(head_dim)?;
        self.window.iter().try_for_each(|window| window.rope.check(head_dim))
    }
}
