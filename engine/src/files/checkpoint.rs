//! Finds and reads the safetensors files of a Hugging Face folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::json;
use super::sniff::describe;
use super::stored::{StoredTensor, StoredTensors};
use crate::blocks::DType;
use crate::disk_cache::SourceFile;
use crate::error::{Error, InFile, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// Reads the checkpoint in `folder`, or the one that the file `chosen` belongs to.
pub(super) fn read(
    folder: &Path,
    chosen: Option<&Path>,
) -> Result<(StoredTensors, Vec<SourceFile>)> {
    let mut tensors = StoredTensors::new(chosen.unwrap_or(folder));
    let mut files = Vec::new();
    for path in weight_files(folder, chosen)? {
        let file = SourceFile::open(&path)?;
        read_file(&file, &mut tensors)?;
        files.push(file);
    }
    Ok((tensors, files))
}

fn weight_files(folder: &Path, chosen: Option<&Path>) -> Result<Vec<PathBuf>> {
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    let is_chosen = |path: &PathBuf| chosen.is_none_or(|file| file.file_name() == path.file_name());
    if single.exists() && is_chosen(&single) {
        return Ok(vec![single]);
    }
    if index.exists() {
        let shards = shards_in(&index, folder)?;
        if shards.iter().any(is_chosen) {
            return match shards.iter().find(|shard| !shard.exists()) {
                Some(shard) => Err(Error::file(
                    shard,
                    format!("{INDEX} lists this shard, but it is missing; download it"),
                )),
                None => Ok(shards),
            };
        }
    }
    if let Some(file) = chosen {
        return Ok(vec![file.to_owned()]);
    }
    let entries = folder.read_dir().in_file(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    let is_weights = |name: &str| name.ends_with(".safetensors") && !name.starts_with("._");
    let found: Vec<_> = entries
        .filter(|path| is_weights(&path.file_name().unwrap_or_default().to_string_lossy()))
        .collect();
    if found.len() != 1 {
        let problem = format!(
            "found {} .safetensors files, expected {SINGLE} or {INDEX}; download those, or name the weights file itself",
            found.len()
        );
        return Err(Error::file(folder, problem));
    }
    Ok(found)
}

fn shards_in(index: &Path, folder: &Path) -> Result<Vec<PathBuf>> {
    let names: BTreeSet<_> =
        json::read::<Index>(index, json::LIST_BYTES)?.weight_map.into_values().collect();
    let inside = |name: &Path| {
        name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    match names.iter().find(|name| !inside(name)) {
        Some(name) => {
            Err(Error::file(index, format!("the shard {name:?} lies outside the model's folder")))
        }
        None => Ok(names.iter().map(|name| folder.join(name)).collect()),
    }
}

fn read_file(file: &SourceFile, tensors: &mut StoredTensors) -> Result<()> {
    let declared = file.bytes.first_chunk().map_or(0, |len| u64::from_le_bytes(*len));
    if (json::LIST_BYTES as u64..file.bytes.len() as u64).contains(&declared) {
        let problem = format!(
            "found a header of {declared} bytes, expected under {}; download the file again",
            json::LIST_BYTES
        );
        return Err(Error::file(&file.path, problem));
    }
    let (header_len, header) = SafeTensors::read_metadata(&file.bytes)
        .map_err(|cause| Error::file(&file.path, explain(&file.bytes, &cause)))?;
    for (name, info) in header.tensors() {
        let Some(name) = text_model_name(name) else { continue };
        let (start, end) = info.data_offsets;
        let data =
            file.bytes.slice(8 + header_len + start, end - start).expect("the header was checked");
        let dtype = match info.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => Err(other.to_string()),
        };
        tensors.insert(StoredTensor {
            name,
            file: file.path.clone(),
            dtype,
            shape: info.shape.clone(),
            data,
        })?;
    }
    Ok(())
}

/// `None` for a tensor that text never passes through.
fn text_model_name(name: String) -> Option<String> {
    let inner = name.strip_prefix("model.").unwrap_or(&name);
    let is_for_images =
        ["vision_tower.", "multi_modal_projector."].iter().any(|it| inner.starts_with(it));
    // Old checkpoints store RoPE's frequencies; transformers ignores them too.
    if is_for_images || name.ends_with("rotary_emb.inv_freq") {
        return None;
    }
    let nested = name.strip_prefix("model.language_model.").map(|rest| format!("model.{rest}"));
    Some(nested.unwrap_or_else(|| name.trim_start_matches("language_model.").into()))
}

fn explain(bytes: &[u8], cause: &SafeTensorError) -> String {
    match cause {
        _ if bytes.get(8) != Some(&b'{') => describe(bytes, "a safetensors file"),
        SafeTensorError::MetadataIncompleteBuffer
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::HeaderTooLarge => {
            format!(
                "the file has {} bytes, which is not what its header says; it is cut short or damaged, so download it again",
                bytes.len()
            )
        }
        _ => format!("the safetensors header is damaged ({cause}); download the file again"),
    }
}
