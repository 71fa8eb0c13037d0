//! Decides which sequences run, what they share and how many tokens each gets in a step.
//!
//! Pages go to running sequences first, the oldest first. What is left keeps the caches of finished
//! ones, for later prompts that start alike.

use std::collections::VecDeque;

use super::common_start;
use super::request::RequestId;
use super::sequence::Sequence;
use crate::engine::Engine;
use crate::model::cache::KvCache;

const MOST_KEPT: usize = 32;
/// A step's wait for another sequence is worth it for this many tokens.
const WORTH_WAITING: usize = 16;

pub(super) struct Scheduler {
    pub max_batch: usize,
    step_tokens: usize,
    pub page_limit: usize,
    /// Both are in the order of submission.
    pub running: Vec<Sequence>,
    pub waiting: VecDeque<Sequence>,
    /// The oldest first.
    kept: VecDeque<KvCache>,
    pub preemptions: u64,
}

fn distinct_pages<'a>(caches: impl Iterator<Item = &'a KvCache>) -> usize {
    let mut addresses: Vec<_> = caches.flat_map(KvCache::page_addresses).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses.len()
}

/// Empties a cache that LongRoPE has made stale, so that it is computed again a chunk at a time.
fn choose_rotation(sequence: &mut Sequence, engine: &Engine) {
    let Sequence { cache, tokens, .. } = sequence;
    cache.reach = tokens.len();
    if cache.is_long != engine.model().config().rope.is_long(cache.reach) {
        cache.is_long = !cache.is_long;
        cache.truncate(0);
    }
}

impl Scheduler {
    pub fn new(max_batch: usize, step_tokens: usize, page_limit: usize) -> Self {
        let (running, waiting, kept) = Default::default();
        Self { max_batch, step_tokens, page_limit, running, waiting, kept, preemptions: 0 }
    }

    /// The tokens that each running sequence feeds in the next step.
    pub fn plan(&mut self, engine: &Engine) -> Vec<usize> {
        self.running.iter_mut().for_each(|sequence| choose_rotation(sequence, engine));
        while self.is_overbooked() {
            let youngest = self.running.pop().expect("several are running");
            self.send_back(youngest);
            self.preemptions += 1;
        }
        self.admit(engine);
        self.share_step()
    }

    /// Drops kept caches until the running sequences can grow by so many tokens.
    pub fn make_room(&mut self, engine: &Engine, counts: &[usize]) {
        let growth = |running: &[Sequence]| -> usize {
            let fed = running.iter().zip(counts).filter(|(_, count)| **count > 0);
            fed.map(|(it, count)| it.cache.pages_to_reach(it.cache.len() + count)).sum()
        };
        while engine.census.pages() + growth(&self.running) > self.page_limit
            && self.kept.pop_front().is_some()
        {}
    }

    /// A lone sequence always fits, since the context is no longer than the budget.
    fn is_overbooked(&self) -> bool {
        let booked = || {
            let growth = self.running.iter().map(|it| it.cache.pages_to_reach(it.tokens.len()));
            distinct_pages(self.running.iter().map(|it| &it.cache)) + growth.sum::<usize>()
        };
        self.running.len() > 1 && booked() > self.page_limit
    }

    fn send_back(&mut self, mut sequence: Sequence) {
        sequence.cache.truncate(0);
        self.waiting.insert(self.waiting.partition_point(|it| it.id < sequence.id), sequence);
    }

    fn admit(&mut self, engine: &Engine) {
        let mut next = 0;
        while next < self.waiting.len() && self.running.len() < self.max_batch {
            choose_rotation(&mut self.waiting[next], engine);
            let Some(cache) = self.start_for(&self.waiting[next]) else {
                next += 1;
                continue;
            };
            let sequence = self.waiting.remove(next).expect("it is in range");
            let place = self.running.partition_point(|it| it.id < sequence.id);
            self.running.insert(place, sequence.with_cache(cache));
            if self.is_overbooked() {
                // Those behind it wait too, or small requests could keep a large one out for good.
                let sequence = self.running.remove(place);
                return self.send_back(sequence);
            }
            self.running[place].note_start();
        }
    }

    /// The longest start of a sequence that any cache holds. `None` if a longer one is on its way.
    fn start_for(&self, Sequence { tokens, cache, .. }: &Sequence) -> Option<KvCache> {
        // The last token runs in any case, for its logits.
        let wanted = &tokens[..tokens.len() - 1];
        let donors = self.kept.iter().chain(self.running.iter().map(|it| &it.cache));
        let donors = donors.filter(|donor| donor.is_long == cache.is_long);
        let donors = donors.map(|donor| (common_start(donor.tokens(), wanted), donor));
        // A state is of use only to a sequence that has all the tokens behind it.
        let donors = donors.filter(|(held, donor)| donor.can_go_back() || *held == donor.len());
        let best = donors.max_by_key(|(held, _)| *held);
        let (held, donor) = best.unwrap_or((0, cache));
        let is_coming = self.running.iter().zip(self.share_step()).any(|(other, count)| {
            // A short prompt does not wait for one that is itself held up.
            cache.can_go_back()
                && (count > 0 || other.pending() <= tokens.len() - held)
                && other.cache.is_long == cache.is_long
                && common_start(&other.tokens, wanted) >= held + WORTH_WAITING
        });
        (!is_coming).then(|| {
            let mut start = donor.clone().reaching(cache.reach);
            start.truncate(held);
            start
        })
    }

    /// A lone pending token always runs. Of the prompts, the oldest gets half of the step, so that it
    /// cannot starve, and the shortest get the rest, so that they need not wait for it.
    fn share_step(&self) -> Vec<usize> {
        let pending: Vec<_> = self.running.iter().map(Sequence::pending).collect();
        let mut counts: Vec<_> = pending.iter().map(|&count| usize::from(count == 1)).collect();
        let mut prompts: Vec<_> = (0..pending.len()).filter(|&index| pending[index] > 1).collect();
        let mut left = self.step_tokens;
        if let Some(&oldest) = prompts.first() {
            counts[oldest] = pending[oldest].min(left.div_ceil(2));
            left -= counts[oldest];
        }
        prompts.sort_by_key(|&index| pending[index]);
        for index in prompts {
            let more = left.min(pending[index] - counts[index]);
            (counts[index], left) = (counts[index] + more, left - more);
        }
        counts
    }

    /// Takes out the sequences that are over, and keeps their caches.
    pub fn retire(&mut self) -> Vec<Sequence> {
        let over: Vec<_> = self.running.extract_if(.., |sequence| sequence.is_over()).collect();
        for Sequence { cache, .. } in &over {
            self.kept.retain(|old| !cache.tokens().starts_with(old.tokens()));
            self.kept.push_back(cache.clone());
        }
        self.kept.drain(..self.kept.len().saturating_sub(MOST_KEPT));
        over
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let running = self.running.extract_if(.., |it| it.id == id).next();
        running.or_else(|| self.waiting.remove(self.waiting.iter().position(|it| it.id == id)?))
    }

    /// Those that no running sequence uses.
    pub fn kept_pages(&self) -> usize {
        let running = || self.running.iter().map(|it| &it.cache);
        distinct_pages(running().chain(&self.kept)) - distinct_pages(running())
    }
}
