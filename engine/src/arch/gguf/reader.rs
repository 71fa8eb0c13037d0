//! Reads the GGUF keys that several families share.

use super::keys::{ACTIVATION, EXPERT_SIZE, KV_HEADS, NORMALISES, WINDOW_PATTERN};
use super::rope::{self, TakeVector};
use crate::arch::config::{Config, Experts, Window, inverse_root, periodic};
use crate::arch::{Family, Result};
use crate::format::gguf::settings::Settings;
use crate::format::gguf::value::Metadata;
use crate::format::unimplemented;
use crate::graph::{Function, Rope};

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
        let outline = self.outline(epsilon_key)?;
        let kv_heads = self.settings.get(KV_HEADS, Metadata::count)?;
        self.transformer_from(outline, kv_heads)
    }

    /// Without `kv_heads`, there are as many as query heads.
    pub fn transformer_from(
        &mut self,
        mut config: Config,
        kv_heads: Option<usize>,
    ) -> Result<Config> {
        config.ffn_size = self.count("feed_forward_length")?;
        config.heads = self.count("attention.head_count")?;
        config.kv_heads = kv_heads.unwrap_or(config.heads);
        let head_dim = self.settings.get("attention.key_length", Metadata::count)?;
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
        let channels = self.settings.get("rope.dimension_count", Metadata::count)?;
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
        let tokens = self.settings.get("attention.sliding_window", Metadata::count)?.or(tokens);
        let slides = match self.settings.get(WINDOW_PATTERN, Metadata::numbers) {
            Ok(Some(_)) => self.layer_flags(WINDOW_PATTERN, layers)?.unwrap_or_default(),
            _ => periodic(
                self.settings.get(WINDOW_PATTERN, Metadata::count)?.unwrap_or(period),
                layers,
            ),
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
        let experts = Experts {
            count: self.settings.get("expert_count", Metadata::count)?.unwrap_or(0),
            used: self.settings.get("expert_used_count", Metadata::count)?.unwrap_or(0),
            ffn_size: self.expert_size()?.unwrap_or(config.ffn_size),
            normalises: self.settings.get(NORMALISES, Metadata::flag)?.unwrap_or(normalises),
            layers: self.routers.iter().copied().filter(|&layer| layer < config.layers).collect(),
        };
        Ok(Some(experts).filter(|experts| !experts.layers.is_empty()))
    }

    pub fn expert_size(&mut self) -> Result<Option<usize>> {
        Ok(self.settings.get(EXPERT_SIZE, Metadata::count)?.filter(|&size| size > 0))
    }
}
