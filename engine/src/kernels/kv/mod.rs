//! Pages of keys and values, in the layout that attention reads.

mod codec;
mod kv_type;
mod layout;
mod rotation;

use std::ops::Range;
use std::sync::Arc;

use super::census::{Census, Tally};
pub use kv_type::KvType;
pub(crate) use layout::{KvShape, Layout};

/// Tokens in a page.
pub(crate) const PAGE_TOKENS: usize = 64;

/// One sequence's pages. Clones share a page until one of them writes to it.
#[derive(Clone)]
pub(crate) struct Pages {
    pub layout: Arc<Layout>,
    pages: Vec<Arc<(Vec<u32>, Tally)>>,
    census: Census,
}

impl Pages {
    pub fn new(shape: KvShape, kv_type: KvType, census: &Census) -> Self {
        Self {
            layout: Layout::new(shape, kv_type).into(),
            pages: Vec::new(),
            census: census.clone(),
        }
    }

    /// Equal for pages that are shared.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().map(|page| Arc::as_ptr(page).addr())
    }

    /// A model without attention needs none.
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
        let (count, len) = (self.needed_for(tokens), self.layout.page_bytes() / size_of::<u32>());
        self.pages.resize_with(count, || (vec![0; len], self.census.count(1)).into());
    }

    /// Stores whole rows of keys and values from slot `first` on.
    pub fn store(&mut self, layer: usize, first: usize, keys: &[f32], values: &[f32]) {
        let (KvShape { heads, head_dim, .. }, mut writer) =
            (self.layout.shape, self.layout.writer());
        let rows = keys.chunks(heads * head_dim).zip(values.chunks(heads * head_dim));
        for (slot, (key, value)) in (first..).zip(rows) {
            let page = &mut Arc::make_mut(&mut self.pages[slot / PAGE_TOKENS]).0;
            for (head, (key, value)) in key.chunks(head_dim).zip(value.chunks(head_dim)).enumerate()
            {
                let [keys, values] = self.layout.places(layer, head);
                writer.store_key(key, slot % PAGE_TOKENS, &mut page[keys]);
                writer.store_value(value, slot % PAGE_TOKENS, &mut page[values]);
            }
        }
    }

    /// The keys and the values of one head in one page, as [`Layout`] reads them.
    pub fn head(&self, page: usize, layer: usize, head: usize) -> [&[u32]; 2] {
        self.layout.places(layer, head).map(|place| &self.pages[page].0[place])
    }
}
