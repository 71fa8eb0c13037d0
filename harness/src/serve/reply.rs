//! Turns a request's events into OpenAI's objects, whole or in chunks.

use futures_util::{Stream, StreamExt, stream};
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;
use tokscope_engine::{Event, Finish, Token, Tokenizer};

use super::refusal::Refusal;
use super::request::{Endpoint, Request, random};
use super::{Shared, unix_seconds};

/// JSON has no infinity; OpenAI gives this for a token that is all but impossible.
const LEAST_LOG_PROBABILITY: f32 = -9999.0;

pub struct Reply {
    /// The fields that the whole answer and every chunk start with.
    heading: Value,
    is_chat: bool,
    streams: bool,
    streams_usage: bool,
    has_odds: bool,
    copies: usize,
    tokenizer: Tokenizer,
    choices: Vec<Choice>,
    usage: Usage,
    events: UnboundedReceiver<(usize, Event)>,
    /// Given up before the client sees the end, so that its next request finds it free.
    place: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Default)]
struct Choice {
    /// Those not yet sent.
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

impl Reply {
    pub(super) fn new(
        shared: &Shared,
        request: &Request,
        choices: usize,
        events: UnboundedReceiver<(usize, Event)>,
        place: OwnedSemaphorePermit,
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
            has_odds: request.options.log_probabilities.is_some(),
            tokenizer: shared.tokenizer.clone(),
            choices: vec![Choice::default(); choices],
            usage: Usage::default(),
            place: Some(place),
            streams,
            streams_usage,
            copies,
            events,
        }
    }

    pub async fn whole(mut self) -> Result<Value, Refusal> {
        while self.place.is_some() {
            self.receive().await?;
        }
        let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
        Ok(self.object(choices, true))
    }

    /// One for each token, and one for each finish reason. An error is the last.
    pub fn chunks(self) -> impl Stream<Item = Value> {
        let delta = json!({"role": "assistant", "content": ""});
        let opening = (0..self.choices.len()).filter(|_| self.is_chat).map(|index| {
            let choice =
                json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            self.object(vec![choice], false)
        });
        stream::iter(opening.collect::<Vec<_>>()).chain(stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            if reply.place.is_none() {
                return reply.streams_usage.then(|| (reply.object(Vec::new(), true), None));
            }
            let choice = reply.receive().await.map(|index| reply.take_choice(index));
            Some(match choice {
                Ok(choice) => (reply.object(vec![choice], false), Some(reply)),
                Err(refusal) => (refusal.body(), None),
            })
        }))
    }

    /// Returns the index of the choice that has news.
    async fn receive(&mut self) -> Result<usize, Refusal> {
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
                self.place.take_if(|_| self.choices.iter().all(|choice| choice.finish.is_some()));
            }
            _ => {}
        }
        Ok(index)
    }

    fn object(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let (mut object, Usage { prompt, cached, generated }) = (self.heading.clone(), &self.usage);
        object["choices"] = choices.into();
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
        object
    }

    /// What a choice has gained since the last call.
    fn take_choice(&mut self, index: usize) -> Value {
        let Choice { tokens, characters_sent, finish } = &mut self.choices[index];
        let (tokens, offset) = (std::mem::take(tokens), *characters_sent);
        let text: String = tokens.iter().map(|token| &*token.text).collect();
        *characters_sent += text.chars().count();
        let (key, content) = match (self.is_chat, self.streams) {
            (false, _) => ("text", json!(text)),
            (true, false) => {
                ("message", json!({"role": "assistant", "content": text, "refusal": null}))
            }
            (true, true) if tokens.is_empty() => ("delta", json!({})),
            (true, true) => ("delta", json!({"content": text})),
        };
        let odds =
            (self.has_odds && !(self.streams && tokens.is_empty())).then(|| match self.is_chat {
                true => chat_odds(&self.tokenizer, &tokens),
                false => completion_odds(&self.tokenizer, &tokens, offset),
            });
        json!({"index": index, key: content, "logprobs": odds, "finish_reason": finish})
    }
}

/// A part of a character is spelt as OpenAI spells it, so that different tokens stay different.
fn spelt(bytes: &[u8]) -> String {
    let escaped =
        || bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), String::from)
}

fn chat_odds(tokenizer: &Tokenizer, tokens: &[Token]) -> Value {
    let entry = |&(token, value): &(u32, f32)| {
        let bytes = tokenizer.bytes_of(token);
        json!({"token": spelt(&bytes), "logprob": value.max(LEAST_LOG_PROBABILITY), "bytes": bytes})
    };
    let content = tokens.iter().filter_map(|token| {
        let odds = token.log_probabilities.as_ref()?;
        let mut chosen = entry(&(token.id, odds.chosen));
        chosen["top_logprobs"] = odds.likeliest.iter().map(entry).collect();
        Some(chosen)
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}

/// `offset` is the characters that the choice had before these tokens.
fn completion_odds(tokenizer: &Tokenizer, tokens: &[Token], mut offset: usize) -> Value {
    let entry = |&(token, value): &(u32, f32)| {
        (spelt(&tokenizer.bytes_of(token)), json!(value.max(LEAST_LOG_PROBABILITY)))
    };
    let [mut names, mut values, mut likeliest, mut offsets]: [Vec<Value>; 4] = Default::default();
    for token in tokens {
        let Some(odds) = &token.log_probabilities else { continue };
        let (name, value) = entry(&(token.id, odds.chosen));
        let mut top: Map<_, _> = odds.likeliest.iter().map(entry).collect();
        top.insert(name.clone(), value.clone());
        names.push(name.into());
        values.push(value);
        likeliest.push(top.into());
        offsets.push(offset.into());
        offset += token.text.chars().count();
    }
    json!({"tokens": names, "token_logprobs": values, "top_logprobs": likeliest, "text_offset": offsets})
}
