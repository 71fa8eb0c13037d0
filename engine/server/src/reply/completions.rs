//! The objects of completions and chats.

use axum::response::sse;
use serde::Serialize;
use serde_json::{Value, json};
use tokscope_engine::{LogProbabilities, Message, Part, Token, Tokenizer};

use super::Writer;
use super::logprobs::Logprobs;
use super::progress::{News, Usage};
use crate::refusal::Result;
use crate::request::{Input, Prompt, Request, Shape};
use crate::shared::{Shared, new_id, random, unix_seconds};

pub struct Completion {
    /// The fields that the whole answer and every chunk start with.
    heading: Value,
    is_chat: bool,
    streams: bool,
    streams_usage: bool,
    has_logprobs: bool,
    tokenizer: Tokenizer,
    choices: Vec<Choice>,
}

#[derive(Clone, Default)]
struct Choice {
    /// What is not yet sent.
    echo: Option<Echo>,
    tokens: Vec<Token>,
    characters_sent: usize,
    calls_sent: usize,
    finish: Option<&'static str>,
}

#[derive(Clone)]
struct Echo {
    text: String,
    tokens: Vec<u32>,
    logprobs: Vec<LogProbabilities>,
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

impl Completion {
    pub fn new(shared: &Shared, request: &Request, prompts: &[Vec<u32>]) -> Self {
        let (is_chat, echoes, streams_usage) = match request.shape {
            Shape::Completions { echoes, streams_usage } => (false, echoes, streams_usage),
            Shape::Chat { streams_usage } => (true, false, streams_usage),
            Shape::Responses { .. } | Shape::Embeddings { .. } => (false, false, false),
        };
        let (prefix, object) = match (is_chat, request.streams) {
            (false, _) => ("cmpl", "text_completion"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let choice = |(index, tokens): (usize, &Vec<u32>)| {
            let echo = echoes.then(|| {
                let text = match &request.input {
                    Input::Prompts(given, _) => match &given[index] {
                        Prompt::Text(text) => text.clone(),
                        Prompt::Tokens(_) => String::new(),
                    },
                    Input::Chat(_) => String::new(),
                };
                Echo { text, tokens: tokens.clone(), logprobs: Vec::new() }
            });
            std::iter::repeat_n(Choice { echo, ..Choice::default() }, request.copies)
        };
        let id = format!("{prefix}-{:016x}", random());
        Self {
            heading: json!({"id": id, "object": object, "created": unix_seconds(), "model": shared.settings.name}),
            streams: request.streams,
            has_logprobs: request.options.log_probabilities.is_some(),
            tokenizer: shared.tokenizer.clone(),
            choices: prompts.iter().enumerate().flat_map(choice).collect(),
            is_chat,
            streams_usage,
        }
    }

    fn object(&self, choices: Vec<ChoiceBody>, usage: Option<&Usage>) -> String {
        let mut object = self.heading.clone();
        if let Some(Usage { prompt, cached, generated, reasoning }) = usage {
            object["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {"reasoning_tokens": reasoning},
            });
        } else if self.streams_usage {
            object["usage"] = Value::Null;
        }
        serde_json::to_string(&Object { fields: object, choices }).expect("every key is a text")
    }

    fn chunk(&self, choices: Vec<ChoiceBody>, usage: Option<&Usage>) -> sse::Event {
        sse::Event::default().data(self.object(choices, usage))
    }

    /// What a choice has gained since the last call.
    fn take_choice(&mut self, index: usize) -> ChoiceBody {
        let choice = &mut self.choices[index];
        let tokens = std::mem::take(&mut choice.tokens);
        let mut echo = choice.echo.take();
        if let Some(Echo { text, tokens, .. }) = echo.as_mut().filter(|it| it.text.is_empty()) {
            let bytes: Vec<_> = tokens.iter().flat_map(|&it| self.tokenizer.bytes_of(it)).collect();
            *text = String::from_utf8_lossy(&bytes).into();
        }
        let parts = tokens.iter().flat_map(|token| &token.parts);
        let (key, content) = match (self.is_chat, self.streams) {
            (false, _) => {
                let texts =
                    echo.iter().map(|it| &*it.text).chain(tokens.iter().map(|it| &*it.text));
                ("text", texts.collect::<String>().into())
            }
            (true, false) => ("message", message(parts)),
            (true, true) if tokens.is_empty() => ("delta", json!({})),
            (true, true) => ("delta", delta(parts, &mut choice.calls_sent)),
        };
        let is_empty = self.streams && tokens.is_empty() && echo.is_none();
        let logprobs = (self.has_logprobs && !is_empty).then(|| {
            let mut logprobs = Logprobs::new(&self.tokenizer, self.is_chat);
            if let Some(Echo { text, tokens, logprobs: values }) = echo {
                choice.characters_sent = logprobs.add_prompt(&text, &tokens, values);
            }
            logprobs.add_tokens(tokens, &mut choice.characters_sent);
            logprobs
        });
        let fields = json!({"index": index, key: content, "finish_reason": choice.finish});
        ChoiceBody { fields, logprobs }
    }
}

impl Writer for Completion {
    fn start(&mut self) -> Vec<sse::Event> {
        let delta = json!({"role": "assistant", "content": ""});
        let opening = (0..self.choices.len()).filter(|_| self.is_chat).map(|index| {
            let fields = json!({"index": index, "delta": delta, "finish_reason": null});
            self.chunk(vec![ChoiceBody { fields, logprobs: None }], None)
        });
        opening.collect()
    }

