//! With a pipeline or with pools of workers, several steps are under way at once.
//!
//! A sequence sits out while its logits are on their way. The chunks of a prompt need none, and
//! follow each other at once.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokscope_base::{Error, Result};

use super::Session;
use super::hooks::Dispatch;
use super::request::{Event, RequestId};
use super::sequence::Sequence;
use super::step::accept_logits;
use crate::engine::ranks::{PoolPlacement, Ticket, Workers};

/// After so long without logits, the caller gets the chance to submit and to cancel.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct InFlight {
    steps: Vec<Step>,
    /// The requests that have been placed in the decode pool, and in the prefill pool.
    placed: [usize; 2],
}

struct Step {
    ticket: Ticket,
    worker: usize,
    started: Instant,
    /// Each request's rows of the logits.
    rows: Vec<(RequestId, usize)>,
}

impl Session {
    pub(super) fn advance_in_flight(&mut self, dispatch: Dispatch<'_>) {
        // A hook runs on this thread, so its step cannot be left under way.
        let tapped = self.scheduler.share_step_among(|it| it.taps.is_some());
        let has_taps = tapped.iter().any(|&count| count > 0);
        if has_taps {
            self.advance(&tapped, dispatch);
        }
        if let Err(error) = self.start_and_finish(has_taps) {
            self.in_flight.steps.clear();
            for sequence in self.scheduler.running.iter_mut().filter(|it| !it.is_finished()) {
                sequence.cache.truncate(0);
                sequence.events.push(Event::Finished(Err(Error::Device(error.to_string()))));
            }
        }
    }

    fn start_and_finish(&mut self, mut is_busy: bool) -> Result<()> {
        let workers = self.engine.workers();
        for index in 0..self.scheduler.running.len() {
            let sequence = &self.scheduler.running[index];
            if sequence.worker.is_none() && sequence.taps.is_none() {
                let worker = self.place(index, workers.prefill > 0 && sequence.pending() > 1);
                self.scheduler.running[index].worker = Some(worker);
            }
        }
        let start = Instant::now();
        // Rank 0's own worker is last, for it keeps this thread.
        for worker in (0..workers.decode + workers.prefill).rev() {
            is_busy |= self.start_on(worker, workers)?;
        }
        let is_decoding = |step: &Step| (1..workers.decode).contains(&step.worker);
        let mut timeout = match is_busy {
            false => LONGEST_WAIT,
            // Another decode worker that is a little later than this one should not miss a turn.
            true if self.in_flight.steps.iter().any(is_decoding) => start.elapsed() / 4,
            true => Duration::ZERO,
        };
        while !self.in_flight.steps.is_empty()
            && let Some(ticket) = self.engine.leading().finish(timeout)?
        {
            self.accept(ticket);
            if !is_busy || !self.in_flight.steps.iter().any(is_decoding) {
                timeout = Duration::ZERO;
            }
        }
        Ok(())
    }

    /// Chooses a running sequence's worker in one pool.
    fn place(&mut self, index: usize, is_prefill: bool) -> usize {
        let Workers { decode, prefill, placement, .. } = self.engine.workers();
        let pool = if is_prefill { decode..decode + prefill } else { 0..decode };
        let running = &self.scheduler.running;
        let load = |worker| {
            let placed = running.iter().filter(|it| it.worker == Some(worker));
            let coming = running.iter().filter(|it| it.decoder == Some(worker));
            placed.map(|it| it.pending().max(1)).sum::<usize>() + coming.count()
        };
        let held = |worker| running[index].cache.copies.len_on(worker);
        let placed = &mut self.in_flight.placed[usize::from(is_prefill)];
        // The first of equal ones is whose turn it is.
        let mut in_turn = pool.clone().cycle().skip(*placed % pool.len()).take(pool.len());
        *placed += 1;
        let worker = match placement {
            PoolPlacement::Turn => in_turn.next(),
            PoolPlacement::Load => in_turn.min_by_key(|&worker| load(worker)),
            PoolPlacement::Prefix => in_turn.min_by_key(|&it| (Reverse(held(it)), load(it))),
        };
        worker.expect("no pool is empty")
    }

