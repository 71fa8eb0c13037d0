//! The sampling settings that a model's publisher recommends.

use tokscope_base::Result;
use tokscope_base::error::InFile;

use super::{Model, Origin};
use crate::format::gguf::value::{Metadata, Value};
use crate::format::json::Fields;

/// Each setting's key in `generation_config.json`, and in GGUF.
const KEYS: [[&str; 2]; 5] = [
    ["temperature", "general.sampling.temp"],
    ["top_k", "general.sampling.top_k"],
    ["top_p", "general.sampling.top_p"],
    ["min_p", "general.sampling.min_p"],
    ["repetition_penalty", "general.sampling.penalty_repeat"],
];

impl Model {
    /// The temperature, top-k, top-p, min-p and repetition penalty, where the model gives them.
    pub(crate) fn recommended_sampling(&self) -> Result<[Option<f64>; 5]> {
        let mut values = [None; 5];
        match &self.0.origin {
            Origin::Gguf(metadata) => {
                for (value, [_, key]) in values.iter_mut().zip(KEYS) {
                    *value = metadata.number(key).in_file(&self.0.files[0].path)?;
                }
            }
            Origin::Folder(folder) => {
                let path = folder.join("generation_config.json");
                let config = Fields::read_optional(&path)?;
                for (value, [key, _]) in values.iter_mut().zip(KEYS) {
                    *value = config.number(key).in_file(&path)?;
                }
                if config.flag("do_sample").in_file(&path)? == Some(false) {
                    values[0] = Some(0.0);
                }
            }
        }
        Ok(values)
    }

    /// Settings that cannot be read are left out, as they matter only to whoever asks for them.
    pub(super) fn write_recommended_sampling(&self, metadata: &mut Metadata) {
        for (value, [name, key]) in
            self.recommended_sampling().unwrap_or_default().into_iter().zip(KEYS)
        {
            match value {
                Some(count) if name == "top_k" => metadata.set(key, Value::u32(count as usize)),
                Some(number) => metadata.set(key, Value::f32(number as f32)),
                None => {}
            }
        }
    }
}
