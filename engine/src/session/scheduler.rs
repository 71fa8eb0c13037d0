//! Decides which sequences run, what they share and how many tokens each gets in a step.
//!
//! Pages go to running sequences first, the oldest first. What is left keeps the caches of finished
//! ones, for later prompts that start alike.

use std::collections::VecDeque;

use itertools::Itertools;
use tokscope_base::Error;

use super::common_prefix_len;
use super::prefix_cache::PrefixCache;
use super::request::{Event, RequestId};
use super::sequence::Sequence;
use crate::backend::cache::KvCache;
use crate::engine::Engine;

/// A step's wait for another sequence is worth it for this many tokens.
const WORTH_WAITING: usize = 16;

pub(super) struct Scheduler {
    pub max_batch: usize,
    step_tokens: usize,
    pub byte_limit: usize,
    /// `running` and `waiting` are both in the order of submission.
    pub running: Vec<Sequence>,
    pub waiting: VecDeque<Sequence>,
    prefix_cache: PrefixCache,
    pub preemptions: u64,
    /// Whether the last step failed.
    pub has_failed: bool,
    /// The part of the limit that a GPU has turned out to lack. Each request that ends lowers it,
    /// so that one bad moment does not hold a busy session back for good.
    shortfall: usize,
}

/// A shared allocation counts once.
fn total(allocations: impl Iterator<Item = (usize, usize)>) -> usize {
    allocations.sorted_unstable().dedup().map(|(_, bytes)| bytes).sum()
}

