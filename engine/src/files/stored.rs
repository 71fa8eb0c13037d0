//! The tensors found in a checkpoint, before the model has claimed them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::hf_unsupported;
use super::names::{Naming, Place};
use crate::blocks::DType;
use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::kernels::tensor::Tensor;
use crate::model::config::Config;
use crate::model::hook::Point;
use crate::model::network::{Network, Slot, TensorSource};

pub(crate) struct StoredTensor {
    pub name: String,
    pub file: PathBuf,
    /// The type's name if we cannot read it.
    pub dtype: std::result::Result<DType, String>,
    pub shape: Vec<usize>,
    pub data: Bytes,
}

pub(crate) struct StoredTensors {
    /// What to name when a tensor is missing.
    origin: PathBuf,
    by_name: BTreeMap<String, StoredTensor>,
}

impl StoredTensors {
    pub fn new(origin: &Path) -> Self {
        Self { origin: origin.to_owned(), by_name: BTreeMap::new() }
    }

    pub fn insert(&mut self, tensor: StoredTensor) -> Result<()> {
        match self.by_name.insert(Naming::usual_spelling(&tensor.name), tensor) {
            None => Ok(()),
            Some(StoredTensor { name, file, .. }) => {
                let problem = format!("tensor {name:?} appears twice; download the model again");
                Err(Error::file(&file, problem))
            }
        }
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &StoredTensor> {
        self.by_name.values()
    }

    /// Of two tensors that are tied, a checkpoint may store either.
    pub fn rename_if_missing(&mut self, other: &str, wanted: &str) {
        if self.get(wanted).is_none()
            && let Some(tensor) = self.by_name.remove(other)
        {
            self.by_name.insert(wanted.into(), tensor);
        }
    }

    /// Removes a short vector that is a setting, not weights.
    pub fn take_vector(&mut self, name: &str) -> std::result::Result<Option<Vec<f32>>, String> {
        match self.by_name.remove(name) {
            None => Ok(None),
            // Ollama writes empty RoPE factors for a model that has none.
            Some(StoredTensor { shape, .. }) if shape == [0] => Ok(None),
            Some(StoredTensor { dtype: Ok(dtype), shape, data, .. })
                if shape.len() == 1 && (1..1 << 16).contains(&shape[0]) =>
            {
                Ok(Some(Tensor::new(name, dtype, 1, shape[0], data).to_vec()))
            }
            Some(StoredTensor { shape, .. }) => {
                Err(format!("tensor {name:?} has shape {shape:?}, expected a short vector"))
            }
        }
    }

    /// Builds the network. `declared` says whether the configuration calls for an optional
    /// tensor, or `None` if its presence decides.
    pub fn into_network(
        self,
        config: Config,
        naming: Naming,
        declared: &dyn Fn(Slot) -> Option<bool>,
    ) -> Result<Network> {
        let mut source = Source {
            tensors: self,
            naming,
            config: config.clone(),
            declared,
            claimed: BTreeSet::new(),
        };
        let network = Network::assemble(config, &mut source)?;
        match source.tensors.by_name.into_iter().find(|(key, _)| !source.claimed.contains(key)) {
            None => Ok(network),
            Some((_, StoredTensor { name, file, .. })) => Err(Error::file(
                &file,
                format!(
                    "tensor {name:?} has no place in the model as configured, and ignoring it could \
                     give wrong results; the configuration belongs to other weights, or the model \
                     uses a feature that is not implemented"
                ),
            )),
        }
    }
}

struct Source<'a> {
    tensors: StoredTensors,
    naming: Naming,
    config: Config,
    declared: &'a dyn Fn(Slot) -> Option<bool>,
    claimed: BTreeSet<String>,
}

impl Source<'_> {
    /// The first place that the file has, or else the usual one.
    fn place(&self, slot: Slot, shape: &[usize]) -> Place {
        let mut places = self.naming.places(slot, shape, &self.config);
        let found = places.iter().position(|place| self.tensors.get(&place.name).is_some());
        places.swap_remove(found.unwrap_or(0))
    }

    /// The name, the type and the bytes of a tensor, once its shape is known to be right.
    fn checked(&self, name: &str, expected: &[usize]) -> Result<(&str, DType, &Bytes)> {
        let Some(StoredTensor { name, file, dtype, shape, data }) = self.tensors.get(name) else {
            let prefixed = self.tensors.iter().find(|it| it.name.ends_with(&format!(".{name}")));
            let fix = match prefixed {
                Some(it) => format!("found {:.200?}, so save it without that prefix", it.name),
                None if name == "lm_head.weight" => {
                    "save the model with its output layer, as AutoModelForCausalLM has it".into()
                }
                None => "check that the download is complete and the configuration is this model's"
                    .into(),
            };
            let problem =
                format!("tensor {name:?} is missing, though the configuration calls for it; {fix}");
            return Err(Error::file(&self.tensors.origin, problem));
        };
        let dtype = dtype.clone().map_err(|found| {
            let kind = if found.starts_with("F8") { "FP8: " } else { "" };
            let how = format!("{kind}tensor {name:?} has type {found}");
            Error::file(file, hf_unsupported::quantized(&how))
        })?;
        let significant =
            |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        let is_whole_blocks =
            expected.last().is_some_and(|it| it.is_multiple_of(dtype.block_len()));
        if significant(shape) != significant(expected) || !is_whole_blocks {
            let problem = format!(
                "tensor {name:?} has shape {shape:?}, but the configuration calls for {expected:?}; \
                 check that both are from the same model"
            );
            return Err(Error::file(file, problem));
        }
        Ok((name, dtype, data))
    }

    /// Checkpoints store some values in another form than the pass uses.
    fn in_final_form(&self, slot: Slot, tensor: Tensor) -> Tensor {
        let point = slot.hook.point();
        match (self.naming, point, slot.is_bias) {
            (Naming::Transformers, Point::SsmScan, false) => tensor.mapped(|log| -log.exp()),
            (Naming::Transformers, ..) if point.is_norm() && self.config.family.is_gemma() => {
                tensor.mapped(|weight| 1.0 + weight)
            }
            _ => tensor.stored_in(self.naming.row_order(slot, &self.config)),
        }
    }
}

impl TensorSource for Source<'_> {
    fn has(&self, slot: Slot) -> bool {
        (self.declared)(slot)
            .unwrap_or_else(|| self.tensors.get(&self.place(slot, &[1]).name).is_some())
    }

    fn take(&mut self, slot: Slot, shape: &[usize]) -> Result<Tensor> {
        let Place { name: key, shape: whole, first } = self.place(slot, shape);
        let (name, dtype, data) = self.checked(&key, &whole)?;
        let (count, len) = (shape[0], shape.iter().product::<usize>());
        let is_part = len < whole.iter().product();
        let name = if is_part { format!("{name}[{first}:{}]", first + count) } else { name.into() };
        let tensor = match *shape {
            [_, columns] => {
                let row_bytes = dtype.bytes_for(columns);
                let data = data.slice(first * row_bytes, count * row_bytes);
                Tensor::new(&name, dtype, count, columns, data.expect("the shape was checked"))
            }
            _ => {
                let all = Tensor::new(&name, dtype, 1, whole[0], data.clone());
                if is_part {
                    Tensor::vector(&name, all.to_vec().drain(first..first + count))
                } else {
                    all
                }
            }
        };
        self.claimed.insert(key);
        Ok(self.in_final_form(slot, tensor))
    }
}
