//! Bounds the time that a grammar takes during generation, for which the whole batch waits.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How far a grammar may fall behind.
const RESERVE: Duration = Duration::from_secs(1);
/// What it may take for a step, beyond the model's own time.
const PER_STEP: Duration = Duration::from_millis(5);

/// How far a grammar is behind. Its sequences share it, so that many copies gain nothing.
#[derive(Clone, Default)]
pub(crate) struct TimeBudget(Arc<Mutex<Duration>>);

impl TimeBudget {
    fn debt(&self) -> MutexGuard<'_, Duration> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `model_time` is a sequence's share of a step.
    pub fn credit(&self, model_time: Duration) {
        let mut debt = self.debt();
        *debt = debt.saturating_sub(model_time + PER_STEP);
    }

    pub fn charge(&self, since: Instant) {
        // One long pause may be the machine's.
        *self.debt() += since.elapsed().min(RESERVE / 2);
    }

    pub fn is_spent(&self) -> bool {
        *self.debt() > RESERVE
    }
}
