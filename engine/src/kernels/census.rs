//! Counts the pages of cache that exist, whoever holds them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Census(Arc<AtomicUsize>);

/// Counts for some pages while it lives, and so does each clone.
pub(crate) struct Tally(Census, usize);

impl Census {
    pub fn pages(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn count(&self, pages: usize) -> Tally {
        self.0.fetch_add(pages, Relaxed);
        Tally(self.clone(), pages)
    }
}

impl Clone for Tally {
    fn clone(&self) -> Self {
        self.0.count(self.1)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}
