//! The memory that a model's caches will take, known from its configuration alone.

use crate::arch::config::Config;
use crate::backend::cache::KvCache;
use crate::kernels::kv::{KvType, PAGE_TOKENS};
use crate::kernels::page_counter::PageCounter;

impl Config {
    /// How many layers have attention, and so keys and values.
    pub fn attention_layers(&self) -> usize {
        self.empty_cache(KvType::F32).pages.layout.shapes().count()
    }

    /// Bytes of cache for each token.
    pub fn kv_bytes_per_token(&self, kv_type: KvType) -> usize {
        self.empty_cache(kv_type).pages.layout.page_bytes() / PAGE_TOKENS
    }

    /// Bytes that a sequence of any length takes in state-space layers.
    pub fn state_bytes(&self) -> usize {
        self.empty_cache(KvType::F32).states.bytes()
    }

    /// What a [`Session`](crate::Session) counts for one sequence of this length: whole pages.
    pub fn cache_bytes(&self, kv_type: KvType, tokens: usize) -> usize {
        let cache = self.empty_cache(kv_type);
        cache.page_bytes().saturating_mul(cache.pages.needed_for(tokens) + cache.states.pages)
    }

    fn empty_cache(&self, kv_type: KvType) -> KvCache {
        self.with_graph(|graph| {
            KvCache::new(graph, kv_type, self.context_length, &PageCounter::default())
        })
    }
}
