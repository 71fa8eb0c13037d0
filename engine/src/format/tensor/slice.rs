//! Some rows and columns of a matrix, which is what one rank multiplies.

use std::ops::Range;
use std::sync::Arc;

use tokscope_base::bytes::Bytes;

use super::{RowOrder, Tensor};
use crate::format::blocks::{DType, StandIn};

/// It reads through the whole matrix, which is needed only until the slice has panels.
#[derive(Debug)]
pub(super) struct Slice {
    pub whole: Tensor,
    first_row: usize,
    columns: Range<usize>,
}

impl Slice {
    fn cut(&self, dtype: DType, row: &[u8]) -> Vec<u8> {
        row[dtype.bytes_for(self.columns.start)..dtype.bytes_for(self.columns.end)].into()
    }

    pub fn copy_row(&self, row: usize) -> Vec<u8> {
        self.cut(self.whole.dtype, &self.whole.copy_row(self.first_row + row))
    }

    pub fn converted_row(&self, row: usize, stand_in: StandIn) -> Vec<u8> {
        self.cut(stand_in.dtype, &self.whole.converted_row(self.first_row + row, stand_in))
    }

    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        let stretch = self.whole.decodable(self.columns.clone());
        if stretch == self.columns {
            return self.whole.read_columns(self.first_row + row, stretch.start, values);
        }
        let mut all = vec![0.0; self.whole.columns];
        self.whole.read_row(self.first_row + row, &mut all);
        values.copy_from_slice(&all[self.columns.clone()]);
    }
}

impl Tensor {
    /// The columns start and end at multiples of [`block_columns`](Self::block_columns). A slice has
    /// panels of its own, which go when it does. Floats are copied, unless they lie together.
    #[doc(hidden)]
    pub fn slice(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let has_all_columns = columns.len() == self.columns;
        if has_all_columns && rows.len() == self.rows {
            let panels = if self.is_packed() { self.panels.clone() } else { Arc::default() };
            return Self { panels, ..self.clone() };
        }
        let name = format!("{}[{rows:?}, {columns:?}]", self.name);
        if has_all_columns && self.rows_in_order().is_some() {
            return self.part(&name, rows.start, rows.len(), RowOrder::Natural);
        }
        let (dtype, count, width) = (self.dtype, rows.len(), columns.len());
        let slice = Slice { whole: self.clone(), first_row: rows.start, columns };
        let part = if dtype.is_float() {
            let mut data = Vec::with_capacity(count * dtype.bytes_for(width));
            (0..count).for_each(|row| data.extend(slice.copy_row(row)));
            self.release();
            Self::new(&name, dtype, count, width, Bytes::aligned(data))
        } else {
            Self { slice: Some(slice.into()), ..Self::without_rows(&name, dtype, count, width) }
        };
        Self { whole_columns: self.whole_columns, ..part }
    }

    pub(crate) fn is_slice(&self) -> bool {
        self.slice.is_some()
    }
}
