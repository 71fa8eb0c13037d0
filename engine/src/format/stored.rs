//! The tensors found in a checkpoint, before the model has claimed them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokscope_base::bytes::Bytes;
use tokscope_base::{Error, Result};

use super::blocks::DType;
use super::packed::Piece;
use super::scaled::Scaled;
use super::tensor::Tensor;

pub(crate) struct StoredTensor {
    pub name: String,
    pub file: PathBuf,
    /// The type's name if we cannot read it.
    pub dtype: std::result::Result<DType, String>,
    pub shape: Vec<usize>,
    /// Empty if it is packed or scaled.
    pub data: Bytes,
    /// In a packed model, the matrices that it consists of, if they are stored as panels.
    pub packed: Vec<Piece>,
    /// In a quantized checkpoint, the tensors that it is decoded from.
    pub scaled: Option<Arc<Scaled>>,
}

impl StoredTensor {
    /// Its values, whose type is `dtype`, in this shape.
    pub fn matrix(&self, dtype: DType, rows: usize, columns: usize) -> Tensor {
        let Some(scaled) = &self.scaled else {
            return Tensor::new(&self.name, dtype, rows, columns, self.data.clone());
        };
        let matrix = Tensor::from_scaled(&self.name, scaled);
        if scaled.columns == columns {
            return matrix;
        }
        // A column that is wanted as a row, or the reverse.
        let values = bytemuck::cast_slice(&matrix.to_vec()).to_vec();
        Tensor::new(&self.name, DType::F32, rows, columns, Bytes::aligned(values))
    }

    fn is_zero(&self) -> bool {
        self.data.iter().all(|&byte| byte == 0)
    }
}

pub(crate) struct StoredTensors {
    /// What to name when a tensor is missing.
    pub origin: PathBuf,
    by_name: BTreeMap<String, StoredTensor>,
    /// The names of those that may stay unclaimed.
    optional: HashSet<String>,
}

impl StoredTensors {
    pub fn new(origin: &Path) -> Self {
        Self { origin: origin.to_owned(), by_name: BTreeMap::new(), optional: HashSet::new() }
    }

    pub fn insert(&mut self, tensor: StoredTensor) -> Result<()> {
        self.insert_as(tensor.name.clone(), tensor)
    }

    /// The same tensors, each found under `key` of its name.
    pub fn keyed_by(self, key: impl Fn(&str) -> String) -> Result<Self> {
        let mut keyed = Self { optional: self.optional, ..Self::new(&self.origin) };
        self.by_name
            .into_iter()
            .try_for_each(|(name, tensor)| keyed.insert_as(key(&name), tensor))?;
        Ok(keyed)
    }

    /// A tensor whose key is not among these.
    pub fn first_besides(&self, keys: &HashSet<String>) -> Option<&StoredTensor> {
        let others = self.by_name.iter().filter(|(key, _)| !keys.contains(*key));
        others.map(|(_, tensor)| tensor).find(|tensor| !self.optional.contains(&tensor.name))
    }

    pub fn remove(&mut self, name: &str) -> Option<StoredTensor> {
        self.by_name.remove(name)
    }

    pub fn remove_if_zero(&mut self, name: &str) {
        if self.get(name).is_some_and(StoredTensor::is_zero) {
            self.remove(name);
        }
    }

    /// A bias of zeros is the same as none, so the model need not have a place for it.
    pub fn make_optional_if_zero(&mut self, name: &str) {
        if self.get(name).is_some_and(StoredTensor::is_zero) {
            self.optional.insert(name.into());
        }
    }

    fn insert_as(&mut self, key: String, tensor: StoredTensor) -> Result<()> {
        match self.by_name.insert(key, tensor) {
            None => Ok(()),
            Some(StoredTensor { name, file, .. }) => {
                let problem = format!("tensor {name:?} appears twice; download the model again");
                Err(Error::file(&file, problem))
            }
        }
    }

    /// Keeps the tensors whose key is wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.by_name.retain(|key, _| is_wanted(key));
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
}
