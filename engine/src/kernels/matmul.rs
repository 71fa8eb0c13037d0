//! Multiplies inputs by weight matrices, as a single job for the team.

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

/// Some tokens' rows, and the matrices to multiply them by, each with room for its output.
pub(crate) struct Batch<'a, const N: usize> {
    pub input: &'a [f32],
    pub products: [(&'a Tensor, &'a mut [f32]); N],
}

/// Sets each `out[token][row]` to `weights[row] · input[token]`. All matrices are equally wide.
pub(crate) fn multiply<const N: usize>(
    compute: Compute<'_>,
    rounded: &mut RoundedInput,
    batches: &mut [Batch<'_, N>],
) {
    let mut matrices = batches.iter().flat_map(|batch| &batch.products);
    if let Some((weights, _)) = matrices.find(|(weights, _)| rounds_input(weights, compute.exact)) {
        rounded.fill(compute, batches.iter().map(|batch| batch.input), weights.columns());
    }
    multiply_rounded(compute, rounded, batches);
}

/// [`multiply`], once `rounded` has been filled from the inputs.
pub(crate) fn multiply_rounded<const N: usize>(
    compute: Compute<'_>,
    rounded: &RoundedInput,
    batches: &mut [Batch<'_, N>],
) {
    let work = |Batch { input, products }: &Batch<'_, N>| {
        products.iter().map(|(weights, _)| weights.rows()).sum::<usize>() * input.len()
    };
    let (mut work_left, mut groups_before) = (batches.iter().map(work).sum::<usize>(), 0);
    let mut tasks = Vec::with_capacity(32);
    for Batch { input, products } in batches {
        let columns = products[0].0.columns();
        let mut outputs =
            products.each_mut().map(|(weights, out)| (*weights, Tile::new(out, weights.rows())));
        for input in input.chunks(TILE_TOKENS * columns) {
            for (weights, out) in &mut outputs {
                let rounded = match rounds_input(weights, compute.exact) {
                    true => &rounded.0[groups_before..][..input.len() / GROUP],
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
            groups_before += input.len() / GROUP;
        }
    }
    let isa = compute.isa;
    compute.crew.for_each(tasks.into_iter(), |task| task.run(isa));
}

impl RoundedInput {
    pub fn fill<'a>(
        &mut self,
        compute: Compute<'_>,
        inputs: impl Iterator<Item = &'a [f32]> + Clone,
        columns: usize,
    ) {
        let len = inputs.clone().map(<[f32]>::len).sum::<usize>() / GROUP;
        if self.0.len() < len {
            self.0.resize(len, Int8Group::zeroed());
        }
        let (isa, mut free) = (compute.isa, &mut self.0[..]);
        let tiles = inputs.flat_map(|input| input.chunks(TILE_TOKENS * columns)).map(|input| {
            (input, free.split_off_mut(..input.len() / GROUP).expect("there is room for all"))
        });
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
