//! The names under which transformers saves a checkpoint's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::names::{CONFIG, Find, is_adapter_weights};
use crate::files::read_text;

const LONGEST_JSON: usize = 16 << 20;

/// How a checkpoint stores its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Safetensors,
    /// PyTorch's own, which only PyTorch can read.
    Pickle,
}

impl Format {
    /// The format of the weights among `names`, if there are any.
    pub fn of(names: &[String]) -> Option<Self> {
        let has = |format: Self, start: &str| {
            names.iter().any(|name| format.holds_weights(name) && name.starts_with(start))
        };
        match () {
            _ if has(Self::Safetensors, "model") => Some(Self::Safetensors),
            _ if has(Self::Pickle, "") => Some(Self::Pickle),
            _ => has(Self::Safetensors, "").then_some(Self::Safetensors),
        }
    }

    fn holds_weights(self, name: &str) -> bool {
        let suits = match self {
            Self::Safetensors => name.ends_with(".safetensors"),
            Self::Pickle => name.starts_with("pytorch_model") && name.ends_with(".bin"),
        };
        suits && !name.contains('/') && !name.starts_with("._") && !is_adapter_weights(name)
    }

    fn usual_file(self) -> &'static str {
        if self == Self::Pickle { "pytorch_model.bin" } else { "model.safetensors" }
    }

    /// Each file or index that stands for a whole checkpoint, among the likeliest kind there is.
    fn candidates(self, names: &[String]) -> Vec<&String> {
        let single = self.usual_file();
        let (stem, ending) = single.split_once('.').expect("it has an ending");
        let rank = |name: &str| {
            let is_index = name.contains(&format!(".{ending}.index.")) && name.ends_with(".json");
            match name {
                _ if name == single => Some(0),
                _ if name == format!("{single}.index.json") => Some(1),
                _ if name.contains('/') || !(is_index || self.holds_weights(name)) => None,
                // A variant, such as model.fp16.safetensors or model.safetensors.index.fp16.json.
                _ if name.starts_with(&format!("{stem}.")) && !is_shard(name) => Some(2),
                // Mistral's own layout, which lies beside that of transformers.
                _ if name.starts_with("consolidated") => (!is_index).then_some(4),
                _ => (!is_index).then_some(3),
            }
        };
        let best = names.iter().filter_map(|name| rank(name)).min();
        names.iter().filter(|name| best.is_some() && rank(name) == best).collect()
    }

    /// The files among `names` that the model needs.
    pub fn weight_files(self, names: &[String], find: Find<'_>) -> Result<BTreeSet<String>> {
        let named = if self == Self::Safetensors { named_in_config(names, find)? } else { None };
        let candidates = named.as_ref().map_or_else(|| self.candidates(names), |name| vec![name]);
        match candidates[..] {
            [index] if index.ends_with(".json") => {
                let path = find(index)?;
                let shards = shards_in(&path)?;
                if let Some(shard) = shards.iter().find(|shard| !names.contains(shard)) {
                    bail!("{} lists {shard:?}, which is missing; download it", path.display());
                }
                Ok(shards)
            }
            _ => {
                ensure!(
                    candidates.len() < 2 || candidates.iter().all(|name| is_shard(name)),
                    "found several checkpoints, {candidates:?}, and no {}; have one in a folder \
                     with its {CONFIG}, and name the weights file itself",
                    self.usual_file()
                );
                Ok(candidates.into_iter().cloned().collect())
            }
        }
    }

    /// The files of the checkpoint that `chosen`, in `folder`, is or is a shard of.
    pub fn files_with(self, chosen: &str, folder: &Path, names: &[String]) -> Result<Vec<String>> {
        let start = format!("{}.index.", self.usual_file());
        for index in names.iter().filter(|name| name.starts_with(&start) && name.ends_with(".json"))
        {
            let shards = shards_in(&folder.join(index))?;
            if shards.contains(chosen) {
                return Ok(shards.into_iter().collect());
            }
        }
        let stem = |name: &str| Some(name.split_once("-of-")?.0.rsplit_once('-')?.0.to_owned());
        let is_sibling = |name: &&String| {
            *name == chosen
                || (self.holds_weights(name) && is_shard(name) && stem(name) == stem(chosen))
        };
        Ok(names.iter().filter(is_sibling).cloned().collect::<BTreeSet<_>>().into_iter().collect())
    }
}

fn is_shard(name: &str) -> bool {
    name.split_once("-of-")
        .is_some_and(|(before, _)| before.ends_with(|c: char| c.is_ascii_digit()))
}

/// The file or index that the configuration gives as `transformers_weights`.
pub fn named_in_config(names: &[String], find: Find<'_>) -> Result<Option<String>> {
    if !names.iter().any(|name| name == CONFIG) {
        return Ok(None);
    }
    // The engine says what is wrong with a damaged one.
    let text = read_text(&find(CONFIG)?, LONGEST_JSON).unwrap_or_default();
    let config: Value = serde_json::from_str(&text).unwrap_or_default();
    Ok(config["transformers_weights"].as_str().map(str::to_owned))
}

fn shards_in(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let parsed: Index = serde_json::from_str(&read_text(index, LONGEST_JSON)?)
        .with_context(|| format!("{} is damaged; download it again", index.display()))?;
    Ok(parsed.weight_map.into_values().collect())
}