fn bytes_of<'a>(caches: impl Iterator<Item = &'a KvCache>) -> usize {
    total(caches.flat_map(KvCache::allocations))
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
    pub fn new(max_batch: usize, step_tokens: usize, byte_limit: usize) -> Self {
        Self {
            max_batch,
            step_tokens,
            byte_limit,
            running: Vec::new(),
            waiting: VecDeque::new(),
            prefix_cache: PrefixCache::default(),
            preemptions: 0,
            has_failed: false,
            shortfall: 0,
        }
    }

    /// The tokens that each running sequence feeds in the next step.
    pub fn plan(&mut self, engine: &Engine) -> Vec<usize> {
        self.running.iter_mut().for_each(|sequence| choose_rotation(sequence, engine));
        while self.exceeds_limit() {
            let youngest = self.running.pop().expect("several are running");
            self.requeue(youngest);
            self.preemptions += 1;
        }
        self.admit(engine);
        self.share_step()
    }

    /// Evicts from the prefix cache until the running sequences can grow by so many tokens.
    pub fn make_room(&mut self, engine: &Engine, counts: &[usize]) {
        let growth = |running: &[Sequence]| -> usize {
            let fed = running.iter().zip(counts).filter(|(_, count)| **count > 0);
            fed.map(|(it, count)| it.cache.growth(it.cache.len() + count, *count)).sum()
        };
        while engine.page_counter.bytes() + growth(&self.running) > self.byte_limit - self.shortfall
            && self.prefix_cache.evict()
        {}
    }

    /// After a step that failed on a GPU, which may hold less than the limit. The prefix cache goes,
    /// and the others make do with what is held now. If that fails too, so does the youngest request.
    pub fn give_way(&mut self, engine: &Engine, error: Error) {
        self.shortfall = self.byte_limit.saturating_sub(engine.page_counter.bytes());
        while self.prefix_cache.evict() {}
        let is_again = std::mem::replace(&mut self.has_failed, true);
        if let Some(youngest) = self.running.last_mut().filter(|_| is_again) {
            youngest.cache.truncate(0);
            youngest.events.push(Event::Finished(Err(error)));
        }
    }

    /// A lone sequence always fits, since the context is no longer than the budget. Each books one
    /// state: a checkpoint that shares it is evicted if there is no room for a copy.
    fn exceeds_limit(&self) -> bool {
        let booked = || {
            let more = |Sequence { cache, tokens, .. }: &Sequence| {
                cache.page_growth(tokens.len(), self.step_tokens) + cache.states.counted_bytes
            };
            total(self.running.iter().flat_map(|it| it.cache.pages.allocations()))
                + self.running.iter().map(more).sum::<usize>()
        };
        self.running.len() > 1 && booked() > self.byte_limit - self.shortfall
    }

    fn requeue(&mut self, mut sequence: Sequence) {
        sequence.cache.truncate(0);
        (sequence.worker, sequence.decoder, sequence.awaits) = (None, None, None);
        self.waiting.insert(self.waiting.partition_point(|it| it.id < sequence.id), sequence);
    }

    fn admit(&mut self, engine: &Engine) {
        let mut next = 0;
        while next < self.waiting.len() && self.running.len() < self.max_batch {
            choose_rotation(&mut self.waiting[next], engine);
            let Sequence { tokens, taps, .. } = &self.waiting[next];
            for other in self.running.iter_mut().filter(|_| taps.is_none()) {
                other.pause_at_fork(common_prefix_len(&other.tokens, &tokens[..tokens.len() - 1]));
            }
            let Some((cache, fork)) = self.cached_prefix(&self.waiting[next]) else {
                next += 1;
                continue;
            };
            let mut sequence = self.waiting.remove(next).expect("it is in range").with_cache(cache);
            sequence.fork = fork;
            sequence.pause_at_fork(fork);
            let place = self.running.partition_point(|it| it.id < sequence.id);
            self.running.insert(place, sequence);
            if self.exceeds_limit() {
                // Those behind it wait too, or small requests could keep a large one out for good.
                let sequence = self.running.remove(place);
                return self.requeue(sequence);
            }
            self.running[place].note_start();
            self.prefix_cache.keep_paused(&self.running[place]);
        }
    }

    /// The longest start of a sequence that any cache holds, and its [fork](Sequence::fork). `None`
    /// if a longer start is on its way.
    fn cached_prefix(&self, sequence: &Sequence) -> Option<(KvCache, usize)> {
        let Sequence { tokens, cache, taps, .. } = sequence;
        if taps.is_some() || sequence.needs_every_row() {
            return Some((cache.clone(), 0));
        }
        // The last token runs in any case, for its logits.
        let wanted = &tokens[..tokens.len() - 1];
        let prefixes = self
            .prefix_cache
            .caches()
            .chain(self.running.iter().filter(|it| it.taps.is_none()).map(|it| &it.cache));
        let prefixes = prefixes.filter(|prefix| prefix.is_long == cache.is_long);
        let prefixes = prefixes.map(|prefix| (common_prefix_len(prefix.tokens(), wanted), prefix));
        let (usable, out_of_reach): (Vec<_>, Vec<_>) =
            prefixes.partition(|(held, prefix)| prefix.can_go_back_to(*held));
        let best = usable.into_iter().max_by_key(|(held, _)| *held);
        let (held, prefix) = best.unwrap_or((0, cache));
        let is_worthwhile = |common: &usize| *common >= held + WORTH_WAITING;
        let fork = out_of_reach.iter().map(|(common, _)| *common).filter(is_worthwhile).max();
        let is_coming = self.running.iter().zip(self.share_step()).any(|(other, count)| {
            let common = common_prefix_len(&other.tokens, wanted);
            // A short prompt does not wait for one that is itself held up.
            (cache.can_go_back() || other.pauses.iter().any(|(len, _)| *len == common))
                && other.taps.is_none()
                && (count > 0 || other.pending() <= tokens.len() - held)
                && other.cache.is_long == cache.is_long
                && is_worthwhile(&common)
                && other.cache.can_go_back_to(common)
        });
        (!is_coming).then(|| {
            let mut start = prefix.clone().reaching(cache.reach);
            start.truncate(held);
            (start, fork.unwrap_or(0))
        })
    }

    fn share_step(&self) -> Vec<usize> {
        self.share_step_among(|_| true)
    }

    /// A lone pending token always runs. Of the prompts, the oldest gets half of the step, so that
    /// it cannot starve, and the shortest get the rest, so that they need not wait for it.
    pub fn share_step_among(&self, takes_part: impl Fn(&Sequence) -> bool) -> Vec<usize> {
        let ready = |sequence: &Sequence| if takes_part(sequence) { sequence.ready() } else { 0 };
        let pending: Vec<_> = self.running.iter().map(ready).collect();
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
            counts[index] += more;
            left -= more;
        }
        counts
    }

    /// Takes out the sequences that are over, and keeps their caches.
    pub fn retire(&mut self) -> Vec<Sequence> {
        let over: Vec<_> = self.running.extract_if(.., |sequence| sequence.is_finished()).collect();
        if self.shortfall > 0 {
            self.shortfall =
                self.shortfall.saturating_sub(bytes_of(over.iter().map(|it| &it.cache)));
        }
        if self.running.is_empty() && self.waiting.is_empty() {
            (self.shortfall, self.has_failed) = (0, false);
        }
        let is_plain = |sequence: &&Sequence| sequence.taps.is_none();
        over.iter().filter(is_plain).for_each(|it| self.prefix_cache.finish(it));
        self.running.iter().filter(is_plain).for_each(|it| self.prefix_cache.checkpoint(it));
        over
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let running = self.running.extract_if(.., |it| it.id == id).next();
        running.or_else(|| self.waiting.remove(self.waiting.iter().position(|it| it.id == id)?))
    }

    /// The bytes of the prefix cache that no running sequence uses.
    pub fn prefix_cache_bytes(&self) -> usize {
        let running = || self.running.iter().map(|it| &it.cache);
        bytes_of(running().chain(self.prefix_cache.caches())) - bytes_of(running())
    }
}
