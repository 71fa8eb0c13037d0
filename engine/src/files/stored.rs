//! The tensors found in a checkpoint, before the model has claimed them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::names::Naming;
use crate::blocks::DType;
use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::kernels::tensor::Tensor;
use crate::model::config::Config;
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

    pub fn retain(&mut self, keep: impl Fn(&StoredTensor) -> bool) {
        self.by_name.retain(|_, tensor| keep(tensor));
    }

    /// Builds the network. `declared` says whether the configuration calls for an optional
    /// tensor, or `None` if its presence decides.
    pub fn into_network(
        self,
        config: Config,
        naming: Naming,
        declared: &dyn Fn(Slot) -> Option<bool>,
    ) -> Result<Network> {
        let mut source = Source { tensors: self, naming, head_dim: config.head_dim, declared };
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
    head_dim: usize,
    declared: &'a dyn Fn(Slot) -> Option<bool>,
}

impl TensorSource for Source<'_> {
    fn has(&self, slot: Slot) -> bool {
        (self.declared)(slot).unwrap_or_else(|| self.tensors.get(&self.naming.name(slot)).is_some())
    }

    fn take(&mut self, slot: Slot, expected: &[usize]) -> Result<Tensor> {
        let name = self.naming.name(slot);
        let Some(StoredTensor { file, dtype, shape, data, .. }) =
            self.tensors.by_name.remove(&name)
        else {
            let problem = format!(
                "tensor {name:?} is missing, though the configuration calls for it; check that the \
                 download is complete and the configuration is this model's"
            );
            return Err(Error::file(&self.tensors.origin, problem));
        };
        let dtype = dtype.map_err(|found| {
            let expected =
                "expected F32, F16 or BF16; use the unquantized checkpoint or a GGUF file";
            Error::file(&file, format!("tensor {name:?} has type {found}, {expected}"))
        })?;
        let significant =
            |shape: &[usize]| shape.iter().copied().skip_while(|&n| n == 1).collect::<Vec<_>>();
        if significant(&shape) != significant(expected) {
            let problem = format!(
                "tensor {name:?} has shape {shape:?}, but the configuration calls for {expected:?}; \
                 check that both are from the same model"
            );
            return Err(Error::file(&file, problem));
        }
        let (&columns, rows) = expected.split_last().expect("shapes are not empty");
        let tensor = Tensor::new(&name, dtype, rows.iter().product(), columns, data);
        Ok(tensor.stored_in(self.naming.row_order(slot, self.head_dim)))
    }
}
