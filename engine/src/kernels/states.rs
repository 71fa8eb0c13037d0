//! What convolutions, scans and sparse attention remember of a sequence, outside its pages.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::buffer::CacheLine;
use super::isa::SCAN_LANES;
use super::linear_attention;
use super::page_counter::{Counted, PageCounter};
use crate::graph::State;

/// Values that a state of this kind takes in a sequence's [`States`].
fn state_len(state: State) -> Option<usize> {
    match state {
        State::Kv { .. } => None,
        State::Conv { channels, history } | State::Entries { channels, history, .. } => {
            Some(channels * history)
        }
        State::Matrices(sizes) => Some(linear_attention::state_len(sizes)),
        State::Recurrent { channels, size } => Some(channels.next_multiple_of(SCAN_LANES) * size),
    }
}

/// One sequence's memory in all those operations. Clones share it until one of them writes.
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
    held: Option<Arc<Counted<CacheLine>>>,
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

    fn own(&mut self) -> &mut Counted<CacheLine> {
        let len = self.places.last().map_or(0, |place| place.end.div_ceil(CacheLine::LEN));
        let blank =
            || self.page_counter.count(vec![CacheLine::zeroed(); len], self.counted_bytes).into();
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
