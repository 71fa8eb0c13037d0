//! Writes a model as a GGUF file, quantizing on the way.

use std::io::{BufWriter, Write};
use std::path::Path;

use rayon::prelude::*;
use tokscope_base::atomic_file::AtomicFile;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};

use super::recipe::Quant;
use super::{Model, Origin};
use crate::arch::tensors::{Format, Place, Slot, dims_of};
use crate::format::blocks::DType;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::gguf::writer::{self, TensorEntry};
use crate::format::tensor::{RowOrder, Tensor};
use crate::text::tokenizer::stop_tokens;
use crate::{arch, text};

/// Rows converted at a time, which bounds memory.
const BATCH_ROWS: usize = 1024;

/// What goes into one of the file's tensors.
type Parts<'a> = Vec<(&'a Tensor, RowOrder)>;

impl Model {
    /// The recipe that the file declares, or else the type that holds most of its weights.
    pub fn quant_label(&self) -> String {
        if let Origin::Gguf(metadata) = &self.0.origin
            && let Ok(Some(file_type)) = metadata.count("general.file_type")
            && let Some(quant) = Quant::from_file_type(file_type)
        {
            return quant.to_string();
        }
        let weights_of = |dtype| -> usize {
            let tensors = self.tensors().filter(|tensor| tensor.dtype() == dtype);
            tensors.map(|tensor| tensor.rows() * tensor.columns()).sum()
        };
        let dtypes: std::collections::BTreeSet<_> = self.tensors().map(Tensor::dtype).collect();
        dtypes.into_iter().max_by_key(|&dtype| weights_of(dtype)).unwrap_or(DType::F32).to_string()
    }

    /// Writes the model and its tokenizer to `path`, atomically, and returns warnings for the user.
    ///
    /// `progress` is called with the bytes of weights written so far, and their total.
    pub fn write_gguf(
        &self,
        quant: Quant,
        path: &Path,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        let metadata = self.gguf_metadata(quant, &mut warnings)?;
        let vectors = arch::gguf::rope_vectors(&self.config().rope).into_iter();
        let vectors: Vec<_> =
            vectors.map(|(name, values)| Tensor::vector(name, values.iter().copied())).collect();
        let (entries, contents): (Vec<_>, Vec<_>) =
            self.gguf_tensors(quant, &vectors).into_iter().unzip();
        let requantized = |(parts, to): (&Parts<'_>, &TensorEntry)| {
            parts.iter().any(|(from, _)| !from.dtype().is_float() && from.dtype() != to.dtype)
        };
        if contents.iter().zip(&entries).any(requantized) {
            warnings.push("the source is already quantized, and its losses stay; start from F16, BF16 or F32 weights if you can".into());
        }

        let file = AtomicFile::create(path)?;
        let mut out = BufWriter::new(file.file());
        out.write_all(&writer::header(&metadata, &entries)).in_file(path)?;
        let (mut done, total) = (0, entries.iter().map(TensorEntry::size_bytes).sum());
        let source = self.files().next().unwrap_or(path);
        for (parts, entry) in contents.into_iter().zip(&entries) {
            for (tensor, order) in parts {
                for rows in in_stored_order(tensor.rows(), order).chunks(BATCH_ROWS) {
                    let encode =
                        |&row: &usize| encode_row(tensor, row, entry.dtype, order).in_file(source);
                    let encoded = rows.par_iter().map(encode).collect::<Result<Vec<_>>>()?.concat();
                    out.write_all(&encoded).in_file(path)?;
                    done += encoded.len();
                    progress(done, total);
                }
                tensor.release();
            }
            out.write_all(writer::padding(entry.size_bytes())).in_file(path)?;
        }
        out.flush().in_file(path)?;
        drop(out);
        file.commit()?;
        Ok(warnings)
    }

