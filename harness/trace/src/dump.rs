//! The arrays that an engine saved, under its own names and in its own shapes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use tokscope_base::bytes::Bytes;

use crate::format::{FORMAT, Metadata, recorded_order};
use crate::safetensors_file::read_safetensors;
use crate::table::RawTensor;
use crate::{Precision, npy, npz};

/// A folder of `.npy` files, an `.npz` file, or any safetensors file.
#[derive(Clone, Debug)]
pub struct Dump {
    /// Its path, for messages.
    pub name: String,
    /// An array that cannot be read is an error only to whoever needs it.
    pub(crate) arrays: IndexMap<String, Result<RawTensor, String>>,
    pub(crate) metadata: Metadata,
}

impl Dump {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let bytes = (!path.is_dir()).then(|| Bytes::map(path)).transpose()?;
        let (arrays, metadata) = match bytes {
            None => (npy::read_folder(path)?, Metadata::new()),
            Some(bytes) if npz::is_zip(&bytes) => {
                let arrays = npz::read(&name, &bytes).map_err(in_file)?;
                // `savez` keeps the order in which a dictionary was filled.
                let names: Vec<_> = arrays.iter().map(|(name, _)| name).collect();
                let order = ("order".to_owned(), serde_json::to_string(&names)?);
                let metadata = Metadata::from_iter((!names.is_sorted()).then_some(order));
                (arrays, metadata)
            }
            Some(bytes) => {
                let (tensors, metadata) = read_safetensors(&bytes).map_err(in_file)?;
                (tensors.into_iter().map(|it| (it.name.clone(), Ok(it))).collect(), metadata)
            }
        };
        let mut arrays = IndexMap::from_iter(arrays);
        if let Some(order) = recorded_order(&metadata) {
            arrays.sort_by_cached_key(|name, _| order.get_index_of(name).unwrap_or(usize::MAX));
        }
        Ok(Self { name, arrays, metadata })
    }

    pub fn without(&self, is_dropped: impl Fn(&str) -> bool) -> Self {
        let mut dump = self.clone();
        let inputs: Vec<_> = self.inputs().map(|(_, theirs)| theirs).collect();
        dump.arrays.retain(|name, _| inputs.contains(&name.as_str()) || !is_dropped(name));
        dump
    }

    /// In the order of execution if the file records that, and otherwise sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arrays.keys().map(String::as_str)
    }

    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Whether it is marked as being in tokscope's own format.
    pub fn is_trace(&self) -> bool {
        self.metadata.get("format").is_some_and(|it| it == FORMAT)
    }

    /// `None` also if the array cannot be read; [`problem`](Self::problem) then says why.
    pub fn array(&self, name: &str) -> Option<&RawTensor> {
        self.arrays.get(name)?.as_ref().ok()
    }

    pub fn problem(&self, name: &str) -> Option<&str> {
        self.arrays.get(name)?.as_ref().err().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.array(name)?.shape)
    }

    /// Such as `F32` or `I64`.
    pub fn dtype(&self, name: &str) -> Option<String> {
        Some(self.array(name)?.dtype.to_string())
    }

    /// The type of an array of floats.
    pub fn precision(&self, name: &str) -> Option<Precision> {
        Some(self.array(name)?.flat()?.precision())
    }

    /// A copy of an array of floats, in row-major order.
    pub fn floats(&self, name: &str) -> Option<Vec<f32>> {
        let array = self.array(name)?;
        let mut values = vec![0.0; array.float_count()?];
        array.flat()?.read(0, &mut values);
        Some(values)
    }

    /// A copy of an array of integers, in row-major order.
    pub fn integers(&self, name: &str) -> Option<Vec<i64>> {
        let values = self.array(name)?.whole_numbers().ok()?;
        Some(values.map(|value| i64::try_from(value).unwrap_or(i64::MAX)).collect())
    }
}
