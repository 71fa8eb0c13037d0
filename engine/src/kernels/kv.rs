//! Pages of keys and values, in the layout that attention reads.

use std::sync::{Arc, Weak};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::isa::{Isa, Mix};

/// Tokens in a page.
pub(crate) const PAGE_TOKENS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
}

impl KvShape {
    /// Values in one head's keys, or its values, in one page.
    fn head_len(self) -> usize {
        PAGE_TOKENS * self.head_dim
    }

    fn head_start(self, layer: usize, head: usize) -> usize {
        (layer * self.heads + head) * 2 * self.head_len()
    }
}

/// A number format that pages can hold.
pub(crate) trait KvElement: bytemuck::Pod + Send + Sync {
    fn narrow(values: &[f32], out: &mut [Self]);

    fn mix(isa: &dyn Isa, mix: Mix<'_, Self>);
}

impl KvElement for f32 {
    fn narrow(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
    }

    fn mix(isa: &dyn Isa, mix: Mix<'_, Self>) {
        isa.mix_f32(mix);
    }
}

impl KvElement for f16 {
    fn narrow(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
    }

    fn mix(isa: &dyn Isa, mix: Mix<'_, Self>) {
        isa.mix_f16(mix);
    }
}

/// Counts the pages that exist, whoever holds them.
#[derive(Default)]
pub(crate) struct Census(Arc<()>);

impl Census {
    pub fn pages(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

#[derive(Clone)]
struct Page<T> {
    values: Vec<T>,
    _counted: Option<Arc<()>>,
}

/// One sequence's pages. Clones share a page until one of them writes to it.
///
/// A page holds, for each layer and head, the keys as `[channel][token]` and then the values as
/// `[token][channel]`, so that both products of attention run along rows.
#[derive(Clone)]
pub(crate) struct Pages<T> {
    shape: KvShape,
    pages: Vec<Arc<Page<T>>>,
    census: Weak<()>,
}

impl<T: KvElement> Pages<T> {
    pub fn new(shape: KvShape, census: &Census) -> Self {
        Self { shape, pages: Vec::new(), census: Arc::downgrade(&census.0) }
    }

    pub fn page_bytes(&self) -> usize {
        self.shape.head_start(self.shape.layers, 0) * size_of::<T>()
    }

    /// Equal for pages that are shared.
    pub fn addresses(&self) -> Vec<usize> {
        self.pages.iter().map(|page| Arc::as_ptr(page).addr()).collect()
    }

    /// The pages that storing these slots would add or copy.
    pub fn cost(&self, slots: std::ops::Range<usize>) -> usize {
        let first = slots.start / PAGE_TOKENS;
        let is_own = self.pages.get(first).is_some_and(|page| Arc::strong_count(page) == 1);
        slots.end.div_ceil(PAGE_TOKENS) - first - usize::from(is_own)
    }

    /// Adds or drops pages until there are just enough for `tokens`.
    pub fn fit(&mut self, tokens: usize) {
        let len = self.shape.head_start(self.shape.layers, 0);
        let blank = || Page { values: bytemuck::zeroed_vec(len), _counted: self.census.upgrade() };
        self.pages.resize_with(tokens.div_ceil(PAGE_TOKENS), || blank().into());
    }

    /// Stores whole rows of keys and values from slot `first` on.
    pub fn store(&mut self, layer: usize, first: usize, keys: &[f32], values: &[f32]) {
        let shape = self.shape;
        let (dim, width) = (shape.head_dim, shape.heads * shape.head_dim);
        let mut narrowed = vec![T::zeroed(); width];
        for (slot, (key, value)) in (first..).zip(keys.chunks(width).zip(values.chunks(width))) {
            let page = &mut Arc::make_mut(&mut self.pages[slot / PAGE_TOKENS]).values;
            let token = slot % PAGE_TOKENS;
            T::narrow(key, &mut narrowed);
            for (head, (key, value)) in narrowed.chunks(dim).zip(value.chunks(dim)).enumerate() {
                let (keys, values) =
                    page[shape.head_start(layer, head)..].split_at_mut(shape.head_len());
                for (channel, key) in keys.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(key) {
                    channel[token] = *key;
                }
                T::narrow(value, &mut values[token * dim..][..dim]);
            }
        }
    }

    /// The keys and the values of one head in one page.
    pub fn head(&self, page: usize, layer: usize, head: usize) -> (&[T], &[T]) {
        let len = self.shape.head_len();
        self.pages[page].values[self.shape.head_start(layer, head)..][..2 * len].split_at(len)
    }
}

/// Pages of any storage type.
#[derive(Clone)]
pub(crate) enum KvStore {
    F32(Pages<f32>),
    F16(Pages<f16>),
}

/// Evaluates `$body` with `$pages` bound to the typed pages of `$store`.
macro_rules! with_pages {
    ($store:expr, $pages:ident => $body:expr) => {
        match $store {
            $crate::kernels::kv::KvStore::F32($pages) => $body,
            $crate::kernels::kv::KvStore::F16($pages) => $body,
        }
    };
}
pub(crate) use with_pages;
