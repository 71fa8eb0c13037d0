//! A request that is under way.

use std::sync::Arc;

use tokscope_engine::{
    Event, Finish, GenerateOptions, Generation, Message, Part, RequestId, Token, Tokenizer,
};

use crate::chat;
use crate::error::{Error, Result};
use crate::output::{Chunk, Completion, FinishReason, Logprob};
use crate::runner::{Inbox, Runner};

/// What [`Stream::poll`] found.
#[derive(Debug)]
pub enum Progress {
    /// A step ran and brought this request nothing, as during a long prompt.
    Working,
    /// The next token.
    Chunk(Chunk),
    /// It is over.
    Done(Box<Completion>),
}

/// A request that is under way. It also advances while other streams of its model are polled.
/// Dropping it cancels it without waiting.
pub struct Stream {
    pub(crate) runner: Arc<Runner>,
    pub(crate) id: RequestId,
    /// `None` once it is over.
    pub(crate) inbox: Option<Arc<Inbox>>,
    pub(crate) answer: Answer,
}

/// What the caller has been given so far.
pub(crate) struct Answer {
    tokenizer: Tokenizer,
    prompt_tokens: Vec<u32>,
    seed: u64,
    /// Whether only its constraint can make it whole.
    is_forced: bool,
    message: Message,
    tokens: Vec<u32>,
    logprobs: Option<Vec<Logprob>>,
    prompt_logprobs: Option<Vec<Logprob>>,
}

impl Stream {
    /// Runs at most one step, so that a caller can stop between any two. It is an error to poll
    /// again after an error or [`Progress::Done`].
    pub fn poll(&mut self) -> Result<Progress> {
        let inbox = self.inbox.as_ref().ok_or_else(|| Error::argument("the stream has ended"))?;
        if inbox.lock().is_empty() {
            self.runner.with(|state| {
                // Another thread may have run a step while this one waited.
                if inbox.lock().is_empty() {
                    state.batch()?.step();
                }
                Ok(())
            })?;
        }
        let event = inbox.lock().pop_front();
        match event {
            Some(Event::Token(token)) => return Ok(Progress::Chunk(self.answer.push(&token))),
            Some(Event::Prompt(found)) => {
                let Answer { prompt_tokens, tokenizer, prompt_logprobs, .. } = &mut self.answer;
                let pairs = prompt_tokens[1..].iter().zip(&found);
                *prompt_logprobs =
                    Some(pairs.map(|(id, it)| Logprob::new(*id, it, tokenizer)).collect());
            }
            Some(Event::Finished(generation)) => {
                self.inbox = None;
                let generation = generation?;
                let reason = self.answer.finish_reason(generation.finish);
                return Ok(Progress::Done(
                    self.answer.completion(reason, Some(&generation)).into(),
                ));
            }
            _ => {}
        }
        Ok(Progress::Working)
    }

    /// Whether [`poll`](Self::poll) has something to read, and so would run no step.
    pub fn is_ready(&self) -> bool {
        self.inbox.as_ref().is_some_and(|inbox| !inbox.lock().is_empty())
    }

    /// Ends the request with the tokens that have been polled. It waits for any step under way, so
    /// its hook is not called once this returns.
    pub fn cancel(mut self) -> Completion {
        let unread = self.inbox.take();
        let cancelled = self.runner.with(|state| Ok(state.batch()?.cancel(self.id)));
        let finished = unread.and_then(|inbox| match inbox.lock().pop_back()? {
            Event::Finished(generation) => generation.ok(),
            _ => None,
        });
        self.answer
            .completion(FinishReason::Cancelled, cancelled.ok().flatten().or(finished).as_ref())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.inbox.take().is_some() {
            self.runner.abandon(self.id);
        }
    }
}

impl Answer {
    pub fn new(
        tokenizer: &Tokenizer,
        prompt_tokens: Vec<u32>,
        options: &GenerateOptions,
        is_forced: bool,
    ) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            prompt_tokens,
            seed: options.sampling.seed,
            is_forced,
            message: Message::new("assistant", ""),
            tokens: Vec::new(),
            logprobs: options.log_probabilities.map(|_| Vec::new()),
            prompt_logprobs: options.prompt_log_probabilities.map(|_| Vec::new()),
        }
    }

    fn push(&mut self, token: &Token) -> Chunk {
        let found = token.log_probabilities.as_ref();
        let logprob = found.map(|found| Logprob::new(token.id, found, &self.tokenizer));
        let mut chunk =
            Chunk { token: token.id, text: String::new(), reasoning: String::new(), logprob };
        for part in &token.parts {
            self.message.push(part);
            match part {
                Part::Content(text) => chunk.text += text,
                Part::Reasoning(text) => chunk.reasoning += text,
                _ => {}
            }
        }
        self.tokens.push(token.id);
        if let Some(logprobs) = &mut self.logprobs {
            logprobs.extend(chunk.logprob.clone());
        }
        chunk
    }

    fn finish_reason(&self, finish: Finish) -> FinishReason {
        match finish {
            Finish::EndToken if !self.message.tool_calls.is_empty() => FinishReason::ToolCalls,
            Finish::EndToken => FinishReason::Stop,
            Finish::StopString if !self.is_forced => FinishReason::Stop,
            _ => FinishReason::Length,
        }
    }

    fn completion(&self, finish_reason: FinishReason, timed: Option<&Generation>) -> Completion {
        let speed = |of: fn(&Generation) -> f64| timed.map(of).filter(|it| it.is_finite());
        Completion {
            text: self.message.content.clone(),
            reasoning: self.message.reasoning_content.clone().unwrap_or_default(),
            tool_calls: self.message.tool_calls.clone(),
            message: chat::described(&self.message),
            finish_reason,
            tokens: self.tokens.clone(),
            prompt_tokens: self.prompt_tokens.clone(),
            logprobs: self.logprobs.clone(),
            prompt_logprobs: self.prompt_logprobs.clone(),
            seed: self.seed,
            cached_tokens: timed.map_or(0, |generation| generation.cached_tokens),
            prefill_tok_s: speed(Generation::prefill_tok_s).unwrap_or(0.0),
            decode_tok_s: speed(Generation::decode_tok_s).unwrap_or(0.0),
        }
    }
}