    /// A chunk for each token, and one for each finish reason.
    fn push(&mut self, index: usize, news: News) -> Vec<sse::Event> {
        let choice = &mut self.choices[index];
        match news {
            News::Prompt(logprobs) => {
                choice.echo = choice.echo.take().map(|echo| Echo { logprobs, ..echo });
            }
            News::Token(token) => choice.tokens.push(token),
            News::Finished(reason, _) => choice.finish = Some(reason),
        }
        let choice = self.streams.then(|| self.take_choice(index));
        choice.map(|choice| self.chunk(vec![choice], None)).into_iter().collect()
    }

    fn end(&mut self, usage: Result<&Usage>) -> Vec<sse::Event> {
        let last = match usage {
            Ok(usage) => self.streams_usage.then(|| self.chunk(Vec::new(), Some(usage))),
            Err(refusal) => Some(sse::Event::default().data(refusal.body().to_string())),
        };
        last.into_iter().chain([sse::Event::default().data("[DONE]")]).collect()
    }

    fn whole(&mut self, usage: &Usage) -> String {
        let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
        self.object(choices, Some(usage))
    }
}

fn call(name: &str, arguments: &str) -> Value {
    json!({"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn message<'a>(parts: impl Iterator<Item = &'a Part>) -> Value {
    let mut message = Message::new("assistant", "");
    parts.for_each(|part| message.push(part));
    let content =
        Some(&message.content).filter(|it| !it.is_empty() || message.tool_calls.is_empty());
    let mut object = json!({"role": "assistant", "content": content, "refusal": null});
    if let Some(reasoning) = message.reasoning_content {
        object["reasoning_content"] = reasoning.into();
    }
    if !message.tool_calls.is_empty() {
        object["tool_calls"] =
            message.tool_calls.iter().map(|it| call(&it.name, &it.arguments)).collect();
    }
    object
}

/// `calls` counts those that have begun.
fn delta<'a>(parts: impl Iterator<Item = &'a Part>, calls: &mut usize) -> Value {
    let (mut texts, mut entries) = (Message::new("assistant", ""), Vec::<Value>::new());
    for part in parts {
        match part {
            Part::Call(name) => {
                let mut entry = call(name, "");
                entry["index"] = (*calls).into();
                *calls += 1;
                entries.push(entry);
            }
            // Clients expect each call at most once in a chunk.
            Part::Arguments(text) => match entries.last_mut() {
                Some(entry) => entry["function"]["arguments"] = json!(text),
                None => entries.push(json!({"index": *calls - 1, "function": {"arguments": text}})),
            },
            _ => texts.push(part),
        }
    }
    let mut delta = json!({});
    if !texts.content.is_empty() || (texts.reasoning_content.is_none() && entries.is_empty()) {
        delta["content"] = texts.content.into();
    }
    if let Some(reasoning) = texts.reasoning_content {
        delta["reasoning_content"] = reasoning.into();
    }
    if !entries.is_empty() {
        delta["tool_calls"] = entries.into();
    }
    delta
}
