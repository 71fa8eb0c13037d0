//! What the model remembers of one sequence.

use std::sync::Arc;

use crate::graph::{Graph, State};
use crate::kernels::kv::{KvShape, KvType, Layout, PAGE_TOKENS, Pages};
use crate::kernels::page_counter::PageCounter;
use crate::kernels::recurrence::States;

/// The keys and values of the tokens fed so far, and the state of any state-space layers. Get one
/// from [`Engine::new_cache`](crate::Engine::new_cache).
///
/// Memory grows with use. A clone shares memory with its original until they diverge, so forking
/// a sequence is cheap.
#[derive(Clone)]
pub struct KvCache {
    pub(crate) pages: Pages,
    pub(crate) states: States,
    tokens: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    limit: usize,
    /// The length that the sequence is known to reach.
    pub(crate) reach: usize,
    /// Whether the keys were rotated as LongRoPE rotates a long sequence's.
    pub(crate) is_long: bool,
    /// Whether the tokens must be fed again before any other.
    pub(crate) is_stale: bool,
}

impl KvCache {
    /// With the state that the graph's nodes declare, in their order.
    pub(crate) fn new(
        graph: &Graph,
        kv_type: KvType,
        limit: usize,
        page_counter: &PageCounter,
    ) -> Self {
        let states = graph.nodes().iter().filter_map(|node| node.state);
        let shapes = states.clone().filter_map(|state| match state {
            State::Kv { heads, key_dim, value_dim, .. } => {
                Some(KvShape { heads, key_dim, value_dim })
            }
            State::Conv { .. } | State::Recurrent { .. } => None,
        });
        let layout = Layout::new(shapes, kv_type);
        Self {
            states: States::new(states, layout.page_bytes(), page_counter),
            pages: Pages::new(layout, page_counter),
            tokens: Vec::new(),
            positions: Vec::new(),
            limit,
            reach: 0,
            is_long: false,
            is_stale: false,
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
    /// that length avoids both.
    pub fn truncate(&mut self, len: usize) {
        if len < self.len() && !self.can_go_back() {
            self.states.clear();
            self.is_stale = len > 0;
        }
        self.tokens.truncate(len);
        self.positions.truncate(len);
        self.pages.fit(self.tokens.len());
    }

    /// Whether truncating costs nothing.
    pub(crate) fn can_go_back(&self) -> bool {
        self.states.places.is_empty()
    }

    /// Makes room for tokens, whose keys and values are still to be stored.
    pub(crate) fn append(&mut self, tokens: &[u32], positions: Option<&[u32]>) {
        match positions {
            Some(given) => self.positions.extend(given),
            None => self.positions.extend((self.tokens.len() as u32..).take(tokens.len())),
        }
        self.tokens.extend(tokens);
        self.pages.fit(self.tokens.len());
    }

    /// Without attention, a sequence's state is its one page.
    pub(crate) fn page_bytes(&self) -> usize {
        match self.pages.layout.page_bytes() {
            0 => self.states.bytes(),
            bytes => bytes,
        }
    }

    /// The longest sequence that so many pages hold.
    pub(crate) fn capacity(&self, pages: usize) -> usize {
        match pages.checked_sub(self.states.pages) {
            None => 0,
            Some(_) if self.pages.needed_for(1) == 0 => usize::MAX,
            Some(pages) => pages.saturating_mul(PAGE_TOKENS),
        }
    }

    pub(crate) fn page_addresses(&self) -> impl Iterator<Item = usize> {
        self.pages.addresses().chain(self.states.addresses())
    }

    /// The pages that at least one more token, and up to `len` in all, would add or copy.
    pub(crate) fn pages_to_reach(&self, len: usize) -> usize {
        self.pages.cost(self.len()..len) + self.states.cost()
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.pages.layout, &other.pages.layout);
        let is_same_layout = || ours.kv_type == theirs.kv_type && ours.shapes().eq(theirs.shapes());
        Arc::ptr_eq(ours, theirs) || is_same_layout() && self.states.places == other.states.places
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache({} of {} tokens)", self.len(), self.limit)
    }
}
