//! Reads what another engine dumped in its own way as a trace.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use safetensors::Dtype;
use tokscope_engine::internal::Bytes;
use tokscope_engine::{Family, Hook, Model, Tensor};

use super::names::NameMap;
use super::reader::{Metadata, read_safetensors};
use super::table::RawTensor;
use super::unmatched::{Ignored, Unmatched};
use super::{Trace, npy};

/// What the command knows and a dump may lack.
#[derive(Default)]
pub(crate) struct Known {
    tokens: Option<Vec<u32>>,
    head_dim: Option<usize>,
    family: Option<String>,
    logit_cap: Option<f64>,
    /// The family has a soft cap on its logits, of a size that nothing states.
    has_unknown_cap: bool,
    /// The embedding, in families where transformers 4 scales its rows outside the module.
    embedding_scaled_later: Option<Tensor>,
}

impl Known {
    pub fn of_model(model: &Model, tokens: Option<Vec<u32>>) -> Self {
        let config = model.config();
        let is_scaled_later = matches!(config.family, Family::Gemma | Family::Gemma2);
        Self {
            tokens,
            head_dim: Some(config.head_dim),
            family: Some(config.family.name()),
            logit_cap: config.logit_cap.map(f64::from),
            has_unknown_cap: false,
            embedding_scaled_later: model.weight(Hook::EMBED).filter(|_| is_scaled_later).cloned(),
        }
    }

    /// From another trace of the same model.
    pub fn of_trace(trace: &Trace) -> Self {
        let settings = trace.declared_settings();
        let family = settings.get("family").and_then(|name| name.as_str());
        Self {
            family: family.map(str::to_owned),
            has_unknown_cap: family == Some("gemma2") && !settings.contains_key("logit_cap"),
            logit_cap: settings.get("logit_cap").and_then(|cap| cap.as_f64()),
            ..Self::default()
        }
    }
}

impl Trace {
    /// Opens a folder of `.npy` files, or any safetensors file.
    pub(crate) fn import(path: &Path, names: &NameMap, known: Known) -> Result<Self> {
        let name = path.display().to_string();
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let (arrays, metadata) = if path.is_dir() {
            (npy::read_folder(path)?, Metadata::new())
        } else {
            let (tensors, metadata) = read_safetensors(&Bytes::map(path)?).map_err(in_file)?;
            (tensors.into_iter().map(|it| (it.name.clone(), Ok(it))).collect(), metadata)
        };
        let found: Vec<_> = arrays.iter().map(|(name, _)| name.as_str()).collect();
        let names = &names.clone().adapted_to(known.family.as_deref(), &found)?;
        let (total, has_final_logits) = (found.len(), found.contains(&"logits"));
        let mut unmatched = Unmatched::new(names, &found);
        let mut tensors = renamed(arrays, names, &mut unmatched.arrays)?;
        ensure!(
            tensors.keys().any(|name| name.parse::<Hook>().is_ok()),
            "{name}: none of its {total} tensors is named after a hook{}; give their names with --names",
            unmatched.example()
        );
        if let (false, Some(tokens)) = (tensors.contains_key("tokens"), &known.tokens) {
            let data = bytemuck::cast_slice(tokens).to_vec().into();
            tensors.insert(
                "tokens".into(),
                RawTensor {
                    name: "tokens".into(),
                    dtype: Dtype::U32,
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
        trace.unmatched = unmatched;
        if names.is_transformers() {
            if let Some(logits) = trace.hooks.get_mut(&Hook::LOGITS).filter(|_| !has_final_logits) {
                logits.pending_cap = known.logit_cap;
            }
            if known.has_unknown_cap && !has_final_logits {
                trace.hooks.remove(&Hook::LOGITS);
            }
            if known.embedding_scaled_later.is_some_and(|it| trace.holds_bare_rows_of(&it)) {
                trace.hooks.remove(&Hook::EMBED);
            }
        }
        Ok(match names.precision {
            Some(precision) => trace.with_precision(precision),
            None => trace,
        })
    }

    /// Whether `embed` is the embedding's own rows, up to bf16, and so not yet the input of layer 0.
    fn holds_bare_rows_of(&self, embedding: &Tensor) -> bool {
        let Some(table) = self.hooks.get(&Hook::EMBED) else { return false };
        let mut bare = vec![0.0; embedding.columns()];
        let is_bare = |(token, &id): (usize, &u32)| {
            (id as usize) < embedding.rows() && {
                embedding.read_row(id as usize, &mut bare);
                let is_close = |(a, b): (f32, &f32)| (a - b).abs() <= 0.01 * b.abs() + 1e-7;
                table.row(token).into_iter().zip(&bare).all(is_close)
            }
        };
        table.width == embedding.columns() && self.tokens().iter().enumerate().all(is_bare)
    }
}

/// The arrays under our names. Those that have none are added to `ignored`, and may be damaged.
fn renamed(
    arrays: Vec<(String, Result<RawTensor>)>,
    names: &NameMap,
    ignored: &mut Vec<Ignored>,
) -> Result<BTreeMap<String, RawTensor>> {
    let mut ranked = Vec::new();
    for (name, tensor) in arrays {
        match names.translate(&name) {
            Some((rank, name)) => ranked.push((rank, RawTensor { name, ..tensor? })),
            None => {
                ignored.push(Ignored { name, floats: tensor.ok().and_then(|it| it.float_count()) })
            }
        }
    }
    // The best rank is inserted last, and so stays.
    ranked.sort_by_key(|(rank, _)| std::cmp::Reverse(*rank));
    Ok(ranked.into_iter().map(|(_, tensor)| (tensor.name.clone(), tensor)).collect())
}
