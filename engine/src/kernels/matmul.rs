//! Multiplies one input by one or more weight matrices, as a single job for the team.

use std::cell::RefCell;

use bytemuck::Zeroable;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{FLOAT_ROWS, Int8Group, Isa, TILE_TOKENS};
use super::panel::PANEL_ROWS;
use super::tensor::{Rows, Tensor};
use super::tile::Tile;
use crate::blocks::{DType, GROUP};

/// Fewer multiply-adds than this are not worth a task of their own.
const SMALLEST_TASK: usize = 16 * 1024;

/// The input after rounding, kept between calls for its memory.
#[derive(Default)]
pub(crate) struct RoundedInput(Vec<Int8Group>);

struct Task<'a> {
    weights: &'a Tensor,
    first_row: usize,
    input: &'a [f32],
    /// Empty unless the integer kernels apply.
    rounded: &'a [Int8Group],
    out: Tile<'a>,
}

/// Whether products with `weights` round their input to int8.
pub(crate) fn rounds_input(weights: &Tensor, exact: bool) -> bool {
    !exact && weights.dtype().scheme().is_some()
}

/// Sets each `out[token][row]` to `weights[row] · input[token]`.
pub(crate) fn multiply<const N: usize>(
    compute: Compute<'_>,
    input: &[f32],
    rounded: &mut RoundedInput,
    products: [(&Tensor, &mut [f32]); N],
) {
    let columns = products[0].0.columns();
    if products.iter().any(|(weights, _)| rounds_input(weights, compute.exact)) {
        rounded.fill(compute, input, columns);
    }
    multiply_rounded(compute, input, rounded, products);
}

/// [`multiply`], once `rounded` has been filled from `input`.
pub(crate) fn multiply_rounded<const N: usize>(
    compute: Compute<'_>,
    input: &[f32],
    rounded: &RoundedInput,
    products: [(&Tensor, &mut [f32]); N],
) {
    let columns = products[0].0.columns();
    let mut outputs = products.map(|(weights, out)| (weights, Tile::new(out, weights.rows())));
    let mut work_left =
        outputs.iter().map(|(weights, _)| weights.rows()).sum::<usize>() * input.len();
    let mut tasks = Vec::with_capacity(32);
    for (tile, input) in input.chunks(TILE_TOKENS * columns).enumerate() {
        for (weights, out) in &mut outputs {
            let rounded = match rounds_input(weights, compute.exact) {
                true => &rounded.0[tile * TILE_TOKENS * columns / GROUP..][..input.len() / GROUP],
                false => &[],
            };
            let mut band = out.take_rows(TILE_TOKENS);
            while band.columns() > 0 {
                // Long tasks first keep memory streaming; short ones last even out the finish.
                let share = work_left / compute.crew.threads();
                let rows = share.max(SMALLEST_TASK).div_ceil(input.len());
                let first_row = weights.rows() - band.columns();
                let out = band.take_columns(rows.next_multiple_of(PANEL_ROWS));
                work_left -= out.columns() * input.len();
                tasks.push(Task { weights, first_row, input, rounded, out });
            }
        }
    }
    let isa = compute.isa;
    compute.crew.for_each(tasks.into_iter(), |task| task.run(isa));
}

impl RoundedInput {
    pub fn fill(&mut self, compute: Compute<'_>, input: &[f32], columns: usize) {
        if self.0.len() < input.len() / GROUP {
            self.0.resize(input.len() / GROUP, Int8Group::zeroed());
        }
        let (isa, tile_len) = (compute.isa, TILE_TOKENS * columns);
        let tiles = input.chunks(tile_len).zip(self.0.chunks_mut(tile_len / GROUP));
        compute.crew.for_each(tiles, |(input, out)| {
            for (token, values) in input.chunks_exact(columns).enumerate() {
                isa.round_to_int8(values, &mut out[token..], input.len() / columns);
            }
        });
    }
}

thread_local! {
    static DECODED_ROWS: RefCell<Buffer> = RefCell::default();
}

impl Task<'_> {
    fn run(self, isa: &dyn Isa) {
        if self.rounded.is_empty() { self.run_floats(isa) } else { self.run_integers(isa) }
    }

    fn run_integers(self, isa: &dyn Isa) {
        let Self { weights, first_row, rounded, mut out, .. } = self;
        let (first, panel_bytes) = (first_row / PANEL_ROWS, weights.panel_bytes());
        if let Some(panels) = weights.panels() {
            return isa.multiply_panels(
                weights.dtype(),
                &panels[first * panel_bytes..],
                rounded,
                out,
            );
        }
        // There was nowhere to keep the panels, so each is laid out just before its use.
        let mut panel = vec![0; panel_bytes];
        for index in first..first + out.columns().div_ceil(PANEL_ROWS) {
            weights.pack_panels(index, &mut panel);
            isa.multiply_panels(weights.dtype(), &panel, rounded, out.take_columns(PANEL_ROWS));
        }
    }

    fn run_floats(self, isa: &dyn Isa) {
        let Self { weights, first_row, input, mut out, .. } = self;
        match weights.dtype() {
            DType::F32 => return isa.multiply_f32(weights.rows_from(first_row), input, out),
            DType::F16 => return isa.multiply_f16(weights.rows_from(first_row), input, out),
            DType::BF16 => return isa.multiply_bf16(weights.rows_from(first_row), input, out),
            _ => {}
        }
        DECODED_ROWS.with_borrow_mut(|decoded| {
            for first in (first_row..first_row + out.columns()).step_by(FLOAT_ROWS) {
                let out = out.take_columns(FLOAT_ROWS);
                let decoded = decoded.sized(out.columns() * weights.columns());
                for (row, values) in (first..).zip(decoded.chunks_exact_mut(weights.columns())) {
                    weights.read_row(row, values);
                }
                isa.multiply_f32(Rows::of_f32(decoded, weights.columns()), input, out);
            }
        });
    }
}
