//! Models whose weights differ from those in their files: with an adapter merged, or other values.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use tokscope_base::Result;
use tokscope_base::bytes::Bytes;
use tokscope_base::error::InFile;
use xxhash_rust::xxh3::Xxh3;

use super::{Contents, Model};
use crate::arch::tensors::Slot;
use crate::format::blocks::DType;
use crate::format::tensor::Tensor;
use crate::graph::{Lora, Node};

/// Rows merged at a time, which bounds memory.
const BATCH_ROWS: usize = 256;

impl Model {
    /// The same model with its adapter added into its weights, as f32. Those lie in a file without a
    /// name in the folder `scratch`. Without an adapter, it is the model itself.
    pub fn merged(&self, scratch: &Path) -> Result<Self> {
        if self.adapter().is_none() {
            return Ok(self.clone());
        }
        let mut graph = self.graph().clone();
        let mut file = tempfile::tempfile_in(scratch).in_file(scratch)?;
        for node in graph.nodes.iter().filter(|node| node.lora.is_some()) {
            write_merged(node, &mut file).in_file(scratch)?;
        }
        let (bytes, mut start) = (Bytes::map_file(&file).in_file(scratch)?, 0);
        for node in graph.nodes.iter_mut().filter(|node| node.lora.is_some()) {
            let own = &node.weights[0];
            let data = bytes.slice(start, DType::F32.bytes_for(own.rows() * own.columns()));
            let data = data.expect("it was written");
            start += data.len();
            node.weights =
                vec![Tensor::new(own.name(), DType::F32, own.rows(), own.columns(), data)];
            (node.lora, node.is_tied) = (None, false);
        }
        let changes = self.0.changes ^ self.adapter_id();
        Ok(Self(Arc::new(Contents { graph, adapter: None, changes, ..(*self.0).clone() })))
    }

    /// The same model with other values in the tensors for which `replace` gives any.
    #[doc(hidden)]
    pub fn with_tensors(&self, replace: impl Fn(&Node, Slot) -> Option<Tensor>) -> Self {
        let (mut graph, mut hasher) = (self.graph().clone(), Xxh3::new());
        for node in &mut graph.nodes {
            for slot in node.slots() {
                let Some(tensor) = replace(node, slot) else { continue };
                (0..tensor.rows()).for_each(|row| hasher.update(tensor.row(row)));
                *node.tensor_mut(slot) = tensor;
            }
        }
        let changes = self.0.changes ^ hasher.digest128();
        Self(Arc::new(Contents { graph, changes, ..(*self.0).clone() }))
    }
}

fn write_merged(node: &Node, out: &mut impl Write) -> std::io::Result<()> {
    let (own, Lora { a, b, scale }) = (&node.weights[0], node.lora.as_ref().expect("it has one"));
    let (columns, a, rank, b) = (own.columns(), a.to_vec(), b.columns(), b.to_vec());
    for first in (0..own.rows()).step_by(BATCH_ROWS) {
        let mut batch = vec![0.0; BATCH_ROWS.min(own.rows() - first) * columns];
        batch.par_chunks_mut(columns).enumerate().for_each(|(index, weights)| {
            let mut update = vec![0.0; columns];
            for (factor, a) in b[(first + index) * rank..].iter().zip(a.chunks(columns)) {
                update.iter_mut().zip(a).for_each(|(sum, a)| *sum += factor * a);
            }
            own.read_row(first + index, weights);
            weights.iter_mut().zip(update).for_each(|(weight, update)| *weight += scale * update);
        });
        out.write_all(bytemuck::cast_slice(&batch))?;
    }
    own.release();
    Ok(())
}
