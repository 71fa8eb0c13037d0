//! Writes GGUF version 3.

use super::value::{Metadata, push_string};
use super::{DEFAULT_ALIGNMENT, MAGIC, id_of};
use crate::format::blocks::DType;
use crate::format::expert_table;

pub(crate) struct TensorEntry {
    pub name: String,
    pub dtype: DType,
    /// Slowest-moving dimension first.
    pub shape: Vec<usize>,
}

impl TensorEntry {
    pub fn size_bytes(&self) -> usize {
        self.dtype.bytes_for(self.shape.iter().product())
    }
}

/// The zeros that follow `len` bytes of header or of one tensor's data.
pub(crate) fn padding(len: usize) -> &'static [u8] {
    &[0; DEFAULT_ALIGNMENT][..len.next_multiple_of(DEFAULT_ALIGNMENT) - len]
}

/// Everything before the tensors' data, which must follow in the same order, each with its padding.
pub(crate) fn header(metadata: &Metadata, tensors: &[TensorEntry]) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.extend(3u32.to_le_bytes());
    out.extend((tensors.len() as u64).to_le_bytes());
    out.extend((metadata.0.len() as u64).to_le_bytes());
    for (key, value) in &metadata.0 {
        push_string(key, &mut out);
        out.extend(value.kind.to_le_bytes());
        out.extend_from_slice(&value.encoded);
    }
    let mut offset = 0;
    for tensor in tensors {
        push_string(&tensor.name, &mut out);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        out.extend(tensor.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        let is_table = expert_table::is_named(&tensor.name);
        out.extend(
            if is_table { expert_table::GGUF_TYPE } else { id_of(tensor.dtype) }.to_le_bytes(),
        );
        out.extend((offset as u64).to_le_bytes());
        offset += tensor.size_bytes().next_multiple_of(DEFAULT_ALIGNMENT);
    }
    out.extend(padding(out.len()));
    out
}
