//! Numbers the pages and states that lie in a device's memory.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Default)]
struct Numbers {
    returned: BTreeSet<usize>,
    issued: usize,
}

/// Hands out the lowest free number, so that a pool need be no larger than its peak.
#[derive(Clone, Default)]
pub(crate) struct Leases(Arc<Mutex<Numbers>>);

/// A place in a pool, which is free again when this is dropped. A cache may be dropped on any thread.
pub(crate) struct Lease {
    pub number: usize,
    from: Leases,
}

impl Leases {
    pub fn take(&self) -> Lease {
        let mut numbers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let number = numbers.returned.pop_first().unwrap_or(numbers.issued);
        numbers.issued = numbers.issued.max(number + 1);
        Lease { number, from: self.clone() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.from.0.lock().unwrap_or_else(PoisonError::into_inner).returned.insert(self.number);
    }
}
