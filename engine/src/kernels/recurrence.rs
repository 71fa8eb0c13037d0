//! The two operations of a state-space layer that remember earlier tokens: convolution and scan.

use std::cell::RefCell;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{SCAN_LANES, Scan, Strided};
use super::states::{Memory, recalled, remember};
use super::tile::Tile;
use crate::format::tensor::Tensor;
use crate::graph::Function;

/// A causal convolution of each channel alone, followed by a function.
pub(crate) struct Convolution {
    /// `[tap][channel]`; the last tap meets the token itself.
    taps: Vec<f32>,
    bias: Vec<f32>,
    function: Function,
}

thread_local! {
    static SUMS: RefCell<Buffer> = RefCell::default();
}

impl Convolution {
    /// `taps` has a row for each channel.
    pub fn new(taps: &Tensor, bias: Option<Vec<f32>>, function: Function) -> Self {
        let channels = taps.rows();
        let size = taps.columns();
        let values = taps.to_vec();
        Self {
            taps: (0..values.len())
                .map(|at| values[at % channels * size + at / channels])
                .collect(),
            bias: bias.unwrap_or_else(|| vec![0.0; channels]),
            function,
        }
    }

    pub fn apply(
        &self,
        compute: Compute<'_>,
        memories: &mut [Memory<'_>],
        mut rows: &[f32],
        mut out: &mut [f32],
    ) {
        let isa = compute.isa.rowwise();
        let width = self.bias.len();
        for Memory { tokens, values: history } in memories {
            let rows = rows.split_off(..*tokens * width).expect("the batch has these rows");
            let out = out.split_off_mut(..rows.len()).expect("the batch has these rows");
            compute.for_rows(out, width, |token, out| {
                SUMS.with_borrow_mut(|sums| {
                    let sums = sums.sized(width);
                    sums.copy_from_slice(&self.bias);
                    for (at, taps) in
                        (token * width..).step_by(width).zip(self.taps.chunks_exact(width))
                    {
                        isa.add_products(sums, taps, recalled(history, rows, at));
                    }
                    isa.activation(self.function, sums, out);
                });
            });
            remember(history, rows);
        }
    }
}

/// The rows of the batch that a scan reads.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a> {
    pub input: &'a [f32],
    /// Before softplus.
    pub steps: &'a [f32],
    pub gate: &'a [f32],
    pub b: &'a [f32],
    pub c: &'a [f32],
}

/// The fixed part of a scan: Mamba's A and D.
pub(crate) struct Decay {
    state_size: usize,
    /// Laid out as [`Scan`] has them.
    rates: Vec<f32>,
    skip: Vec<f32>,
}

impl Decay {
    /// `rates` has a row for each channel.
    pub fn new(rates: &Tensor, skip: Vec<f32>) -> Self {
        let state_size = rates.columns();
        let values = rates.to_vec();
        let mut rates = vec![0.0; skip.len().next_multiple_of(SCAN_LANES) * state_size];
        for (at, value) in values.into_iter().enumerate() {
            rates[Scan::place(at / state_size, at % state_size, state_size)] = value;
        }
        Self { state_size, rates, skip }
    }

    /// Channels are independent, so a task is some of one sequence's.
    pub fn scan(
        &self,
        compute: Compute<'_>,
        memories: &mut [Memory<'_>],
        rows: Selection<'_>,
        out: &mut [f32],
    ) {
        let isa = compute.isa;
        let width = self.skip.len();
        let size = self.state_size;
        let mut out = Tile::new(out, width);
        let mut first_row = 0;
        let mut tasks = Vec::new();
        for Memory { tokens, values: state } in memories {
            // A task's state stays in the level-1 cache; a lone token's needs no cache, only size.
            let channels = if *tokens == 1 { 512 } else { 128 };
            let mut band = out.take_rows(*tokens);
            for (first, state) in (0..).step_by(channels).zip(state.chunks_mut(channels * size)) {
                let [input, steps, gate] = [rows.input, rows.steps, rows.gate].map(|all| Strided {
                    values: &all[first_row * width + first..],
                    stride: width,
                });
                let [b, c] = [rows.b, rows.c].map(|all| &all[first_row * size..][..*tokens * size]);
                let rates = &self.rates[first * size..];
                let skip = &self.skip[first..];
                tasks.push(Scan {
                    rates,
                    skip,
                    state,
                    input,
                    steps,
                    gate,
                    b,
                    c,
                    out: band.take_columns(channels),
                });
            }
            first_row += *tokens;
        }
        compute.workers.for_each(tasks.into_iter(), |task| isa.scan(task));
    }
}
