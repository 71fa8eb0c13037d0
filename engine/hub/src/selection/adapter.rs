//! Recognises the adapter that PEFT saves after a fine-tuning, which the engine cannot apply.

use anyhow::{Result, bail};
use serde_json::Value;
use tokscope_base::text::printable;

use super::checkpoint::Format;
use super::names::{ADAPTER_CONFIG, Find, is_adapter_weights};
use crate::events::Events;
use crate::files::read_text;

const LONGEST_CONFIG: usize = 1 << 20;

/// Fails if `names` hold an adapter, alone or beside a checkpoint that it would change.
pub fn refuse(names: &[String], find: Find<'_>) -> Result<()> {
    let has_config = names.iter().any(|it| it == ADAPTER_CONFIG);
    let is_alone = Format::of(names).is_none();
    if !(has_config || is_alone && names.iter().any(|name| is_adapter_weights(name))) {
        return Ok(());
    }
    let text = has_config.then(|| read_text(&find(ADAPTER_CONFIG)?, LONGEST_CONFIG));
    let config = text.and_then(|text| serde_json::from_str::<Value>(&text.ok()?).ok());
    let field = |key: &str| {
        let text = config.as_ref()?[key].as_str().filter(|text| !text.is_empty())?;
        Some(format!("{:.200}", printable(text)))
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
pub fn warn_beside_gguf(place: impl std::fmt::Display, events: &Events) {
    events.warn(format_args!(
        "{place}: the adapter ({ADAPTER_CONFIG}) is not applied; the GGUF file has it only if it was merged in"
    ));
}
