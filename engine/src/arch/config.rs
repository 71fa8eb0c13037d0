//! The sizes and constants that describe a model.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Family, Result};
use crate::graph::{Matrices, Rope, RopeScaling, Routing, Scoring};

const LONGEST_CONTEXT: usize = 1 << 31;

/// A model's sizes and constants, the same whichever file format they came from.
#[derive(Clone, Debug, PartialEq, Serialize)]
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
    /// Whether going past `context_length` is an error. The model has learned no positions there,
    /// or would need something that is not implemented, such as dynamic NTK scaling.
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
    /// Settings that only this family has.
    #[serde(flatten)]
    pub(crate) own: Map<String, Value>,
}

/// A mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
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
    /// Width inside the expert that every token goes through, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_size: Option<usize>,
    /// Width of the experts' inputs and outputs, if they work on a projection of the stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latent_size: Option<usize>,
    #[serde(skip_serializing_if = "is_plain")]
    pub(crate) routing: Routing,
}

fn is_plain(routing: &Routing) -> bool {
    *routing == Routing::PLAIN
}

impl Experts {
    /// With plain routing, and nothing shared.
    pub(super) fn new(
        [count, used, ffn_size]: [usize; 3],
        normalises: bool,
        layers: Vec<usize>,
    ) -> Option<Self> {
        (!layers.is_empty()).then_some(Self {
            count,
            used,
            ffn_size,
            normalises,
            layers,
            shared_size: None,
            latent_size: None,
            routing: Routing::PLAIN,
        })
    }

    /// Groups of which all are used are no groups.
    pub(super) fn set_groups(&mut self, groups: Option<usize>, used: Option<usize>) {
        if let Some((groups, used)) = groups.zip(used).filter(|(all, used)| *all > 1 && all != used)
        {
            self.routing = Routing { groups, groups_used: used, ..self.routing };
        }
    }

    fn check(&self) -> Result<()> {
        let Routing { groups, groups_used, scale, scoring, .. } = self.routing;
        check_size("expert count", self.count, 1 << 12)?;
        check_size("size of an expert", self.ffn_size, 1 << 22)?;
        check_size("size of the shared expert", self.shared_size.unwrap_or(1), 1 << 22)?;
        check_size("latent size of the experts", self.latent_size.unwrap_or(1), 1 << 20)?;
        check_multiple("expert count", self.count, "groups of experts", groups)?;
        check_size("count of groups for a token", groups_used, groups)?;
        if groups > 1 && groups == self.count && scoring != Scoring::Softmax {
            return Err("each group has one expert, expected two or more".into());
        }
        check_size("count of experts for a token", self.used, self.count / groups * groups_used)?;
        check_factor("scale of the experts' weights", scale)
    }
}

/// Mamba's selective state space, or a gated delta net.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StateSpace {
    /// Channels inside the block.
    pub inner_size: usize,
    /// Values in each channel's state.
    pub state_size: usize,
    /// Tokens that the convolution sees.
    pub conv_size: usize,
    /// Width of the time step's low-rank form; or, where there are heads, their number.
    pub step_rank: usize,
    /// Where there are heads: how many groups of them share B and C, or keys and queries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<usize>,
    /// The least and the most that a time step may be, if it is limited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_limits: Option<[f32; 2]>,
    /// The layers that have it, in order.
    pub layers: Vec<usize>,
}

impl StateSpace {
    /// Its sizes as linear attention, once they have been checked.
    pub(super) fn matrices(&self) -> Matrices {
        Matrices {
            heads: self.step_rank,
            key_heads: self.groups.unwrap_or(1),
            key_dim: self.state_size,
            value_dim: self.inner_size / self.step_rank,
            rank: 1,
            angles: 0,
        }
    }

    fn check(&self) -> Result<()> {
        check_size("inner size of the state space", self.inner_size, 1 << 22)?;
        check_size("state size", self.state_size, 1 << 12)?;
        check_size("size of the convolution", self.conv_size, 1 << 8)?;
        let Some(groups) = self.groups else {
            return check_size("rank of the time step", self.step_rank, 1 << 16);
        };
        check_size("head count of the state space", self.step_rank, 1 << 12)?;
        check_multiple("inner size of the state space", self.inner_size, "heads", self.step_rank)?;
        check_multiple("head count of the state space", self.step_rank, "groups", groups)?;
        match self.step_limits {
            Some([least, most]) if !(0.0..=most).contains(&least) => Err(format!(
                "the time step's limits are {least} and {most}, expected 0 or more, in rising order"
            )),
            _ => Ok(()),
        }
    }
}

