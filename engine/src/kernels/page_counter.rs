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
    /// The place of the rest of it, which is on a GPU. A clone shares that until it is written.
    #[cfg(feature = "gpu")]
    pub lease: Option<Arc<super::gpu::lease::Lease>>,
    bytes: usize,
    counter: PageCounter,
}

impl PageCounter {
    pub fn bytes(&self) -> usize {
        self.total.load(Relaxed)
    }

    pub fn count<T>(&self, values: Vec<T>, bytes: usize) -> Counted<T> {
        self.total.fetch_add(bytes, Relaxed);
        Counted {
            values,
            #[cfg(feature = "gpu")]
            lease: None,
            bytes,
            counter: self.clone(),
        }
    }
}

impl<T> Counted<T> {
    /// Its address, which is equal where sequences share it, and the bytes that it counts for.
    pub fn allocation(&self) -> (usize, usize) {
        (std::ptr::from_ref(self).addr(), self.bytes)
    }
}

impl<T: Clone> Clone for Counted<T> {
    fn clone(&self) -> Self {
        self.counter.total.fetch_add(self.bytes, Relaxed);
        Self {
            values: self.values.clone(),
            #[cfg(feature = "gpu")]
            lease: self.lease.clone(),
            bytes: self.bytes,
            counter: self.counter.clone(),
        }
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.counter.total.fetch_sub(self.bytes, Relaxed);
    }
}
