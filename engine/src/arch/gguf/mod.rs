//! A model's configuration as GGUF metadata, in both directions.

mod keys;
mod neutral;
mod reader;
mod rope;
mod vendors;
mod writer;

use super::config::{Config, layers_where};
use super::{Family, Result};
use crate::format::gguf::settings::Settings;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::stored::StoredTensors;
use keys::CAPPED;
pub(super) use keys::{
    DENSE_LAYERS, EXPERT_SIZE, FFN_SIZE, HEADS, KV_HEADS, LAYER_NORM_EPSILON, LOG_MULTIPLIER,
    RMS_EPSILON, SHARED_COUNT, SHARED_SIZE, SLIDING_BASE, WINDOW_PATTERN, YARN_AMPLITUDE,
};
pub(super) use reader::{GgufReader, uniform};
use rope::TakeVector;
pub(crate) use rope::vectors as rope_vectors;
pub(super) use vendors::Keys;
pub(crate) use writer::refusal;
pub(super) use writer::{GgufWriter, RopeFactors};

pub(crate) fn family(metadata: &Metadata) -> Result<Family> {
    if metadata.text("general.type")? == Some("adapter") || metadata.0.contains_key("adapter.type")
    {
        return Err(
            "found a LoRA adapter, expected a model; only PEFT's format is implemented, so merge \
                    it into its base model with llama.cpp's `llama-export-lora`"
                .into(),
        );
    }
    let name = metadata.need("general.architecture", Metadata::text)?;
    if name == "clip" {
        return Err("found an image encoder (mmproj); name the language model's GGUF file".into());
    }
    Family::ALL.iter().copied().find(|family| family.name() == name).ok_or_else(|| {
        let known = Vec::from_iter(Family::ALL.iter().map(|family| family.name())).join(", ");
        format!(
            "the architecture is {name:.60?}, which is not implemented; expected one of {known}"
        )
    })
}

/// Restates other converters' keys in `metadata`, and takes RoPE's factors out of `tensors`.
pub(crate) fn read(metadata: &mut Metadata, tensors: &mut StoredTensors) -> Result<Config> {
    let family = family(metadata)?;
    vendors::restate(metadata, family, tensors)?;
    let embedding = tensors.get("token_embd.weight");
    let embedding_rows = embedding.and_then(|tensor| tensor.shape.iter().rev().nth(1).copied());
    let has_router = |layer| tensors.get(&format!("blk.{layer}.ffn_gate_inp.weight")).is_some();
    let routers = layers_where(tensors.len(), has_router);
    read_settings(metadata, embedding_rows, &routers, &mut |name| tensors.take_vector(name))
}

fn read_settings(
    metadata: &Metadata,
    embedding_rows: Option<usize>,
    routers: &[usize],
    take: TakeVector<'_>,
) -> Result<Config> {
    let family = family(metadata)?;
    let settings = Settings::of(metadata, &family.name());
    let mut reader = GgufReader { family, settings, embedding_rows, routers, take };
    let mut config = (family.architecture().read_gguf)(&mut reader)?;
    let stated_context = config.context_length;
    config.extend_context_for_yarn();
    if reader.flag(CAPPED)? == Some(true) {
        config.cap_context(stated_context);
    }
    config.check()?;
    reader.settings.finish(|setting, value| neutral::is_neutral(setting, value, &config))?;
    Ok(config)
}

/// Returns warnings of what llama.cpp does not follow.
pub(crate) fn write(config: &Config, metadata: &mut Metadata) -> Result<Vec<String>> {
    let architecture = config.family.architecture();
    metadata.set("general.architecture", Value::string(architecture.name));
    let mut writer = GgufWriter { config, metadata, warnings: Vec::new() };
    (architecture.write_gguf)(&mut writer, config);

    let vectors = rope::vectors(&config.rope);
    let mut take = |name: &str| {
        Ok(vectors.iter().find(|(known, _)| *known == name).map(|(_, it)| it.to_vec()))
    };
    let routers = config.experts.as_ref().map_or(&[][..], |experts| &experts.layers);
    let mut read_back = |metadata: &Metadata| read_settings(metadata, None, routers, &mut take);
    if config.context_is_capped && !read_back(writer.metadata)?.context_is_capped {
        writer.flag(CAPPED, true);
        writer.llama_cpp_ignores("cap on the context", true);
    }
    let lost = match read_back(writer.metadata)? {
        found if found == *config => return Ok(writer.warnings),
        found if found.kv_heads != config.kv_heads => {
            "key-value heads, since no layer has attention"
        }
        found if found.own != config.own => "settings",
        _ => "RoPE settings",
    };
    Err(format!("GGUF cannot express this model's {lost}; run the checkpoint itself"))
}
