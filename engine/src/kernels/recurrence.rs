//! The two operations of a state-space layer that remember earlier tokens, and their memory.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Compute;
use super::buffer::Buffer;
use super::isa::{SCAN_LANES, Scan, Strided};
use super::linear_attention;
use super::page_counter::{Counted, PageCounter};
use super::tile::Tile;
use crate::format::tensor::Tensor;
use crate::graph::{Function, State};

/// Values that a state of this kind takes in a sequence's [`States`].
pub(crate) fn state_len(state: State) -> Option<usize> {
    match state {
        State::Kv { .. } => None,
        State::Conv { channels, history } | State::Entries { channels, history, .. } => {
            Some(channels * history)
        }
        State::Matrices(sizes) => Some(linear_attention::state_len(sizes)),
        State::Recurrent { channels, size } => Some(channels.next_multiple_of(SCAN_LANES) * size),
    }
}

/// One sequence's memory in every convolution and scan. Clones share it until one of them writes.
#[derive(Clone)]
pub(crate) struct States {
    /// Where each operation's values lie. Those on a GPU or another rank take no room.
    pub places: Arc<[Range<usize>]>,
    /// Of all operations.
    bytes: usize,
    /// What it counts for in a cache.
    pub counted_bytes: usize,
    page_counter: PageCounter,
    /// `None` before the first token.
    held: Option<Arc<Counted<Line>>>,
}

/// A cache line of values. A vector that straddles two takes twice as long to load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; Line::LEN]);

impl Line {
    const LEN: usize = 16;
}

/// One sequence's memory in one operation, and how many rows of the batch it has.
pub(crate) struct Memory<'a> {
    pub tokens: usize,
    /// The latest inputs, the oldest first; or a state, laid out as its kernel has it.
    pub values: &'a mut [f32],
}

/// What starts `at` values into a history followed by some new rows.
pub(super) fn recalled<'a>(history: &'a [f32], rows: &'a [f32], at: usize) -> &'a [f32] {
    at.checked_sub(history.len()).map_or_else(|| &history[at..], |at| &rows[at..])
}

/// Moves a history on by some new rows.
pub(super) fn remember(history: &mut [f32], rows: &[f32]) {
    let new = rows.len().min(history.len());
    let kept = history.len() - new;
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&rows[rows.len() - new..]);
}

impl States {
    /// It counts for as many pages of `page_bytes` as it would fill, or for its size if that is 0.
    pub fn new(
        states: impl IntoIterator<Item = State>,
        page_bytes: usize,
        page_counter: &PageCounter,
    ) -> Self {
        Self::placed(states.into_iter().map(|state| (state, false)), page_bytes, page_counter)
    }

    /// The same, with whether each is elsewhere.
    pub fn placed(
        states: impl Iterator<Item = (State, bool)>,
        page_bytes: usize,
        page_counter: &PageCounter,
    ) -> Self {
        let (mut end, mut bytes) = (0, 0);
        let place = |(state, is_elsewhere): (State, bool)| {
            let (start, len) = (end, state_len(state)?);
            bytes += len * size_of::<f32>();
            end += if is_elsewhere { 0 } else { len };
            Some(start..end)
        };
        let places = states.filter_map(place).collect();
        let counted_bytes = bytes.next_multiple_of(page_bytes.max(1));
        Self { places, bytes, counted_bytes, page_counter: page_counter.clone(), held: None }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn clear(&mut self) {
        self.held = None;
    }

    /// Its address and bytes, once it has a token.
    pub fn allocation(&self) -> Option<(usize, usize)> {
        self.held.as_ref().map(|held| held.allocation())
    }

    /// The bytes that another token would add.
    pub fn growth(&self) -> usize {
        let is_own = self.held.as_ref().is_some_and(|held| Arc::strong_count(held) == 1);
        if is_own { 0 } else { self.counted_bytes }
    }

    /// The memory of one operation, by its index in `places`.
    pub fn memory(&mut self, index: usize, tokens: usize) -> Memory<'_> {
        let place = self.places[index].clone();
        Memory { tokens, values: &mut bytemuck::cast_slice_mut(&mut self.own().values)[place] }
    }

    /// Counts a state that other ranks are about to write.
    pub fn count(&mut self) {
        if !self.places.is_empty() {
            self.own();
        }
    }

    pub fn export(&self, words: &mut Vec<u32>) {
        self.held
            .iter()
            .for_each(|held| words.extend(bytemuck::cast_slice::<_, u32>(&held.values)));
    }

    pub fn import(&mut self, words: &[u32]) {
        self.clear();
        if !self.places.is_empty() {
            bytemuck::cast_slice_mut(&mut self.own().values).copy_from_slice(words);
        }
    }

    fn own(&mut self) -> &mut Counted<Line> {
        let len = self.places.last().map_or(0, |place| place.end.div_ceil(Line::LEN));
        let blank =
            || self.page_counter.count(vec![Line::zeroed(); len], self.counted_bytes).into();
        Arc::make_mut(self.held.get_or_insert_with(blank))
    }

    /// That of the part on a GPU, which is about to be written.
    #[cfg(feature = "gpu")]
    pub fn lease_mut(&mut self) -> &mut Option<Arc<super::gpu::lease::Lease>> {
        &mut self.own().lease
    }

    /// 0 if no part is on a GPU.
    #[cfg(feature = "gpu")]
    pub fn lease_number(&self) -> usize {
        self.held.as_ref().and_then(|held| held.lease.as_ref()).map_or(0, |lease| lease.number)
    }
}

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
