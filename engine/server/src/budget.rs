//! A limit on what clients hold while the server waits for them. When it is reached, whoever has
//! kept the server waiting longest makes way, so stalled clients cannot lock out the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// How often a full budget is tried again.
pub const RETRY: Duration = Duration::from_millis(10);

pub struct Budget {
    capacity: usize,
    /// Nobody is evicted sooner after arriving: a burst of quick clients only has to take turns.
    grace: Duration,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    next_ticket: u64,
    used: usize,
    /// By ticket, so the oldest is first.
    holders: BTreeMap<u64, Holder>,
}

struct Holder {
    arrived: Instant,
    size: usize,
    eviction: Arc<Notify>,
}

/// A part of a budget, which is given back when this is dropped.
pub struct Share {
    budget: Arc<Budget>,
    ticket: u64,
}

impl Budget {
    pub fn new(capacity: usize, grace: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, grace, ledger: Mutex::default() })
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes `size` whether or not there is room. `eviction` is notified if it is taken back.
    pub fn share(self: &Arc<Self>, size: usize, arrived: Instant, eviction: Arc<Notify>) -> Share {
        let mut ledger = self.ledger();
        let ticket = ledger.next_ticket;
        ledger.next_ticket += 1;
        ledger.used += size;
        ledger.holders.insert(ticket, Holder { arrived, size, eviction });
        Share { budget: self.clone(), ticket }
    }

    /// Whether `size` more fits, after any evictions.
    pub fn make_room(&self, size: usize) -> bool {
        while self.ledger().used + size > self.capacity {
            if !self.evict_oldest() {
                return false;
            }
        }
        true
    }

    /// False if everybody is too new.
    pub fn evict_oldest(&self) -> bool {
        let mut ledger = self.ledger();
        let is_due = |holder: &Holder| holder.size > 0 && holder.arrived.elapsed() >= self.grace;
        let oldest = ledger.holders.iter().find(|(_, holder)| is_due(holder));
        let evicted = oldest.map(|(&ticket, _)| ticket).and_then(|ticket| ledger.remove(ticket));
        evicted.map(|holder| holder.eviction.notify_one()).is_some()
    }
}

impl Ledger {
    fn remove(&mut self, ticket: u64) -> Option<Holder> {
        self.holders.remove(&ticket).inspect(|holder| self.used -= holder.size)
    }
}

impl Share {
    /// Waits until `more` fits. For an evicted share it never does.
    pub async fn grow(&self, more: usize) {
        while !self.try_grow(more) {
            tokio::time::sleep(RETRY).await;
        }
    }

    fn try_grow(&self, more: usize) -> bool {
        // The oldest may overdraw, or all could be waiting for each other.
        let is_oldest = self.budget.ledger().holders.keys().next() == Some(&self.ticket);
        if !is_oldest && !self.budget.make_room(more) {
            return false;
        }
        let Ledger { used, holders, .. } = &mut *self.budget.ledger();
        let Some(holder) = holders.get_mut(&self.ticket) else { return false };
        holder.size += more;
        *used += more;
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.ledger().remove(self.ticket);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_oldest_makes_way_once_its_grace_is_over() {
        for (grace, evicts) in [(Duration::ZERO, true), (Duration::MAX, false)] {
            let budget = Budget::new(10, grace);
            let evictions: [Arc<Notify>; 3] = Default::default();
            let shares = evictions.clone().map(|it| budget.share(3, Instant::now(), it));
            assert!(shares[2].try_grow(1));
            assert_eq!(shares[2].try_grow(1), evicts);
            let evicted = evictions.map(|it| it.notified().now_or_never().is_some());
            assert_eq!(evicted, [evicts, false, false]);
            // If it is still there, it alone may overdraw.
            assert_eq!(shares[0].try_grow(1), !evicts);
            drop(shares);
            assert_eq!(budget.ledger().used, 0);
        }
    }
}
