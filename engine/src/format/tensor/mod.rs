//! A matrix of weights, read in place from its file.

mod rows;
mod slice;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tokscope_base::bytes::Bytes;

use super::blocks::{DType, StandIn};
use super::scaled::{Scaled, ScaledRows};
use rows::KernelOrder;
pub(crate) use rows::{RowOrder, Rows};
use slice::Slice;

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
    /// The rows once more in the kernels' layout, when that has been made.
    pub(crate) panels: Arc<OnceLock<Bytes>>,
    /// What the int16 kernels round each block of float weights to, once they have been used.
    pub(crate) int16_exponents: Arc<OnceLock<Vec<u8>>>,
    /// Only in a matrix that is stored as panels, is scaled or is a slice, and has no `data`: the
    /// rows, once [`row`](Self::row) has had to lend one.
    unpacked: Option<Arc<OnceLock<Vec<u8>>>>,
    /// Only in a quantized checkpoint's matrix.
    scaled: Option<ScaledRows>,
    /// Only in a quantized part of another matrix.
    slice: Option<Arc<Slice>>,
    /// Those of the matrix that it is a slice of, or else its own.
    pub(crate) whole_columns: usize,
}

impl Tensor {
    pub(crate) fn new(name: &str, dtype: DType, rows: usize, columns: usize, data: Bytes) -> Self {
        let row_bytes = dtype.bytes_for(columns);
        assert!(columns.is_multiple_of(dtype.block_len()) && data.len() == rows * row_bytes);
        let (name, order, panels) = (name.into(), RowOrder::Natural, Arc::default());
        Self {
            name,
            dtype,
            rows,
            columns,
            row_bytes,
            order,
            data,
            panels,
            int16_exponents: Arc::default(),
            unpacked: None,
            scaled: None,
            slice: None,
            whole_columns: columns,
        }
    }

    pub(crate) fn from_scaled(name: &str, whole: &Arc<Scaled>) -> Self {
        let scaled = Some(ScaledRows { whole: Arc::clone(whole), first: 0 });
        Self { scaled, ..Self::without_rows(name, whole.dtype, whole.rows, whole.columns) }
    }

    pub(crate) fn scaled(&self) -> Option<&Scaled> {
        self.scaled.as_ref().map(|rows| &*rows.whole)
    }

    /// If it is scaled, the whole that it is part of, and a row's number there.
    fn in_scaled(&self, row: usize) -> Option<(&Scaled, usize)> {
        assert!(row < self.rows);
        self.scaled.as_ref().map(|rows| (&*rows.whole, rows.first + self.order.stored(row)))
    }

    /// Whether it exists only as panels.
    pub(crate) fn is_packed(&self) -> bool {
        self.unpacked.is_some() && self.scaled.is_none() && self.slice.is_none()
    }

    /// What it is converted to for the fast path, if its own type has no kernel.
    #[doc(hidden)]
    pub fn stand_in(&self) -> Option<StandIn> {
        let whole = self.slice.as_ref().map_or(self, |slice| &slice.whole);
        whole.scaled().map_or_else(|| StandIn::of(self.dtype), |scaled| scaled.stand_in)
    }

    /// Bytes that the fast path reads.
    #[doc(hidden)]
    pub fn multiplied_bytes(&self) -> usize {
        let converted = |stand_in: StandIn| self.rows * stand_in.dtype.bytes_for(self.columns);
        self.stand_in().map_or_else(|| self.size_bytes(), converted)
    }

    /// A row in the type of its stand-in.
    pub(crate) fn converted_row(&self, row: usize, stand_in: StandIn) -> Vec<u8> {
        if let Some(slice) = &self.slice {
            return slice.converted_row(row, stand_in);
        }
        let mut bytes = Vec::with_capacity(stand_in.dtype.bytes_for(self.columns));
        match self.in_scaled(row) {
            Some((scaled, row)) => scaled.convert(row, stand_in, &mut bytes),
            None => stand_in.convert(self.dtype, self.row(row), &mut bytes),
        }
        bytes
    }

    /// A matrix like this one, from `rows` of another type.
    #[doc(hidden)]
    pub fn with_rows(&self, dtype: DType, rows: Vec<u8>) -> Self {
        Self::new(&self.name, dtype, self.rows, self.columns, Bytes::aligned(rows))
    }

