//! Matrices that exist only as panels, and the way back to the rows of a GGUF file.

use tokscope_base::bytes::Bytes;

use super::panel::{PANEL_ROWS, read_lane};
use crate::format::blocks::{Block, Unpacked, with_block};
use crate::format::packed::{Matrix, damaged};
use crate::format::tensor::Tensor;

fn unpack_lane<B: Block>(panel: &[u8], lane: usize, row: &mut [u8]) {
    let mut unpacked = Unpacked::default();
    let blocks: &mut [B] = bytemuck::cast_slice_mut(row);
    for (block, out) in panel.chunks_exact(B::SCHEME.panel_block_bytes()).zip(blocks) {
        read_lane(B::SCHEME, block, lane, &mut unpacked);
        *out = B::pack(&unpacked);
    }
}

impl Tensor {
    pub(crate) fn from_panels(name: &str, matrix: Matrix, panels: &Bytes) -> Result<Self, String> {
        let tensor = Self::without_rows(name, matrix.dtype, matrix.rows, matrix.columns);
        let (found, expected) = (panels.len(), tensor.panel_count() * tensor.panel_bytes());
        if found != expected {
            return Err(damaged(format_args!("{name:?} has {found} bytes, expected {expected}")));
        }
        // The kernels may rely on it, and a file that is read into memory need not have it.
        let is_aligned = panels.as_ptr().addr().is_multiple_of(64);
        tensor.attach_panels(if is_aligned {
            panels.clone()
        } else {
            Bytes::aligned(panels.to_vec())
        });
        Ok(tensor)
    }

    /// One row of the panels, as GGUF stores it.
    pub(crate) fn unpack_row(&self, row: usize, out: &mut [u8]) {
        let panels = self.panels().expect("a packed matrix has panels");
        let panel = &panels[row / PANEL_ROWS * self.panel_bytes()..][..self.panel_bytes()];
        let lane = row % PANEL_ROWS;
        with_block!(self.dtype(), B => unpack_lane::<B>(panel, lane, out), _ => unreachable!());
    }
}
