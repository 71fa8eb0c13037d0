//! Turns a request's events into OpenAI's objects, whole or in chunks.

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;
use tokscope_engine::{Event, Finish, Token, Tokenizer};

use crate::logprobs::Logprobs;
use crate::refusal::{Refusal, Result};
use crate::request::{Endpoint, Request, random};
use crate::shared::{Shared, unix_seconds};

pub struct Reply {
    /// The fields that the whole answer and every chunk start with.
    heading: Value,
    is_chat: bool,
    streams: bool,
    streams_usage: bool,
    has_logprobs: bool,
    copies: usize,
    tokenizer: Tokenizer,
    choices: Vec<Choice>,
    usage: Usage,
    events: UnboundedReceiver<(usize, Event)>,
    /// Given up before the client sees the end, so that its next request finds it free.
    slot: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Default)]
struct Choice {
    /// The tokens not yet sent.
    tokens: Vec<Token>,
    characters_sent: usize,
    finish: Option<&'static str>,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    generated: usize,
}

#[derive(Serialize)]
struct Object {
    #[serde(flatten)]
    fields: Value,
    choices: Vec<ChoiceBody>,
}

#[derive(Serialize)]
struct ChoiceBody {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Logprobs>,
}

impl Reply {
    pub fn new(
        shared: &Shared,
        request: &Request,
        choices: usize,
        events: UnboundedReceiver<(usize, Event)>,
        slot: OwnedSemaphorePermit,
    ) -> Self {
        let Request { streams, streams_usage, copies, .. } = *request;
        let (prefix, object) = match (request.endpoint, streams) {
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let id = format!("{prefix}-{:016x}", random());
        Self {
            heading: json!({"id": id, "object": object, "created": unix_seconds(), "model": shared.settings.name}),
            is_chat: request.endpoint == Endpoint::Chat,
            has_logprobs: request.options.log_probabilities.is_some(),
            tokenizer: shared.tokenizer.clone(),
            choices: vec![Choice::default(); choices],
            usage: Usage::default(),
            slot: Some(slot),
            streams,
            streams_usage,
            copies,
            events,
        }
    }

    pub async fn whole(mut self) -> Result<String> {
        while self.slot.is_some() {
            self.receive().await?;
        }
        // With log-probabilities this can take seconds.
        let writing = tokio::task::spawn_blocking(move || {
            let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
            self.object(choices, true)
        });
        writing.await.map_err(Refusal::internal)
    }

    /// One for each token, and one for each finish reason. An error is the last.
    pub fn chunks(self) -> impl Stream<Item = String> {
        let delta = json!({"role": "assistant", "content": ""});
        let opening = (0..self.choices.len()).filter(|_| self.is_chat).map(|index| {
            let fields = json!({"index": index, "delta": delta, "finish_reason": null});
            self.object(vec![ChoiceBody { fields, logprobs: None }], false)
        });
        stream::iter(opening.collect::<Vec<_>>()).chain(stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            if reply.slot.is_none() {
                return reply.streams_usage.then(|| (reply.object(Vec::new(), true), None));
            }
            let choice = reply.receive().await.map(|index| reply.take_choice(index));
            Some(match choice {
                Ok(choice) => (reply.object(vec![choice], false), Some(reply)),
                Err(refusal) => (refusal.body().to_string(), None),
            })
        }))
    }

    /// Returns the index of the choice that has news.
    async fn receive(&mut self) -> Result<usize> {
        let received = self.events.recv().await;
        let (index, event) = received.ok_or_else(|| Refusal::internal("the engine has stopped"))?;
        match event {
            Event::Token(token) => self.choices[index].tokens.push(token),
            Event::Finished(outcome) => {
                let generation = outcome.map_err(Refusal::internal)?;
                let is_natural = matches!(generation.finish, Finish::EndToken | Finish::StopString);
                self.choices[index].finish = Some(if is_natural { "stop" } else { "length" });
                self.usage.generated += generation.tokens.len();
                if index % self.copies == 0 {
                    self.usage.prompt += generation.prompt_tokens.len();
                    self.usage.cached += generation.cached_tokens;
                }
                self.slot.take_if(|_| self.choices.iter().all(|choice| choice.finish.is_some()));
            }
            _ => {}
        }
        Ok(index)
    }

    fn object(&self, choices: Vec<ChoiceBody>, has_usage: bool) -> String {
        let (mut object, Usage { prompt, cached, generated }) = (self.heading.clone(), &self.usage);
        if has_usage {
            object["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
            });
        } else if self.streams_usage {
            object["usage"] = Value::Null;
        }
        serde_json::to_string(&Object { fields: object, choices }).expect("every key is a text")
    }

    /// What a choice has gained since the last call.
    fn take_choice(&mut self, index: usize) -> ChoiceBody {
        let Choice { tokens, characters_sent, finish } = &mut self.choices[index];
        let tokens = std::mem::take(tokens);
        let text: String = tokens.iter().map(|token| &*token.text).collect();
        let (key, content) = match (self.is_chat, self.streams) {
            (false, _) => ("text", json!(text)),
            (true, false) => {
                ("message", json!({"role": "assistant", "content": text, "refusal": null}))
            }
            (true, true) if tokens.is_empty() => ("delta", json!({})),
            (true, true) => ("delta", json!({"content": text})),
        };
        let logprobs = (self.has_logprobs && !(self.streams && tokens.is_empty()))
            .then(|| Logprobs::new(&self.tokenizer, tokens, self.is_chat, characters_sent));
        ChoiceBody {
            fields: json!({"index": index, key: content, "finish_reason": finish}),
            logprobs,
        }
    }
}
