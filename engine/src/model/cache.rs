//! What the model remembers of one sequence.

use super::config::Config;
use crate::kernels::kv::{KvShape, KvStore, Pages, with_pages};

/// The keys and values of the tokens fed so far. Get one from
/// [`Engine::new_cache`](crate::Engine::new_cache).
///
/// Memory grows with use. A clone shares memory with its original until they diverge, so forking
/// a sequence is cheap.
#[derive(Clone)]
pub struct KvCache {
    pub(crate) store: KvStore,
    shape: KvShape,
    len: usize,
    limit: usize,
}

impl KvCache {
    pub(crate) fn new(config: &Config, exact: bool) -> Self {
        let shape = shape_of(config);
        let store =
            if exact { KvStore::F32(Pages::new(shape)) } else { KvStore::F16(Pages::new(shape)) };
        Self { store, shape, len: 0, limit: config.context_length }
    }

    /// Tokens held.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most tokens that this cache accepts; at first, the model's context length.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Sets the limit. Past the context length a model still runs, but writes poorly.
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.resize(len.min(self.len));
    }

    pub(crate) fn resize(&mut self, len: usize) {
        with_pages!(&mut self.store, pages => pages.fit(len));
        self.len = len;
    }

    pub(crate) fn suits(&self, config: &Config) -> bool {
        self.shape == shape_of(config)
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache({} of {} tokens)", self.len, self.limit)
    }
}

fn shape_of(config: &Config) -> KvShape {
    KvShape { layers: config.layers, heads: config.kv_heads, head_dim: config.head_dim }
}
