//! The thread that owns the session. It never waits for a client.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokscope_engine::{Event, GenerateOptions, Pooling, RequestId, Session};

use crate::metrics::Metrics;

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub copies: usize,
    pub options: GenerateOptions,
    /// Present if it wants embeddings, and no tokens.
    pub pooling: Option<Pooling>,
    /// Takes each event with the index of its choice. It closes when the client leaves.
    pub outbox: UnboundedSender<(usize, Event)>,
    /// Keeps a draining server alive until the job is done.
    pub _in_flight: watch::Receiver<()>,
}

/// A job whose choices share it.
struct ActiveJob {
    job: Job,
    /// The index of the next choice to submit.
    next_choice: Cell<usize>,
}

struct Choice {
    active: Rc<ActiveJob>,
    index: usize,
    last_token: Option<Instant>,
}

struct Runner<'a> {
    session: Session,
    choices: HashMap<RequestId, Choice>,
    metrics: &'a Metrics,
    on_finish: fn(),
}

/// Returns when nobody is left to send jobs.
pub fn run(session: Session, inbox: &Receiver<Job>, metrics: &Metrics, on_finish: fn()) {
    let mut runner = Runner { session, choices: HashMap::new(), metrics, on_finish };
    while let Ok(awaited) = runner.session.is_idle().then(|| inbox.recv()).transpose() {
        for job in awaited.into_iter().chain(inbox.try_iter()) {
            // The rest follow as these end, behind whoever has come meanwhile.
            let active = Rc::new(ActiveJob { job, next_choice: Cell::new(0) });
            (0..runner.session.max_batch()).for_each(|_| runner.submit_next(&active));
        }
        runner.step();
    }
}

impl Runner<'_> {
    fn submit_next(&mut self, active: &Rc<ActiveJob>) {
        let Job { prompts, copies, options, pooling, outbox, .. } = &active.job;
        let index = active.next_choice.replace(active.next_choice.get() + 1);
        let Some(prompt) = prompts.get(index / copies) else { return };
        let mut options = options.clone();
        options.sampling.seed = options.sampling.seed.wrapping_add((index % copies) as u64);
        let submitted = match pooling {
            Some(pooling) => self.session.submit_embedding(&prompt[..], *pooling),
            None => self.session.submit(&prompt[..], &options),
        };
        match submitted {
            Ok(id) => drop(
                self.choices.insert(id, Choice { active: active.clone(), index, last_token: None }),
            ),
            Err(cause) => drop(outbox.send((index, Event::Finished(Err(cause))))),
        }
    }

    fn step(&mut self) {
        let metrics = self.metrics;
        for (id, _) in self.choices.extract_if(|_, choice| choice.active.job.outbox.is_closed()) {
            self.session.cancel(id).inspect(|generation| metrics.note_end(generation));
        }
        let events = self.session.step();
        // Before the events, so that a client that has its answer finds it counted.
        metrics.note_usage(self.session.usage());
        if let Err(lost) = self.session.engine().check_device() {
            metrics.failure.get_or_init(|| lost.to_string());
        }
        for (id, event) in events {
            let choice = self.choices.get_mut(&id).expect("every request has a choice");
            let active = choice.active.clone();
            let index = choice.index;
            match &event {
                Event::Finished(outcome) => {
                    (self.on_finish)();
                    outcome.iter().for_each(|generation| metrics.note_end(generation));
                    self.choices.remove(&id);
                    self.submit_next(&active);
                }
                Event::Token(_) => metrics.note_token(choice.last_token.replace(Instant::now())),
                _ => {}
            }
            // A client that has left is noticed before the next step.
            let _ = active.job.outbox.send((index, event));
        }
    }
}
