//! Reads the safetensors files of a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::sniff::describe;
use super::stored::{StoredTensor, StoredTensors};
use super::{hf_unsupported, json};
use crate::blocks::DType;
use crate::bytes::Bytes;
use crate::disk_cache::SourceFile;
use crate::error::{Error, InFile, Result};
use crate::model::family::Family;

/// Modules that the logits of a text do not pass through: those for images, TRL's value head, and
/// heads that predict further tokens.
const UNUSED_MODULES: [&str; 5] =
    ["vision_tower.", "vision_model.", "multi_modal_projector.", "v_head.", "mtp."];

/// Buffers that old checkpoints store. transformers computes them again, as we do.
const BUFFERS: [&str; 9] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "causal_mask",
    "masked_bias",
    "embed_scale",
    "normalizer",
    "_extra_state",
];

/// `origin` is what to name when a tensor is missing.
pub(super) fn read(
    origin: &Path,
    paths: &[PathBuf],
    family: Family,
) -> Result<(StoredTensors, Vec<SourceFile>)> {
    let mut tensors = StoredTensors::new(origin);
    let mut files = Vec::new();
    for path in paths {
        let file = SourceFile::open(path)?;
        read_file(&file, family, &mut tensors)?;
        files.push(file);
    }
    Ok((tensors, files))
}

fn read_file(file: &SourceFile, family: Family, tensors: &mut StoredTensors) -> Result<()> {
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
    for (name, info) in BTreeMap::from_iter(header.tensors()) {
        let Some(usual_name) = usual_name(&name, family) else { continue };
        hf_unsupported::check_tensor_name(&name).in_file(&file.path)?;
        let (start, end) = info.data_offsets;
        let mut data =
            file.bytes.slice(8 + header_len + start, end - start).expect("the header was checked");
        let dtype = match info.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F64 => {
                data = narrowed(&data);
                Ok(DType::F32)
            }
            other => Err(other.to_string()),
        };
        tensors.insert(StoredTensor {
            name: usual_name,
            file: file.path.clone(),
            dtype,
            shape: info.shape.clone(),
            data,
        })?;
    }
    Ok(())
}

/// An f32 copy of f64 values.
fn narrowed(data: &Bytes) -> Bytes {
    let values =
        data.chunks_exact(8).map(|bytes| bytemuck::pod_read_unaligned::<f64>(bytes) as f32);
    let copy = Bytes::aligned(values.flat_map(f32::to_le_bytes).collect());
    data.release();
    copy
}

/// A tensor's name in a causal language model, whether that, its body alone or a multimodal
/// wrapper was saved. `None` for a tensor that text never passes through.
fn usual_name(name: &str, family: Family) -> Option<String> {
    let body = if family == Family::Mamba { "backbone." } else { "model." };
    let mut inner = name;
    while let Some(rest) = [body, "language_model."].iter().find_map(|it| inner.strip_prefix(it)) {
        inner = rest;
    }
    let is_unused = UNUSED_MODULES.iter().any(|module| inner.starts_with(module))
        || BUFFERS.iter().any(|buffer| inner.ends_with(buffer));
    let is_in_body = ["layers.", "embed", "norm", "final_layernorm."];
    let prefix = if is_in_body.iter().any(|start| inner.starts_with(start)) { body } else { "" };
    (!is_unused).then(|| format!("{prefix}{inner}"))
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
