//! Where a matrix's rows lie in its file.

/// The order in which a file stores the rows (or, for a vector, the elements) of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Natural,
    /// In each head of this size, the rows of the two halves alternate.
    InterleavedHalves(usize),
    /// Runs of `run` rows start `period` apart, with rows of other matrices between them.
    Spaced {
        run: usize,
        period: usize,
    },
    /// Heads of `size` rows, in `groups` groups of `members`: the first of each group, then the
    /// second of each, and so on.
    Tiled {
        size: usize,
        groups: usize,
        members: usize,
    },
}

impl RowOrder {
    #[inline]
    pub fn stored(self, row: usize) -> usize {
        match self {
            Self::Natural => row,
            Self::InterleavedHalves(head) => KernelOrder::InterleavedHalves(head).stored(row),
            Self::Spaced { run, period } => row / run * period + row % run,
            Self::Tiled { size, groups, members } => {
                let head = row / size;
                (head % members * groups + head / members) * size + row % size
            }
        }
    }
}

/// The orders that kernels look up for each row. Their decode loops are sensitive to this code.
#[derive(Clone, Copy)]
pub(super) enum KernelOrder {
    Natural,
    InterleavedHalves(usize),
}

impl KernelOrder {
    #[inline]
    fn stored(self, row: usize) -> usize {
        match self {
            Self::Natural => row,
            Self::InterleavedHalves(head) => {
                let channel = row % head;
                if channel < head / 2 { row + channel } else { row + channel + 1 - head }
            }
        }
    }
}

/// Some of a matrix's rows as stored.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) row_bytes: usize,
    pub(super) order: KernelOrder,
    pub(super) first: usize,
    pub(super) last: usize,
}

impl<'a> Rows<'a> {
    pub fn of<T: bytemuck::Pod>(values: &'a [T], columns: usize) -> Self {
        let (bytes, last) = (bytemuck::cast_slice(values), values.len() / columns - 1);
        Self {
            bytes,
            row_bytes: columns * size_of::<T>(),
            order: KernelOrder::Natural,
            first: 0,
            last,
        }
    }

    pub fn count(&self) -> usize {
        self.last + 1 - self.first
    }

    /// Past the end, the last row is repeated.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a [u8] {
        let stored = self.order.stored((self.first + index).min(self.last));
        &self.bytes[stored * self.row_bytes..][..self.row_bytes]
    }
}
