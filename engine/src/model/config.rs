//! The sizes and constants that describe a model.

use super::family::Family;
use super::hook::{Hook, Point};
use super::rope::{Rope, RopeScaling};
use crate::error::Error;

const LONGEST_CONTEXT: usize = 1 << 31;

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
    /// Width inside a dense feed-forward block; 0 in Mamba, which has none.
    pub ffn_size: usize,
    /// Number of layers.
    pub layers: usize,
    /// Query heads. This and the next two are 0 in Mamba.
    pub heads: usize,
    /// Key-value heads; they divide the query heads.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub context_length: usize,
    /// Whether going past `context_length` is an error. The model would need something there that
    /// is not implemented, such as dynamic NTK scaling or dual chunk attention.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub context_is_capped: bool,
    /// Added to the mean square in every norm.
    pub norm_epsilon: f32,
    /// The rotary embedding of the layers that have no window.
    #[serde(flatten, skip_serializing_if = "Rope::is_none")]
    pub rope: Rope,
    /// The layers that see only the latest tokens, if there are any.
    pub window: Option<Window>,
    /// Multiplies `q · k`.
    pub attention_scale: f32,
    /// Attention's scores become `cap × tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// The same for the logits.
    pub logit_cap: Option<f32>,
    /// The layers whose feed-forward block is a mixture of experts, if there are any.
    pub experts: Option<Experts>,
    /// The layers that have a state-space block in place of attention, if there are any.
    pub state_space: Option<StateSpace>,
}

/// A mixture of experts.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Experts {
    /// Experts in a layer.
    pub count: usize,
    /// How many of them a token goes through.
    pub used: usize,
    /// Width inside one.
    pub ffn_size: usize,
    /// Whether the chosen experts' weights are scaled to add up to 1.
    pub normalises: bool,
    /// The layers that have them, in order.
    pub layers: Vec<usize>,
}

/// Mamba's selective state space.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct StateSpace {
    /// Channels inside the block.
    pub inner_size: usize,
    /// Values in each channel's state.
    pub state_size: usize,
    /// Tokens that the convolution sees.
    pub conv_size: usize,
    /// Width of the time step's low-rank form.
    pub step_rank: usize,
    /// The layers that have it, in order.
    pub layers: Vec<usize>,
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

/// Whether each layer slides, if the last of each period does not. With a period of 0, all do.
pub(crate) fn periodic(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect()
}

/// The layers, of so many, for which something holds.
pub(crate) fn layers_where(layers: usize, holds: impl Fn(usize) -> bool) -> Vec<usize> {
    (0..layers).filter(|&layer| holds(layer)).collect()
}

/// The usual attention scale, for heads of this size.
pub(crate) fn inverse_root(size: f64) -> f32 {
    size.sqrt().recip() as f32
}

impl Config {
    /// What every model has. The rest is absent or neutral.
    pub(crate) fn outline(
        family: Family,
        [vocab_size, hidden_size, layers, context_length]: [usize; 4],
        norm_epsilon: f32,
    ) -> Self {
        Self {
            family,
            vocab_size,
            hidden_size,
            layers,
            context_length,
            norm_epsilon,
            context_is_capped: false,
            ffn_size: 0,
            heads: 0,
            kv_heads: 0,
            head_dim: 0,
            rope: Rope::none(),
            window: None,
            attention_scale: 1.0,
            score_cap: None,
            logit_cap: None,
            experts: None,
            state_space: None,
        }
    }

    /// Recipes that add YaRN to a model leave its stated context alone.
    pub(crate) fn extend_context_for_yarn(&mut self) {
        if let RopeScaling::Yarn { factor, original_context, .. } = self.rope.scaling {
            let extended = (original_context as f64 * f64::from(factor)) as usize;
            self.context_length = self.context_length.max(extended.min(LONGEST_CONTEXT));
        }
    }

    pub(crate) fn cap_context(&mut self, length: usize) {
        self.context_length = self.context_length.min(length);
        self.context_is_capped = true;
    }

    /// Refuses a sequence that spans more positions than a capped context has.
    pub(crate) fn check_reach(&self, reach: usize) -> Result<(), Error> {
        let cap = self.context_length;
        if self.context_is_capped && reach > cap {
            return Err(Error::Argument(format!(
                "found a context of {reach} tokens, expected at most {cap}: past that, this model \
                 needs dynamic RoPE scaling, dual chunk attention or a window that is not \
                 implemented; use a shorter one"
            )));
        }
        Ok(())
    }

