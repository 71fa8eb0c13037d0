//! The tensors found in a checkpoint, before the model has claimed them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::names::Naming;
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
        match self.by_name.insert(tensor.name.clone(), tensor) {
            None => Ok(()),
            Some(StoredTensor { name, file, .. }) => {
                let problem = format!("tensor {name:?} appears twice; download the model again");
                Err(Error::file(&file, problem))
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.by_name.get(name)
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
        let mut source = Source { tensors: self, naming, config: config.clone(), declared };
        let network = Network::assemble(config, &mut source)?;
        match source.tensors.by_name.into_values().next() {
            None => Ok(network),
            Some(StoredTensor { name, file, .. }) => Err(Error::file(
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
}

impl Source<'_> {
    /// The stacked tensor that holds a slot in this file, and its parts.
    fn stack(&self, slot: Slot) -> Option<(String, &'static [Point])> {
        let (name, parts) = self.naming.fused(slot)?;
        // In GGUF, stacked gate and up have the name that up has elsewhere.
        let is_stacked = self.config.family.fuses_projections()
            || (parts[0] == Point::Q && self.tensors.get(&name).is_some());
        let is_apart = parts[0] == Point::Q
            && self.tensors.get(&self.naming.name(slot, self.config.family)).is_some();
        (is_stacked && !is_apart).then_some((name, parts))
    }

    /// The type and the bytes of a tensor, once its shape is known to be right.
    fn checked(&self, name: &str, expected: &[usize]) -> Result<(DType, Bytes)> {
        let Some(StoredTensor { file, dtype, shape, data, .. }) = self.tensors.get(name) else {
            let problem = format!(
                "tensor {name:?} is missing, though the configuration calls for it; check that the \
                 download is complete and the configuration is this model's"
            );
            return Err(Error::file(&self.tensors.origin, problem));
        };
        let dtype = dtype.clone().map_err(|found| {
            let expected =
                "expected F32, F16 or BF16; use the unquantized checkpoint or a GGUF file";
            Error::file(file, format!("tensor {name:?} has type {found}, {expected}"))
        })?;
        let significant =
            |shape: &[usize]| shape.iter().copied().skip_while(|&n| n == 1).collect::<Vec<_>>();
        if significant(shape) != significant(expected) {
            let problem = format!(
                "tensor {name:?} has shape {shape:?}, but the configuration calls for {expected:?}; \
                 check that both are from the same model"
            );
            return Err(Error::file(file, problem));
        }
        Ok((dtype, data.clone()))
    }

    fn take_part(
        &mut self,
        slot: Slot,
        shape: &[usize],
        name: &str,
        parts: &[Point],
    ) -> Result<Tensor> {
        let point = slot.hook.point();
        let rows_in =
            |parts: &[Point]| parts.iter().map(|&part| self.config.width(part)).sum::<usize>();
        let (first, all) =
            (rows_in(&parts[..parts.partition_point(|&part| part < point)]), rows_in(parts));
        let (dtype, data) = self.checked(name, &[&[all], &shape[1..]].concat())?;
        if parts.last() == Some(&point) {
            self.tensors.by_name.remove(name);
        }
        let (rows, name) = (shape[0], format!("{name}[{first}:{}]", first + shape[0]));
        Ok(match *shape {
            [_, columns] => {
                let row_bytes = dtype.bytes_for(columns);
                let data =
                    data.slice(first * row_bytes, rows * row_bytes).expect("the shape was checked");
                Tensor::new(&name, dtype, rows, columns, data)
            }
            _ => Tensor::vector(
                &name,
                Tensor::new(&name, dtype, 1, all, data).to_vec().drain(first..first + rows),
            ),
        })
    }
}

impl TensorSource for Source<'_> {
    fn has(&self, slot: Slot) -> bool {
        let name = || {
            self.stack(slot).map_or_else(|| self.naming.name(slot, self.config.family), |it| it.0)
        };
        (self.declared)(slot).unwrap_or_else(|| self.tensors.get(&name()).is_some())
    }

    fn take(&mut self, slot: Slot, shape: &[usize]) -> Result<Tensor> {
        let order = self.naming.row_order(slot, &self.config);
        if let Some((name, parts)) = self.stack(slot) {
            return Ok(self.take_part(slot, shape, &name, parts)?.stored_in(order));
        }
        let name = self.naming.name(slot, self.config.family);
        let (dtype, data) = self.checked(&name, shape)?;
        self.tensors.by_name.remove(&name);
        let (&columns, rows) = shape.split_last().expect("shapes are not empty");
        let tensor = Tensor::new(&name, dtype, rows.iter().product(), columns, data);
        let is_norm = rows.is_empty() && !slot.is_bias;
        if is_norm && self.naming == Naming::Transformers && self.config.family.is_gemma() {
            return Ok(Tensor::vector(
                &name,
                tensor.to_vec().into_iter().map(|weight| 1.0 + weight),
            ));
        }
        Ok(tensor.stored_in(order))
    }
}
