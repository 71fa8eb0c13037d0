//! Reads the GGUF keys that several families share.

use super::keys::{
    ACTIVATION, DENSE_LAYERS, EXPERT_SIZE, FFN_SIZE, GATING, GROUPS, HEADS, KV_HEADS, NORMALISES,
    RMS_EPSILON, SCORINGS, WEIGHTS_SCALE, WINDOW_PATTERN,
};
use super::rope::{self, TakeVector};
use crate::arch::config::{Config, Experts, Window, inverse_root, layers_where, periodic};
use crate::arch::{Family, Result};
use crate::format::gguf::settings::Settings;
use crate::format::gguf::value::Metadata;
use crate::format::unimplemented;
use crate::graph::{Function, Rope, Routing, Scoring};

/// A key that the family does not read is refused afterwards, unless it cannot change the logits.
pub(crate) struct GgufReader<'a> {
    pub family: Family,
    pub settings: Settings<'a>,
    /// Stands in for the vocabulary size, which older files leave out.
    pub(super) embedding_rows: Option<usize>,
    /// Only its tensors say whether a layer has a router.
    pub routers: &'a [usize],
    pub(super) take: TakeVector<'a>,
}

impl GgufReader<'_> {
    pub fn count(&mut self, setting: &'static str) -> Result<usize> {
        self.settings.need(setting, Metadata::count)
    }

    pub fn optional_count(&mut self, setting: &'static str) -> Result<Option<usize>> {
        self.settings.get(setting, Metadata::count)
    }

    /// A count for which 0 means none.
    pub fn positive_count(&mut self, setting: &'static str) -> Result<Option<usize>> {
        Ok(self.optional_count(setting)?.filter(|&count| count > 0))
    }

    pub fn flag(&mut self, setting: &'static str) -> Result<Option<bool>> {
        self.settings.get(setting, Metadata::flag)
    }

    /// Accepts keys that converters write, and that mean nothing in this family.
    pub fn ignore(&mut self, settings: &[&'static str]) {
        settings.iter().for_each(|setting| _ = self.settings.get(setting, Metadata::text));
    }

    /// A count for each layer, whether the file has one for all or a list.
    pub fn by_layer(&mut self, setting: &'static str, layers: usize) -> Result<Option<Vec<usize>>> {
        let Ok(Some(counts)) = self.settings.get(setting, Metadata::numbers) else {
            return Ok(self.optional_count(setting)?.map(|count| vec![count; layers]));
        };
        if counts.len() != layers || counts.iter().any(|count| *count < 0.0 || count.fract() != 0.0)
        {
            return Err(format!(
                "`{setting}` is a list of another form than expected: a whole number for each of {layers} layers"
            ));
        }
        Ok(Some(counts.into_iter().map(|count| count as usize).collect()))
    }

    /// The sizes that every model has.
    pub fn outline(&mut self, epsilon_key: &'static str) -> Result<Config> {
        let hidden_size = self.count("embedding_length")?;
        let layers = self.count("block_count")?;
        let vocab_size = self.embedding_rows.map_or_else(|| self.count("vocab_size"), Ok)?;
        let sizes = [vocab_size, hidden_size, layers, self.count("context_length")?];
        let epsilon = self.settings.need(epsilon_key, Metadata::number)?;
        Config::outline(self.family, sizes, epsilon as f32)
    }

    /// The sizes of a transformer.
    pub fn transformer(&mut self, epsilon_key: &'static str) -> Result<Config> {
        let mut outline = self.outline(epsilon_key)?;
        outline.ffn_size = self.count(FFN_SIZE)?;
        let kv_heads = self.optional_count(KV_HEADS)?;
        self.with_attention(outline, kv_heads)
    }

    /// The same where some layers have no attention, and those layers.
    pub fn hybrid(&mut self) -> Result<(Config, Vec<usize>)> {
        let mut outline = self.outline(RMS_EPSILON)?;
        outline.ffn_size = self.count(FFN_SIZE)?;
        self.with_attention_in_some(outline)
    }

    /// The file lists each layer's key-value heads. Also returns the layers that have none.
    pub fn with_attention_in_some(&mut self, config: Config) -> Result<(Config, Vec<usize>)> {
        let counts = self.by_layer(KV_HEADS, config.layers)?.unwrap_or_default();
        let kv_heads = uniform(KV_HEADS, counts.iter().copied().filter(|&count| count > 0))?;
        let others = layers_where(counts.len(), |layer| counts[layer] == 0);
        Ok((self.with_attention(config, kv_heads)?, others))
    }

    /// Without `kv_heads`, there are as many as query heads.
    pub fn with_attention(
        &mut self,
        mut config: Config,
        kv_heads: Option<usize>,
    ) -> Result<Config> {
        config.heads = self.count(HEADS)?;
        config.kv_heads = kv_heads.unwrap_or(config.heads);
        let head_dim = self.optional_count("attention.key_length")?;
        config.head_dim = head_dim.unwrap_or(config.hidden_size / config.heads.max(1));
        config.check_transformer()?;
        config.attention_scale = self.attention_scale(inverse_root(config.head_dim as f64))?;
        Ok(config)
    }

    pub fn attention_scale(&mut self, implied: f32) -> Result<f32> {
        Ok(self.settings.factor("attention.scale")?.unwrap_or(implied))
    }

    /// The family's usual one, unless the file names another.
    pub fn activation(&mut self) -> Result<Function> {
        match self.settings.get(ACTIVATION, Metadata::text)? {
            None => Ok(self.family.architecture().activation),
            Some(name) => {
                Function::from_hf_name(name).ok_or_else(|| unimplemented(ACTIVATION, name))
            }
        }
    }

    /// A rotary embedding over whole heads.
    pub fn rope(&mut self, config: &Config) -> Result<Rope> {
        self.rope_over(config.head_dim, config)
    }

    /// A rotary embedding over as many channels as the file says.
    pub fn partial_rope(&mut self, config: &Config) -> Result<Rope> {
        let channels = self.optional_count("rope.dimension_count")?;
        self.rope_over(channels.unwrap_or(config.head_dim), config)
    }

    fn rope_over(&mut self, channels: usize, config: &Config) -> Result<Rope> {
        let rope = rope::read(&mut self.settings, channels, config.context_length, self.take)?;
        rope.check(config.head_dim).map(|()| rope)
    }

    /// The window of a family in which all layers have it, or none, unless the file lists them.
    pub fn window(&mut self, config: &Config) -> Result<Option<Window>> {
        self.periodic_window(config, &config.rope, 0, None)
    }

    /// Unless the file says otherwise, the last layer of each `period` has no window, and the
    /// others see `tokens`.
    pub fn periodic_window(
        &mut self,
        config: &Config,
        rope: &Rope,
        period: usize,
        tokens: Option<usize>,
    ) -> Result<Option<Window>> {
        let layers = config.layers;
        let tokens = self.optional_count("attention.sliding_window")?.or(tokens);
        let slides = match self.settings.get(WINDOW_PATTERN, Metadata::numbers) {
            Ok(Some(_)) => self.layer_flags(WINDOW_PATTERN, layers)?.unwrap_or_default(),
            _ => periodic(self.optional_count(WINDOW_PATTERN)?.unwrap_or(period), layers),
        };
        Ok(tokens.filter(|&tokens| tokens > 0).and_then(|tokens| Window::of(tokens, &slides, rope)))
    }

    /// A list with a flag for each layer.
    pub fn layer_flags(
        &mut self,
        setting: &'static str,
        layers: usize,
    ) -> Result<Option<Vec<bool>>> {
        match self.settings.get(setting, Metadata::numbers)? {
            Some(flags) if flags.len() != layers => {
                Err(format!("`{setting}` has {} entries, expected {layers}", flags.len()))
            }
            flags => Ok(flags.map(|flags| flags.iter().map(|&flag| flag != 0.0).collect())),
        }
    }

    /// The experts of the layers that have a router. Unless the file says otherwise, they are as
    /// wide as a dense block, and `normalises` holds.
    pub fn experts(&mut self, config: &Config, normalises: bool) -> Result<Option<Experts>> {
        let sizes = [
            self.optional_count("expert_count")?.unwrap_or(0),
            self.optional_count("expert_used_count")?.unwrap_or(0),
            self.positive_count(EXPERT_SIZE)?.unwrap_or(config.ffn_size),
        ];
        let layers = self.routers.iter().copied().filter(|&layer| layer < config.layers);
        Ok(Experts::new(sizes, self.flag(NORMALISES)?.unwrap_or(normalises), layers.collect()))
    }

    /// The same with their groups and scale. `usual` says how they are scored if the file does not.
    pub fn routed_experts(
        &mut self,
        config: &Config,
        usual: Scoring,
        normalises: bool,
    ) -> Result<Option<Experts>> {
        let number = self.positive_count(GATING)?;
        let known = |number| SCORINGS.iter().find(|(known, _)| *known == number);
        let scoring = match number {
            Some(number) => known(number).ok_or_else(|| unimplemented(GATING, number))?.1,
            None => usual,
        };
        let scale = self.settings.factor(WEIGHTS_SCALE)?.unwrap_or(1.0);
        let [groups, used] = GROUPS.map(|key| self.optional_count(key));
        // The routers say which layers are dense.
        self.ignore(&[DENSE_LAYERS]);
        let Some(mut experts) = self.experts(config, normalises)? else { return Ok(None) };
        let like = if scoring == Scoring::Softmax { Routing::PLAIN } else { Routing::BIASED };
        experts.routing = Routing { scoring, scale, ..like };
        experts.set_groups(groups?, used?);
        Ok(Some(experts))
    }
}

/// The one value that some layers have for a setting; `None` if there are no such layers.
pub(crate) fn uniform(
    setting: &str,
    mut counts: impl Iterator<Item = usize>,
) -> Result<Option<usize>> {
    let Some(first) = counts.next() else { return Ok(None) };
    match counts.find(|&count| count != first) {
        None => Ok(Some(first)),
        Some(other) => Err(format!(
            "`{setting}` is a list of another form than expected: layers of one kind have both {first} and {other}"
        )),
    }
}
