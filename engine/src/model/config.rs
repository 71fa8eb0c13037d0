//! The sizes and constants that describe a model.

use super::hook::{Hook, Point};

/// A model's sizes and constants, the same whichever file format they came from.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Config {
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
    /// Base of the rotary embedding's frequencies.
    pub rope_base: f32,
}

impl Config {
    /// Every hook, in the order of the pass.
    pub fn hooks(&self) -> Vec<Hook> {
        let in_layer =
            |point: &&Point| point.is_in_layer() && !matches!(point, Point::QNorm | Point::KNorm);
        let layers = (0..self.layers)
            .flat_map(|layer| Point::ALL.iter().filter(in_layer).map(move |point| point.at(layer)));
        [Hook::EMBED].into_iter().chain(layers).chain([Hook::FINAL_NORM, Hook::LOGITS]).collect()
    }

    /// Values in one token's row at a point.
    pub fn width(&self, point: Point) -> usize {
        use Point::*;
        match point {
            Q | QNorm | QRope | Attn => self.heads * self.head_dim,
            K | KNorm | KRope | V => self.kv_heads * self.head_dim,
            FfnGate | FfnUp | FfnAct => self.ffn_size,
            Logits => self.vocab_size,
            Embed | AttnNorm | AttnOut | ResidMid | FfnNorm | FfnOut | ResidPost | FinalNorm => {
                self.hidden_size
            }
        }
    }

    /// Rejects values that no real model has, before anything is allocated for them.
    pub(crate) fn validated(self) -> Result<Self, String> {
        let sizes = [
            ("vocabulary size", self.vocab_size, 1 << 24),
            ("hidden size", self.hidden_size, 1 << 20),
            ("feed-forward size", self.ffn_size, 1 << 22),
            ("layer count", self.layers, 1 << 12),
            ("head count", self.heads, 1 << 12),
            ("key-value head count", self.kv_heads, 1 << 12),
            ("head size", self.head_dim, 1 << 14),
            ("context length", self.context_length, 1 << 31),
        ];
        for (name, value, limit) in sizes {
            if !(1..=limit).contains(&value) {
                return Err(format!("the {name} is {value}, expected 1 to {limit}"));
            }
        }
        let Self { heads, kv_heads, head_dim, norm_epsilon, rope_base, .. } = self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!(
                "there are {heads} heads, expected a multiple of the {kv_heads} key-value heads"
            ));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(format!("the head size is {head_dim}; the rotary embedding needs it even"));
        }
        if !(norm_epsilon.is_finite() && norm_epsilon >= 0.0) {
            return Err(format!("the norm epsilon is {norm_epsilon}, expected 0 or more"));
        }
        if !(rope_base.is_finite() && rope_base > 0.0) {
            return Err(format!("the RoPE base is {rope_base}, expected a positive number"));
        }
        Ok(self)
    }
}