    /// Every hook, in the order of the pass.
    pub fn hooks(&self) -> Vec<Hook> {
        let in_layers = Point::ALL.iter().filter(|point| point.is_in_layer());
        let layers = (0..self.layers)
            .flat_map(|layer| in_layers.clone().map(move |point| point.at(layer)))
            .filter(|&hook| self.has(hook));
        [Hook::EMBED].into_iter().chain(layers).chain([Hook::FINAL_NORM, Hook::LOGITS]).collect()
    }

    /// Whether the model has the operation that produces a hook.
    pub fn has(&self, hook: Hook) -> bool {
        use Point::*;
        let Some(layer) = hook.layer() else { return true };
        let is_among = |layers: &[usize]| layers.binary_search(&layer).is_ok();
        let scans = self.state_space.as_ref().is_some_and(|it| is_among(&it.layers));
        let routes = self.experts.as_ref().is_some_and(|it| is_among(&it.layers));
        let feeds_forward = self.family != Family::Mamba;
        layer < self.layers
            && match hook.point() {
                Q | K | V | Attn | AttnOut => !scans,
                QNorm | KNorm => self.family.norms_heads(),
                QRope | KRope => !self.rope.is_none(),
                AttnOutNorm | FfnOutNorm => self.family.norms_outputs(),
                SsmIn | SsmGate | SsmConv | SsmDtLow | SsmB | SsmC | SsmDt | SsmScan | SsmOut => {
                    scans
                }
                SsmDtNorm | SsmBNorm | SsmCNorm => scans && self.family == Family::Jamba,
                ResidMid | FfnNorm | FfnOut => feeds_forward,
                FfnGate | FfnUp | FfnAct => feeds_forward && !routes,
                Router | Experts | ExpertWeights | ExpertGate | ExpertUp | ExpertAct
                | ExpertOut => routes,
                Embed | AttnNorm | ResidPost | FinalNorm | Logits => true,
            }
    }

    /// How many layers have attention, and so keys and values.
    pub fn attention_layers(&self) -> usize {
        self.layers - self.state_space.as_ref().map_or(0, |it| it.layers.len())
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
        let [count, used, expert_size] =
            self.experts.as_ref().map_or([0; 3], |it| [it.count, it.used, it.ffn_size]);
        let [inner_size, state_size, step_rank] = self
            .state_space
            .as_ref()
            .map_or([0; 3], |it| [it.inner_size, it.state_size, it.step_rank]);
        match point {
            Q | QNorm | QRope | Attn => self.heads * self.head_dim,
            K | KNorm | KRope | V => self.kv_heads * self.head_dim,
            FfnGate | FfnUp | FfnAct => self.ffn_size,
            SsmIn | SsmGate | SsmConv | SsmDt | SsmScan => inner_size,
            SsmDtLow | SsmDtNorm => step_rank,
            SsmB | SsmC | SsmBNorm | SsmCNorm => state_size,
            Router => count,
            Experts | ExpertWeights => used,
            ExpertGate | ExpertUp | ExpertAct => used * expert_size,
            ExpertOut => used * self.hidden_size,
            Logits => self.vocab_size,
            Embed | AttnNorm | AttnOut | ResidMid | FfnNorm | FfnOut | ResidPost | FinalNorm
            | AttnOutNorm | FfnOutNorm | SsmOut => self.hidden_size,
        }
    }

    /// Rejects values that no real model has, before anything is allocated for them.
    pub(crate) fn check(&self) -> Result<(), String> {
        let mut sizes = vec![
            ("vocabulary size", self.vocab_size, 1 << 24),
            ("hidden size", self.hidden_size, 1 << 20),
            ("layer count", self.layers, 1 << 12),
            ("context length", self.context_length, LONGEST_CONTEXT),
        ];
        if self.family != Family::Mamba {
            sizes.extend([
                ("feed-forward size", self.ffn_size, 1 << 22),
                ("head count", self.heads, 1 << 12),
                ("key-value head count", self.kv_heads, 1 << 12),
                ("head size", self.head_dim, 1 << 14),
            ]);
        }
        sizes.extend(self.window.iter().map(|it| ("sliding window", it.tokens, 1 << 31)));
        sizes.extend(self.experts.iter().flat_map(|it| {
            [
                ("expert count", it.count, 1 << 12),
                ("count of experts for a token", it.used, it.count),
                ("size of an expert", it.ffn_size, 1 << 22),
            ]
        }));
        sizes.extend(self.state_space.iter().flat_map(|it| {
            [
                ("inner size of the state space", it.inner_size, 1 << 22),
                ("state size", it.state_size, 1 << 12),
                ("size of the convolution", it.conv_size, 1 << 8),
                ("rank of the time step", it.step_rank, 1 << 16),
            ]
        }));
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
        if !self.family.is_recurrent() {
            self.rope.check(head_dim)?;
        }
        self.window.iter().try_for_each(|window| window.rope.check(head_dim))
    }
}
