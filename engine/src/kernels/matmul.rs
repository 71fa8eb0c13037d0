//! Multiplies inputs by weight matrices, as a single job for the thread pool.

use std::cell::RefCell;

use bytemuck::Zeroable;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{FLOAT_ROWS, Int8Group, Isa, TILE_TOKENS};
use super::panel::PANEL_ROWS;
use super::tile::Tile;
use crate::format::blocks::{DType, GROUP};
use crate::format::tensor::{Rows, Tensor};

/// Fewer multiply-adds than this are not worth a task of their own.
const SMALLEST_TASK: usize = 16 * 1024;

/// The quantized activations, kept between calls for their memory.
#[derive(Default)]
pub(crate) struct QuantizedInput {
    groups: Vec<Int8Group>,
}

struct Task<'a> {
    weights: &'a Tensor,
    first_row: usize,
    input: &'a [f32],
    /// Empty unless the integer kernels apply.
    quantized: &'a [Int8Group],
    out: Tile<'a>,
}

/// Whether matmuls with `weights` quantize their input to int8.
pub(crate) fn quantizes_input(weights: &Tensor, exact: bool) -> bool {
    !exact && weights.dtype().scheme().is_some()
}

/// Some tokens' rows, and the matrices to multiply them by, each with room for its output.
pub(crate) struct Batch<'a, const N: usize> {
    pub input: &'a [f32],
    pub matmuls: [(&'a Tensor, &'a mut [f32]); N],
}

/// Sets each `out[token][row]` to `weights[row] · input[token]`. All matrices are equally wide.
pub(crate) fn matmul<const N: usize>(
    compute: Compute<'_>,
    quantized: &mut QuantizedInput,
    batches: &mut [Batch<'_, N>],
) {
    let mut matrices = batches.iter().flat_map(|batch| &batch.matmuls);
    if let Some((weights, _)) =
        matrices.find(|(weights, _)| quantizes_input(weights, compute.exact))
    {
        quantized.fill(compute, batches.iter().map(|batch| batch.input), weights.columns());
    }
    matmul_quantized(compute, quantized, batches);
}

/// [`matmul`], once `quantized` has been filled from the inputs.
pub(crate) fn matmul_quantized<const N: usize>(
    compute: Compute<'_>,
    quantized: &QuantizedInput,
    batches: &mut [Batch<'_, N>],
) {
    let work = |Batch { input, matmuls }: &Batch<'_, N>| {
        matmuls.iter().map(|(weights, _)| weights.rows()).sum::<usize>() * input.len()
    };
    let mut work_left = batches.iter().map(work).sum::<usize>();
    let mut groups_before = 0;
    let mut tasks = Vec::with_capacity(32);
    for Batch { input, matmuls } in batches {
        let (first_weights, _) = matmuls[0];
        let columns = first_weights.columns();
        let mut outputs =
            matmuls.each_mut().map(|(weights, out)| (*weights, Tile::new(out, weights.rows())));
        for input in input.chunks(TILE_TOKENS * columns) {
            for (weights, out) in &mut outputs {
                let quantized = match quantizes_input(weights, compute.exact) {
                    true => &quantized.groups[groups_before..][..input.len() / GROUP],
                    false => &[],
                };
                let mut band = out.take_rows(TILE_TOKENS);
                while band.columns() > 0 {
                    // Long tasks first keep memory streaming; short ones last even out the finish.
                    let share = work_left / compute.workers.threads();
                    let rows = share.max(SMALLEST_TASK).div_ceil(input.len());
                    let first_row = weights.rows() - band.columns();
                    let out = band.take_columns(rows.next_multiple_of(PANEL_ROWS));
                    work_left -= out.columns() * input.len();
                    tasks.push(Task { weights, first_row, input, quantized, out });
                }
            }
            groups_before += input.len() / GROUP;
        }
    }
    let isa = compute.isa;
    compute.workers.for_each(tasks.into_iter(), |task| task.run(isa));
}

impl QuantizedInput {
    pub fn fill<'a>(
        &mut self,
        compute: Compute<'_>,
        inputs: impl Iterator<Item = &'a [f32]> + Clone,
        columns: usize,
    ) {
        let len = inputs.clone().map(<[f32]>::len).sum::<usize>() / GROUP;
        if self.groups.len() < len {
            self.groups.resize(len, Int8Group::zeroed());
        }
        let isa = compute.isa;
        let mut free = &mut self.groups[..];
        let tiles = inputs.flat_map(|input| input.chunks(TILE_TOKENS * columns)).map(|input| {
            (input, free.split_off_mut(..input.len() / GROUP).expect("there is room for all"))
        });
        compute.workers.for_each(tiles, |(input, out)| {
            for (token, values) in input.chunks_exact(columns).enumerate() {
                isa.quantize_activations(values, &mut out[token..], input.len() / columns);
            }
        });
    }
}

thread_local! {
    static DECODED_ROWS: RefCell<Buffer> = RefCell::default();
}

impl Task<'_> {
    fn run(self, isa: &dyn Isa) {
        if self.quantized.is_empty() { self.run_floats(isa) } else { self.run_integers(isa) }
    }

    fn run_integers(self, isa: &dyn Isa) {
        let Self { weights, first_row, quantized, mut out, .. } = self;
        let first = first_row / PANEL_ROWS;
        let panel_bytes = weights.panel_bytes();
        if let Some(panels) = weights.panels() {
            return isa.matmul_panels(
                weights.dtype(),
                &panels[first * panel_bytes..],
                quantized,
                out,
            );
        }
        // There was nowhere to keep the panels, so each is laid out just before its use.
        let mut panel = vec![0; panel_bytes];
        for index in first..first + out.columns().div_ceil(PANEL_ROWS) {
            weights.pack_panels(index, &mut panel);
            isa.matmul_panels(weights.dtype(), &panel, quantized, out.take_columns(PANEL_ROWS));
        }
    }

    fn run_floats(self, isa: &dyn Isa) {
        let Self { weights, mut first_row, input, mut out, .. } = self;
        if weights.dtype().is_float() {
            while out.columns() > 0 {
                let rows = weights.rows_from(first_row);
                let out = out.take_columns(rows.count());
                first_row += out.columns();
                match weights.dtype() {
                    DType::F16 => isa.matmul_f16(rows, input, out),
                    DType::BF16 => isa.matmul_bf16(rows, input, out),
                    _ => isa.matmul_f32(rows, input, out),
                }
            }
            return;
        }
        DECODED_ROWS.with_borrow_mut(|decoded| {
            for first in (first_row..first_row + out.columns()).step_by(FLOAT_ROWS) {
                let out = out.take_columns(FLOAT_ROWS);
                let decoded = decoded.sized(out.columns() * weights.columns());
                for (row, values) in (first..).zip(decoded.chunks_exact_mut(weights.columns())) {
                    weights.read_row(row, values);
                }
                isa.matmul_f32(Rows::of_f32(decoded, weights.columns()), input, out);
            }
        });
    }
}
