//! Pages of keys and values, in the layout that attention reads.

mod codec;
pub(crate) mod coded_space;
pub(crate) mod integers;
mod kv_type;
mod layout;
mod page_table;
mod rotation;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::page_counter::PageCounter;
pub use kv_type::KvType;
pub(crate) use layout::{KvShape, Layout};
use page_table::PageTable;

/// Tokens in a page.
pub(crate) const PAGE_TOKENS: usize = 64;
/// A layer with a window keeps what it takes to go back this far before the start of a step.
pub(crate) const REWIND_TOKENS: usize = 64;

/// One sequence's pages. Clones share a page until one of them writes to it.
///
/// [`Layout`] describes a page of all layers. That is stored in one piece for each size of window,
/// so that the pieces can be freed apart.
#[derive(Clone)]
pub(crate) struct Pages {
    pub layout: Arc<Layout>,
    homes: Arc<[Home]>,
    tables: Vec<PageTable>,
    page_counter: PageCounter,
}

/// How one layer's tokens are kept.
#[derive(Clone, Copy, Default)]
pub(crate) struct Keeping {
    pub window: Option<usize>,
    /// On a GPU or another rank. Its pages count as the others do, but take no memory here.
    pub is_elsewhere: bool,
}

/// Where a layer is stored.
#[derive(Clone, Copy)]
struct Home {
    table: usize,
    /// The words that earlier layers have in other tables, or elsewhere.
    words_elsewhere: usize,
}

impl Home {
    fn places(self, layout: &Layout, layer: usize, head: usize) -> [Range<usize>; 2] {
        let shift = self.words_elsewhere;
        layout.places(layer, head).map(|place| place.start - shift..place.end - shift)
    }
}

impl Pages {
    /// Every layer keeps every token.
    pub fn new(layout: Layout, page_counter: &PageCounter) -> Self {
        let layers = vec![Keeping::default(); layout.shapes().count()];
        Self::keeping(layout, &layers, page_counter)
    }

    pub fn keeping(layout: Layout, layers: &[Keeping], page_counter: &PageCounter) -> Self {
        let mut tables: Vec<PageTable> = Vec::new();
        let mut homes = Vec::new();
        let mut start = 0;
        for (layer, &Keeping { window, is_elsewhere }) in layers.iter().enumerate() {
            let window = window.unwrap_or(usize::MAX);
            let table = tables.iter().position(|it| it.window == window).unwrap_or_else(|| {
                tables.push(PageTable::new(window));
                tables.len() - 1
            });
            let [_, last] = layout.places(layer, layout.shape(layer).heads - 1);
            homes.push(Home { table, words_elsewhere: start - tables[table].own_words });
            tables[table].page_words += last.end - start;
            tables[table].own_words += if is_elsewhere { 0 } else { last.end - start };
            start = last.end;
        }
        let page_counter = page_counter.clone();
        Self { layout: layout.into(), homes: homes.into(), tables, page_counter }
    }

    /// Each layer's window.
    pub fn windows(&self) -> impl Iterator<Item = usize> {
        self.homes.iter().map(|home| self.tables[home.table].window)
    }

    /// Each page's address and bytes.
    pub fn allocations(&self) -> impl Iterator<Item = (usize, usize)> {
        self.tables.iter().flat_map(PageTable::allocations)
    }

    /// The most that a sequence holds on the way to `tokens`, in steps of up to `step` tokens.
    pub fn peak_bytes(&self, tokens: usize, step: usize) -> usize {
        self.tables.iter().map(|it| it.peak_bytes(tokens, step)).fold(0, usize::saturating_add)
    }

    /// The most bytes that storing these slots would add or copy, in such steps.
    pub fn growth(&self, slots: Range<usize>, step: usize) -> usize {
        self.tables.iter().map(|table| table.growth(slots.clone(), step)).sum()
    }

    /// Whether every layer still holds all that a token in `slot` sees.
    pub fn serves(&self, slot: usize) -> bool {
        self.tables.iter().all(|table| table.serves(slot))
    }

    /// Whether they would, after sliding to `start`.
    pub fn serves_after_slide(&self, slot: usize, start: usize) -> bool {
        self.tables.iter().all(|table| table.serves_after_slide(slot, start))
    }

