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

    /// Bytes of cache for each token. Layers with a sliding window free theirs again; see
    /// [`cache_bytes`](Self::cache_bytes).
    pub fn kv_bytes_per_token(&self, kv_type: KvType) -> usize {
        self.empty_cache(kv_type).pages.layout.page_bytes() / PAGE_TOKENS
    }

    /// Bytes that a sequence of any length takes in state-space layers.
    pub fn state_bytes(&self) -> usize {
        self.empty_cache(KvType::F32).states.bytes()
    }

    /// What a [`Session`](crate::Session) counts for one sequence of this length: whole pages.
    /// A layer with a sliding window counts for no more than that window, a step and a margin.
    pub fn cache_bytes(&self, kv_type: KvType, tokens: usize) -> usize {
        let cache = self.empty_cache(kv_type);
        let pages = cache.peak_bytes(tokens, self.prefill_chunk()).div_ceil(cache.page_bytes());
        pages.saturating_mul(cache.page_bytes())
    }

    /// See [`Engine::prefill_chunk`](crate::Engine::prefill_chunk).
    pub(crate) fn prefill_chunk(&self) -> usize {
        let experts = self.experts.as_ref();
        experts.map_or(0, |experts| 64 * experts.count / experts.used).clamp(128, 512)
    }

    fn empty_cache(&self, kv_type: KvType) -> KvCache {
        self.with_graph(|graph| {
            KvCache::new(graph.nodes(), kv_type, self.context_length, &PageCounter::default())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Engine, EngineOptions};
    use crate::model::Model;

    #[test]
    fn only_the_full_layers_grow_with_the_context() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/gemma3");
        let model = Model::open(path).unwrap();
        let config = model.config();
        let windowed = config.window.as_ref().unwrap().layers.len();
        let layer_page = PAGE_TOKENS * config.kv_bytes_per_token(KvType::F16) / config.layers;
        let held = |pages: usize| (pages * (config.layers - windowed) + 2 * windowed) * layer_page;
        let mut engine = Engine::new(&model, &EngineOptions::default()).unwrap();
        let mut cache = engine.new_cache();
        for pages in [10, 20] {
            engine.forward(&mut cache, &[7; 10 * PAGE_TOKENS - 1]).unwrap();
            engine.forward(&mut cache, &[7]).unwrap();
            assert_eq!(engine.page_counter.bytes(), held(pages));
        }
        let clone = cache.clone();
        cache.truncate(100);
        assert_eq!(engine.page_counter.bytes(), held(20));
        drop(clone);
        assert_eq!(engine.page_counter.bytes(), 0);
    }
}
