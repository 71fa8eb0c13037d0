//! What the model remembers of one sequence.

use std::sync::Arc;

use super::copies::Copies;
use crate::graph::{Node, State, keepers};
use crate::kernels::kv::{Keeping, KvShape, KvType, Layout, PAGE_TOKENS, Pages, REWIND_TOKENS};
use crate::kernels::page_counter::PageCounter;
use crate::kernels::states::States;

/// The keys and values of the tokens fed so far, and the state of any state-space layers. Get one
/// from [`Engine::new_cache`](crate::Engine::new_cache).
///
/// Memory grows with use, and in a layer with a sliding window only until that is full. A clone
/// shares memory with its original until they diverge, so forking a sequence is cheap.
///
/// A layer with a window keeps what it takes to go back to 64 tokens before its furthest step.
/// After a step with taps or hooks, it frees nothing more.
#[derive(Clone)]
pub struct KvCache {
    pub(crate) pages: Pages,
    pub(crate) states: States,
    tokens: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    limit: usize,
    /// Pages before a token's own that its entry may be written to.
    earlier_pages: usize,
    /// The length that the sequence is known to reach.
    pub(crate) reach: usize,
    /// Whether the keys were rotated as LongRoPE rotates a long sequence's.
    pub(crate) is_long: bool,
    /// Whether the tokens must be fed again before any other.
    pub(crate) is_stale: bool,
    /// Whether it may hold values that a hook replaced, which could not be computed again.
    pub(crate) keeps_all_pages: bool,
    /// The id of the adapter that its keys and values are computed with.
    pub(crate) adapter: u128,
    /// The number of the engine whose GPU or ranks hold some of it, or 0.
    pub(crate) holder: u64,
    pub(crate) copies: Copies,
}

impl KvCache {
    /// With the state that the nodes declare, in their order.
    pub(crate) fn new(
        nodes: &[Node],
        kv_type: KvType,
        limit: usize,
        page_counter: &PageCounter,
    ) -> Self {
        Self::placed(nodes, kv_type, limit, page_counter, &|_| false)
    }

    /// The same for an engine that runs some of the nodes on a GPU or on other ranks.
    pub(crate) fn placed(
        nodes: &[Node],
        kv_type: KvType,
        limit: usize,
        page_counter: &PageCounter,
        is_elsewhere: &dyn Fn(&Node) -> bool,
    ) -> Self {
        let states = || keepers(nodes).filter_map(|node| Some((node.state?, node)));
        let layers = states().filter_map(|(state, node)| {
            let shape = match state {
                State::Kv { heads, key_dim, value_dim, .. } => {
                    KvShape { heads, key_dim, value_dim }
                }
                State::Entries { channels, rate, .. } => KvShape::of_entries(channels, rate),
                State::Conv { .. } | State::Recurrent { .. } | State::Matrices(_) => return None,
            };
            Some((shape, Keeping { window: node.window(), is_elsewhere: is_elsewhere(node) }))
        });
        let (shapes, layers): (Vec<_>, Vec<_>) = layers.unzip();
        let placed_states = states().map(|(state, node)| (state, is_elsewhere(node)));
        let earlier_pages = states().map(|(state, _)| match state {
            State::Entries { rate, .. } => (rate - 1).div_ceil(PAGE_TOKENS),
            _ => 0,
        });
        let earlier_pages = earlier_pages.max().unwrap_or(0);
        let layout = Layout::new(shapes, kv_type);
        Self {
            states: States::placed(placed_states, layout.page_bytes(), page_counter),
            pages: Pages::keeping(layout, &layers, page_counter),
            tokens: Vec::new(),
            positions: Vec::new(),
            limit,
            earlier_pages,
            reach: 0,
            is_long: false,
            is_stale: false,
            keeps_all_pages: false,
            adapter: 0,
            holder: 0,
            copies: Copies::default(),
        }
    }

    /// Tokens held.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The tokens held.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The most tokens that this cache accepts; at first, the model's context length.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Sets the limit. Past the context length a model still runs, but writes poorly.
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Says how many positions the sequence will span, which matters only with LongRoPE.
    ///
    /// That rotates a whole sequence differently once it outgrows the original context. Without
    /// notice, the cache is computed again at that point, as when transformers generates; with it,
    /// every token gets what one pass over the whole sequence would give.
    pub fn reaching(self, reach: usize) -> Self {
        Self { reach, ..self }
    }

    /// Forgets all but the first `len` tokens.
    ///
    /// A state-space layer cannot go back, so with such a model the next step computes those tokens
    /// again, and loses what a hook replaced in them unless that step replaces it too. A clone from
    /// that length avoids both. Tokens are also computed again, with the same result, if a layer
    /// with a sliding window has freed them: see [`KvCache`].
    pub fn truncate(&mut self, len: usize) {
        if !self.can_go_back_to(len) {
            self.states.clear();
            self.is_stale = len > 0;
        }
        self.tokens.truncate(len);
        self.positions.truncate(len);
        let computed = if self.is_stale { 0 } else { self.len() };
        self.pages.fit(computed);
        self.copies.truncate(computed);
    }

