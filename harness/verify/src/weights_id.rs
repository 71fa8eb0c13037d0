//! The two marks by which a trace names its weights. The PyTorch dump computes the same ones.

use anyhow::Result;
use rayon::prelude::*;
use tokscope_base::bytes::Bytes;
use tokscope_engine::internal::Op;
use tokscope_engine::{Model, Tensor};

pub const VALUES_KEY: &str = "weights_hash";
pub const FILES_KEY: &str = "weight_files_crc32";

/// The sum, and the sum of squares, of the f32 bit patterns in the embedding and the matrices
/// of products.
///
/// It depends on the values alone, not on the format, the names or the order of rows. An output
/// matrix that repeats the embedding counts once.
pub fn of_values(model: &Model) -> String {
    let graph = model.graph();
    let [embedding, output] =
        [graph.token_embedding(), graph.logits()].map(|node| sums(&node.weights[0]));
    let between = graph.nodes()[1..graph.logits().id.index()].iter();
    let matrices = between
        .filter(|node| node.op.is_matmul() || matches!(node.op, Op::Embedding { .. }))
        .flat_map(|node| &node.weights);
    let ends = [embedding].into_iter().chain((output != embedding).then_some(output));
    let (total, squares) = matrices.map(sums).chain(ends).fold((0, 0), add);
    format!("{total:016x}{squares:016x}")
}

fn sums(matrix: &Tensor) -> (u64, u64) {
    let row_sums = |values: &mut Vec<f32>, row| {
        matrix.read_row(row, values);
        // Adding zero turns -0 into 0.
        let patterns = values.iter().map(|value| u64::from((value + 0.0).to_bits()));
        patterns.map(|bits| (bits, bits * bits)).fold((0, 0), add)
    };
    (0..matrix.rows())
        .into_par_iter()
        .map_init(|| vec![0.0; matrix.columns()], row_sums)
        .reduce(|| (0, 0), add)
}

fn add(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    (a.0.wrapping_add(b.0), a.1.wrapping_add(b.1))
}

/// A checksum of the weight files' bytes. It tells a faulty decoder from another file.
pub fn of_files(model: &Model) -> Result<String> {
    let mut checksum = crc32fast::Hasher::new();
    for path in model.files() {
        checksum.update(&Bytes::map(path)?);
    }
    Ok(format!("{:08x}", checksum.finalize()))
}
