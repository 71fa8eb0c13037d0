//! Caches that are kept for later prompts that start alike.

use std::collections::VecDeque;

use super::sequence::Sequence;
use crate::backend::cache::KvCache;

const MOST_ENTRIES: usize = 32;
/// Unlike pages, recurrent states are never shared, so fewer entries are kept if they are large.
const STATE_BYTES: usize = 256 << 20;
const FEWEST_STATES: usize = 4;

pub(super) fn most_entries(like: &KvCache) -> usize {
    (STATE_BYTES / like.states.bytes().max(1)).clamp(FEWEST_STATES, MOST_ENTRIES)
}

/// The oldest first.
#[derive(Default)]
pub(super) struct PrefixCache(VecDeque<Entry>);

struct Entry {
    cache: KvCache,
    end: End,
}

/// Where an entry ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Where prompts are known to part ways, as after a system prompt.
    Fork,
    /// Somewhere in a recurrent model's prompt.
    Interval,
    /// At the end of a prompt, or for a recurrent model just before it.
    Prompt,
    Answer,
}

impl PrefixCache {
    pub fn caches(&self) -> impl Iterator<Item = &KvCache> {
        self.0.iter().map(|entry| &entry.cache)
    }

    /// Drops the oldest entry. False if there is none.
    pub fn evict(&mut self) -> bool {
        self.0.pop_front().is_some()
    }

    /// Keeps a recurrent state, if it is at one of its pauses.
    pub fn keep_paused(&mut self, Sequence { cache, pauses, .. }: &Sequence) {
        for &(_, end) in pauses.iter().filter(|(len, _)| *len == cache.len() && *len > 0) {
            self.keep(cache.clone(), end);
        }
    }

    /// Also keeps a running sequence's fork and the end of its prompt, if its next step would slide
    /// a window too far to go back to them.
    pub fn checkpoint(&mut self, sequence: &Sequence) {
        self.keep_paused(sequence);
        for (len, end) in [(sequence.fork, End::Fork), (sequence.prompt_len, End::Prompt)] {
            if len > 0 && sequence.cache.is_about_to_lose(len) {
                let mut cache = sequence.cache.clone();
                cache.truncate(len);
                self.keep(cache, end);
            }
        }
    }

    fn keep(&mut self, cache: KvCache, end: End) {
        // A sequence that sits a step out comes here again.
        self.0.retain(|old| old.end != end || old.cache.tokens() != cache.tokens());
        self.push(Entry { cache, end });
    }

    /// Keeps a finished sequence in place of the entries that it continues. Its own checkpoint and
    /// its forks stay, and count as new.
    pub fn finish(&mut self, Sequence { cache, prompt_len, pauses, .. }: &Sequence) {
        let is_start = |old: &Entry| cache.tokens().starts_with(old.cache.tokens());
        let starts: VecDeque<_>;
        (starts, self.0) = self.0.drain(..).partition(is_start);
        self.0.extend(starts.into_iter().filter(|old| match old.end {
            End::Fork | End::Interval => true,
            End::Prompt => {
                old.cache.len() == *prompt_len || pauses.contains(&(old.cache.len(), End::Prompt))
            }
            End::Answer => false,
        }));
        self.push(Entry { cache: cache.clone(), end: End::Answer });
    }

    fn push(&mut self, entry: Entry) {
        let most = most_entries(&entry.cache);
        self.0.push_back(entry);
        if self.0.len() > most {
            // The oldest goes, unless it is the start of a prompt that has a less useful entry.
            let oldest = self.0[0].cache.tokens();
            let interval = self
                .0
                .iter()
                .position(|it| it.end == End::Interval && it.cache.tokens().starts_with(oldest));
            self.0.remove(interval.unwrap_or(0));
        }
    }
}
