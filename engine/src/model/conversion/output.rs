//! Writes a [`Conversion`]'s file, quantizing on the way.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tokscope_base::Result;
use tokscope_base::atomic_file::AtomicFile;
use tokscope_base::error::InFile;

use super::{Conversion, FileTensor};
use crate::format::blocks::DType;
use crate::format::expert_table;
use crate::format::tensor::{RowOrder, Tensor};

/// Rows converted at a time, which bounds memory.
const BATCH_ROWS: usize = 1024;

impl Conversion {
    /// Starts the file, which appears at `path` once it is finished.
    pub fn create(self, path: &Path) -> Result<GgufOutput> {
        let file = AtomicFile::create(path)?;
        let header = self.header();
        file.file().write_all(&header).in_file(path)?;
        // What is never written is the padding.
        file.file().set_len(self.size_bytes() as u64).in_file(path)?;
        Ok(GgufOutput { conversion: self, file, path: path.to_owned(), data_start: header.len() })
    }
}

/// A file being written. Its matrices may come in any order.
pub struct GgufOutput {
    conversion: Conversion,
    file: AtomicFile,
    path: PathBuf,
    data_start: usize,
}

impl GgufOutput {
    /// The file's tensors.
    pub fn tensors(&self) -> &[FileTensor] {
        &self.conversion.tensors
    }

    /// Writes `matrix`, which has the tensor's type already, in place of a part's own weights.
    pub fn put(&mut self, tensor: usize, part: usize, matrix: &Tensor) -> Result<()> {
        assert_eq!(matrix.dtype(), self.tensors()[tensor].dtype);
        self.write(tensor, part, matrix, |_| ())
    }

    /// Rounds and writes every part that has not been put, and returns warnings for the user.
    ///
    /// `progress` is called with the bytes of those parts written so far, and their total.
    pub fn finish(mut self, mut progress: impl FnMut(usize, usize)) -> Result<Vec<String>> {
        let mut left = Vec::new();
        let (mut done, mut total) = (0, 0);
        let mut is_requantized = false;
        for (tensor, FileTensor { dtype, parts, .. }) in self.tensors().iter().enumerate() {
            for (index, part) in parts.iter().enumerate() {
                is_requantized |= !part.tensor.dtype().is_float() && part.tensor.dtype() != *dtype;
                if !part.is_written {
                    left.push((tensor, index, part.tensor.clone()));
                    total += part.bytes_as(*dtype);
                }
            }
        }
        for (tensor, part, weights) in left {
            self.write(tensor, part, &weights, |bytes| {
                done += bytes;
                progress(done, total);
            })?;
        }
        self.file.commit()?;
        let mut warnings = self.conversion.warnings;
        if is_requantized {
            warnings.push("the source is already quantized, and its losses stay; start from F16, BF16 or F32 weights if you can".into());
        }
        Ok(warnings)
    }

    fn write(
        &mut self,
        tensor: usize,
        part: usize,
        weights: &Tensor,
        mut on_written: impl FnMut(usize),
    ) -> Result<()> {
        let Conversion { source, tensors, .. } = &mut self.conversion;
        let FileTensor { dtype, ref parts, .. } = tensors[tensor];
        let tensors_before: usize = tensors[..tensor].iter().map(|it| it.bytes_as(it.dtype)).sum();
        let parts_before: usize = parts[..part].iter().map(|it| it.bytes_as(dtype)).sum();
        let start = self.data_start + tensors_before + parts_before;
        let mut out: &File = self.file.file();
        out.seek(SeekFrom::Start(start as u64)).in_file(&self.path)?;
        let order = parts[part].order;
        for rows in in_stored_order(weights.rows(), order).chunks(BATCH_ROWS) {
            let encode = |&row: &usize| encode_row(weights, row, dtype, order).in_file(source);
            let encoded = rows.par_iter().map(encode).collect::<Result<Vec<_>>>()?.concat();
            out.write_all(&encoded).in_file(&self.path)?;
            on_written(encoded.len());
        }
        weights.release();
        tensors[tensor].parts[part].is_written = true;
        Ok(())
    }
}

/// The indices `0..len`, in the order that a file stores them.
pub(in crate::model) fn in_stored_order(len: usize, order: RowOrder) -> Vec<usize> {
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
    if expert_table::is_named(tensor.name()) {
        return Ok(expert_table::to_integers(&values));
    }
    if is_vector {
        values = in_stored_order(values.len(), order).into_iter().map(|i| values[i]).collect();
    }
    let mut encoded = Vec::with_capacity(dtype.bytes_for(values.len()));
    match tensor.stand_in().filter(|it| it.dtype == dtype && !it.rounds_codes) {
        // Choosing scales anew would round codes that already fit.
        Some(stand_in) => encoded = tensor.converted_row(row, stand_in),
        None => dtype.encode(&values, &mut encoded),
    }
    dtype.decode(&encoded, &mut values);
    if !all_finite(&values) {
        return Err(format!(
            "row {row} of tensor {:?} is too large for {dtype}; use BF16 or F32",
            tensor.name()
        ));
    }
    Ok(encoded)
}
