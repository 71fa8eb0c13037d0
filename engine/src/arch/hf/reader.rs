//! The settings of `config.json` that several families share.

use serde_json::Value;

use super::RopeReader;
use crate::arch::config::{Config, Experts, Window, inverse_root};
use crate::arch::{Family, Result};
use crate::format::json::Fields;
use crate::format::unimplemented;
use crate::graph::{Function, Rope, Routing};

/// The names that transformers has for each activation.
const ACTIVATIONS: [(Function, &[&str]); 4] = [
    (Function::ReluSquared, &["relu2"]),
    (Function::Silu, &["silu", "swish"]),
    (Function::GeluErf, &["gelu", "gelu_python"]),
    (
        Function::GeluTanh,
        &["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"],
    ),
];

impl Function {
    pub(in crate::arch) fn from_hf_name(name: &str) -> Option<Self> {
        ACTIVATIONS.iter().find(|(_, names)| names.contains(&name)).map(|(function, _)| *function)
    }

    pub(in crate::arch) fn hf_name(self) -> &'static str {
        ACTIVATIONS.iter().find(|(function, _)| *function == self).expect("each has a name").1[0]
    }
}

/// A model's settings, with its type's defaults filled in.
pub(crate) struct HfReader {
    pub family: Family,
    pub model_type: String,
    pub all: Fields,
    /// Those that the type has a default for. transformers ignores most others.
    pub own: Fields,
}

impl HfReader {
    pub fn count(&self, key: &str) -> Result<usize> {
        self.all.need(key, Fields::count)
    }

