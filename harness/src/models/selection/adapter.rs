//! Recognises the adapter that PEFT saves after a fine-tuning, which the engine cannot apply.

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Find, Format};
use crate::{console, storage};

pub const CONFIG: &str = "adapter_config.json";
const LONGEST_CONFIG: usize = 1 << 20;

pub fn is_weights(name: &str) -> bool {
    name.starts_with("adapter_model.")
}

/// Fails if `names` hold an adapter, alone or beside a checkpoint that it would change.
pub fn refuse(names: &[String], find: Find<'_>) -> Result<()> {
    let (has_config, is_alone) = (names.iter().any(|it| it == CONFIG), Format::of(names).is_none());
    if !(has_config || is_alone && names.iter().any(|name| is_weights(name))) {
        return Ok(());
    }
    let text = has_config.then(|| storage::read_text(&find(CONFIG)?, LONGEST_CONFIG));
    let config = text.and_then(|text| serde_json::from_str::<Value>(&text.ok()?).ok());
    let field = |key: &str| {
        let text = config.as_ref()?[key].as_str().filter(|text| !text.is_empty())?;
        Some(format!("{:.200}", console::printable(text)))
    };
    let kind = field("peft_type").filter(|kind| kind != "LORA").unwrap_or("LoRA".into());
    let base =
        field("base_model_name_or_path").unwrap_or("a base model that it does not name".into());
    let (found, without) = match is_alone {
        true => ("and no model", ""),
        false => (
            "beside the weights, which would run without it",
            ". A folder of your own runs without it once the adapter_* files are moved away",
        ),
    };
    bail!(
        "found a {kind} adapter for {base}, {found}. Adapters are not implemented: merge it into its \
         base with PEFT's merge_and_unload() and name the saved folder, or name the base model alone\
         {without}"
    )
}

/// A GGUF file may have had the adapter merged into it, or not.
pub fn warn_beside_gguf(place: impl std::fmt::Display) {
    console::warn(format_args!(
        "{place}: the adapter ({CONFIG}) is not applied; the GGUF file has it only if it was merged in"
    ));
}
