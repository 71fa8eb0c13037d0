//! Weights and activations for the kernel cases. They do not depend on the quantizer or on the
//! kernels' layout, so two versions of the engine can be compared on them.

use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_base::bytes::Bytes;

use crate::format::blocks::DType;
use crate::format::tensor::Tensor;
use crate::kernels::buffer::Buffer;
use crate::kernels::prefetch::LINE_BYTES;

pub(super) fn random_values(len: usize, seed: u64) -> Buffer {
    let mut random = Pcg64::seed_from_u64(seed);
    let mut values = Buffer::default();
    values.sized(len).fill_with(|| random.random_range(-1.0..1.0));
    values
}

/// Random bits, but for blocks whose weights would be tiny or huge.
pub(super) fn random_matrix(dtype: DType, rows: usize, columns: usize, seed: u64) -> Tensor {
    let mut random = Pcg64::seed_from_u64(seed);
    let len = dtype.block_len().max(32);
    let mut values = vec![0.0f32; dtype.block_len()];
    let mut piece = || {
        let mut bytes = vec![0; dtype.bytes_for(len)];
        for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
            loop {
                random.fill_bytes(block);
                dtype.decode(block, &mut values);
                let peak = values.iter().map(|value| value.abs()).max_by(f32::total_cmp);
                if peak.is_some_and(|peak| (1e-3..0.25).contains(&peak)) {
                    break;
                }
            }
        }
        bytes
    };
    let pieces: Vec<_> = (0..13).map(|_| piece()).collect();
    let mut data = Vec::with_capacity(rows * dtype.bytes_for(columns) + LINE_BYTES);
    for _ in 0..rows * columns / len {
        data.extend_from_slice(pieces.choose(&mut random).expect("there are pieces"));
    }
    Tensor::new("random", dtype, rows, columns, Bytes::aligned(data))
}

pub(super) fn with_panels(matrix: Tensor) -> Tensor {
    if matrix.panel_bytes() > 0 {
        let mut panels = vec![0; matrix.panel_count() * matrix.panel_bytes()];
        matrix.pack_panels(0, &mut panels);
        matrix.attach_panels(Bytes::aligned(panels));
    }
    matrix
}