    /// A packed matrix, whose panels are still to be attached.
    pub(crate) fn without_rows(name: &str, dtype: DType, rows: usize, columns: usize) -> Self {
        let empty = Self::new(name, dtype, 0, columns, Vec::new().into());
        Self { rows, unpacked: Some(Arc::default()), ..empty }
    }

    pub(crate) fn vector(name: &str, values: impl Iterator<Item = f32>) -> Self {
        let data: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
        Self::new(name, DType::F32, 1, data.len() / size_of::<f32>(), data.into())
    }

    /// An f32 matrix on the heap.
    #[doc(hidden)]
    pub fn of_floats(name: &str, values: &[f32], columns: usize) -> Self {
        let data = Bytes::aligned(bytemuck::cast_slice(values).to_vec());
        Self::new(name, DType::F32, values.len() / columns, columns, data)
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
        self.scaled().map_or(self.rows * self.row_bytes, |scaled| scaled.size_bytes(self.rows))
    }

    /// Dequantizes one row.
    ///
    /// # Panics
    /// If `row` is out of range or `values` is not [`columns`](Self::columns) long.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        if self.unpacked.is_none() {
            return self.dtype.decode(self.row(row), values);
        }
        assert_eq!(values.len(), self.columns);
        match (self.in_scaled(row), &self.slice) {
            (Some((scaled, row)), _) => scaled.decode(row, values),
            (None, Some(slice)) => slice.read_row(row, values),
            (None, None) => self.read_resident_row(row, values),
        }
    }

    /// All its rows as stored, if they lie one after another in the order of their numbers.
    pub(crate) fn rows_in_order(&self) -> Option<&[u8]> {
        (self.unpacked.is_none() && self.order == RowOrder::Natural).then_some(&self.data)
    }

    /// The shortest stretch of a row that holds these columns and can be decoded alone.
    pub(crate) fn decodable(&self, columns: Range<usize>) -> Range<usize> {
        let len = if self.unpacked.is_some() { self.columns } else { self.dtype.block_len() };
        columns.start / len * len..columns.end.next_multiple_of(len)
    }

    /// Dequantizes such a stretch, which starts at `first`.
    pub(crate) fn read_columns(&self, row: usize, first: usize, values: &mut [f32]) {
        if self.unpacked.is_some() {
            return self.read_row(row, values);
        }
        let [start, len] = [first, values.len()].map(|count| self.dtype.bytes_for(count));
        self.dtype.decode(&self.row(row)[start..][..len], values);
    }

    /// Dequantizes the whole tensor, row after row.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, values) in values.chunks_exact_mut(self.columns).enumerate() {
            self.read_row(row, values);
        }
        values
    }

    /// One row as the file stores it. In a [packed](crate::Model::pack) model it is the row of the
    /// GGUF file, and the first call copies the whole matrix; [`read_row`](Self::read_row) does not.
    /// So it does in a quantized checkpoint, where a row is its codes, one in each byte.
    ///
    /// # Panics
    /// If `row` is out of range.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        let (rows, index): (&[u8], _) = match &self.unpacked {
            None => (&self.data, self.order.stored(row)),
            Some(rows) => (
                rows.get_or_init(|| (0..self.rows).flat_map(|it| self.copy_row(it)).collect()),
                row,
            ),
        };
        &rows[index * self.row_bytes..][..self.row_bytes]
    }

    /// [`row`](Self::row), without a copy of the rest.
    pub(crate) fn copy_row(&self, row: usize) -> Vec<u8> {
        if self.unpacked.is_none() {
            return self.row(row).to_vec();
        }
        if let Some((scaled, row)) = self.in_scaled(row) {
            return scaled.codes(row);
        }
        if let Some(slice) = &self.slice {
            return slice.copy_row(row);
        }
        let mut bytes = vec![0; self.row_bytes];
        self.unpack_row(row, &mut bytes);
        bytes
    }

    pub(crate) fn order(&self) -> RowOrder {
        self.order
    }

    /// Where its rows start in the file that it was read from in place.
    pub(crate) fn offset_in(&self, file: &[u8]) -> usize {
        self.data.as_ptr().addr() - file.as_ptr().addr()
    }

    /// The rows from `first` to the end, or to where another matrix's rows lie between them.
    pub(crate) fn rows_from(&self, first: usize) -> Rows<'_> {
        let all = Rows {
            bytes: &self.data,
            row_bytes: self.row_bytes,
            order: KernelOrder::Natural,
            first,
            last: self.rows - 1,
        };
        match self.order {
            RowOrder::Natural => all,
            RowOrder::InterleavedHalves(head) => {
                Rows { order: KernelOrder::InterleavedHalves(head), ..all }
            }
            RowOrder::Spaced { run, .. } | RowOrder::Tiled { size: run, .. } => {
                let stored = self.order.stored(first);
                Rows { first: stored, last: stored + (run - 1 - first % run), ..all }
            }
        }
    }

    /// For its panels if it has them, and otherwise for its rows.
    pub(crate) fn prefer_huge_pages(&self) {
        self.panels.get().unwrap_or(&self.data).prefer_huge_pages();
    }

    /// Drops what has been read of it from this process's resident memory.
    #[doc(hidden)]
    pub fn release(&self) {
        self.data.release();
        self.scaled().inspect(|scaled| scaled.release());
        self.slice.iter().for_each(|slice| slice.whole.release());
        // A packed matrix has nothing else.
        self.panels.get().filter(|_| self.is_packed()).inspect(|panels| panels.release());
    }

    /// Itself if it holds floats in their natural order, and otherwise an f32 copy.
    pub(crate) fn as_floats(&self) -> Self {
        if self.dtype.is_float() && self.order == RowOrder::Natural {
            self.clone()
        } else {
            self.mapped(|it| it)
        }
    }

    /// With each column moved to where `order` stores it: on the heap, unless that moves nothing.
    pub(crate) fn with_columns_in(self, order: RowOrder) -> Self {
        let RowOrder::Tiled { size, .. } = order else { return self };
        let floats = self.as_floats();
        let value_bytes = floats.dtype.block_bytes();
        let mut data = vec![0; floats.data.len()];
        for (from, to) in
            floats.data.chunks(floats.row_bytes).zip(data.chunks_mut(floats.row_bytes))
        {
            for (first, head) in (0..).step_by(size).zip(from.chunks(size * value_bytes)) {
                to[order.stored(first) * value_bytes..][..head.len()].copy_from_slice(head);
            }
        }
        self.release();
        floats.with_rows(floats.dtype, data)
    }

    /// The transpose of a matrix of floats, on the heap.
    pub(crate) fn transposed(&self) -> Self {
        fn transpose<T: Copy>(from: &[T], to: &mut [T], columns: usize) {
            // A band's rows stay in cache while their columns are read one by one.
            const BAND: usize = 64;
            let rows = from.len() / columns;
            for (band, from) in from.chunks(BAND * columns).enumerate() {
                for (column, to) in to.chunks_exact_mut(rows).enumerate() {
                    let values = from[column..].iter().step_by(columns);
                    to[band * BAND..].iter_mut().zip(values).for_each(|(to, from)| *to = *from);
                }
            }
        }
        let mut data = vec![0; self.data.len()];
        match self.dtype.block_bytes() {
            2 => transpose(self.data.as_chunks::<2>().0, data.as_chunks_mut().0, self.columns),
            4 => transpose(self.data.as_chunks::<4>().0, data.as_chunks_mut().0, self.columns),
            _ => unreachable!("checkpoints hold floats"),
        }
        self.release();
        Self::new(&self.name, self.dtype, self.columns, self.rows, Bytes::aligned(data))
    }

    /// `count` elements of a vector, which lie in `order` from `first` on.
    pub(crate) fn elements(&self, name: &str, first: usize, count: usize, order: RowOrder) -> Self {
        if count == self.columns && order == RowOrder::Natural {
            return self.clone();
        }
        let stored = self.to_vec();
        Self::vector(name, (0..count).map(|index| stored[first + order.stored(index)]))
    }

    /// `count` rows of a matrix, which lie in `order` from `first` on.
    pub(crate) fn part(&self, name: &str, first: usize, count: usize, order: RowOrder) -> Self {
        if let Some(ScaledRows { whole, first: before }) = &self.scaled {
            let scaled = Some(ScaledRows { whole: Arc::clone(whole), first: before + first });
            return Self {
                order,
                scaled,
                ..Self::without_rows(name, self.dtype, count, self.columns)
            };
        }
        let spanned =
            if let RowOrder::Spaced { .. } = order { order.stored(count - 1) + 1 } else { count };
        let data = self.data.slice(first * self.row_bytes, spanned * self.row_bytes);
        let data = data.expect("the part lies in the whole");
        Self {
            name: name.into(),
            rows: count,
            order,
            data,
            panels: Arc::default(),
            int16_exponents: Arc::default(),
            unpacked: None,
            scaled: None,
            slice: None,
            ..*self
        }
    }
}
