//! Finds the safetensors files that make up a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use tokscope_base::error::{Error, InFile, Result};

use super::json;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// The files of the checkpoint in `folder`, or of the one that the file `chosen` belongs to.
/// `declared` is the file or index that `config.json` names, if it does.
pub(crate) fn find(
    folder: &Path,
    declared: Option<&str>,
    chosen: Option<&Path>,
) -> Result<Vec<PathBuf>> {
    if let Some(name) = declared.filter(|name| chosen.is_none() && !folder.join(name).exists()) {
        let problem =
            "config.json names this in `transformers_weights`, but it is missing; download it";
        return Err(Error::file(&folder.join(name), problem));
    }
    let is_chosen = |path: &PathBuf| chosen.is_none_or(|file| file.file_name() == path.file_name());
    for name in declared.into_iter().chain([SINGLE, INDEX]) {
        let path = folder.join(name);
        if !path.exists() {
            continue;
        }
        let files = if name.ends_with(".json") { shards_in(&path, folder)? } else { vec![path] };
        if files.iter().any(is_chosen) {
            return all_present(files, &format!("{name} lists this shard"));
        }
    }
    let name = match chosen {
        Some(file) => match file.file_name().and_then(|name| name.to_str()) {
            Some(name) if split_shard(name).is_some() => name.to_owned(),
            _ => return Ok(vec![file.to_owned()]),
        },
        None => only_checkpoint(folder)?,
    };
    let Some((stem, count)) = split_shard(&name) else { return Ok(vec![folder.join(name)]) };
    let shard = |number| folder.join(format!("{stem}-{number:05}-of-{count:05}.safetensors"));
    all_present((1..=count).map(shard).collect(), &format!("this is one of {count} shards"))
}

pub(crate) fn is_inside_folder(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn all_present(files: Vec<PathBuf>, reason: &str) -> Result<Vec<PathBuf>> {
    match files.iter().find(|file| !file.exists()) {
        Some(file) => Err(Error::file(file, format!("{reason}, but it is missing; download it"))),
        None => Ok(files),
    }
}

fn shards_in(index: &Path, folder: &Path) -> Result<Vec<PathBuf>> {
    let names: BTreeSet<_> =
        json::read::<Index>(index, json::LIST_BYTES)?.weight_map.into_values().collect();
    match names.iter().find(|name| !is_inside_folder(name)) {
        Some(name) => {
            Err(Error::file(index, format!("the shard {name:?} lies outside the model's folder")))
        }
        None => Ok(names.iter().map(|name| folder.join(name)).collect()),
    }
}

/// The stem and the count of shards in `STEM-00001-of-00003.safetensors`.
fn split_shard(name: &str) -> Option<(&str, u16)> {
    let (rest, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_shard = number.len() == 5 && count.len() == 5;
    let (number, count) = (number.parse::<u16>().ok()?, count.parse().ok()?);
    (is_shard && (1..=count).contains(&number)).then_some((stem, count))
}

/// The name of a file of the folder's one checkpoint, such as the variant `model.fp16.safetensors`.
fn only_checkpoint(folder: &Path) -> Result<String> {
    let entries = folder.read_dir().in_file(folder)?;
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.ends_with(".safetensors") && !name.starts_with("._"))
        .filter(|name| !name.starts_with("adapter_model."))
        .collect();
    // Mistral puts its own format beside that of transformers.
    let rank = |name: &String| (!name.starts_with("model."), name.starts_with("consolidated"));
    let best = names.iter().map(rank).min();
    names.retain(|name| Some(rank(name)) == best);
    names.sort();
    names.dedup_by(|a, b| split_shard(a).is_some() && split_shard(a) == split_shard(b));
    let problem = match &names[..] {
        [name] => return Ok(name.clone()),
        [] => format!("found no .safetensors file, expected {SINGLE} or {INDEX}; download those"),
        [first, second, ..] => format!(
            "found {} checkpoints, such as {first:?} and {second:?}, and neither {SINGLE} nor {INDEX}; \
             name the weights file that you mean",
            names.len()
        ),
    };
    Err(Error::file(folder, problem))
}
