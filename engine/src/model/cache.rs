//! What the model remembers of one sequence.

use super::config::Config;
use crate::kernels::kv::{Census, KvShape, KvStore, Pages, with_pages};

/// The keys and values of the tokens fed so far. Get one from
/// [`Engine::new_cache`](crate::Engine::new_cache).
///
/// Memory grows with use. A clone shares memory with its original until they diverge, so forking
/// a sequence is cheap.
#[derive(Clone)]
pub struct KvCache {
    pub(crate) store: KvStore,
    shape: KvShape,
    tokens: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    limit: usize,
    /// The length that the sequence is known to reach.
    pub(crate) reach: usize,
    /// Whether the keys were rotated as LongRoPE rotates a long sequence's.
    pub(crate) is_long: bool,
}

impl KvCache {
    pub(crate) fn new(config: &Config, exact: bool, census: &Census) -> Self {
        let shape = shape_of(config);
        let store = match exact {
            true => KvStore::F32(Pages::new(shape, census)),
            false => KvStore::F16(Pages::new(shape, census)),
        };
        let (tokens, positions, limit) = (Vec::new(), Vec::new(), config.context_length);
        Self { store, shape, tokens, positions, limit, reach: 0, is_long: false }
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
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.positions.truncate(len);
        with_pages!(&mut self.store, pages => pages.fit(self.tokens.len()));
    }

    /// Makes room for tokens, whose keys and values are still to be stored.
    pub(crate) fn append(&mut self, tokens: &[u32], positions: Option<&[u32]>) {
        match positions {
            Some(given) => self.positions.extend(given),
            None => self.positions.extend((self.tokens.len() as u32..).take(tokens.len())),
        }
        self.tokens.extend(tokens);
        with_pages!(&mut self.store, pages => pages.fit(self.tokens.len()));
    }

    pub(crate) fn page_bytes(&self) -> usize {
        with_pages!(&self.store, pages => pages.page_bytes())
    }

    pub(crate) fn page_addresses(&self) -> Vec<usize> {
        with_pages!(&self.store, pages => pages.addresses())
    }

    /// The pages that at least one more token, and up to `len` in all, would add or copy.
    pub(crate) fn pages_to_reach(&self, len: usize) -> usize {
        with_pages!(&self.store, pages => pages.cost(self.len()..len))
    }

    pub(crate) fn suits(&self, config: &Config) -> bool {
        self.shape == shape_of(config)
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache({} of {} tokens)", self.len(), self.limit)
    }
}

fn shape_of(config: &Config) -> KvShape {
    KvShape { layers: config.layers, heads: config.kv_heads, head_dim: config.head_dim }
}