    /// Starts a step, if the worker has room and work for one.
    fn start_on(&mut self, worker: usize, workers: Workers) -> Result<bool> {
        let is_prefill = worker >= workers.decode;
        // A prefill worker has its next chunk at hand while rank 0 is busy.
        let room = workers.stages + usize::from(is_prefill);
        if self.in_flight.steps.iter().filter(|step| step.worker == worker).count() >= room {
            return Ok(false);
        }
        let is_here = |sequence: &Sequence| sequence.worker == Some(worker);
        let mut counts = self.scheduler.share_step_among(|it| is_here(it) && !it.is_finished());
        // The sequences that decode go in as many groups as there are stages, and take turns.
        let running = &self.scheduler.running;
        let decoding = running.iter().filter(|it| is_here(it) && it.pending() <= 1).count();
        let ready =
            running.iter().zip(&mut counts).filter(|(it, count)| it.pending() == 1 && **count == 1);
        let ready = ready.sorted_by_key(|(it, _)| it.last_step);
        ready.skip(decoding.div_ceil(workers.stages)).for_each(|(_, count)| *count = 0);
        let fed = Vec::from_iter((0..counts.len()).filter(|&index| counts[index] > 0));
        if fed.is_empty() {
            return Ok(false);
        }

        self.scheduler.make_room(&self.engine, &counts);
        let running = self.scheduler.running.iter_mut().zip(counts).filter(|(_, count)| *count > 0);
        let (ids, mut feeds): (Vec<_>, Vec<_>) =
            running.map(|(sequence, count)| (sequence.id, sequence.feed(count))).unzip();
        let rows =
            Vec::from_iter(ids.into_iter().zip(feeds.iter().map(|it| it.rows_with_logits())));
        let started = Instant::now();
        let ticket = self.engine.start(worker, &mut feeds)?;
        for (&index, &(_, rows)) in fed.iter().zip(&rows) {
            let sequence = &mut self.scheduler.running[index];
            (sequence.last_step, sequence.awaits) = (ticket, (rows > 0).then_some(ticket));
            if is_prefill && sequence.room() > 1 {
                self.hand_over(index)?;
            }
        }
        self.in_flight.steps.push(Step { ticket, worker, started, rows });
        Ok(true)
    }

    /// Pages follow each chunk of a prompt, so that little is left to wait for after the last. A
    /// recurrent state is new after every chunk, so it goes only then.
    fn hand_over(&mut self, index: usize) -> Result<()> {
        let sequence = &self.scheduler.running[index];
        let is_read = sequence.pending() == 0;
        if !is_read && sequence.cache.is_recurrent() {
            return Ok(());
        }
        let decoder = sequence.decoder.unwrap_or_else(|| self.place(index, false));
        let sequence = &mut self.scheduler.running[index];
        match is_read {
            true => (sequence.worker, sequence.decoder) = (Some(decoder), None),
            false => sequence.decoder = Some(decoder),
        }
        self.engine.leading().bring(&mut sequence.cache, decoder)
    }

    /// A request that was cancelled or gave up its pages meanwhile awaits nothing.
    fn accept(&mut self, ticket: Ticket) {
        let steps = &mut self.in_flight.steps;
        let Some(step) = steps.extract_if(.., |step| step.ticket == ticket).next() else { return };
        let awaiting = self.scheduler.running.iter_mut().filter(|it| it.awaits == Some(ticket));
        let mut awaiting = awaiting.peekable();
        let ready = step.rows.iter().filter(|(_, rows)| *rows > 0).map(|&(id, rows)| {
            let mut sequence = awaiting.next_if(|it| it.id == id);
            sequence.iter_mut().for_each(|it| it.awaits = None);
            (sequence, rows)
        });
        let model_time = step.started.elapsed() / step.rows.len() as u32;
        accept_logits(&self.engine, ready.collect(), model_time);
    }
}
