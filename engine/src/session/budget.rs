//! What a session's memory allows.

use tokscope_base::{Error, Result};

use super::SessionOptions;
use super::prefix_cache::most_entries;
use crate::engine::Engine;

pub(super) struct Budget {
    /// Whole pages of all layers.
    pub bytes: usize,
    /// The longest sequence that fits.
    pub context: usize,
    /// The most tokens that such a sequence can feed at once. A layer with a window holds a
    /// step's tokens as well as its window.
    pub longest_step: usize,
}

impl Budget {
    /// `context` and `step_tokens` are what was asked for.
    pub fn new(
        engine: &Engine,
        options: &SessionOptions,
        context: usize,
        step_tokens: usize,
    ) -> Result<Self> {
        let cache = engine.new_cache();
        let copies = options.max_batch.saturating_add(most_entries(&cache));
        let states = cache.states.counted_bytes.saturating_mul(copies);
        let usual = cache.pages.peak_bytes(context, context).saturating_add(states);
        let bytes = options.cache_bytes.unwrap_or(usual) / cache.page_bytes() * cache.page_bytes();
        // Steps beyond the usual length give way before the context does.
        let step = step_tokens.min(engine.model().config().prefill_chunk());
        let context = largest(context, |tokens| cache.peak_bytes(tokens, step) <= bytes);
        if context == 0 {
            let least = cache.peak_bytes(1, 1);
            return Err(Error::Argument(format!(
                "the KV cache needs at least {least} bytes; give it more memory"
            )));
        }
        let longest_step = largest(usize::MAX, |step| cache.peak_bytes(context, step) <= bytes);
        Ok(Self { bytes, context, longest_step })
    }
}

/// The largest number up to `high` that fits, or else 0.
fn largest(mut high: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        if fits(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
