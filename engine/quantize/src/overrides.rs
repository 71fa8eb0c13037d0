//! The types that a user sets for some tensors.

use std::str::FromStr;

use globset::{Glob, GlobSet};
use itertools::Itertools;
use tokscope_base::{Error, Result};
use tokscope_engine::DType;
use tokscope_engine::internal::{FileTensor, fitting};

/// The one whole name that is also a part of others, such as `blk.0.attn_output.weight`.
const OUTPUT: &str = "output.weight";

/// A type for the matrices whose names in GGUF contain a glob. Parse it from `GLOB=TYPE`.
#[derive(Clone, Debug)]
pub struct TensorType {
    pattern: String,
    glob: GlobSet,
    dtype: DType,
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (pattern, name) = text
            .split_once('=')
            .filter(|it| !it.0.is_empty() && !it.1.contains('='))
            .ok_or_else(|| {
                Error::Argument(format!(
                    "found {text:.200?}, expected one GLOB=TYPE, such as attn_v=q8_0"
                ))
            })?;
        let mut types = DType::ALL.into_iter().filter(|&it| it != DType::Q8_K);
        let dtype = types.clone().find(|it| it.to_string().eq_ignore_ascii_case(name));
        let dtype = dtype.ok_or_else(|| {
            Error::Argument(format!(
                "found the type {name:.200?}; choose from: {}",
                types.join(", ")
            ))
        })?;
        let invalid = |cause: globset::Error| Error::Argument(cause.to_string());
        let anywhere = format!("*{}*", pattern.trim_matches('*'));
        let glob =
            Glob::new(if pattern == OUTPUT { OUTPUT } else { &anywhere }).map_err(invalid)?;
        Ok(Self { pattern: pattern.into(), glob: GlobSet::new([glob]).map_err(invalid)?, dtype })
    }
}

/// Gives each matrix the type of the first override that matches it. Returns the indices of those
/// tensors.
pub fn apply(
    overrides: &[TensorType],
    tensors: &mut [FileTensor],
    warnings: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let mut changed = Vec::new();
    for TensorType { pattern, glob, dtype } in overrides {
        let is_match = |it: &FileTensor| it.may_be_quantized && glob.is_match(&it.name);
        let matching: Vec<_> = tensors.iter().positions(is_match).collect();
        if matching.is_empty() && pattern == OUTPUT {
            return Err(Error::Argument(format!(
                "this model's {OUTPUT} is tied to its embedding; name token_embd instead"
            )));
        }
        if matching.is_empty() {
            let matrices = tensors.iter().filter(|it| it.may_be_quantized);
            let mut kinds = matrices.map(|it| &it.name).unique_by(|name| name.rsplit('.').nth(1));
            return Err(Error::Argument(format!(
                "{pattern:.200?} matches no matrix that can be quantized. It is a glob, as in \
                 attn_{{q,k}} or ffn_*, not a regex; this model has names such as {}",
                kinds.join(", ")
            )));
        }
        let new: Vec<_> = matching.into_iter().filter(|index| !changed.contains(index)).collect();
        if new.is_empty() {
            warnings.push(format!("{pattern:?} changes nothing: earlier globs match its matrices"));
        }
        for &index in &new {
            tensors[index].dtype = fitting(*dtype, tensors[index].columns());
        }
        if let Some(unfit) = new.iter().map(|&index| &tensors[index]).find(|it| it.dtype != *dtype)
        {
            warnings.push(format!(
                "{dtype} needs rows of a multiple of {}, so {} ({} wide) and its like are {}",
                dtype.block_len(),
                unfit.name,
                unfit.columns(),
                unfit.dtype
            ));
        }
        changed.extend(new);
    }
    Ok(changed)
}
