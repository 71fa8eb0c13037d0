//! The thread that owns the session. It never waits for a client.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokscope_engine::{Event, GenerateOptions, RequestId, Session};

use super::metrics::Metrics;

/// Takes each event with the index of its choice. It closes when the client leaves.
pub type Outbox = UnboundedSender<(usize, Event)>;

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub copies: usize,
    pub options: GenerateOptions,
    pub outbox: Outbox,
}

struct Choice {
    index: usize,
    outbox: Outbox,
    last_token: Option<Instant>,
}

/// Returns when nobody is left to send jobs.
pub fn run(
    mut session: Session,
    inbox: &Receiver<Job>,
    metrics: &Metrics,
    busy: &watch::Sender<bool>,
) {
    let mut choices = HashMap::new();
    loop {
        let awaited = if session.is_idle() { Some(inbox.recv()) } else { None };
        let Ok(awaited) = awaited.transpose() else { return };
        for job in awaited.into_iter().chain(inbox.try_iter()) {
            submit(&mut session, job, &mut choices);
        }
        for (id, _) in choices.extract_if(|_, choice| choice.outbox.is_closed()) {
            session.cancel(id).inspect(|generation| metrics.note_end(generation));
        }
        busy.send_if_modified(|busy| !std::mem::replace(busy, true));
        let events = session.step();
        // Before the events, so that a client that has its answer finds it counted.
        metrics.note_usage(session.usage());
        for (id, event) in events {
            let choice = choices.get_mut(&id).expect("every request has a choice");
            let (index, outbox) = (choice.index, choice.outbox.clone());
            match &event {
                Event::Finished(outcome) => {
                    outcome.iter().for_each(|generation| metrics.note_end(generation));
                    choices.remove(&id);
                }
                _ => metrics.note_token(choice.last_token.replace(Instant::now())),
            }
            // A client that has left is noticed before the next step.
            let _ = outbox.send((index, event));
        }
        if session.is_idle() {
            busy.send_replace(false);
        }
    }
}

fn submit(session: &mut Session, job: Job, choices: &mut HashMap<RequestId, Choice>) {
    let Job { prompts, copies, mut options, outbox } = job;
    let seed = options.sampling.seed;
    for index in 0..prompts.len() * copies {
        options.sampling.seed = seed.wrapping_add((index % copies) as u64);
        match session.submit(&prompts[index / copies][..], &options) {
            Ok(id) => {
                drop(choices.insert(id, Choice { index, outbox: outbox.clone(), last_token: None }))
            }
            Err(cause) => drop(outbox.send((index, Event::Finished(Err(cause))))),
        }
    }
}
