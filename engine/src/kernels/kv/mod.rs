//! Pages of keys and values, in the layout that attention reads.

mod codec;
mod kv_type;
mod layout;
mod rotation;

use std::ops::Range;
use std::sync::Arc;

use super::page_counter::{Counted, PageCounter};
pub use kv_type::KvType;
pub(crate) use layout::{KvShape, Layout};

/// Tokens in a page.
pub(crate) const PAGE_TOKENS: usize = 64;

/// One sequence's pages. Clones share a page until one of them writes to it.
#[derive(Clone)]
pub(crate) struct Pages {
    pub layout: Arc<Layout>,
    pages: Vec<Arc<Counted<u32>>>,
    page_counter: PageCounter,
}

impl Pages {
    pub fn new(layout: Layout, page_counter: &PageCounter) -> Self {
        Self { layout: layout.into(), pages: Vec::new(), page_counter: page_counter.clone() }
    }

    /// Each page's address, which is equal where sequences share it.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().map(|page| Arc::as_ptr(page).addr())
    }

    /// The pages that hold so many tokens. A model without attention needs none.
    pub fn needed_for(&self, tokens: usize) -> usize {
        if self.layout.page_bytes() == 0 { 0 } else { tokens.div_ceil(PAGE_TOKENS) }
    }

    /// The pages that storing these slots would add or copy.
    pub fn cost(&self, slots: Range<usize>) -> usize {
        let first = slots.start / PAGE_TOKENS;
        let is_own = self.pages.get(first).is_some_and(|page| Arc::strong_count(page) == 1);
        self.needed_for(slots.end).saturating_sub(first + usize::from(is_own))
    }

    /// Adds or drops pages until there are just enough for `tokens`.
    pub fn fit(&mut self, tokens: usize) {
        let count = self.needed_for(tokens);
        let len = self.layout.page_bytes() / size_of::<u32>();
        self.pages.resize_with(count, || self.page_counter.count(vec![0; len], 1).into());
    }

    /// Stores whole rows of keys and values from slot `first` on.
    pub fn store(&mut self, layer: usize, first: usize, keys: &[f32], values: &[f32]) {
        let KvShape { heads, key_dim, value_dim } = self.layout.shape(layer);
        let [mut key_writer, mut value_writer] = self.layout.writers(layer);
        let rows = keys.chunks(heads * key_dim).zip(values.chunks(heads * value_dim));
        for (slot, (key, value)) in (first..).zip(rows) {
            let page = &mut Arc::make_mut(&mut self.pages[slot / PAGE_TOKENS]).values;
            for (head, (key, value)) in key.chunks(key_dim).zip(value.chunks(value_dim)).enumerate()
            {
                let [keys, values] = self.layout.places(layer, head);
                key_writer.store_key(key, slot % PAGE_TOKENS, &mut page[keys]);
                value_writer.store_value(value, slot % PAGE_TOKENS, &mut page[values]);
            }
        }
    }

    /// The keys and the values of one head in one page, as [`Layout`] reads them.
    pub fn head(&self, page: usize, layer: usize, head: usize) -> [&[u32]; 2] {
        self.layout.places(layer, head).map(|place| &self.pages[page].values[place])
    }
}
