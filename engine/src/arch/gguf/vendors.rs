//! Restates a file in its plainest form: with llama.cpp's keys in place of those of Ollama's
//! converter, which Google's files share, and without blocks that predict further tokens.

use super::keys::RMS_EPSILON;
use crate::arch::Family;
use crate::arch::tensors::layer_of;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::stored::StoredTensors;

const PREDICTION_BLOCKS: &str = "nextn_predict_layers";

/// Ollama's name for a setting, and llama.cpp's.
const RENAMED: [(&str, &str); 6] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

pub(super) fn restate(
    metadata: &mut Metadata,
    family: Family,
    tensors: &mut StoredTensors,
) -> Result<(), String> {
    let mut keys = Keys { metadata, prefix: family.name() + ".", is_ollamas: false };
    keys.is_ollamas = !keys.has(RMS_EPSILON) || RENAMED[..2].iter().any(|(name, _)| keys.has(name));
    keys.remove_those_of_encoders();
    for (theirs, usual) in RENAMED {
        if let Some(value) = keys.remove(theirs) {
            keys.set_if_missing(usual, value);
        }
    }
    keys.remove_prediction_blocks(family, tensors)?;
    (family.architecture().complete_gguf)(&mut keys, tensors)
}

/// The keys under the architecture's name.
pub(crate) struct Keys<'a> {
    metadata: &'a mut Metadata,
    prefix: String,
    /// Whether the file seems to come from Ollama's converter.
    pub is_ollamas: bool,
}

impl Keys<'_> {
    fn key(&self, setting: &str) -> String {
        self.prefix.clone() + setting
    }

    pub fn has(&self, setting: &str) -> bool {
        self.metadata.0.contains_key(&self.key(setting))
    }

    pub fn count(&self, setting: &str) -> Result<Option<usize>, String> {
        self.metadata.count(&self.key(setting))
    }

    pub fn remove(&mut self, setting: &str) -> Option<Value> {
        self.metadata.0.remove(&self.key(setting))
    }

    pub fn set(&mut self, setting: &str, value: Value) {
        self.metadata.set(&self.key(setting), value);
    }

    pub fn set_if_missing(&mut self, setting: &str, value: Value) {
        self.metadata.0.entry(self.key(setting)).or_insert(value);
    }

    /// They follow the model's own blocks, and count among them.
    fn remove_prediction_blocks(
        &mut self,
        family: Family,
        tensors: &mut StoredTensors,
    ) -> Result<(), String> {
        let extra = self.count(PREDICTION_BLOCKS)?.unwrap_or(0);
        let Some(all) = self.count("block_count")?.filter(|&all| (1..all).contains(&extra)) else {
            return Ok(());
        };
        let layers = all - extra;
        let is_extra =
            |name: &str| layer_of(name).is_some_and(|(layer, _)| (layers..all).contains(&layer));
        let names = || tensors.iter().map(|it| &it.name).filter(|name| is_extra(name));
        if names().next().is_some() && !names().any(|name| name.contains(".nextn.")) {
            // They are real layers. Files of V4 have the key even so; for the rest it is refused later.
            if family == Family::DeepSeek4 {
                self.remove(PREDICTION_BLOCKS);
            }
            return Ok(());
        }
        self.remove(PREDICTION_BLOCKS);
        self.set("block_count", Value::u32(layers));
        let own = self.metadata.0.iter_mut().filter(|(key, _)| key.starts_with(&self.prefix));
        for (_, value) in own.filter(|(key, _)| !key.ends_with("_sections")) {
            if let Some(shorter) = value.shortened(all, layers) {
                *value = shorter;
            }
        }
        tensors.retain(|name| !is_extra(name));
        Ok(())
    }

    fn remove_those_of_encoders(&mut self) {
        let prefixes = ["vision.", "mm.", "mm_", "audio."].map(|start| self.key(start));
        self.metadata.0.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
    }
}
