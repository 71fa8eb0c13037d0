//! The options that name models and tokenizers.

use std::path::Path;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use tokscope_engine::Tokenizer;

use super::with_flag;
use crate::console;
use crate::models::{self, Located, ModelSpec};

/// The id of a model that is named without -m.
pub const BARE_MODEL: &str = "bare_model";
/// The group of the two ways to name a model, of which a command takes one.
pub const ANY_MODEL: &str = "any_model";

#[derive(Args)]
#[command(group = ArgGroup::new(ANY_MODEL).args([BARE_MODEL, "model"]))]
pub struct ModelChoice {
    /// A .gguf, .safetensors or packed file, a Hugging Face folder, or a hub id (owner/name); append
    /// :QUANT to quantize it [default: the built-in model]
    #[arg(value_name = "MODEL")]
    bare_model: Option<String>,
    /// The model, as an option
    #[arg(short, long)]
    model: Option<String>,
    /// A branch, tag or commit of a hub id; the same as owner/name@REVISION
    #[arg(long, requires = ANY_MODEL)]
    revision: Option<String>,
    /// Apply a PEFT LoRA adapter, from a folder or a hub id; the same as MODEL+DIR
    #[arg(long, value_name = "DIR")]
    lora: Option<String>,
}

impl ModelChoice {
    pub fn spec(&self) -> Result<ModelSpec> {
        let name = self.bare_model.as_deref().or(self.model.as_deref());
        if let (None, Some(adapter)) = (name, &self.lora) {
            let word = console::shell_word(adapter);
            console::note(format_args!(
                "--lora is applied to the built-in model; for the base that it names, give {word} as the model"
            ));
        }
        let spec = name.unwrap_or(models::BUILTIN_NAME).parse::<ModelSpec>()?;
        let spec = match &self.revision {
            Some(revision) => spec.at_revision(revision).context("--revision")?,
            None => spec,
        };
        match &self.lora {
            Some(adapter) => spec.with_adapter(adapter).context("--lora"),
            None => Ok(spec),
        }
    }

    pub fn is_given(&self) -> bool {
        self.bare_model.is_some() || self.model.is_some() || self.lora.is_some()
    }

    /// Whether the word in the model's place is unlike a path, as in `run "Tell a story."`.
    pub fn may_be_prompt(&self) -> bool {
        self.bare_model.as_ref().is_some_and(|it| it.contains(' ') || !it.contains(['/', '.']))
    }

    pub fn locate(&self) -> Result<Located> {
        models::locate(&self.spec()?)
    }
}

#[derive(Args)]
pub struct ModelList {
    /// Models: files, folders or hub ids [default: the built-in model]
    #[arg(value_name = "MODEL", conflicts_with = "models")]
    bare_models: Vec<String>,
    /// The models, as an option
    #[arg(short, long = "model", value_name = "A,B")]
    models: Vec<String>,
}

impl ModelList {
    /// From lists with commas. A path may have a comma of its own.
    pub fn names(&self) -> Vec<String> {
        let is_path = |list: &str| {
            Path::new(list).exists()
                || list
                    .rsplit_once(':')
                    .is_some_and(|(path, quant)| !quant.contains(',') && Path::new(path).exists())
        };
        let names = self.bare_models.iter().chain(&self.models).flat_map(|list| {
            if is_path(list) { vec![list.as_str()] } else { list.split(',').collect() }
        });
        names.map(str::to_owned).collect()
    }
}

#[derive(Args)]
pub struct TokenizerChoice {
    /// A tokenizer.json, its folder, a GGUF file, or a hub id; -tok also works [default: the model's own]
    #[arg(long, value_name = "ID_OR_FILE")]
    pub tokenizer: Option<String>,
}

impl TokenizerChoice {
    /// The tokenizer that the flag names, or else the model's own.
    pub fn of(&self, model: &Located) -> Result<Tokenizer> {
        self.or_else(|| model.tokenizer())
    }

    pub fn or_else(&self, own: impl FnOnce() -> Result<Tokenizer>) -> Result<Tokenizer> {
        match &self.tokenizer {
            Some(chosen) => models::HUB.tokenizer(chosen),
            None => own().map_err(|error| with_flag(error, "--tokenizer")),
        }
    }
}
