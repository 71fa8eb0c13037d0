//! Multiplies inputs by weight matrices, as a single job for the thread pool.

use std::cell::RefCell;

use bytemuck::Zeroable;

use super::Compute;
use super::buffer::Buffer;
use super::int16::{self, BLOCK, Int16Kernels};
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
    /// Each tile's int16 codes and scales.
    words: Buffer,
}

struct Task<'a> {
    weights: &'a Tensor,
    first_row: usize,
    input: Input<'a>,
    out: Tile<'a>,
}

/// A tile of tokens, in the form that a matrix's kernel takes.
#[derive(Clone, Copy)]
enum Input<'a> {
    Floats(&'a [f32]),
    Int8(&'a [Int8Group]),
    Int16 { kernels: &'a dyn Int16Kernels, words: &'a [f32], exponents: &'a [u8] },
}

/// Whether matmuls with `weights` quantize their input to int8.
pub(crate) fn quantizes_input(weights: &Tensor, exact: bool) -> bool {
    !exact && weights.panel_dtype().scheme().is_some()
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
    let matrices = || batches.iter().flat_map(|batch| &batch.matmuls).map(|(weights, _)| *weights);
    let inputs = batches.iter().map(|batch| batch.input);
    if let Some(weights) = matrices().find(|weights| quantizes_input(weights, compute.exact)) {
        quantized.fill(compute, inputs.clone(), weights.columns());
    }
    if let Some((kernels, weights)) = compute.int16.zip(matrices().find(|it| int16::suits(it))) {
        quantized.fill_int16(compute, kernels, inputs, weights.columns());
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
    let mut words_before = 0;
    let mut tasks = Vec::with_capacity(32);
    for Batch { input, matmuls } in batches {
        let (first_weights, _) = matmuls[0];
        let columns = first_weights.columns();
        let mut outputs =
            matmuls.each_mut().map(|(weights, out)| (*weights, Tile::new(out, weights.rows())));
        for input in input.chunks(TILE_TOKENS * columns) {
            for (weights, out) in &mut outputs {
                let form = match compute.int16.filter(|_| int16::suits(weights)) {
                    Some(kernels) => Input::Int16 {
                        kernels,
                        words: &quantized.words[words_before..],
                        exponents: weight_exponents(compute, kernels, weights),
                    },
                    None if quantizes_input(weights, compute.exact) => {
                        Input::Int8(&quantized.groups[groups_before..][..input.len() / GROUP])
                    }
                    None => Input::Floats(input),
                };
                let mut band = out.take_rows(TILE_TOKENS);
                while band.columns() > 0 {
                    // Long tasks first keep memory streaming; short ones last even out the finish.
                    let share = work_left / compute.workers.threads();
                    let rows = share.max(SMALLEST_TASK).div_ceil(input.len());
                    let first_row = weights.rows() - band.columns();
                    let out = band.take_columns(rows.next_multiple_of(2 * PANEL_ROWS));
                    work_left -= out.columns() * input.len();
                    tasks.push(Task { weights, first_row, input: form, out });
                }
            }
            groups_before += input.len() / GROUP;
            words_before += int16::input_words(input.len() / columns, columns);
        }
    }
    let isa = compute.isa;
    compute.workers.for_each(tasks.into_iter(), |task| task.run(isa));
}

/// Found on a matrix's first use.
fn weight_exponents<'a>(
    compute: Compute<'_>,
    kernels: &dyn Int16Kernels,
    weights: &'a Tensor,
) -> &'a [u8] {
    const TASK_ROWS: usize = 64;
    weights.int16_exponents.get_or_init(|| {
        let blocks = weights.columns() / BLOCK;
        let mut exponents = vec![0; weights.rows() * blocks];
        let tasks = exponents.chunks_mut(TASK_ROWS * blocks).enumerate();
        compute.workers.for_each(tasks, |(task, out)| {
            for (row, out) in (task * TASK_ROWS..).zip(out.chunks_exact_mut(blocks)) {
                kernels.weight_exponents(weights.dtype(), weights.row(row), out);
            }
        });
        exponents
    })
}

impl QuantizedInput {
    pub fn fill_int16<'a>(
        &mut self,
        compute: Compute<'_>,
        kernels: &dyn Int16Kernels,
        inputs: impl Iterator<Item = &'a [f32]> + Clone,
        columns: usize,
    ) {
        let tiles = inputs.flat_map(|input| input.chunks(TILE_TOKENS * columns));
        let words = |tile: &[f32]| int16::input_words(tile.len() / columns, columns);
        let mut free = self.words.sized(tiles.clone().map(words).sum());
        let tasks =
            tiles.map(|tile| (tile, free.split_off_mut(..words(tile)).expect("it was sized")));
        compute.workers.for_each(tasks, |(tile, out)| kernels.quantize_input(tile, columns, out));
    }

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
        match self.input {
            Input::Int8(groups) => self.run_panels(isa, groups),
            Input::Int16 { kernels, words, exponents } => {
                let (dtype, blocks) = (self.weights.dtype(), self.weights.columns() / BLOCK);
                self.for_stored_rows(|first, rows, out| {
                    kernels.matmul(dtype, rows, &exponents[first * blocks..], words, out);
                });
            }
            Input::Floats(input) => match self.weights.dtype() {
                DType::F32 => self.for_stored_rows(|_, rows, out| isa.matmul_f32(rows, input, out)),
                DType::F16 => self.for_stored_rows(|_, rows, out| isa.matmul_f16(rows, input, out)),
                DType::BF16 => {
                    self.for_stored_rows(|_, rows, out| isa.matmul_bf16(rows, input, out))
                }
                _ => self.run_dequantizing(isa, input),
            },
        }
    }

    fn run_panels(self, isa: &dyn Isa, quantized: &[Int8Group]) {
        let Self { weights, first_row, mut out, .. } = self;
        let first = first_row / PANEL_ROWS;
        let panel_bytes = weights.panel_bytes();
        if let Some(panels) = weights.panels() {
            return isa.matmul_panels(
                weights.panel_dtype(),
                &panels[first * panel_bytes..],
                quantized,
                out,
            );
        }
        // There was nowhere to keep the panels, so each is laid out just before its use.
        let mut panel = vec![0; panel_bytes];
        for index in first..first + out.columns().div_ceil(PANEL_ROWS) {
            weights.pack_panels(index, &mut panel);
            isa.matmul_panels(
                weights.panel_dtype(),
                &panel,
                quantized,
                out.take_columns(PANEL_ROWS),
            );
        }
    }

    /// Calls `run` with each stretch of rows that lies together, and the number of its first.
    fn for_stored_rows(self, run: impl Fn(usize, Rows<'_>, Tile<'_>)) {
        let Self { weights, mut first_row, mut out, .. } = self;
        while out.columns() > 0 {
            let rows = weights.rows_from(first_row);
            run(first_row, rows, out.take_columns(rows.count()));
            first_row += rows.count();
        }
    }

    fn run_dequantizing(self, isa: &dyn Isa, input: &[f32]) {
        let Self { weights, first_row, mut out, .. } = self;
        DECODED_ROWS.with_borrow_mut(|decoded| {
            for first in (first_row..first_row + out.columns()).step_by(FLOAT_ROWS) {
                let out = out.take_columns(FLOAT_ROWS);
                let decoded = decoded.sized(out.columns() * weights.columns());
                for (row, values) in (first..).zip(decoded.chunks_exact_mut(weights.columns())) {
                    weights.read_row(row, values);
                }
                isa.matmul_f32(Rows::of(decoded, weights.columns()), input, out);
            }
        });
    }
}
