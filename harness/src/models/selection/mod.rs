//! Chooses a model's files among those of a folder or a repository.

pub mod adapter;
mod checkpoint;
mod gguf_names;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use checkpoint::{Format, named_in_config};
use gguf_names::{Role, is_last_label, parts, role, split};
pub use gguf_names::{is_labelled, unsupported_label};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The small files that go with a checkpoint's weights.
pub const SETTINGS: [&str; 8] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOKENIZER,
    "added_tokens.json",
];

/// Each may hold the vocabulary, in the order in which the engine prefers them.
pub const VOCABULARIES: [&str; 3] = [TOKENIZER, "tokenizer.model", "vocab.json"];
/// The largest is a `tokenizer.json`. The engine refuses a longer one, or sooner.
pub const LONGEST_SETTINGS: usize = 128 << 20;

/// The small files that the engine reads, of those that a folder or a repository `has`.
pub fn settings_among(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let mut names = SETTINGS.to_vec();
    names.push("additional_chat_templates/default.jinja");
    if !has(TOKENIZER) {
        names.extend(VOCABULARIES.into_iter().chain(["merges.txt"]));
    }
    names.retain(|name| has(name));
    names
}

pub fn settings_in(folder: &Path) -> Vec<&'static str> {
    settings_among(|name| folder.join(name).is_file())
}

/// Gives the path of a small file by its name, and fetches it if need be.
pub type Find<'a> = &'a dyn Fn(&str) -> Result<PathBuf>;

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// The parts of one GGUF model, in order.
    Gguf(Vec<String>),
    Checkpoint(Format),
}

/// `names` are relative paths with `/` between folders.
pub fn choose(names: &[String], quant: Option<&str>, find: Find<'_>) -> Result<Choice> {
    let models = gguf_models(names);
    let labelled = quant.and_then(|quant| {
        let found = models.iter().filter(|name| is_labelled(name, quant));
        found.min_by_key(|name| !is_last_label(name, quant))
    });
    if let Some(found) = labelled {
        return Ok(Choice::Gguf(parts(found)));
    }
    // Beside GGUF files, a lone safetensors file under another name is a side file.
    let is_usual = |name: &String| name == CONFIG || name.starts_with("model.safetensors");
    let is_checkpoint = models.is_empty() || names.iter().any(is_usual);
    let format = match (Format::of(names), &models[..], quant) {
        (Some(Format::Safetensors), ..) if is_checkpoint => Some(Format::Safetensors),
        (_, [], _) if checkpoint::named_in_config(names, find)?.is_some() => {
            Some(Format::Safetensors)
        }
        (format, [], _) => format,
        (_, [only], _) => return Ok(Choice::Gguf(parts(only))),
        (Some(Format::Pickle), _, Some(_)) => Some(Format::Pickle),
        (_, _, Some(quant)) => {
            bail!("found no {quant} file among {models:?}; choose one of their types")
        }
        (_, _, None) => bail!(
            "found several GGUF files, {models:?}; choose one by appending its type, such as :Q4_K_M"
        ),
    };
    adapter::refuse(names, find)?;
    format.map(Choice::Checkpoint).with_context(|| match &with_role(names, Role::Side)[..] {
        [] => {
            "found no .safetensors, .gguf or pytorch_model.bin weights; name a model that has them"
                .into()
        }
        side => format!("found only side files, {side:?}; name the model that they belong to"),
    })
}

/// The first part of each, shortest name first.
fn gguf_models(names: &[String]) -> Vec<&String> {
    let mut models = with_role(names, Role::Model);
    if models.is_empty() && Format::of(names).is_none() {
        models = with_role(names, Role::Doubtful);
    }
    models.retain(|name| split(name).is_none_or(|(_, part, _)| part == 1));
    models.sort_by_key(|name| (name.len(), *name));
    models
}

fn with_role(names: &[String], wanted: Role) -> Vec<&String> {
    names.iter().filter(|name| role(name) == Some(wanted)).collect()
}

pub fn file_names(folder: &Path) -> std::io::Result<Vec<String>> {
    let entries = folder.read_dir()?.filter_map(Result::ok).filter(|entry| entry.path().is_file());
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// The path to open for a local folder.
pub fn in_folder(folder: &Path, quant: Option<&str>) -> Result<PathBuf> {
    let choice = file_names(folder)
        .map_err(Into::into)
        .and_then(|names| choose(&names, quant, &|name| Ok(folder.join(name))));
    Ok(match choice.with_context(|| folder.display().to_string())? {
        Choice::Gguf(parts) => {
            if folder.join(adapter::CONFIG).exists() {
                adapter::warn_beside_gguf(folder.display());
            }
            folder.join(&parts[0])
        }
        Choice::Checkpoint(_) => folder.to_owned(),
    })
}

/// The PyTorch files of the model at `path`; none if it has another format.
pub fn pickles(path: &Path) -> Result<Vec<PathBuf>> {
    let is_named = path.is_file() && path.extension().is_some_and(|it| it == "bin");
    let folder = if is_named { folder_of(path) } else { path };
    // Some GGUF files are called .bin.
    if !folder.is_dir()
        || (is_named && tokscope_engine::internal::Bytes::map(path)?.starts_with(b"GGUF"))
    {
        return Ok(Vec::new());
    }
    let (names, find) = (file_names(folder)?, |name: &str| Ok(folder.join(name)));
    let files = match path.file_name().and_then(|name| name.to_str()).filter(|_| is_named) {
        Some(name) => {
            // The engine would not see it beside the converted copy.
            adapter::refuse(&names, &find).with_context(|| folder.display().to_string())?;
            Format::Pickle.files_with(name, folder, &names)?
        }
        None if is_named => return Ok(vec![path.to_owned()]),
        None if Format::of(&names) != Some(Format::Pickle) => Vec::new(),
        None if checkpoint::named_in_config(&names, &find)?.is_some() => Vec::new(),
        None => Format::Pickle.weight_files(&names, &find)?.into_iter().collect(),
    };
    Ok(files.iter().map(|name| folder.join(name)).collect())
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
