//! Chooses a model's files among those of a folder or a repository.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const INDEX: &str = "model.safetensors.index.json";
/// The small files that go with safetensors weights.
pub const SETTINGS: [&str; 5] =
    [CONFIG, "generation_config.json", "tokenizer_config.json", "chat_template.jinja", TOKENIZER];

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// The parts of one GGUF model, in order.
    Gguf(Vec<String>),
    Checkpoint,
}

/// `names` are relative paths with `/` between folders.
pub fn choose(names: &[String], quant: Option<&str>) -> Result<Choice> {
    let is_model = |name: &&String| {
        name.to_lowercase().ends_with(".gguf")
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
    let has_weights =
        names.iter().any(|name| name.ends_with(".safetensors") && !name.contains('/'));
    match (&models[..], quant) {
        _ if has_weights => Ok(Choice::Checkpoint),
        ([only], _) => Ok(Choice::Gguf(parts(only))),
        ([], _) => bail!("found no .safetensors or .gguf weights; name a model that has them"),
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
        Choice::Checkpoint => folder.to_owned(),
    })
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
        let with_checkpoint = [&names[..], &["model.safetensors".into()]].concat();
        assert_eq!(choose(&with_checkpoint, Some("Q6_K")).unwrap(), Choice::Checkpoint);
    }
}
