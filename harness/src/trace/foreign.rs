//! Reads what another engine dumped in its own way as a trace.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use safetensors::Dtype;
use tokscope_engine::Hook;
use tokscope_engine::internal::Bytes;

use super::names::NameMap;
use super::reader::{Metadata, read_safetensors};
use super::table::RawTensor;
use super::{Trace, npy};

/// What the command knows and a dump may lack.
#[derive(Default)]
pub(crate) struct Known {
    pub tokens: Option<Vec<u32>>,
    pub head_dim: Option<usize>,
    pub family: Option<String>,
}

impl Trace {
    /// Opens a folder of `.npy` files, or any safetensors file.
    pub(crate) fn import(path: &Path, names: &NameMap, known: Known) -> Result<Self> {
        let (name, names) =
            (path.display().to_string(), &names.clone().for_family(known.family.as_deref()));
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let (found, skipped, metadata) = if path.is_dir() {
            let (found, skipped) = npy::read_folder(path, |name| names.translate(name).is_some())?;
            (found, skipped, Metadata::new())
        } else {
            let (found, metadata) = read_safetensors(&Bytes::map(path)?).map_err(in_file)?;
            (found, 0, metadata)
        };
        let total = found.len() + skipped;
        let mut tensors = renamed(found, names);
        ensure!(
            tensors.keys().any(|name| name.parse::<Hook>().is_ok()),
            "{name}: none of its {total} tensors is named after a hook; give their names with --names"
        );
        if let (false, Some(tokens)) = (tensors.contains_key("tokens"), known.tokens) {
            let data = bytemuck::cast_slice(&tokens).to_vec().into();
            tensors.insert(
                "tokens".into(),
                RawTensor {
                    name: "tokens".into(),
                    dtype: Dtype::I32,
                    shape: vec![tokens.len()],
                    data,
                },
            );
        }
        let count = tensors.get("tokens").map(|tokens| tokens.shape.iter().product::<usize>());
        let count = count.ok_or_else(|| {
            in_file(
                "found no token ids; save them as `tokens`, or give them to verify with --tokens"
                    .into(),
            )
        })?;

        let mut head_dim = names.head_dim.or(known.head_dim);
        for tensor in tensors.values_mut() {
            if let ([rows, heads, dim] | [1, rows, heads, dim], Ok(hook)) =
                (&tensor.shape[..], tensor.name.parse())
                && *rows == count
                && (tensor.shape.len() == 4 || tensor.shape[..2] != [1, count])
            {
                head_dim = head_dim.or(names.is_interleaved(hook).then_some(*dim));
                tensor.shape = vec![count, heads * dim];
            }
        }
        let mut trace =
            Self::assemble(&name, tensors.into_values().collect(), metadata).map_err(in_file)?;
        for (hook, table) in trace.hooks.iter_mut().filter(|(hook, _)| names.is_interleaved(**hook))
        {
            let size = head_dim.filter(|&size| {
                size > 0 && size.is_multiple_of(2) && table.width.is_multiple_of(size)
            });
            ensure!(
                size.is_some(),
                "{name}: {hook} is interleaved, and no head size is known that fits it; give `head_dim` in the name map"
            );
            table.interleaved_head = size;
        }
        Ok(match names.precision {
            Some(precision) => trace.with_precision(precision),
            None => trace,
        })
    }
}

fn renamed(found: Vec<RawTensor>, names: &NameMap) -> BTreeMap<String, RawTensor> {
    let mut ranked: Vec<_> = found
        .into_iter()
        .filter_map(|tensor| Some((names.translate(&tensor.name)?, tensor)))
        .collect();
    // The best rank is inserted last, and so stays.
    ranked.sort_by_key(|((rank, _), _)| std::cmp::Reverse(*rank));
    ranked
        .into_iter()
        .map(|((_, name), tensor)| (name.clone(), RawTensor { name, ..tensor }))
        .collect()
}
