//! The product of two matrices of pairs, scaled and added to floats.

use super::Pairs;
use crate::kernels::isa::Strided;
use crate::kernels::lanes::Widen;
use crate::kernels::tile::Tile;

/// `out[row][column] += (left × right)[row][column] × (row_scales[row] × column_scales[column])`.
/// The columns fill whole vectors.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub left: Strided<'a, f32>,
    pub right: Strided<'a, f32>,
    /// In pairs.
    pub depth: usize,
    pub row_scales: &'a [f32],
    pub column_scales: &'a [f32],
}

impl Gemm<'_> {
    /// With 16 registers the widest tile is fastest, and reads the right side from memory.
    #[inline(always)]
    pub fn add_to<L: Pairs>(self, lanes: L, out: &mut Tile<'_>) {
        let (rows, columns) = (out.rows(), out.columns());
        assert!(columns.is_multiple_of(L::COUNT));
        assert!((rows - 1) * self.left.stride + self.depth <= self.left.values.len());
        assert!((self.depth - 1) * self.right.stride + columns <= self.right.values.len());
        let mut column = 0;
        if L::REGISTERS < 32 {
            self.bands::<L, 1, 8>(lanes, out, &mut column);
            self.bands::<L, 2, 4>(lanes, out, &mut column);
        } else {
            self.bands::<L, 4, 4>(lanes, out, &mut column);
        }
        self.bands::<L, 4, 2>(lanes, out, &mut column);
        self.bands::<L, 4, 1>(lanes, out, &mut column);
    }

    #[inline(always)]
    fn bands<L: Pairs, const ROWS: usize, const VECTORS: usize>(
        self,
        lanes: L,
        out: &mut Tile<'_>,
        column: &mut usize,
    ) {
        while *column + VECTORS * L::COUNT <= out.columns() {
            let whole = out.rows() - out.rows() % ROWS;
            for row in (0..whole).step_by(ROWS) {
                self.tile::<L, ROWS, VECTORS>(lanes, out, row, *column);
            }
            for row in whole..out.rows() {
                self.tile::<L, 1, VECTORS>(lanes, out, row, *column);
            }
            *column += VECTORS * L::COUNT;
        }
    }

    #[inline(always)]
    fn tile<L: Pairs, const ROWS: usize, const VECTORS: usize>(
        self,
        lanes: L,
        out: &mut Tile<'_>,
        first_row: usize,
        column: usize,
    ) {
        let Self { left, right, .. } = self;
        let mut sums = [[lanes.zero(); VECTORS]; ROWS];
        for k in 0..self.depth {
            for (row, sums) in (first_row..).zip(&mut sums) {
                // SAFETY: `add_to` checked that the left side has `out`'s rows, of `depth` pairs.
                let pair = unsafe { *left.values.get_unchecked(row * left.stride + k) };
                let pair = lanes.splat(pair);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let at = k * right.stride + column + vector * L::COUNT;
                    // SAFETY: and that the right side has `depth` rows of `out`'s columns.
                    let pairs = unsafe { f32::load(lanes, right.values.as_ptr().add(at)) };
                    *sum = lanes.add_products(*sum, pair, pairs);
                }
            }
        }
        let column_scales = &self.column_scales[column..][..VECTORS * L::COUNT];
        for (row, sums) in (first_row..).zip(&sums) {
            let row_scale = lanes.splat(self.row_scales[row]);
            let out = &mut out.row(row)[column..][..VECTORS * L::COUNT];
            for (vector, &sum) in sums.iter().enumerate() {
                let scale = lanes.mul(row_scale, lanes.load(&column_scales[vector * L::COUNT..]));
                let out = &mut out[vector * L::COUNT..];
                lanes.store(lanes.mul_add(lanes.to_floats(sum), scale, lanes.load(out)), out);
            }
        }
    }
}
