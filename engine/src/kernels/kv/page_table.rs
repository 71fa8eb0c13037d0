//! One sequence's pages for the layers that have the same window.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{PAGE_TOKENS, REWIND_TOKENS};
use crate::kernels::page_counter::{Counted, PageCounter};

#[derive(Clone)]
pub(super) struct PageTable {
    /// A token sees this many, itself included. `usize::MAX` for full attention.
    pub window: usize,
    pub page_words: usize,
    /// Those of them that are in this process's memory.
    pub own_words: usize,
    /// The pages before this one have been freed.
    first: usize,
    pages: VecDeque<Arc<Counted<u32>>>,
}

impl PageTable {
    pub fn new(window: usize) -> Self {
        Self { window, page_words: 0, own_words: 0, first: 0, pages: VecDeque::new() }
    }

    fn page_bytes(&self) -> usize {
        self.page_words * size_of::<u32>()
    }

    /// The first page that the token in `slot` sees.
    fn first_seen(&self, slot: usize) -> usize {
        slot.saturating_sub(self.window - 1) / PAGE_TOKENS
    }

    /// The first page that is kept during a step from `slot` on.
    fn first_kept(&self, slot: usize) -> usize {
        self.first_seen(slot.saturating_sub(REWIND_TOKENS))
    }

    /// Whether it holds all that a token in `slot` sees.
    pub fn serves(&self, slot: usize) -> bool {
        self.first <= self.first_seen(slot)
    }

    /// Whether it would, after sliding to `start`.
    pub fn serves_after_slide(&self, slot: usize, start: usize) -> bool {
        self.first.max(self.first_kept(start)) <= self.first_seen(slot)
    }

    /// Frees the pages that a step from slot `start` on does not keep.
    pub fn slide(&mut self, start: usize) {
        let freed = self.first_kept(start).saturating_sub(self.first);
        self.pages.drain(..freed);
        self.first += freed;
    }

    /// Adds or drops pages at the end until there are just enough for `tokens`.
    pub fn fit(&mut self, tokens: usize, counter: &PageCounter) {
        let end = tokens.div_ceil(PAGE_TOKENS);
        let (words, bytes) = (self.own_words, self.page_bytes());
        self.first = self.first.min(end);
        self.pages.resize_with(end - self.first, || counter.count(vec![0; words], bytes).into());
    }

    /// The most that it holds on the way to `tokens`, in steps of up to `step` tokens.
    pub fn peak_bytes(&self, tokens: usize, step: usize) -> usize {
        let kept = (self.window - 1).saturating_add(REWIND_TOKENS).saturating_add(step);
        // The kept tokens may start at a page's last slot.
        let pages = kept.saturating_add(PAGE_TOKENS - 1).min(tokens).div_ceil(PAGE_TOKENS);
        pages.saturating_mul(self.page_bytes())
    }

    /// The most that storing these slots would add, in steps of up to `step` tokens.
    pub fn growth(&self, slots: Range<usize>, step: usize) -> usize {
        let is_own = |page: &&Arc<_>| Arc::strong_count(page) == 1;
        let (first, end) = (slots.start / PAGE_TOKENS, slots.end.div_ceil(PAGE_TOKENS));
        let is_started = self.pages.get(first - self.first).filter(is_own).is_some();
        let added = end.saturating_sub(first + usize::from(is_started)) * self.page_bytes();
        if self.first_kept(slots.end) <= self.first {
            return added;
        }
        // New pages take the place of freed ones, unless another sequence keeps those.
        let own = self.pages.iter().filter(is_own).count() * self.page_bytes();
        added.min(self.peak_bytes(slots.end, step.min(slots.len())).saturating_sub(own))
    }

    /// How many of its pages stay when another table's are imported from page `first` on.
    fn kept_on_import(&self, first: usize) -> usize {
        if self.window == usize::MAX { first } else { 0 }
    }

    pub fn export(&self, first: usize, words: &mut Vec<u32>) {
        let pages = self.pages.range(self.kept_on_import(first)..);
        words.extend([self.first as u32, pages.len() as u32]);
        pages.for_each(|page| words.extend(&page.values));
    }

    pub fn import(&mut self, first: usize, words: &mut &[u32], counter: &PageCounter) {
        let mut take = |len: usize| words.split_off(..len).expect("the tables are alike");
        let (first_held, count) = (take(1)[0], take(1)[0]);
        let (len, bytes) = (self.own_words, self.page_bytes());
        self.first = first_held as usize;
        self.pages.truncate(self.kept_on_import(first));
        self.pages.extend((0..count).map(|_| counter.count(take(len).into(), bytes).into()));
    }

    pub fn allocations(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pages.iter().map(|page| page.allocation())
    }

    /// A freed page reads as the first that is kept. Attention scores whole segments, and
    /// ignores the slots before its window.
    pub fn page(&self, page: usize) -> &[u32] {
        &self.pages[page.saturating_sub(self.first)].values
    }

    pub fn page_mut(&mut self, page: usize) -> &mut Counted<u32> {
        Arc::make_mut(&mut self.pages[page - self.first])
    }

    /// The first page that it holds, and all that it holds.
    #[cfg(feature = "gpu")]
    pub fn held(&self) -> (usize, impl Iterator<Item = &Counted<u32>>) {
        (self.first, self.pages.iter().map(|page| &**page))
    }
}
