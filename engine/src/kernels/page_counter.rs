//! Counts the pages of cache that exist, whoever holds them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct PageCounter {
    total: Arc<AtomicUsize>,
}

/// Memory that counts for some pages while it lives. So does each clone.
pub(crate) struct Counted<T> {
    pub values: Vec<T>,
    pages: usize,
    counter: PageCounter,
}

impl PageCounter {
    pub fn pages(&self) -> usize {
        self.total.load(Relaxed)
    }

    pub fn count<T>(&self, values: Vec<T>, pages: usize) -> Counted<T> {
        self.total.fetch_add(pages, Relaxed);
        Counted { values, pages, counter: self.clone() }
    }
}

impl<T: Clone> Clone for Counted<T> {
    fn clone(&self) -> Self {
        self.counter.count(self.values.clone(), self.pages)
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.counter.total.fetch_sub(self.pages, Relaxed);
    }
}
