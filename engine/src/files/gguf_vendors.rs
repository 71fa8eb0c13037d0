//! Restates the keys of Ollama's converter, which Google's files share, as llama.cpp's writes them.

use super::gguf::value::{Metadata, Value};
use super::stored::StoredTensors;
use crate::model::family::Family;

const EPSILON: &str = "attention.layer_norm_rms_epsilon";

/// Ollama's name for a setting, and llama.cpp's.
const RENAMED: [(&str, &str); 6] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// Whether a tensor belongs to an image or audio encoder, which text never passes through.
pub(super) fn is_encoder_tensor(name: &str) -> bool {
    ["v.", "mm.", "a."].iter().any(|prefix| name.starts_with(prefix))
}

pub(super) fn restate(
    metadata: &mut Metadata,
    family: Family,
    tensors: &StoredTensors,
) -> Result<(), String> {
    let mut keys = Keys { metadata, prefix: family.name() + "." };
    let is_ollamas = !keys.has(EPSILON) || RENAMED[..2].iter().any(|(name, _)| keys.has(name));
    keys.remove_those_of_encoders();
    for (theirs, usual) in RENAMED {
        if let Some(value) = keys.remove(theirs) {
            keys.set_if_missing(usual, value);
        }
    }
    match family {
        Family::Gemma3 if is_ollamas => complete_gemma3(&mut keys),
        Family::Qwen3Moe => complete_expert_sizes(&mut keys, tensors),
        _ => Ok(()),
    }
}

/// Ollama's engine supplies these itself, and knows the published sizes by their layer counts.
fn complete_gemma3(keys: &mut Keys<'_>) -> Result<(), String> {
    keys.set_if_missing(EPSILON, Value::f32(1e-6));
    keys.set_if_missing("rope.freq_base", Value::f32(1e6));
    match keys.count("block_count")? {
        // The file of the 1B has Gemma 2's cap by mistake.
        Some(26) => drop(keys.remove("final_logit_softcapping")),
        Some(34 | 48 | 62) if !keys.has("rope.scaling.type") => {
            keys.set_if_missing("rope.scaling.type", Value::string("linear"));
            keys.set_if_missing("rope.scaling.factor", Value::f32(8.0));
        }
        _ => {}
    }
    Ok(())
}

/// Only the tensors may say how wide an expert is, and without dense layers their width may be 0.
fn complete_expert_sizes(keys: &mut Keys<'_>, tensors: &StoredTensors) -> Result<(), String> {
    let down = tensors.iter().find(|tensor| tensor.name.ends_with(".ffn_down_exps.weight"));
    if let Some(&size) = down.and_then(|tensor| tensor.shape.last()) {
        for setting in ["expert_feed_forward_length", "feed_forward_length"] {
            if keys.count(setting)?.unwrap_or(0) == 0 {
                keys.set(setting, Value::u32(size));
            }
        }
    }
    Ok(())
}

/// The keys under the architecture's name.
struct Keys<'a> {
    metadata: &'a mut Metadata,
    prefix: String,
}

impl Keys<'_> {
    fn key(&self, setting: &str) -> String {
        self.prefix.clone() + setting
    }

    fn has(&self, setting: &str) -> bool {
        self.metadata.0.contains_key(&self.key(setting))
    }

    fn count(&self, setting: &str) -> Result<Option<usize>, String> {
        self.metadata.count(&self.key(setting))
    }

    fn remove(&mut self, setting: &str) -> Option<Value> {
        self.metadata.0.remove(&self.key(setting))
    }

    fn set(&mut self, setting: &str, value: Value) {
        self.metadata.set(&self.key(setting), value);
    }

    fn set_if_missing(&mut self, setting: &str, value: Value) {
        self.metadata.0.entry(self.key(setting)).or_insert(value);
    }

    fn remove_those_of_encoders(&mut self) {
        let prefixes = ["vision.", "mm.", "mm_", "audio."].map(|start| self.key(start));
        self.metadata.0.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
    }
}