    fn gguf_tensors<'a>(
        &'a self,
        quant: Quant,
        vectors: &'a [Tensor],
    ) -> Vec<(TensorEntry, Parts<'a>)> {
        let whole = |vector: &'a Tensor| {
            let entry = TensorEntry {
                name: vector.name().into(),
                dtype: DType::F32,
                shape: vec![vector.columns()],
            };
            (entry, vec![(vector, RowOrder::Natural)])
        };
        let mut all: Vec<_> = vectors.iter().map(whole).collect();
        let (config, graph) = (self.config(), self.graph());
        let names = &config.family.architecture().tensors;
        for node in graph.nodes() {
            let weights = node.weights.iter().enumerate().filter(|_| !node.is_tied);
            let weights = weights.map(|(expert, tensor)| (Slot::Weights(expert), tensor));
            for (slot, tensor) in weights.chain(node.bias.iter().map(|bias| (Slot::Bias, bias))) {
                let mut places = names.places(Format::Gguf, graph, node, slot);
                let Place { name, shape, order, .. } =
                    places.next().expect("GGUF has a name for it");
                let is_vector = dims_of(node, slot).len() == 1;
                let dtype = if is_vector { DType::F32 } else { quant.dtype_for(self, node) };
                // A stack gets the type of its last part.
                let earlier = all.iter().rposition(|(entry, _)| entry.name == name);
                let mut parts = earlier.map(|at| all.remove(at).1).unwrap_or_default();
                parts.push((tensor, order));
                all.push((TensorEntry { name, dtype, shape }, parts));
            }
        }
        all
    }

    fn gguf_metadata(
        &self,
        quant: Quant,
        warnings: &mut Vec<String>,
    ) -> std::result::Result<Metadata, Error> {
        let mut metadata = Metadata::default();
        match &self.0.origin {
            Origin::Gguf(original) => {
                metadata.clone_from(original);
                metadata
                    .0
                    .retain(|key, _| !key.starts_with("split.") && key != "general.alignment");
            }
            Origin::Folder(folder) => {
                let ignored = arch::gguf::write(self.config(), &mut metadata).in_file(folder)?;
                warnings.extend(ignored.into_iter().map(|setting| {
                    format!(
                        "llama.cpp ignores this model's {setting}; tokscope reads it from the file"
                    )
                }));
                warnings.extend(text::write_gguf(folder, self.config().vocab_size, &mut metadata)?);
                stop_tokens::write(self.stop_tokens(), &mut metadata).in_file(folder)?;
            }
        }
        metadata.set("general.file_type", Value::u32(quant.file_type()));
        metadata.set("general.quantization_version", Value::u32(2));
        Ok(metadata)
    }
}

/// The indices `0..len`, in the order that a file stores them.
pub(super) fn in_stored_order(len: usize, order: RowOrder) -> Vec<usize> {
    let mut indices: Vec<_> = (0..len).collect();
    indices.sort_by_key(|&index| order.stored(index));
    indices
}

fn encode_row(
    tensor: &Tensor,
    row: usize,
    dtype: DType,
    order: RowOrder,
) -> std::result::Result<Vec<u8>, String> {
    let is_vector = tensor.rows() == 1;
    let mut values = vec![0.0; tensor.columns()];
    tensor.read_row(row, &mut values);
    let all_finite =
        |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    if !all_finite(&values) {
        return Err(format!(
            "row {row} of tensor {:?} holds NaN or infinity; the checkpoint is damaged",
            tensor.name()
        ));
    }
    if tensor.dtype() == dtype && !is_vector {
        return Ok(tensor.copy_row(row));
    }
    if is_vector {
        values = in_stored_order(values.len(), order).into_iter().map(|i| values[i]).collect();
    }
    let mut encoded = Vec::with_capacity(dtype.bytes_for(values.len()));
    dtype.encode(&values, &mut encoded);
    dtype.decode(&encoded, &mut values);
    if !all_finite(&values) {
        return Err(format!(
            "row {row} of tensor {:?} is too large for {dtype}; use BF16 or F32",
            tensor.name()
        ));
    }
    Ok(encoded)
}
