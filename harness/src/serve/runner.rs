//! The thread that owns the session. It never waits for a client.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokscope_engine::{Event, GenerateOptions, RequestId, Session};

use super::metrics::Metrics;

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub copies: usize,
    pub options: GenerateOptions,
    /// Takes each event with the index of its choice. It closes when the client leaves.
    pub outbox: UnboundedSender<(usize, Event)>,
    pub _duty: watch::Receiver<()>,
}

struct Choice {
    /// With the index of its next choice to submit.
    job: Rc<(Job, Cell<usize>)>,
    index: usize,
    last_token: Option<Instant>,
}

struct Runner<'a> {
    session: Session,
    choices: HashMap<RequestId, Choice>,
    metrics: &'a Metrics,
}

/// Returns when nobody is left to send jobs.
pub fn run(session: Session, inbox: &Receiver<Job>, metrics: &Metrics) {
    let mut runner = Runner { session, choices: HashMap::new(), metrics };
    while let Ok(awaited) = runner.session.is_idle().then(|| inbox.recv()).transpose() {
        for job in awaited.into_iter().chain(inbox.try_iter()) {
            // The rest follow as these end, behind whoever has come meanwhile.
            let job = Rc::new((job, Cell::new(0)));
            (0..runner.session.max_batch()).for_each(|_| runner.submit_next(&job));
        }
        runner.step();
    }
}

impl Runner<'_> {
    fn submit_next(&mut self, job: &Rc<(Job, Cell<usize>)>) {
        let (Job { prompts, copies, options, outbox, .. }, next) = &**job;
        let index = next.replace(next.get() + 1);
        let Some(prompt) = prompts.get(index / copies) else { return };
        let mut options = options.clone();
        options.sampling.seed = options.sampling.seed.wrapping_add((index % copies) as u64);
        match self.session.submit(&prompt[..], &options) {
            Ok(id) => {
                drop(self.choices.insert(id, Choice { job: job.clone(), index, last_token: None }))
            }
            Err(cause) => drop(outbox.send((index, Event::Finished(Err(cause))))),
        }
    }

    fn step(&mut self) {
        let metrics = self.metrics;
        for (id, _) in self.choices.extract_if(|_, choice| choice.job.0.outbox.is_closed()) {
            self.session.cancel(id).inspect(|generation| metrics.note_end(generation));
        }
        let events = self.session.step();
        // Before the events, so that a client that has its answer finds it counted.
        metrics.note_usage(self.session.usage());
        for (id, event) in events {
            let choice = self.choices.get_mut(&id).expect("every request has a choice");
            let (job, index) = (choice.job.clone(), choice.index);
            match &event {
                Event::Finished(outcome) => {
                    crate::shutdown::mapped_files::check();
                    outcome.iter().for_each(|generation| metrics.note_end(generation));
                    self.choices.remove(&id);
                    self.submit_next(&job);
                }
                _ => metrics.note_token(choice.last_token.replace(Instant::now())),
            }
            // A client that has left is noticed before the next step.
            let _ = job.0.outbox.send((index, event));
        }
    }
}
