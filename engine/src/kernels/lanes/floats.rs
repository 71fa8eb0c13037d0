//! F32, F16 and BF16 weights times f32 activations, read as the file stores them.
//!
//! Each output has one partial sum per lane along its row, folded in one fixed order, so the shape
//! of the register tile does not change a bit of it.

use std::array::from_fn;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Lanes, Widen, loads_at_once};
use crate::format::tensor::Rows;
use crate::kernels::isa::FLOAT_ROWS;
use crate::kernels::prefetch::{AHEAD_BYTES, LINE_BYTES, prefetch};
use crate::kernels::tile::{Tile, store_first};

const ROWS: usize = 4;
/// One prefetch a row this far ahead has a page's address translated before the page is needed.
const PAGE_WALK_BYTES: usize = 32 << 10;
/// Activations that stay in the level-1 cache while all rows pass by.
const RESIDENT_VALUES: usize = 3840;

type Sums<L, const TOKENS: usize> = [[<L as Lanes>::Vector; ROWS]; TOKENS];

#[inline(always)]
pub fn matmul<L: Lanes, W: Widen>(lanes: L, rows: Rows<'_>, input: &[f32], mut out: Tile<'_>) {
    assert_eq!(rows.get(0).len() * out.rows(), input.len() * size_of::<W>());
    if out.rows() == 1 && L::COUNT < 16 {
        return matvec::<L, W>(lanes, rows, input, out);
    } else if out.rows() == 1 {
        return stream::<L, W>(lanes, rows, input, out);
    }
    for first in (0..out.columns()).step_by(FLOAT_ROWS) {
        let rows: [_; 2 * FLOAT_ROWS] = from_fn(|row| rows.get(first + row));
        reuse_rows::<L, W>(lanes, &rows, input, out.take_columns(FLOAT_ROWS));
    }
}

/// All tokens by the first half of the rows.
#[inline(always)]
fn reuse_rows<L: Lanes, W: Widen>(lanes: L, rows: &[&[u8]], input: &[f32], mut out: Tile<'_>) {
    let (columns, most_tokens) = (input.len() / out.rows(), if L::REGISTERS < 32 { 3 } else { 6 });
    // The rows to come are prefetched a little before each tile, so that none waits for memory.
    let tiles = out.rows().div_ceil(most_tokens) * (FLOAT_ROWS / ROWS);
    let share = (FLOAT_ROWS * columns * size_of::<W>()).div_ceil(tiles * LINE_BYTES);
    let mut upcoming = Prefetcher { rows: &rows[out.columns()..], offset: 0, share };
    for input in input.chunks(most_tokens * columns) {
        let (out, upcoming) = (out.take_rows(most_tokens), &mut upcoming);
        match out.rows() {
            1 => band::<L, W, 1>(lanes, rows, input, upcoming, out),
            2 => band::<L, W, 2>(lanes, rows, input, upcoming, out),
            4 if most_tokens > 3 => band::<L, W, 4>(lanes, rows, input, upcoming, out),
            5 if most_tokens > 3 => band::<L, W, 5>(lanes, rows, input, upcoming, out),
            6 if most_tokens > 3 => band::<L, W, 6>(lanes, rows, input, upcoming, out),
            _ => band::<L, W, 3>(lanes, rows, input, upcoming, out),
        }
    }
}

struct Prefetcher<'a> {
    rows: &'a [&'a [u8]],
    offset: usize,
    /// Cache lines for each tile.
    share: usize,
}

impl Prefetcher<'_> {
    #[inline(always)]
    fn prefetch(&mut self, lines: usize) {
        for _ in 0..lines {
            let Some(row) = self.rows.first() else { return };
            prefetch(row.as_ptr().wrapping_add(self.offset));
            self.offset += LINE_BYTES;
            if self.offset >= row.len() {
                (self.rows, self.offset) = (&self.rows[1..], 0);
            }
        }
    }
}

/// One token. With short vectors, one row's chain of additions would be slower than memory.
#[inline(always)]
fn matvec<L: Lanes, W: Widen>(lanes: L, rows: Rows<'_>, input: &[f32], mut out: Tile<'_>) {
    let (steps, line_steps) = (input.len() / L::COUNT, LINE_BYTES / size_of::<W>() / L::COUNT);
    for first in (0..out.columns()).step_by(ROWS) {
        let tile: [_; ROWS] = from_fn(|row| rows.get(first + row));
        let later: [_; ROWS] = from_fn(|row| rows.get(first + ROWS + row).as_ptr());
        let mut sums = [[lanes.zero(); ROWS]];
        for line in 0..steps / line_steps {
            later.iter().for_each(|row| prefetch(row.wrapping_add(line * LINE_BYTES)));
            let steps = line * line_steps..(line + 1) * line_steps;
            // SAFETY: `matmul` checked the rows' length, and the steps lie within the input.
            sums = unsafe { accumulate::<L, W, ROWS, 1>(lanes, tile, input, steps, sums) };
        }
        let rest = steps - steps % line_steps..steps;
        // SAFETY: as above.
        sums = unsafe { accumulate::<L, W, ROWS, 1>(lanes, tile, input, rest, sums) };
        finish::<L, W, 1>(lanes, tile, input, sums, out.take_columns(ROWS));
    }
}

