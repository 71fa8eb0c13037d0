//! The loop on a model's thread. It runs a step only while JavaScript awaits something.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{Receiver, TryRecvError};

use serde_json::{Value, json};
use tokscope_bindings::{Error, Llm, Progress, Request, Result, Stream};

use crate::reply::Reply;

pub enum Command {
    Start {
        id: u64,
        request: String,
        wants_chunks: bool,
    },
    /// Asks for a request's next chunk, or its completion.
    Next(u64, Reply),
    Cancel(u64),
    Close(Reply),
}

struct Running {
    /// `None` once it has ended.
    stream: Option<Stream>,
    wants_chunks: bool,
    /// What JavaScript has not asked for yet.
    unread: VecDeque<Result<Value>>,
    awaited: Option<Reply>,
}

/// Returns when the model is closed, with the reply to that, or when nothing refers to it any more.
pub fn serve(llm: &Llm, commands: &Receiver<Command>) -> Option<Reply> {
    let mut requests = BTreeMap::<u64, Running>::new();
    loop {
        let awaited = requests.values_mut().find(|running| running.awaited.is_some());
        let command = match (commands.try_recv(), awaited) {
            (Ok(command), _) => command,
            (Err(TryRecvError::Empty), Some(running)) => {
                // One step serves the whole batch, whichever request runs it.
                running.poll();
                requests.values_mut().for_each(Running::deliver);
                continue;
            }
            (Err(_), _) => commands.recv().ok()?,
        };
        match command {
            Command::Start { id, request, wants_chunks } => {
                requests.insert(id, Running::start(llm, &request, wants_chunks));
            }
            Command::Next(id, reply) => match requests.get_mut(&id) {
                Some(running) => {
                    running.awaited = Some(reply);
                    running.deliver();
                }
                None => reply.send(Err(Error::argument("the stream has ended"))),
            },
            Command::Cancel(id) => {
                if let Some(reply) = requests.remove(&id).and_then(|running| running.awaited) {
                    reply.send(Err(Error::argument("the stream was cancelled")));
                }
            }
            Command::Close(reply) => return Some(reply),
        }
    }
}

impl Running {
    fn start(llm: &Llm, request: &str, wants_chunks: bool) -> Self {
        let mut running =
            Self { stream: None, wants_chunks, unread: VecDeque::new(), awaited: None };
        match Error::catch(|| llm.start(&Request::from_json(request)?, None)) {
            Ok(stream) => running.stream = Some(stream),
            Err(error) => running.unread.push_back(Err(error)),
        }
        running
    }

    fn poll(&mut self) {
        let last = match self.stream.as_mut().map(|stream| Error::catch(|| stream.poll())) {
            Some(Ok(Progress::Chunk(chunk))) if self.wants_chunks => {
                return self.unread.push_back(Ok(json!({"chunk": chunk})));
            }
            Some(Ok(Progress::Chunk(_) | Progress::Working)) => return,
            Some(Ok(Progress::Done(completion))) => Ok(json!({"completion": completion})),
            Some(Err(error)) => Err(error),
            None => Err(Error::argument("the stream has ended")),
        };
        self.stream = None;
        self.unread.push_back(last);
    }

    /// Runs no step.
    fn deliver(&mut self) {
        while self.stream.as_ref().is_some_and(Stream::is_ready) {
            self.poll();
        }
        if let Some(reply) = self.awaited.take() {
            match self.unread.pop_front() {
                Some(outcome) => reply.send(outcome),
                None => self.awaited = Some(reply),
            }
        }
    }
}
