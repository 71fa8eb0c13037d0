//! The texts of the latest responses. The Vercel AI SDK assumes that a server has them, and sends
//! only their ids back.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// How the id of a reasoning item starts.
pub const REASONING_PREFIX: &str = "rs_";
pub const BUDGET_BYTES: usize = 4 << 20;
/// For the id, twice, and the tables.
const ENTRY_BYTES: usize = 256;

#[derive(Clone, Default)]
pub struct RecentMessages(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    texts: HashMap<String, String>,
    /// The oldest first.
    ids: VecDeque<String>,
    bytes: usize,
}

impl RecentMessages {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Option<String> {
        self.table().texts.get(id).cloned()
    }

    pub fn keep(&self, id: &str, text: &str) {
        let Table { texts, ids, bytes } = &mut *self.table();
        texts.insert(id.into(), text.into());
        ids.push_back(id.into());
        *bytes += text.len() + ENTRY_BYTES;
        while *bytes > BUDGET_BYTES
            && let Some(oldest) = ids.pop_front()
        {
            *bytes -= texts.remove(&oldest).map_or(0, |text| text.len()) + ENTRY_BYTES;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_when_the_budget_is_full() {
        let recent = RecentMessages::default();
        let ids = ["a", "b", "c"];
        ids.iter().for_each(|id| recent.keep(id, &"x".repeat(BUDGET_BYTES / 3)));
        assert_eq!(ids.map(|id| recent.get(id).is_some()), [false, true, true]);
    }
}
