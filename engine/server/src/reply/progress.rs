//! Follows a request's choices to their ends, and counts their tokens.

use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;
use tokscope_engine::{Error, Event, Finish, Generation, LogProbabilities, Part, Token};

use crate::log::Record;
use crate::refusal::{Refusal, Result};
use crate::request::Request;
use crate::stop::Stopper;

pub enum News {
    Prompt(Vec<LogProbabilities>),
    Token(Token),
    /// With the finish reason, and any embedding.
    Finished(&'static str, Option<Vec<f32>>),
}

#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// Those up to the last that brought reasoning.
    pub reasoning: usize,
}

pub struct Progress {
    events: UnboundedReceiver<(usize, Event)>,
    /// Given up before the client sees the end, so that its next request finds it free.
    slot: Option<OwnedSemaphorePermit>,
    record: Record,
    stopper: Stopper,
    copies: usize,
    is_forced: bool,
    /// For each choice, its tokens since the last that brought reasoning.
    since_reasoning: Vec<usize>,
    unfinished: usize,
    pub(super) usage: Usage,
}

impl Progress {
    pub fn new(
        request: &Request,
        prompts: &[Vec<u32>],
        events: UnboundedReceiver<(usize, Event)>,
        slot: OwnedSemaphorePermit,
        record: Record,
        stopper: Stopper,
    ) -> Self {
        let usage = Usage { prompt: prompts.iter().map(Vec::len).sum(), ..Usage::default() };
        record.update(|entry| {
            entry.prompt_tokens = usage.prompt;
            entry.outcome = Some("cancelled");
        });
        let choices = prompts.len() * request.copies;
        Self {
            slot: Some(slot),
            copies: request.copies,
            is_forced: request.is_forced(),
            since_reasoning: vec![0; choices],
            unfinished: choices,
            events,
            record,
            stopper,
            usage,
        }
    }

    /// News, with the index of its choice. `None` when all are over.
    pub(super) async fn next(&mut self) -> Result<Option<(usize, News)>> {
        while self.unfinished > 0 {
            let received = tokio::select! {
                biased;
                received = self.events.recv() => received,
                reason = self.stopper.failed() => Some((0, Event::Finished(Err(Error::Device(reason))))),
            };
            let (choice, event) =
                received.ok_or_else(|| Refusal::internal("the engine has stopped"))?;
            let news = match event {
                Event::Prompt(logprobs) => News::Prompt(logprobs),
                Event::Token(token) => self.note_token(choice, token),
                Event::Finished(Ok(generation)) => self.note_end(choice, generation),
                Event::Finished(Err(cause)) => return Err(self.note_failure(cause)),
                _ => continue,
            };
            return Ok(Some((choice, news)));
        }
        Ok(None)
    }

    fn note_token(&mut self, choice: usize, token: Token) -> News {
        self.usage.generated += 1;
        self.since_reasoning[choice] += 1;
        if token.parts.iter().any(|part| matches!(part, Part::Reasoning(_))) {
            self.usage.reasoning += std::mem::take(&mut self.since_reasoning[choice]);
        }
        self.record.update(|entry| {
            entry.generated_tokens += 1;
            entry.first_token.get_or_insert(entry.duration);
        });
        News::Token(token)
    }

    fn note_end(&mut self, choice: usize, generation: Generation) -> News {
        let reason = match generation.finish {
            Finish::EndToken if !generation.message.tool_calls.is_empty() => "tool_calls",
            Finish::EndToken => "stop",
            // A client takes "stop" to mean that the answer meets its constraint.
            Finish::StopString if !self.is_forced => "stop",
            _ => "length",
        };
        if choice.is_multiple_of(self.copies) {
            self.usage.cached += generation.cached_tokens;
        }
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.slot = None;
            self.record.update(|entry| {
                entry.cached_tokens = self.usage.cached;
                entry.outcome = generation.embedding.is_none().then_some(reason);
            });
        }
        News::Finished(reason, generation.embedding)
    }

    fn note_failure(&mut self, cause: Error) -> Refusal {
        let refusal = match cause {
            Error::Device(problem) => {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "device_error", problem)
            }
            Error::Constraint(_) => {
                Refusal::new(StatusCode::BAD_REQUEST, "invalid_value", cause.to_string())
            }
            other => Refusal::internal(other),
        };
        self.slot = None;
        self.record.update(|entry| entry.outcome = Some(refusal.code()));
        refusal
    }
}
