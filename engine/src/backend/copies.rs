//! Where a cache lies when ranks hold it.
//!
//! Rank 0's cache then has the tokens and counts the pages, and each *worker* (the ranks that share
//! one instance of the model) keeps a real cache under a number. Clones share the number until one
//! of them is fed, as they share pages.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

/// The numbers that a worker is still to be told are no longer in use.
#[derive(Clone, Default)]
pub(crate) struct Freed(Arc<Mutex<Vec<u64>>>);

impl Freed {
    pub fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Lease {
    number: u64,
    freed: Freed,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.freed.0.lock().unwrap_or_else(PoisonError::into_inner).push(self.number);
    }
}

#[derive(Clone)]
struct WorkerCopy {
    worker: usize,
    /// The tokens of it that are still this cache's. The worker cuts off the rest at its next use.
    len: usize,
    lease: Arc<Lease>,
}

/// Tells a worker which cache is meant: the first `len` tokens of `source`, from now on kept as
/// `number`. Without a source it is new.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub number: u64,
    pub source: Option<u64>,
    pub len: usize,
}

/// At most one for each worker.
#[derive(Clone, Default)]
pub(crate) struct Copies(Vec<WorkerCopy>);

impl Copies {
    pub fn truncate(&mut self, len: usize) {
        self.0.iter_mut().for_each(|copy| copy.len = copy.len.min(len));
        self.0.retain(|copy| copy.len > 0);
    }

    pub fn len_on(&self, worker: usize) -> usize {
        self.0.iter().find(|copy| copy.worker == worker).map_or(0, |copy| copy.len)
    }

    /// The worker and the number of a copy with so many tokens, by choice the earliest worker's.
    pub fn whole(&self, len: usize) -> Option<(usize, u64)> {
        self.0.iter().filter(|it| it.len == len).map(|it| (it.worker, it.lease.number)).min()
    }

    /// A copy that no clone shares, which the worker is about to bring to `len` tokens.
    pub fn claim(&mut self, worker: usize, len: usize, freed: &Freed) -> Claim {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let old = self.0.extract_if(.., |copy| copy.worker == worker).next();
        let (source, held) = old.as_ref().map_or((None, 0), |it| (Some(it.lease.number), it.len));
        let lease = match old.filter(|copy| Arc::strong_count(&copy.lease) == 1) {
            Some(copy) => copy.lease,
            None => Lease { number: LAST.fetch_add(1, Relaxed), freed: freed.clone() }.into(),
        };
        let claim = Claim { number: lease.number, source, len: held };
        self.0.push(WorkerCopy { worker, len, lease });
        claim
    }
}
