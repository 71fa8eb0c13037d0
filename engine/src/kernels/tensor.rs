//! A matrix of weights, read in place from its file.

use std::sync::{Arc, OnceLock};

use super::panel::{self, PANEL_ROWS};
use crate::blocks::{DType, with_block};
use crate::bytes::Bytes;

/// The order in which a file stores the rows (or, for a vector, the elements) of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Natural,
    /// In each head of this size, the rows of the two halves alternate.
    InterleavedHalves(usize),
}

impl RowOrder {
    #[inline]
    pub fn stored(self, row: usize) -> usize {
        match self {
            Self::Natural => row,
            Self::InterleavedHalves(head) => {
                let channel = row % head;
                if channel < head / 2 { row + channel } else { row + channel + 1 - head }
            }
        }
    }
}

/// A matrix's rows as stored, from some row on.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
    order: RowOrder,
    first: usize,
    last: usize,
}

impl<'a> Rows<'a> {
    pub fn of_f32(values: &'a [f32], columns: usize) -> Self {
        let (bytes, last) = (bytemuck::cast_slice(values), values.len() / columns - 1);
        Self {
            bytes,
            row_bytes: columns * size_of::<f32>(),
            order: RowOrder::Natural,
            first: 0,
            last,
        }
    }

    /// Past the matrix's end, its last row is repeated.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a [u8] {
        let stored = self.order.stored((self.first + index).min(self.last));
        &self.bytes[stored * self.row_bytes..][..self.row_bytes]
    }
}

/// A weight matrix, or a vector as a matrix of one row.
///
/// Rows are numbered as transformers numbers them, whatever order the file uses.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: Arc<str>,
    dtype: DType,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    order: RowOrder,
    data: Bytes,
    panels: Arc<OnceLock<Bytes>>,
}

impl Tensor {
    pub(crate) fn new(name: &str, dtype: DType, rows: usize, columns: usize, data: Bytes) -> Self {
        let row_bytes = dtype.bytes_for(columns);
        assert!(columns.is_multiple_of(dtype.block_len()) && data.len() == rows * row_bytes);
        let (name, order, panels) = (name.into(), RowOrder::Natural, Arc::default());
        Self { name, dtype, rows, columns, row_bytes, order, data, panels }
    }

    /// Declares the order in which the file holds the rows, or the elements of a vector.
    pub(crate) fn stored_in(self, order: RowOrder) -> Self {
        if self.rows > 1 || order == RowOrder::Natural {
            return Self { order, ..self };
        }
        let stored = self.to_vec();
        Self::vector(&self.name, (0..self.columns).map(|i| stored[order.stored(i)]))
    }

    pub(crate) fn vector(name: &str, values: impl Iterator<Item = f32>) -> Self {
        let data: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
        Self::new(name, DType::F32, 1, data.len() / size_of::<f32>(), data.into())
    }

    /// An f32 copy with every value changed.
    pub(crate) fn mapped(&self, change: impl Fn(f32) -> f32) -> Self {
        let data: Vec<u8> =
            self.to_vec().into_iter().map(change).flat_map(f32::to_le_bytes).collect();
        Self::new(&self.name, DType::F32, self.rows, self.columns, data.into())
    }

    /// The tensor's name in its file. A part of a fused matrix adds its rows, as in `[0:96]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How the weights are stored.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Output channels; 1 for a vector.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Input channels, or the length of a vector.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Bytes in the file.
    pub fn size_bytes(&self) -> usize {
        self.data.len()
    }

    /// Dequantizes one row.
    ///
    /// # Panics
    /// If `row` is out of range or `values` is not [`columns`](Self::columns) long.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        self.dtype.decode(self.row(row), values);
    }

    /// Dequantizes the whole tensor, row after row.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, values) in values.chunks_exact_mut(self.columns).enumerate() {
            self.read_row(row, values);
        }
        values
    }

    /// One row as the file stores it.
    ///
    /// # Panics
    /// If `row` is out of range.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        &self.data[self.order.stored(row) * self.row_bytes..][..self.row_bytes]
    }

    pub(crate) fn rows_from(&self, first: usize) -> Rows<'_> {
        Rows {
            bytes: &self.data,
            row_bytes: self.row_bytes,
            order: self.order,
            first,
            last: self.rows - 1,
        }
    }

    pub(crate) fn release(&self) {
        self.data.release();
    }

    /// Bytes in one panel; 0 for a type without integer kernels.
    pub(crate) fn panel_bytes(&self) -> usize {
        self.dtype.scheme().map_or(0, |scheme| scheme.panel_bytes(self.columns))
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    /// Fills `out` with panels, starting at panel `first`.
    pub(crate) fn pack_panels(&self, first: usize, out: &mut [u8]) {
        for (index, out) in (first..).zip(out.chunks_exact_mut(self.panel_bytes())) {
            let rows = (index * PANEL_ROWS..self.rows).take(PANEL_ROWS).map(|row| self.row(row));
            with_block!(self.dtype, B => panel::pack::<B>(rows, out), _ => unreachable!());
        }
    }

    pub(crate) fn panels(&self) -> Option<&[u8]> {
        self.panels.get().map(|panels| &panels[..])
    }

    pub(crate) fn attach_panels(&self, panels: Bytes) {
        assert_eq!(panels.len(), self.panel_count() * self.panel_bytes());
        self.panels.get_or_init(|| panels);
    }

    /// `read_row` from the panels where there are any, which keeps a second copy of a tied
    /// embedding out of memory.
    pub(crate) fn read_resident_row(&self, row: usize, values: &mut [f32]) {
        let Some(panels) = self.panels() else { return self.read_row(row, values) };
        let (panel, lane) = (&panels[row / PANEL_ROWS * self.panel_bytes()..], row % PANEL_ROWS);
        with_block!(self.dtype, B => panel::decode_lane::<B>(panel, lane, values), _ => unreachable!());
    }
}
