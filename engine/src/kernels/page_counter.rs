//! Counts the memory in the pages of cache that exist, whoever holds them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct PageCounter {
    total: Arc<AtomicUsize>,
}

/// Memory that counts for some bytes while it lives. So does each clone.
pub(crate) struct Counted<T> {
    pub values: Vec<T>,
    bytes: usize,
    counter: PageCounter,
}

impl PageCounter {
    pub fn bytes(&self) -> usize {
        self.total.load(Relaxed)
    }

    pub fn count<T>(&self, values: Vec<T>, bytes: usize) -> Counted<T> {
        self.total.fetch_add(bytes, Relaxed);
        Counted { values, bytes, counter: self.clone() }
    }
}

impl<T> Counted<T> {
    /// Its address, which is equal where sequences share it, and the bytes that it counts for.
    pub fn allocation(&self) -> (usize, usize) {
        (self.values.as_ptr().addr(), self.bytes)
    }
}

impl<T: Clone> Clone for Counted<T> {
    fn clone(&self) -> Self {
        self.counter.count(self.values.clone(), self.bytes)
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.counter.total.fetch_sub(self.bytes, Relaxed);
    }
}