    /// A copy with a setting that follows from others.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut all = Fields(self.all.0.clone());
        all.0.insert(key.into(), value.into());
        self.reading(all, Fields(self.own.0.clone()))
    }

    fn reading(&self, all: Fields, own: Fields) -> Self {
        Self { family: self.family, model_type: self.model_type.clone(), all, own }
    }

    /// The settings in an object, with these defaults. Any other key in it is an error.
    pub fn nested(&self, key: &str, defaults: Value) -> Result<Self> {
        let mut all = defaults.as_object().cloned().unwrap_or_default();
        for (name, value) in self.all.object(key)?.unwrap_or_default().0 {
            match all.get_mut(&name) {
                Some(known) => *known = value,
                None => return Err(unimplemented(&format!("{key}.{name:.60}"), value)),
            }
        }
        Ok(self.reading(Fields(all.clone()), Fields(all)))
    }

    /// False for a setting that the type lacks.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.own.flag(key)?.unwrap_or(false))
    }

    /// `None` if the setting is absent.
    pub fn activation(&self, key: &str) -> Result<Option<Function>> {
        let parse = |value: &Value| {
            value.as_str().and_then(Function::from_hf_name).ok_or_else(|| unimplemented(key, value))
        };
        self.all.get(key).map(parse).transpose()
    }

    /// Refuses an activation that is none of these.
    pub fn expect_activation(&self, key: &str, expected: &[Function]) -> Result<()> {
        match self.activation(key)? {
            Some(found) if !expected.contains(&found) => Err(unimplemented(key, &self.all.0[key])),
            _ => Ok(()),
        }
    }

    /// The sizes of a transformer, under their usual keys.
    pub fn transformer(&self, epsilon_key: &str) -> Result<Config> {
        let mut config = self.outline(self.count("max_position_embeddings")?, epsilon_key)?;
        config.ffn_size = self.count("intermediate_size")?;
        config.heads = self.count("num_attention_heads")?;
        config.kv_heads = self.all.count("num_key_value_heads")?.unwrap_or(config.heads);
        config.head_dim =
            self.all.count("head_dim")?.unwrap_or(config.hidden_size / config.heads.max(1));
        config.check_transformer()?;
        config.attention_scale = inverse_root(config.head_dim as f64);
        Ok(config)
    }

    /// The sizes that every model has.
    pub fn outline(&self, context_length: usize, epsilon_key: &str) -> Result<Config> {
        let [vocabulary, hidden, layers] =
            ["vocab_size", "hidden_size", "num_hidden_layers"].map(|key| self.count(key));
        let epsilon = self.all.number(epsilon_key)?.unwrap_or(1e-6) as f32;
        Config::outline(self.family, [vocabulary?, hidden?, layers?, context_length], epsilon)
    }

    /// A rotary embedding over whole heads, under its usual keys.
    pub fn rope(&self, config: &Config) -> Result<Rope> {
        RopeReader::new(&self.all, config.head_dim).read()
    }

    /// The window, if it is switched on. `slides` counts unless `layer_types` lists the layers.
    pub fn window(
        &self,
        layers: usize,
        rope: &Rope,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Option<Window>> {
        let is_on =
            !self.own.0.contains_key("use_sliding_window") || self.flag("use_sliding_window")?;
        match self.own.count("sliding_window")?.filter(|_| is_on) {
            Some(tokens) => Ok(Window::of(tokens, &self.sliding_layers(layers, slides)?, rope)),
            None => Ok(None),
        }
    }

    pub fn sliding_layers(
        &self,
        layers: usize,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let kinds = [("full_attention", false), ("sliding_attention", true), ("attention", false)];
        let listed = self.layer_kinds("layer_types", layers, &kinds)?;
        Ok(listed.unwrap_or_else(|| (0..layers).map(slides).collect()))
    }

    /// What each layer is, if `key` lists them by these names.
    pub fn layer_kinds<T: Copy>(
        &self,
        key: &str,
        layers: usize,
        kinds: &[(&str, T)],
    ) -> Result<Option<Vec<T>>> {
        let Some(names) = self.own.get(key) else { return Ok(None) };
        let kind = |name: &Value| Some(kinds.iter().find(|(known, _)| name == known)?.1);
        let listed = names.as_array().filter(|names| names.len() == layers);
        listed.and_then(|names| names.iter().map(kind).collect()).map(Some).ok_or_else(|| {
            let known = Vec::from_iter(kinds.iter().map(|(name, _)| *name)).join(" or ");
            let found = match names.as_array() {
                Some(names) if names.len() != layers => format!("has {} entries", names.len()),
                Some(names) => format!(
                    "has {:.60}",
                    names.iter().find(|it| kind(it).is_none()).unwrap_or_default().to_string()
                ),
                None => format!("is {:.60}", names.to_string()),
            };
            format!("`{key}` {found}, expected {layers} of {known}")
        })
    }

    /// A setting that the type has, which may be null.
    pub fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.own.number(key)?.map(|number| number as f32))
    }

    /// Refuses a setting that transformers does not read, if it says something else than this.
    pub fn expect(&self, key: &str, expected: impl Into<Value>) -> Result<()> {
        match self.all.get(key) {
            Some(found) if *found != expected.into() => Err(unimplemented(key, found)),
            _ => Ok(()),
        }
    }

    /// `None` for a type without experts.
    pub fn expert_count(&self) -> Result<Option<usize>> {
        // transformers takes either name, and writes the first.
        Ok(self.own.count("num_local_experts")?.or(self.own.count("num_experts")?))
    }

    /// The experts of these layers; `None` if there are none.
    pub fn experts(
        &self,
        layers: Vec<usize>,
        ffn_size: usize,
        normalises: bool,
    ) -> Result<Option<Experts>> {
        let Some(count) = self.expert_count()? else { return Ok(None) };
        let used = self.count("num_experts_per_tok")?;
        Ok(Experts::new([count, used, ffn_size], normalises, layers))
    }

    /// Experts under DeepSeek's keys, with their groups and scale.
    pub fn routed_experts(&self, layers: Vec<usize>, routing: Routing) -> Result<Option<Experts>> {
        if layers.is_empty() {
            return Ok(None);
        }
        let count = self.expert_count()?.map_or_else(|| self.count("n_routed_experts"), Ok)?;
        let sizes =
            [count, self.count("num_experts_per_tok")?, self.count("moe_intermediate_size")?];
        let mut experts = Experts::new(sizes, self.flag("norm_topk_prob")?, layers);
        if let Some(experts) = &mut experts {
            let scale = self.factor("routed_scaling_factor")?.unwrap_or(1.0);
            experts.routing = Routing { scale, ..routing };
            experts.set_groups(self.own.count("n_group")?, self.own.count("topk_group")?);
        }
        Ok(experts)
    }
}
