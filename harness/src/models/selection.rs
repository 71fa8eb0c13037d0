//! Chooses a model's files among those of a folder or a repository.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::storage;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The small files that go with a checkpoint's weights.
pub const SETTINGS: [&str; 7] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOKENIZER,
];
const LONGEST_INDEX: usize = 16 << 20;

/// How a checkpoint stores its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Safetensors,
    /// PyTorch's own, which only PyTorch can read.
    Pickle,
}

impl Format {
    fn holds_weights(self, name: &str) -> bool {
        let suits = match self {
            Self::Safetensors => name.ends_with(".safetensors"),
            Self::Pickle => name.starts_with("pytorch_model") && name.ends_with(".bin"),
        };
        suits && !name.contains('/') && !is_stray(name)
    }

    /// Those of `names` that the model needs. `find` gives the path of an index.
    pub fn weight_files(
        self,
        names: &[String],
        find: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<BTreeSet<String>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let single = if self == Self::Pickle { "pytorch_model.bin" } else { "model.safetensors" };
        let index = format!("{single}.index.json");
        if names.iter().any(|name| name == single) {
            return Ok([single.into()].into());
        }
        if !names.contains(&index) {
            return Ok(names.iter().filter(|name| self.holds_weights(name)).cloned().collect());
        }
        let path = find(&index)?;
        let index: Index = serde_json::from_str(&storage::read_text(&path, LONGEST_INDEX)?)
            .with_context(|| format!("{} is damaged; download it again", path.display()))?;
        match index.weight_map.values().find(|shard| !names.contains(shard)) {
            Some(shard) => {
                bail!("{} lists {shard:?}, which is missing; download it", path.display())
            }
            None => Ok(index.weight_map.into_values().collect()),
        }
    }
}

/// macOS's notes on a file, or a fine-tuning's adapter.
fn is_stray(name: &str) -> bool {
    name.starts_with("._") || name.starts_with("adapter_model.")
}

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// The parts of one GGUF model, in order.
    Gguf(Vec<String>),
    Checkpoint(Format),
}

/// `names` are relative paths with `/` between folders.
pub fn choose(names: &[String], quant: Option<&str>) -> Result<Choice> {
    let is_model = |name: &&String| {
        name.to_lowercase().ends_with(".gguf")
            && !is_stray(name)
            && !name.contains("mmproj")
            && !name.contains("imatrix.gguf")
    };
    let ggufs = names.iter().filter(is_model);
    let mut models: Vec<_> =
        ggufs.filter(|name| split(name).is_none_or(|(_, part, _)| part == 1)).collect();
    models.sort_by_key(|name| (name.len(), *name));
    if let Some(found) = quant.and_then(|quant| models.iter().find(|name| is_labelled(name, quant)))
    {
        return Ok(Choice::Gguf(parts(found)));
    }
    let has = |format: Format| names.iter().any(|name| format.holds_weights(name));
    match (&models[..], quant) {
        _ if has(Format::Safetensors) => Ok(Choice::Checkpoint(Format::Safetensors)),
        ([only], _) => Ok(Choice::Gguf(parts(only))),
        ([], _) | (_, Some(_)) if has(Format::Pickle) => Ok(Choice::Checkpoint(Format::Pickle)),
        ([], _) => bail!(
            "found no .safetensors, .gguf or pytorch_model.bin weights; name a model that has them"
        ),
        (_, Some(quant)) => {
            bail!("found no {quant} file among {models:?}; choose one of their types")
        }
        (_, None) => bail!(
            "found several GGUF files, {models:?}; choose one by appending its type, such as :Q4_K_M"
        ),
    }
}

/// Whether a file's name holds `quant` as a whole word: `F16` is not in `x-BF16.gguf`.
pub fn is_labelled(path: &str, quant: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path).to_ascii_uppercase();
    name.match_indices(quant).any(|(at, _)| {
        let (before, after) = (&name[..at], &name[at + quant.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_'])) && after.starts_with(['-', '.'])
    })
}

/// The stem, part number and part count of `STEM-00001-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    Some((stem, part.parse().ok()?, count.parse().ok()?))
}

fn parts(first: &str) -> Vec<String> {
    match split(first) {
        Some((stem, _, count @ 1..)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        _ => vec![first.to_owned()],
    }
}

pub fn file_names(folder: &Path) -> std::io::Result<Vec<String>> {
    let entries = folder.read_dir()?.filter_map(Result::ok).filter(|entry| entry.path().is_file());
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// The path to open for a local folder.
pub fn in_folder(folder: &Path, quant: Option<&str>) -> Result<PathBuf> {
    let choice = file_names(folder).map_err(Into::into).and_then(|names| choose(&names, quant));
    Ok(match choice.with_context(|| folder.display().to_string())? {
        Choice::Gguf(parts) => folder.join(&parts[0]),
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
    let names = file_names(folder)?;
    if !is_named && names.iter().any(|name| Format::Safetensors.holds_weights(name)) {
        return Ok(Vec::new());
    }
    let shards = Format::Pickle.weight_files(&names, |index| Ok(folder.join(index)))?;
    Ok(match is_named && !shards.iter().any(|shard| path.ends_with(shard)) {
        true => vec![path.to_owned()],
        false => shards.iter().map(|shard| folder.join(shard)).collect(),
    })
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_selects_only_its_own_file() {
        let names = [
            "m-BF16.gguf",
            "m-f16.gguf",
            "mmproj-f16.gguf",
            "m.Q4_0_4_4.gguf",
            "m.q4_0.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ]
        .map(String::from);
        let chosen =
            |indices: &[usize]| Choice::Gguf(indices.iter().map(|&i| names[i].clone()).collect());
        assert_eq!(choose(&names, Some("F16")).unwrap(), chosen(&[1]));
        assert_eq!(choose(&names, Some("Q4_0")).unwrap(), chosen(&[4]));
        assert_eq!(choose(&names, Some("Q8_0")).unwrap(), chosen(&[6, 5]));
        assert!(choose(&names, Some("Q6_K")).is_err() && choose(&names, None).is_err());
        let among = |names: [&str; 2]| choose(&names.map(String::from), None).unwrap();
        assert_eq!(among(["._a.gguf", "a.gguf"]), Choice::Gguf(vec!["a.gguf".into()]));
        let with_adapter = ["adapter_model.safetensors", "pytorch_model.bin"];
        assert_eq!(among(with_adapter), Choice::Checkpoint(Format::Pickle));
        let with_checkpoint = [&names[..], &["model.safetensors".into()]].concat();
        assert_eq!(
            choose(&with_checkpoint, Some("Q6_K")).unwrap(),
            Choice::Checkpoint(Format::Safetensors)
        );
    }
}
