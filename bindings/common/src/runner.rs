//! The session that callers share. It has no thread of its own: whoever needs a token runs the next
//! step, for all requests.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex};
use tokscope_engine::{Engine, Event, Generation, RequestId, Session};

use crate::error::{Error, Kind, Result};

/// A request's events that its owner has not read.
pub type Inbox = Mutex<VecDeque<Event>>;

pub enum State {
    Generating(Box<Batch>),
    /// A model without a tokenizer still traces ids.
    Tracing(Box<Engine>),
    /// Why it can no longer be used.
    Ended(&'static str),
}

pub struct Batch {
    pub session: Session,
    inboxes: HashMap<RequestId, Arc<Inbox>>,
}

pub struct Runner {
    /// Reentrant, so that a hook that calls its own model finds the cell borrowed, and is not stuck.
    state: ReentrantMutex<RefCell<State>>,
    /// Requests whose streams were dropped while the model was busy.
    abandoned: Mutex<Vec<RequestId>>,
    process: u32,
}

impl Runner {
    pub fn new(state: State) -> Self {
        Self {
            state: ReentrantMutex::new(state.into()),
            abandoned: Mutex::default(),
            process: std::process::id(),
        }
    }

    /// Waits for any step under way. A panic may have left a step half done, so it ends the model.
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        if std::process::id() != self.process {
            let problem = "the model was loaded before a fork, and its threads stayed behind; load it in this process";
            return Err(Error::new(Kind::Busy, problem));
        }
        let guard = self.state.lock();
        let mut state = guard.try_borrow_mut().map_err(|_| {
            let problem = "a hook cannot run or close the model that called it; do so afterwards, or load a second one";
            Error::new(Kind::Busy, problem)
        })?;
        let outcome = Error::catch(|| {
            self.cancel_abandoned(&mut state);
            work(&mut state)
        });
        if outcome.as_ref().is_err_and(|error| error.kind == Kind::Internal) {
            *state = State::Ended("an internal error has ended this model; load it again");
        }
        outcome
    }

    /// Never waits. If the model is busy, the request is cancelled before the next step.
    pub fn abandon(&self, id: RequestId) {
        self.abandoned.lock().push(id);
        if let Some(guard) = self.state.try_lock()
            && let Ok(mut state) = guard.try_borrow_mut()
        {
            self.cancel_abandoned(&mut state);
        }
    }

    fn cancel_abandoned(&self, state: &mut State) {
        // Taken first, since dropping a hook may drop another stream.
        let abandoned = std::mem::take(&mut *self.abandoned.lock());
        if let State::Generating(batch) = state {
            abandoned.into_iter().for_each(|id| drop(batch.cancel(id)));
        }
    }
}

impl State {
    pub fn engine(&mut self) -> Result<&mut Engine> {
        match self {
            Self::Generating(batch) => Ok(batch.session.engine_mut()),
            Self::Tracing(engine) => Ok(engine),
            Self::Ended(reason) => Err(Error::argument(*reason)),
        }
    }

    pub fn batch(&mut self) -> Result<&mut Batch> {
        match self {
            Self::Generating(batch) => Ok(batch),
            Self::Tracing(_) => Err(Error::new(Kind::Model, "the model has no tokenizer")),
            Self::Ended(reason) => Err(Error::argument(*reason)),
        }
    }
}

impl Batch {
    pub fn new(session: Session) -> Self {
        Self { session, inboxes: HashMap::new() }
    }

    pub fn open_inbox(&mut self, id: RequestId) -> Arc<Inbox> {
        let inbox = Arc::<Inbox>::default();
        self.inboxes.insert(id, inbox.clone());
        inbox
    }

    pub fn step(&mut self) {
        for (id, event) in self.session.step() {
            let inbox = match event {
                Event::Finished(_) => self.inboxes.remove(&id),
                _ => self.inboxes.get(&id).cloned(),
            };
            if let Some(inbox) = inbox {
                inbox.lock().push_back(event);
            }
        }
    }

    pub fn cancel(&mut self, id: RequestId) -> Option<Generation> {
        self.inboxes.remove(&id);
        self.session.cancel(id)
    }
}
