//! One step of a session: feeds what the scheduler has planned, and hands out the logits.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::Session;
use super::hooks::{self, Dispatch};
use super::request::{Event, RequestId};
use super::sequence::Sequence;
use super::speculation::Speculator;
use crate::engine::Engine;

impl Session {
    /// Runs one pass over the batch: a token for each request that is generating, or several with a
    /// draft, and a chunk of the prompts that are still being read.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        let mut hooks = std::mem::take(&mut self.hooks);
        let events = self.step_dispatching(&mut |id, tap| {
            let Some(hook) = hooks.get_mut(&id) else { return Ok(()) };
            tap.show_to(&mut |tap| {
                catch_unwind(AssertUnwindSafe(|| hook(tap))).unwrap_or_else(|panic| {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied());
                    Err(format!("it panicked: {}", text.unwrap_or("no message")).into())
                })
            })
        });
        for (id, _) in events.iter().filter(|(_, event)| matches!(event, Event::Finished(_))) {
            hooks.remove(id);
        }
        self.hooks = hooks;
        events
    }

    /// [`step`](Self::step), with `dispatch` called for the requests that have taps.
    pub(super) fn step_dispatching(&mut self, dispatch: Dispatch<'_>) -> Vec<(RequestId, Event)> {
        let counts = self.scheduler.plan(&self.engine);
        let overlap = self.engine.workers().overlap();
        let may_draft = match &self.scheduler.running[..] {
            // Where steps overlap, a prompt is read sooner that way.
            [only] if overlap && (only.generated() == 0 || only.awaits.is_some()) => false,
            [only] => only.taps.is_none(),
            _ => false,
        };
        match self.speculator.take_if(|_| may_draft) {
            Some(mut speculator) => {
                self.advance_with_draft(&mut speculator, counts[0]);
                self.speculator = Some(speculator);
            }
            None if overlap => self.advance_in_flight(dispatch),
            None => self.advance(&counts, dispatch),
        }
        let mut over = self.scheduler.retire();
        let sequences = over.iter_mut().chain(&mut self.scheduler.running);
        sequences
            .flat_map(|Sequence { id, events, .. }| events.drain(..).map(|it| (*id, it)))
            .collect()
    }

    /// Feeds each running sequence so many of its tokens.
    pub(super) fn advance(&mut self, counts: &[usize], dispatch: Dispatch<'_>) {
        self.scheduler.make_room(&self.engine, counts);
        let running = &mut self.scheduler.running;
        let mut feeds = Vec::new();
        let mut requests = Vec::new();
        let mut rows = vec![0; running.len()];
        let fed =
            running.iter_mut().zip(counts).zip(&mut rows).filter(|((_, count), _)| **count > 0);
        for ((sequence, &count), rows) in fed {
            requests.push((sequence.id, sequence.taps.clone()));
            let feed = sequence.feed(count);
            *rows = feed.rows_with_logits();
            feeds.push(feed);
        }
        let start = Instant::now();
        let outcome = match requests.iter().any(|(_, taps)| taps.is_some()) {
            true => hooks::step_with_taps(&mut self.engine, &mut feeds, &requests, dispatch),
            false => self.engine.step(&mut feeds).map(|_| Default::default()),
        };
        let mut failures = match outcome {
            Ok(failures) => failures,
            Err(error) => return self.scheduler.give_way(&self.engine, error),
        };
        self.scheduler.has_failed = false;
        for sequence in running.iter_mut() {
            let failure = failures.remove(&sequence.id);
            sequence.events.extend(failure.map(|error| Event::Finished(Err(error))));
        }
        let model_time = start.elapsed() / requests.len().max(1) as u32;
        let ready = running.iter_mut().map(Some).zip(rows).filter(|(_, rows)| *rows > 0);
        accept_logits(&self.engine, ready.collect(), model_time);
    }

    /// [`advance`](Self::advance) for a sequence that runs alone, with draft tokens after its own.
    fn advance_with_draft(&mut self, speculator: &mut Speculator, count: usize) {
        let mut draft = speculator.propose(&self.scheduler.running[0], count, &self.engine);
        draft.truncate(self.longest_step.saturating_sub(count));
        let before = self.scheduler.running[0].generated();
        if draft.is_empty() {
            self.advance(&[count], &mut |_, _| Ok(()));
        } else {
            self.scheduler.make_room(&self.engine, &[count + draft.len()]);
            if let Err(error) = self.scheduler.running[0].verify_draft(&mut self.engine, &draft) {
                return self.scheduler.give_way(&self.engine, error);
            }
            self.scheduler.has_failed = false;
        }
        let sequence = &self.scheduler.running[0];
        speculator.update(sequence, count, draft.len(), sequence.generated() - before);
    }
}

/// Gives each sequence so many rows of the last step's logits. Nobody waits for the rows of `None`.
pub(super) fn accept_logits(
    engine: &Engine,
    ready: Vec<(Option<&mut Sequence>, usize)>,
    model_time: Duration,
) {
    let vocab_size = engine.model().graph().logits().width;
    engine.with_rows(ready, |sequence, logits| {
        if let Some(sequence) = sequence.filter(|it| !it.is_finished()) {
            sequence.accept_rows(logits, vocab_size, model_time);
        }
    });
}