    /// Frees the pages that have left their window by slot `start`, but for [`REWIND_TOKENS`].
    pub fn slide(&mut self, start: usize) {
        self.tables.iter_mut().for_each(|table| table.slide(start));
    }

    /// Adds or drops pages at the end until there are just enough for `tokens`.
    pub fn fit(&mut self, tokens: usize) {
        self.tables.iter_mut().for_each(|table| table.fit(tokens, &self.page_counter));
    }

    /// Appends the pages from `first` on, and all that lie in a window.
    pub fn export(&self, first: usize, words: &mut Vec<u32>) {
        self.tables.iter().for_each(|table| table.export(first, words));
    }

    /// Takes those from the start of `words`, in place of its own.
    pub fn import(&mut self, first: usize, words: &mut &[u32]) {
        self.tables.iter_mut().for_each(|table| table.import(first, words, &self.page_counter));
    }

    /// Stores whole rows of keys and values from slot `first` on.
    pub fn store(&mut self, layer: usize, first: usize, keys: &[f32], values: &[f32]) {
        let KvShape { heads, key_dim, value_dim } = self.layout.shape(layer);
        let home = self.homes[layer];
        let [mut key_writer, mut value_writer] = self.layout.writers(layer);
        let rows = keys.chunks(heads * key_dim).zip(values.chunks(heads * value_dim));
        for (slot, (key, value)) in (first..).zip(rows) {
            let page = &mut self.tables[home.table].page_mut(slot / PAGE_TOKENS).values;
            for (head, (key, value)) in key.chunks(key_dim).zip(value.chunks(value_dim)).enumerate()
            {
                let [keys, values] = home.places(&self.layout, layer, head);
                key_writer.store_key(key, slot % PAGE_TOKENS, &mut page[keys]);
                value_writer.store_value(value, slot % PAGE_TOKENS, &mut page[values]);
            }
        }
    }

    /// Stores floats over the slots from `first` on, in a layer [for entries](KvShape::of_entries).
    pub fn store_entry(&mut self, layer: usize, first: usize, entry: &[f32]) {
        let (home, per_slot) = (self.homes[layer], self.layout.shape(layer).value_dim);
        let [_, place] = home.places(&self.layout, layer, 0);
        for (slot, part) in (first..).zip(entry.chunks(per_slot)) {
            let page = self.tables[home.table].page_mut(slot / PAGE_TOKENS);
            let page = &mut page.values[place.clone()];
            page[slot % PAGE_TOKENS * per_slot..][..part.len()].copy_from_slice(cast_slice(part));
        }
    }

    pub fn load_entry(&self, layer: usize, first: usize, mut out: &mut [f32]) {
        let per_slot = self.layout.shape(layer).value_dim;
        let mut start = first % PAGE_TOKENS * per_slot;
        for page in first / PAGE_TOKENS.. {
            let [_, words] = self.head(page, layer, 0);
            let len = out.len().min(words.len() - start);
            let part = out.split_off_mut(..len).expect("it is no longer");
            part.copy_from_slice(cast_slice(&words[start..][..len]));
            if out.is_empty() {
                return;
            }
            start = 0;
        }
    }

    /// The keys and the values of one head in one page, as [`Layout`] reads them. A page that has
    /// left the layer's window holds those of other tokens.
    pub fn head(&self, page: usize, layer: usize, head: usize) -> [&[u32]; 2] {
        let home = self.homes[layer];
        let page = self.tables[home.table].page(page);
        home.places(&self.layout, layer, head).map(|place| &page[place])
    }
}

#[cfg(feature = "gpu")]
impl Pages {
    fn table_with(&self, window: Option<usize>) -> usize {
        let window = window.unwrap_or(usize::MAX);
        self.tables.iter().position(|table| table.window == window).expect("a layer has it")
    }

    /// That of a page that is about to be written, in the layers with this window.
    pub fn lease_mut(
        &mut self,
        window: Option<usize>,
        page: usize,
    ) -> &mut Option<Arc<super::gpu::lease::Lease>> {
        let table = self.table_with(window);
        &mut self.tables[table].page_mut(page).lease
    }

    /// The first page that those layers hold, and the leases from there on.
    pub fn lease_numbers(&self, window: Option<usize>) -> (usize, impl Iterator<Item = usize>) {
        let (first, pages) = self.tables[self.table_with(window)].held();
        (first, pages.map(|page| page.lease.as_ref().expect("it has been written").number))
    }
}