/// A sliding window of attention.
#[derive(Clone, Debug, PartialEq, Serialize)]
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
    pub(super) fn of(tokens: usize, slides: &[bool], rope: &Rope) -> Option<Self> {
        let layers = layers_where(slides.len(), |layer| slides[layer]);
        (!layers.is_empty()).then(|| Self { tokens, layers, rope: rope.clone() })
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
    ) -> Result<Self> {
        let config = Self {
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
            own: Map::new(),
        };
        config.check().map(|()| config)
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

    /// The settings that only this family has, as its file declares them.
    pub(super) fn own<T: DeserializeOwned + Default>(&self) -> T {
        // They are another family's if a caller has changed `family`.
        serde_json::from_value(self.own.clone().into()).unwrap_or_default()
    }

    pub(super) fn set_own(&mut self, settings: impl Serialize) {
        match serde_json::to_value(settings) {
            Ok(Value::Object(fields)) => self.own = fields,
            _ => unreachable!("a family's settings are a struct of plain values"),
        }
    }

    /// A layer's window, if it has one.
    pub fn window_at(&self, layer: usize) -> Option<&Window> {
        self.window.as_ref().filter(|window| window.layers.binary_search(&layer).is_ok())
    }

    /// A layer's experts, if it has any.
    pub(super) fn experts_at(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| experts.layers.binary_search(&layer).is_ok())
    }

    /// A layer's state space, if it has one.
    pub(super) fn state_space_at(&self, layer: usize) -> Option<&StateSpace> {
        self.state_space.as_ref().filter(|sizes| sizes.layers.binary_search(&layer).is_ok())
    }

    /// Where every layer has experts, the formats disagree on the unused width of a dense block.
    pub(super) fn forget_dense_size(&mut self) {
        if let Some(experts) = self.experts.as_ref().filter(|it| it.layers.len() == self.layers) {
            self.ffn_size = experts.ffn_size;
        }
    }

    /// For a family whose heads divide the hidden size, each with keys and values of its own.
    pub(super) fn split_into_heads(&mut self, heads: usize) -> Result<()> {
        self.heads = heads;
        self.kv_heads = heads;
        self.head_dim = self.hidden_size / heads.max(1);
        self.check_transformer()?;
        check_multiple("hidden size", self.hidden_size, "heads", heads)
    }

    /// Rejects sizes of attention and of the MLP that no real model has.
    pub(super) fn check_transformer(&self) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        check_size("feed-forward size", self.ffn_size, 1 << 22)?;
        check_size("head count", heads, 1 << 12)?;
        check_size("key-value head count", kv_heads, 1 << 12)?;
        check_size("head size", self.head_dim, 1 << 14)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!(
                "there are {heads} heads, expected a multiple of the {kv_heads} key-value heads"
            ));
        }
        Ok(())
    }

    /// Rejects other values that no real model has, before anything is allocated for them.
    pub(super) fn check(&self) -> Result<()> {
        check_size("vocabulary size", self.vocab_size, 1 << 24)?;
        check_size("hidden size", self.hidden_size, 1 << 20)?;
        check_size("layer count", self.layers, 1 << 12)?;
        check_size("context length", self.context_length, LONGEST_CONTEXT)?;
        if let Some(window) = &self.window {
            check_size("sliding window", window.tokens, 1 << 31)?;
            window.rope.check(self.head_dim)?;
        }
        self.experts.iter().try_for_each(Experts::check)?;
        self.state_space.iter().try_for_each(StateSpace::check)?;
        let epsilon = self.norm_epsilon;
        if !(epsilon.is_finite() && epsilon >= 0.0) {
            return Err(format!("the norm epsilon is {epsilon}, expected 0 or more"));
        }
        let factors = [Some(self.attention_scale), self.score_cap, self.logit_cap];
        if let Some(wrong) = factors.into_iter().flatten().find(|it| !(it.is_finite() && *it > 0.0))
        {
            return Err(format!(
                "the attention scale or a soft cap is {wrong}, expected a positive number"
            ));
        }
        if self.rope.is_none() { Ok(()) } else { self.rope.check(self.head_dim) }
    }
}

pub(super) fn check_multiple(name: &str, value: usize, parts: &str, count: usize) -> Result<()> {
    match count > 0 && value.is_multiple_of(count) {
        true => Ok(()),
        false => Err(format!("the {name} is {value}, expected a multiple of the {count} {parts}")),
    }
}

pub(super) fn check_factor(name: &str, value: f32) -> Result<()> {
    match value.is_finite() && value > 0.0 {
        true => Ok(()),
        false => Err(format!("the {name} is {value}, expected a positive number")),
    }
}

pub(super) fn check_size(name: &str, value: usize, limit: usize) -> Result<()> {
    match (1..=limit).contains(&value) {
        true => Ok(()),
        false => Err(format!("the {name} is {value}, expected 1 to {limit}")),
    }
}