    /// Holds only these tokens, which the next step computes again.
    pub(crate) fn make_stale(&mut self, tokens: Vec<u32>, positions: Vec<u32>) {
        self.truncate(0);
        self.is_stale = !tokens.is_empty();
        (self.tokens, self.positions) = (tokens, positions);
    }

    /// Whether some layer has a state that every token overwrites.
    pub(crate) fn is_recurrent(&self) -> bool {
        !self.states.places.is_empty()
    }

    /// Whether truncating undoes a step at no cost.
    pub(crate) fn can_go_back(&self) -> bool {
        !self.is_recurrent() && !self.is_stale
    }

    /// Whether truncating to `len` costs nothing.
    pub(crate) fn can_go_back_to(&self, len: usize) -> bool {
        len >= self.len() || self.can_go_back() && self.pages.serves(len)
    }

    /// Whether the next step frees what it takes to go back to `len` and a little further.
    pub(crate) fn is_about_to_lose(&self, len: usize) -> bool {
        let slot = len.saturating_sub(REWIND_TOKENS);
        self.can_go_back_to(slot) && !self.pages.serves_after_slide(slot, self.len())
    }

    /// Makes room for tokens, whose keys and values are still to be stored.
    pub(crate) fn append(&mut self, tokens: &[u32], positions: Option<&[u32]>) {
        // Freeing before a step, not after it, lets a step of any length be undone.
        if !self.keeps_all_pages {
            self.pages.slide(self.len());
        }
        match positions {
            Some(given) => self.positions.extend(given),
            None => self.positions.extend((self.tokens.len() as u32..).take(tokens.len())),
        }
        self.tokens.extend(tokens);
        self.pages.fit(self.tokens.len());
    }

    /// Undoes that, before anything has been stored.
    #[cfg(feature = "gpu")]
    pub(crate) fn retract(&mut self, count: usize) {
        let len = self.len() - count;
        self.tokens.truncate(len);
        self.positions.truncate(len);
        self.pages.fit(len);
    }

    /// What a cache of the same shape lacks of this one, if it has the first `shared` tokens.
    pub(crate) fn export(&self, shared: usize) -> Vec<u32> {
        let mut words = vec![self.len() as u32];
        words.extend(self.tokens.iter().chain(&self.positions));
        self.pages.export(self.first_page_after(shared), &mut words);
        self.states.export(&mut words);
        words
    }

    /// Catches up with the cache that was exported for one of this length.
    pub(crate) fn import(&mut self, words: &[u32]) {
        let (len, first_page) = (words[0] as usize, self.first_page_after(self.len()));
        let (tokens, rest) = words[1..].split_at(len);
        let (positions, mut rest) = rest.split_at(len);
        (self.tokens, self.positions) = (tokens.into(), positions.into());
        self.pages.import(first_page, &mut rest);
        self.states.import(rest);
    }

    /// The first page that tokens after so many may be written to.
    fn first_page_after(&self, len: usize) -> usize {
        (len / PAGE_TOKENS).saturating_sub(self.earlier_pages)
    }

    /// A page of all layers. Without attention, a sequence's state is its one page.
    pub(crate) fn page_bytes(&self) -> usize {
        match self.pages.layout.page_bytes() {
            0 => self.states.bytes().max(1),
            bytes => bytes,
        }
    }

    /// The most that a sequence holds on the way to `len` tokens, in steps of up to `step`.
    pub(crate) fn peak_bytes(&self, len: usize, step: usize) -> usize {
        self.pages.peak_bytes(len, step).saturating_add(self.states.counted_bytes)
    }

    /// The address and the bytes of each page, and of the state.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pages.allocations().chain(self.states.allocation())
    }

    /// The most bytes that at least one more token, and up to `len` in all, would add or copy, in
    /// steps of up to `step`.
    pub(crate) fn growth(&self, len: usize, step: usize) -> usize {
        self.page_growth(len, step) + self.states.growth()
    }

    pub(crate) fn page_growth(&self, len: usize, step: usize) -> usize {
        let copied = self.earlier_pages.min(self.len() / PAGE_TOKENS) * self.page_bytes();
        self.pages.growth(self.len()..len, step) + copied
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.pages.layout, &other.pages.layout);
        Arc::ptr_eq(ours, theirs)
            || ours.kv_type == theirs.kv_type
                && ours.shapes().eq(theirs.shapes())
                && self.pages.windows().eq(other.pages.windows())
                && self.states.places == other.states.places
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache({} of {} tokens)", self.len(), self.limit)
    }
}
