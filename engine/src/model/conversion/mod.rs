//! Lays out a model's GGUF file: its metadata, and each tensor's name, type and parts.

mod output;

use std::path::{Path, PathBuf};

use tokscope_base::{Error, Result};

use super::Model;
use super::recipe::{Quant, may_be_quantized};
use crate::arch;
use crate::arch::tensors::{Format, Place, Slot, dims_of};
use crate::format::blocks::DType;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::gguf::writer::{self, TensorEntry};
use crate::format::tensor::{RowOrder, Tensor};
use crate::graph::NodeId;
pub use output::GgufOutput;
pub(super) use output::in_stored_order;

impl Model {
    /// Writes the model and its tokenizer to `path`, atomically, and returns warnings for the user.
    ///
    /// Any adapter is merged into the weights. `progress` is called with the bytes of weights
    /// written so far, and their total.
    pub fn write_gguf(
        &self,
        quant: Quant,
        path: &Path,
        progress: impl FnMut(usize, usize),
    ) -> Result<Vec<String>> {
        let folder = path.parent().filter(|it| it.is_dir()).unwrap_or(".".as_ref());
        Conversion::new(&self.merged(folder)?, quant)?.create(path)?.finish(progress)
    }
}

/// A GGUF file that is still to be written. Its tensors' types may be changed.
pub struct Conversion {
    source: PathBuf,
    metadata: Metadata,
    /// In the file's order.
    pub tensors: Vec<FileTensor>,
    warnings: Vec<String>,
}

/// One of a file's tensors. It may stack several experts' or several nodes' weights.
#[allow(missing_docs)]
pub struct FileTensor {
    pub name: String,
    pub dtype: DType,
    /// False for what always stays F32.
    pub may_be_quantized: bool,
    pub parts: Vec<Part>,
    shape: Vec<usize>,
}

/// Some rows of a [`FileTensor`].
pub struct Part {
    /// The original's.
    pub tensor: Tensor,
    /// The node and the expert, if these are a node's weights.
    pub owner: Option<(NodeId, usize)>,
    first: usize,
    order: RowOrder,
    is_written: bool,
}

impl Part {
    fn new(tensor: &Tensor, owner: Option<(NodeId, usize)>, order: RowOrder) -> Self {
        Self { tensor: tensor.clone(), owner, first: 0, order, is_written: false }
    }

    fn bytes_as(&self, dtype: DType) -> usize {
        dtype.bytes_for(self.tensor.rows() * self.tensor.columns())
    }
}

impl FileTensor {
    /// Those of a model's file, for their names and shapes. All are F32.
    pub fn all_of(model: &Model) -> Vec<Self> {
        tensors_of(model, Quant::F32, false)
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.parts[0].tensor.columns()
    }

    /// What it would take in the file, with its padding.
    pub fn bytes_as(&self, dtype: DType) -> usize {
        let bytes = dtype.bytes_for(self.shape.iter().product());
        bytes + writer::padding(bytes).len()
    }
}

impl Conversion {
    /// With the types of a recipe.
    pub fn new(model: &Model, quant: Quant) -> Result<Self> {
        Self::of_recipe(model, quant, false)
    }

    /// With those that llama-quantize gives the recipe when it has an importance matrix.
    pub fn for_imatrix(model: &Model, quant: Quant) -> Result<Self> {
        Self::of_recipe(model, quant, true)
    }

    fn of_recipe(model: &Model, quant: Quant, has_imatrix: bool) -> Result<Self> {
        if let Some(adapter) = model.adapter() {
            return Err(Error::file(
                adapter,
                "a GGUF file cannot hold it; call `Model::merged` first",
            ));
        }
        let mut warnings = Vec::new();
        let metadata = model.gguf_metadata(&mut warnings)?;
        let source = model.files().next().expect("a model has a file").to_owned();
        let mut conversion =
            Self { source, metadata, tensors: tensors_of(model, quant, has_imatrix), warnings };
        conversion.label(quant);
        Ok(conversion)
    }

    /// Sets the recipe that the file declares, and no tensor's type.
    pub fn label(&mut self, quant: Quant) {
        self.metadata.set("general.file_type", Value::u32(quant.file_type()));
    }

    /// The size that the file will have.
    pub fn size_bytes(&self) -> usize {
        self.header().len() + self.tensors.iter().map(|it| it.bytes_as(it.dtype)).sum::<usize>()
    }

    fn header(&self) -> Vec<u8> {
        let entry = |it: &FileTensor| TensorEntry {
            name: it.name.clone(),
            dtype: it.dtype,
            shape: it.shape.clone(),
        };
        writer::header(&self.metadata, &Vec::from_iter(self.tensors.iter().map(entry)))
    }
}

fn tensors_of(model: &Model, quant: Quant, has_imatrix: bool) -> Vec<FileTensor> {
    let (config, graph) = (model.config(), model.graph());
    let mut all = Vec::new();
    for (name, values) in arch::gguf::rope_vectors(&config.rope) {
        let vector = Tensor::vector(name, values.iter().copied());
        all.push(FileTensor {
            name: name.into(),
            dtype: DType::F32,
            may_be_quantized: false,
            shape: vec![vector.columns()],
            parts: vec![Part::new(&vector, None, RowOrder::Natural)],
        });
    }
    let names = &config.family.architecture().tensors;
    for node in graph.nodes() {
        let is_own = |slot: &Slot| !(node.is_tied && matches!(slot, Slot::Weights(_)));
        for slot in node.slots().filter(is_own) {
            let mut places = names.places(config, Format::Gguf, graph, node, slot);
            let Place { name, shape, order, first, .. } =
                places.next().expect("GGUF has a name for it");
            let may_be_quantized = dims_of(node, slot).len() > 1 && may_be_quantized(node);
            let dtype = if may_be_quantized {
                quant.dtype_for(model, node, has_imatrix)
            } else {
                DType::F32
            };
            let owner = match slot {
                Slot::Weights(expert) => Some((node.id, expert)),
                Slot::Bias | Slot::Parameter(_) => None,
            };
            // A stack gets the type of its last part.
            let earlier = all.iter().rposition(|it| it.name == name);
            let mut parts = earlier.map(|at| all.remove(at).parts).unwrap_or_default();
            let part = Part { first, ..Part::new(node.tensor(slot), owner, order) };
            parts.insert(parts.partition_point(|it| it.first < first), part);
            all.push(FileTensor { name, dtype, may_be_quantized, parts, shape });
        }
    }
    all
}
