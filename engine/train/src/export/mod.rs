//! Writes what has been trained as a folder that tokscope, and PEFT or transformers, can load.

mod adapter;
mod full;

use std::path::Path;

use serde_json::Value;
use tokscope_base::atomic_file::AtomicFile;
use tokscope_base::bytes::Bytes;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};
use tokscope_engine::Model;

use crate::backprop::Backprop;
use crate::balance::Balance;
use crate::options::{Method, Options};

pub const CONFIG: &str = "config.json";
/// transformers prefers it to a template in the settings.
pub const TEMPLATE: &str = "chat_template.jinja";
const TOKENIZER: &str = "tokenizer.json";
/// The other files that tokscope or transformers reads with a checkpoint.
pub const COPIED: [&str; 14] = [
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
];

/// `given` is the model as the run got it.
pub fn write(
    given: &Model,
    backprop: &Backprop,
    options: &Options,
    balance: Balance,
    folder: &Path,
) -> Result<()> {
    let (model, parameters) = (backprop.model(), &backprop.parameters);
    if parameters.is_adapter() {
        adapter::write(model, parameters, options, folder)?;
        if let Method::Scorer(unit) = options.method {
            unit.write(folder)?;
        }
        // It may have brought a tokenizer or a template.
        return given.adapter().map_or(Ok(()), |source| copy_settings(source, folder));
    }
    let expert_biases = balance.is_stored.then_some(&backprop.expert_biases);
    full::write([given, model], parameters, expert_biases, folder)?;
    let mut template = options.template.clone();
    if folder.join(CONFIG).exists()
        && let Some(source) = given.adapter().filter(|it| it.join(TOKENIZER).exists())
    {
        // These replace the base's settings, which may have held the template.
        copy_settings(source, folder)?;
        template = template.or(Some(given.chat_template()?));
    }
    match template.filter(|it| !it.is_built_in()) {
        Some(template) => AtomicFile::write(&folder.join(TEMPLATE), template.source()),
        None => Ok(()),
    }
}

fn copy_settings(source: &Path, folder: &Path) -> Result<()> {
    for name in COPIED.iter().filter(|name| source.join(name).is_file()) {
        AtomicFile::write(&folder.join(name), &*Bytes::map(&source.join(name))?)?;
    }
    Ok(())
}

fn read_config(folder: &Path) -> Result<Value> {
    let path = folder.join(CONFIG);
    let bytes = Bytes::map(&path)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|cause| Error::file(&path, cause.to_string()))
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    let text =
        serde_json::to_string_pretty(value).map_err(|cause| cause.to_string()).in_file(path)?;
    AtomicFile::write(path, text + "\n")
}
