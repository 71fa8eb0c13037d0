//! The two operations of a state-space layer that remember earlier tokens, and their memory.

use std::cell::RefCell;
use std::sync::Arc;

use super::Compute;
use super::buffer::Buffer;
use super::census::{Census, Tally};
use super::isa::{SCAN_LANES, Scan, Strided};
use super::tensor::Tensor;
use super::tile::Tile;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StateShape {
    pub layers: usize,
    pub channels: usize,
    /// Earlier tokens that the convolution sees.
    pub history: usize,
    pub state_size: usize,
}

impl StateShape {
    fn layer_len(self) -> usize {
        self.channels * self.history + self.channels.next_multiple_of(SCAN_LANES) * self.state_size
    }

    pub fn bytes(self) -> usize {
        self.layers * self.layer_len() * size_of::<f32>()
    }
}

/// One sequence's memory in every state-space layer. Clones share it until one of them writes.
#[derive(Clone)]
pub(crate) struct States {
    pub shape: StateShape,
    /// How many pages of a cache it counts for.
    pub pages: usize,
    census: Census,
    /// `None` before the first token.
    held: Option<Arc<(Vec<f32>, Tally)>>,
}

/// One sequence's memory in one layer, and how many rows of the batch it has.
pub(crate) struct Memory<'a> {
    tokens: usize,
    /// The convolution's latest inputs, the oldest first.
    history: &'a mut [f32],
    /// Laid out as [`Scan`] has it.
    state: &'a mut [f32],
}

impl States {
    pub fn new(shape: StateShape, pages: usize, census: &Census) -> Self {
        Self { shape, pages, census: census.clone(), held: None }
    }

    pub fn clear(&mut self) {
        self.held = None;
    }

    /// One for each page that it counts for; equal where it is shared.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.held.iter().flat_map(|held| (held.0.as_ptr().addr()..).take(self.pages))
    }

    /// The pages that another token would add.
    pub fn cost(&self) -> usize {
        let is_own = self.held.as_ref().is_some_and(|held| Arc::strong_count(held) == 1);
        if is_own { 0 } else { self.pages }
    }

    pub fn layer(&mut self, layer: usize, tokens: usize) -> Memory<'_> {
        let (shape, len) = (self.shape, self.shape.layer_len());
        let blank = || (vec![0.0; shape.layers * len], self.census.count(self.pages)).into();
        let values =
            &mut Arc::make_mut(self.held.get_or_insert_with(blank)).0[layer * len..][..len];
        let (history, state) = values.split_at_mut(shape.channels * shape.history);
        Memory { tokens, history, state }
    }
}

/// A causal convolution of each channel alone, followed by SiLU.
pub(crate) struct Convolution {
    /// `[tap][channel]`; the last tap meets the token itself.
    taps: Vec<f32>,
    bias: Vec<f32>,
    ones: Vec<f32>,
}

thread_local! {
    static SUMS: RefCell<Buffer> = RefCell::default();
}

impl Convolution {
    /// `taps` has a row for each channel.
    pub fn new(taps: &Tensor, bias: Option<Vec<f32>>) -> Self {
        let (channels, size, values) = (taps.rows(), taps.columns(), taps.to_vec());
        Self {
            taps: (0..values.len())
                .map(|at| values[at % channels * size + at / channels])
                .collect(),
            bias: bias.unwrap_or_else(|| vec![0.0; channels]),
            ones: vec![1.0; channels],
        }
    }

    pub fn apply(
        &self,
        compute: Compute<'_>,
        memories: &mut [Memory<'_>],
        mut rows: &[f32],
        mut out: &mut [f32],
    ) {
        let (isa, width) = (compute.isa, self.bias.len());
        for Memory { tokens, history, .. } in memories {
            let rows = rows.split_off(..*tokens * width).expect("the batch has these rows");
            let out = out.split_off_mut(..rows.len()).expect("the batch has these rows");
            compute.for_rows(out, width, |token, out| {
                SUMS.with_borrow_mut(|sums| {
                    let sums = sums.sized(width);
                    sums.copy_from_slice(&self.bias);
                    for (at, taps) in
                        (token * width..).step_by(width).zip(self.taps.chunks_exact(width))
                    {
                        let seen = at
                            .checked_sub(history.len())
                            .map_or_else(|| &history[at..], |at| &rows[at..]);
                        for ((sum, tap), value) in sums.iter_mut().zip(taps).zip(seen) {
                            *sum += tap * value;
                        }
                    }
                    isa.swiglu(sums, &self.ones, out);
                });
            });
            let new = rows.len().min(history.len());
            let kept = history.len() - new;
            history.copy_within(new.., 0);
            history[kept..].copy_from_slice(&rows[rows.len() - new..]);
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
        let (state_size, values) = (rates.columns(), rates.to_vec());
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
        let (isa, width, size) = (compute.isa, self.skip.len(), self.state_size);
        let (mut out, mut first_row, mut tasks) = (Tile::new(out, width), 0, Vec::new());
        for Memory { tokens, state, .. } in memories {
            // A task's state stays in the level-1 cache; a lone token's needs no cache, only size.
            let (channels, mut band) =
                (if *tokens == 1 { 512 } else { 128 }, out.take_rows(*tokens));
            for (first, state) in (0..).step_by(channels).zip(state.chunks_mut(channels * size)) {
                let [input, steps, gate] = [rows.input, rows.steps, rows.gate].map(|all| Strided {
                    values: &all[first_row * width + first..],
                    stride: width,
                });
                let [b, c] = [rows.b, rows.c].map(|all| &all[first_row * size..][..*tokens * size]);
                let (rates, skip) = (&self.rates[first * size..], &self.skip[first..]);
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
        compute.crew.for_each(tasks.into_iter(), |task| isa.scan(task));
    }
}