/// With long vectors it waits only for memory. That is fastest when read in order and without a pause,
/// so the rows are taken one at a time.
#[inline(always)]
fn stream<L: Lanes, W: Widen>(lanes: L, rows: Rows<'_>, input: &[f32], mut out: Tile<'_>) {
    let (steps, line_steps) = (input.len() / L::COUNT, LINE_BYTES / size_of::<W>() / L::COUNT);
    let lead = AHEAD_BYTES.div_ceil(rows.get(0).len());
    for first in (0..out.columns()).step_by(ROWS) {
        let (tile, mut sums) = (from_fn(|row| rows.get(first + row)), [[lanes.zero(); ROWS]]);
        for (index, (&row, total)) in tile.iter().zip(&mut sums[0]).enumerate() {
            let (later, mut sum) = (rows.get(first + index + lead), [[lanes.zero()]]);
            prefetch(row.as_ptr().wrapping_add(PAGE_WALK_BYTES));
            for line in 0..steps / line_steps {
                prefetch(later.as_ptr().wrapping_add(line * LINE_BYTES));
                let steps = line * line_steps..(line + 1) * line_steps;
                // SAFETY: `matmul` checked the rows' length, and the steps lie within the input.
                sum = unsafe { accumulate::<L, W, 1, 1>(lanes, [row], input, steps, sum) };
            }
            let rest = steps - steps % line_steps..steps;
            // SAFETY: as above.
            [[*total]] = unsafe { accumulate::<L, W, 1, 1>(lanes, [row], input, rest, sum) };
        }
        finish::<L, W, 1>(lanes, tile, input, sums, out.take_columns(ROWS));
    }
}

/// A few tokens by all rows.
#[inline(always)]
fn band<L: Lanes, W: Widen, const TOKENS: usize>(
    lanes: L,
    rows: &[&[u8]],
    input: &[f32],
    upcoming: &mut Prefetcher<'_>,
    mut out: Tile<'_>,
) {
    let (steps, tiles) = (input.len() / TOKENS / L::COUNT, out.columns().div_ceil(ROWS));
    let blocks = input.len().div_ceil(RESIDENT_VALUES);
    let (block_steps, lines) = (steps.div_ceil(blocks), upcoming.share.div_ceil(blocks));
    let mut carried = [const { MaybeUninit::<Sums<L, TOKENS>>::uninit() }; FLOAT_ROWS / ROWS];
    for block in 0..blocks {
        for (tile, carried) in carried[..tiles].iter_mut().enumerate() {
            upcoming.prefetch(lines);
            let rows = rows.as_chunks().0[tile];
            let steps = block * block_steps..steps.min((block + 1) * block_steps);
            // SAFETY: every block but the last leaves its sums for the next; `matmul` checked
            // the rows, and the steps lie within the input.
            let sums = unsafe {
                let sums =
                    if block == 0 { [[lanes.zero(); ROWS]; TOKENS] } else { carried.assume_init() };
                accumulate::<L, W, ROWS, TOKENS>(lanes, rows, input, steps, sums)
            };
            if block + 1 < blocks {
                carried.write(sums);
            } else {
                finish::<L, W, TOKENS>(lanes, rows, input, sums, out.take_columns(ROWS));
            }
        }
    }
}

/// # Safety
/// Each of the rows, and each token of the input, holds `steps.end` vectors.
#[inline(always)]
unsafe fn accumulate<L: Lanes, W: Widen, const COUNT: usize, const TOKENS: usize>(
    lanes: L,
    rows: [&[u8]; COUNT],
    input: &[f32],
    steps: Range<usize>,
    mut sums: [[L::Vector; COUNT]; TOKENS],
) -> [[L::Vector; COUNT]; TOKENS] {
    let columns = input.len() / TOKENS;
    let rows_at_once = loads_at_once::<L>((COUNT + 1) * TOKENS);
    for step in steps {
        let column = step * L::COUNT;
        let mut values = [lanes.zero(); TOKENS];
        for (token, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller's contract.
            *value = unsafe { f32::load(lanes, input.as_ptr().add(token * columns + column)) };
        }
        let mut weights = [lanes.zero(); COUNT];
        for row in 0..COUNT {
            if row % rows_at_once == 0 {
                for next in row..COUNT.min(row + rows_at_once) {
                    // SAFETY: the caller's contract.
                    weights[next] =
                        unsafe { W::load(lanes, rows[next].as_ptr().cast::<W>().add(column)) };
                }
            }
            for (sums, value) in sums.iter_mut().zip(values) {
                sums[row] = lanes.mul_add_in_place(sums[row], weights[row], value);
            }
        }
    }
    sums
}

/// Folds the lanes, and adds the columns that fill no vector.
#[inline(always)]
fn finish<L: Lanes, W: Widen, const TOKENS: usize>(
    lanes: L,
    rows: [&[u8]; ROWS],
    input: &[f32],
    sums: Sums<L, TOKENS>,
    mut out: Tile<'_>,
) {
    let columns = input.len() / TOKENS;
    let whole = columns - columns % L::COUNT;
    let mut totals = [[0.0; ROWS]; TOKENS];
    for (totals, sums) in totals.iter_mut().zip(sums) {
        *totals = lanes.sum_each(sums);
    }
    for column in whole..columns {
        for (row, bytes) in rows.iter().enumerate() {
            let bytes = &bytes[column * size_of::<W>()..][..size_of::<W>()];
            let weight = bytemuck::pod_read_unaligned::<W>(bytes).widen();
            for (token, totals) in totals.iter_mut().enumerate() {
                totals[row] = weight.mul_add(input[token * columns + column], totals[row]);
            }
        }
    }
    for (token, totals) in totals.iter().enumerate() {
        store_first(*totals, out.row(token));
    }
}
