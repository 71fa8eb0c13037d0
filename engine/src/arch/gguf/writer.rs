//! Writes the GGUF keys that several families share.

use super::keys::{
    ACTIVATION, EXPERT_SIZE, FFN_SIZE, GATING, GROUPS, HEADS, KV_HEADS, NORMALISES, SCORINGS,
    WEIGHTS_SCALE, WINDOW_PATTERN,
};
use super::rope;
use crate::arch::config::{Config, inverse_root, periodic};
use crate::format::gguf::value::{Metadata, Value};
use crate::graph::{Function, RopeScaling, USUAL_BETAS};

/// What is written is read back afterwards, and must give the same configuration.
pub(crate) struct GgufWriter<'a> {
    pub(super) config: &'a Config,
    pub(super) metadata: &'a mut Metadata,
    pub(super) warnings: Vec<String>,
}

/// The tensors of RoPE factors that llama.cpp reads for a family.
#[derive(PartialEq)]
pub(crate) enum RopeFactors {
    None,
    LongRope,
    All,
}

pub(crate) fn refusal(feature: &str) -> String {
    format!("llama.cpp will not load the file, since the model has {feature}; tokscope will")
}

impl GgufWriter<'_> {
    /// Sets a key under the architecture's name.
    pub fn set(&mut self, setting: &str, value: Value) {
        self.metadata.set(&format!("{}.{setting}", self.config.family.name()), value);
    }

    pub fn count(&mut self, setting: &str, count: usize) {
        self.set(setting, Value::u32(count));
    }

    pub fn number(&mut self, setting: &str, number: f32) {
        self.set(setting, Value::f32(number));
    }

    pub fn flag(&mut self, setting: &str, flag: bool) {
        self.set(setting, Value::bool(flag));
    }

    pub fn by_layer(&mut self, setting: &str, count: impl Fn(usize) -> usize) {
        let counts: Vec<_> = (0..self.config.layers).map(|layer| count(layer) as i32).collect();
        self.set(setting, Value::i32s(&counts));
    }

    /// Lists no key-value heads for the other layers.
    pub fn attending_layers(&mut self, attends: impl Fn(usize) -> bool) {
        let kv_heads = self.config.kv_heads;
        self.by_layer(KV_HEADS, |layer| if attends(layer) { kv_heads } else { 0 });
    }

    /// Has the user warned of a setting, if it `applies`.
    pub fn llama_cpp_ignores(&mut self, setting: &'static str, applies: bool) {
        let text =
            || format!("llama.cpp ignores this model's {setting}; tokscope reads it from the file");
        self.warnings.extend(applies.then(text));
    }

    pub fn llama_cpp_refuses(&mut self, feature: &str, applies: bool) {
        self.warnings.extend(applies.then(|| refusal(feature)));
    }

    /// The sizes that every file has.
    pub fn outline(&mut self, epsilon_key: &str) {
        let config = self.config;
        self.count("vocab_size", config.vocab_size);
        self.count("context_length", config.context_length);
        self.count("embedding_length", config.hidden_size);
        self.count(FFN_SIZE, config.ffn_size);
        self.count("block_count", config.layers);
        self.count(HEADS, config.heads);
        self.count(KV_HEADS, config.kv_heads);
        self.number(epsilon_key, config.norm_epsilon);
    }

    /// The sizes of a transformer.
    pub fn transformer(&mut self, epsilon_key: &str) {
        self.outline(epsilon_key);
        self.attention(inverse_root(self.config.head_dim as f64));
    }

    pub fn attention(&mut self, implied_scale: f32) {
        let Config { head_dim, attention_scale, .. } = *self.config;
        self.count("attention.key_length", head_dim);
        self.count("attention.value_length", head_dim);
        if attention_scale != implied_scale {
            self.number("attention.scale", attention_scale);
            self.llama_cpp_ignores("attention scale", true);
        }
    }

    /// For a family that llama.cpp runs with GELU in its tanh form, whatever the file says.
    pub fn activation(&mut self, function: Function) {
        if function != self.config.family.architecture().activation {
            self.set(ACTIVATION, Value::string(function.hf_name()));
        }
        self.llama_cpp_ignores("activation", function != Function::GeluTanh);
    }

    pub fn rope(&mut self, factors_read: RopeFactors) {
        let rope = &self.config.rope;
        rope::settings(rope).into_iter().for_each(|(setting, value)| self.set(setting, value));
        let is_ignored = match rope.scaling {
            RopeScaling::None | RopeScaling::Linear(_) => false,
            RopeScaling::Yarn { beta_fast, beta_slow, truncate, .. } => {
                [beta_fast, beta_slow] != USUAL_BETAS || !truncate
            }
            RopeScaling::Divided(_) => factors_read != RopeFactors::All,
            RopeScaling::LongRope { .. } => factors_read == RopeFactors::None,
        };
        self.llama_cpp_ignores("RoPE scaling", is_ignored);
    }

    /// The window of a family for which llama.cpp has none.
    pub fn window(&mut self) {
        if let Some(window) = &self.config.window {
            self.periodic_window(0);
            self.llama_cpp_ignores("sliding window", window.tokens < self.config.context_length);
        }
    }

    /// Readers assume that the last layer of each `period` has no window.
    pub fn periodic_window(&mut self, period: usize) {
        let config = self.config;
        let slides: Vec<_> =
            (0..config.layers).map(|layer| config.window_at(layer).is_some()).collect();
        if slides != periodic(period, config.layers) {
            // Older versions of llama.cpp take only a period.
            let period =
                (0..=config.layers).find(|&period| periodic(period, config.layers) == slides);
            self.set(WINDOW_PATTERN, period.map_or_else(|| Value::bools(&slides), Value::u32));
        }
        if let Some(window) = &config.window {
            self.count("attention.sliding_window", window.tokens);
        }
    }

    /// `normalises` is what llama.cpp does, whatever the file says.
    pub fn experts(&mut self, normalises: bool) {
        let Some(experts) = &self.config.experts else { return };
        self.count("expert_count", experts.count);
        self.count("expert_used_count", experts.used);
        if experts.normalises != normalises {
            self.flag(NORMALISES, experts.normalises);
            self.llama_cpp_ignores("way of weighting experts", true);
        }
    }

    /// Experts with their own width, scoring, groups and scale.
    pub fn routed_experts(&mut self) {
        let Some(experts) = &self.config.experts else { return };
        let routing = experts.routing;
        self.experts(experts.normalises);
        self.count(EXPERT_SIZE, experts.ffn_size);
        self.flag(NORMALISES, experts.normalises);
        self.number(WEIGHTS_SCALE, routing.scale);
        let gating = SCORINGS.iter().find(|(_, scoring)| *scoring == routing.scoring);
        self.count(GATING, gating.expect("each has a number").0);
        if routing.groups > 1 {
            self.count(GROUPS[0], routing.groups);
            self.count(GROUPS[1], routing.groups_used);
        }
    }
}
