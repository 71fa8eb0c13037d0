//! Any rank's side: runs batches on its shard, with the caches that rank 0 has it keep.

use std::collections::HashMap;

use tokscope_base::Result;

use super::{Batch, Engine, Move, RankHook};
use crate::arch::config::Config;
use crate::backend::cache::KvCache;
use crate::backend::copies::Claim;
use crate::backend::feed::{Feed, Logits};
use crate::backend::taps::{Taps, Wanted};
use crate::graph::Node;
use crate::kernels::kv::PAGE_TOKENS;

/// An engine for a shard, and its caches.
pub struct Serving {
    engine: Engine,
    caches: HashMap<u64, KvCache>,
}

impl Serving {
    /// It has no caches yet.
    pub fn new(engine: Engine) -> Self {
        Self { engine, caches: HashMap::new() }
    }

    /// The engine inside.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Whether its kernels have int16 dot products.
    pub fn has_int16(&self) -> bool {
        self.engine.options.kernels.0.int16().is_some()
    }

    /// Its shard's share of the whole model's cache: of the pages or of the state, whichever is more.
    pub fn cache_share(&self, whole: &Config) -> f64 {
        let (own, kv_type) = (self.engine.new_cache(), self.engine.options.kv_type);
        let share = |own: usize, whole: usize| own as f64 / whole.max(1) as f64;
        let of_pages =
            share(own.pages.layout.page_bytes(), whole.kv_bytes_per_token(kv_type) * PAGE_TOKENS);
        of_pages.max(share(own.states.bytes(), whole.state_bytes()))
    }

    fn take(&mut self, Claim { number, source, len }: Claim) -> KvCache {
        let held = match source {
            Some(source) if source == number => self.caches.remove(&source),
            Some(source) => self.caches.get(&source).cloned(),
            None => Some(self.engine.new_cache()),
        };
        let mut cache = held.expect("rank 0 knows what each worker holds");
        cache.truncate(len);
        cache
    }

    /// Drops these caches.
    pub fn free(&mut self, caches: &[u64]) {
        caches.iter().for_each(|number| drop(self.caches.remove(number)));
    }

    /// Returns the rows of the shard's last node. `hook` gets the rows that are wanted of each node.
    pub fn run(
        &mut self,
        batch: &Batch,
        wanted: impl Fn(&Node) -> Wanted,
        hook: RankHook<'_>,
    ) -> Result<&[f32]> {
        let mut caches = Vec::from_iter(batch.feeds.iter().map(|feed| self.take(feed.cache)));
        let feeds = caches.iter_mut().zip(&batch.feeds).map(|(cache, given)| {
            (cache.is_long, cache.keeps_all_pages) = (given.is_long, given.keeps_all_pages);
            let mut feed = Feed::new(cache, &given.tokens);
            feed.positions = given.positions.as_deref();
            feed.logits(match given.logit_rows {
                0 => Logits::None,
                1 => Logits::Last,
                _ => Logits::All,
            })
        });
        let taps = Taps::wanting(self.engine.model.graph(), wanted);
        self.engine.run_pass(&mut Vec::from_iter(feeds), Some((&taps, hook)))?;
        self.caches.extend(batch.feeds.iter().map(|feed| feed.cache.number).zip(caches));
        Ok(self.engine.logits())
    }

    /// What the other side of a move has to [`import`](Self::import). A GPU's caches cannot move.
    pub fn export(&self, Move { source, len, target }: &Move) -> Vec<u32> {
        let mut cache = self.caches[source].clone();
        cache.truncate(*len);
        cache.export(target.len)
    }

    /// Completes a move.
    pub fn import(&mut self, what: &Move, words: &[u32]) {
        let mut cache = self.take(what.target);
        cache.import(words);
        self.caches.insert(what.target.number, cache);
    }
}

impl Batch {
    /// Whether it reads a cache that this move reads or makes on its target.
    pub fn needs(&self, what: &Move) -> bool {
        self.feeds.iter().filter_map(|feed| feed.cache.source).any(|number| what.touches(number))
    }
}

impl Move {
    /// The same for the source of another move.
    pub fn needs(&self, what: &Self) -> bool {
        what.touches(self.source)
    }

    /// The same for the cache that a move to the same worker starts from.
    pub fn follows(&self, what: &Self) -> bool {
        self.target.source.is_some_and(|number| what.touches(number))
    }

    /// Whether it reads or makes this cache on its target.
    pub fn touches(&self, number: u64) -> bool {
        self.target.number == number || self.target.source == Some(number)
    }
}
