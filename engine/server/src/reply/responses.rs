//! The objects and events of the Responses API.

use axum::response::sse;
use serde_json::{Map, Value, json};
use tokscope_engine::{Part, Token, Tokenizer};

use super::Writer;
use super::logprobs::in_full;
use super::progress::{News, Usage};
use crate::recent::{REASONING_PREFIX, RecentMessages};
use crate::refusal::Result;
use crate::shared::{Shared, new_id, unix_seconds};

pub struct Response {
    /// Its `output` has the items that are done.
    object: Value,
    open: Option<Item>,
    tokenizer: Tokenizer,
    /// `None` if the client has asked that nothing be stored.
    recent: Option<RecentMessages>,
    /// Those not yet sent. `None` unless this is a stream.
    events: Option<Vec<sse::Event>>,
    sequence_number: usize,
    /// Of tokens whose text is still held back.
    logprobs: Vec<Value>,
    is_cut_short: bool,
}

struct Item {
    id: String,
    kind: Kind,
    text: String,
    logprobs: Vec<Value>,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { name: String, call_id: String },
}

impl Item {
    /// `None` for a call, which has no parts.
    fn part(&self) -> Option<Value> {
        let Self { text, logprobs, .. } = self;
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}),
            ),
            Kind::Call { .. } => None,
        }
    }

    fn object(&self, status: &str) -> Value {
        let id = &self.id;
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        match &self.kind {
            Kind::Reasoning => {
                json!({"id": id, "type": "reasoning", "status": status, "summary": [], "content": content})
            }
            Kind::Message => {
                json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": content})
            }
            Kind::Call { name, call_id } => json!({
                "id": id, "type": "function_call", "status": status, "call_id": call_id, "name": name, "arguments": self.text,
            }),
        }
    }
}

impl Response {
    pub fn new(
        shared: &Shared,
        settings: &Map<String, Value>,
        streams: bool,
        is_stored: bool,
    ) -> Self {
        let object = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_seconds(), "status": "in_progress",
            "model": shared.settings.name, "output": [], "error": null, "incomplete_details": null,
            "previous_response_id": null, "store": false,
        });
        Self {
            object: joined(object, settings.clone().into()),
            open: None,
            tokenizer: shared.tokenizer.clone(),
            recent: is_stored.then(|| shared.recent.clone()),
            events: streams.then(Vec::new),
            sequence_number: 0,
            logprobs: Vec::new(),
            is_cut_short: false,
        }
    }

    fn emit(&mut self, kind: &str, fields: impl FnOnce(&Self) -> Value) {
        if self.events.is_some() {
            let kind = format!("response.{kind}");
            let data = joined(
                json!({"type": kind, "sequence_number": self.sequence_number}),
                fields(self),
            );
            self.sequence_number += 1;
            self.events
                .get_or_insert_default()
                .push(sse::Event::default().event(kind).data(data.to_string()));
        }
    }

    fn take_events(&mut self) -> Vec<sse::Event> {
        self.events.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn output_index(&self) -> usize {
        self.object["output"].as_array().map_or(0, Vec::len)
    }

    /// An event about the inside of an item.
    fn emit_in(&mut self, item: &Item, kind: &str, fields: impl FnOnce() -> Value) {
        self.emit(kind, |response| {
            let mut place = json!({"item_id": item.id, "output_index": response.output_index()});
            if !matches!(item.kind, Kind::Call { .. }) {
                place["content_index"] = 0.into();
            }
            joined(place, fields())
        });
    }

    /// The open item if it is of this kind, or else a new one.
    fn item(&mut self, kind: Kind) -> Item {
        if let Some(item) = self.open.take_if(|item| item.kind == kind) {
            return item;
        }
        self.close("completed");
        let prefix = match kind {
            Kind::Reasoning => REASONING_PREFIX,
            Kind::Message => "msg_",
            Kind::Call { .. } => "fc_",
        };
        let item = Item { id: new_id(prefix), kind, text: String::new(), logprobs: Vec::new() };
        self.emit(
            "output_item.added",
            |it| json!({"output_index": it.output_index(), "item": item.object("in_progress")}),
        );
        if let Some(part) = item.part() {
            self.emit_in(&item, "content_part.added", || json!({"part": part}));
        }
        item
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let Item { text, logprobs, .. } = &item;
        match &item.kind {
            Kind::Reasoning => self.emit_in(&item, "reasoning_text.done", || json!({"text": text})),
            Kind::Message => {
                self.emit_in(
                    &item,
                    "output_text.done",
                    || json!({"text": text, "logprobs": logprobs}),
                );
                self.recent.iter().for_each(|recent| recent.keep(&item.id, text));
            }
            Kind::Call { name, .. } => {
                self.emit_in(
                    &item,
                    "function_call_arguments.done",
                    || json!({"name": name, "arguments": text}),
                );
            }
        }
        if let Some(part) = item.part() {
            self.emit_in(&item, "content_part.done", || json!({"part": part}));
        }
        let object = item.object(status);
        self.emit(
            "output_item.done",
            |it| json!({"output_index": it.output_index(), "item": object}),
        );
        self.object["output"].as_array_mut().expect("it is a list").push(object);
    }

    fn add_token(&mut self, token: Token) {
        let logprobs = token.log_probabilities.as_ref();
        self.logprobs.extend(logprobs.map(|it| in_full(&self.tokenizer, token.id, it)));
        for part in token.parts {
            // Only a message's text has a place for them.
            let logprobs = std::mem::take(&mut self.logprobs);
            let (mut item, text) = match part {
                Part::Reasoning(text) => (self.item(Kind::Reasoning), text),
                Part::Content(text) => (self.item(Kind::Message), text),
                Part::Call(name) => {
                    (self.item(Kind::Call { name, call_id: new_id("call_") }), String::new())
                }
                Part::Arguments(text) => {
                    (self.open.take().expect("a call comes before its arguments"), text)
                }
                _ => continue,
            };
            item.text += &text;
            match item.kind {
                Kind::Reasoning => {
                    self.emit_in(&item, "reasoning_text.delta", || json!({"delta": text}))
                }
                Kind::Message => {
                    self.emit_in(
                        &item,
                        "output_text.delta",
                        || json!({"delta": text, "logprobs": logprobs}),
                    );
                    item.logprobs.extend(logprobs);
                }
                Kind::Call { .. } if text.is_empty() => {}
                Kind::Call { .. } => {
                    self.emit_in(&item, "function_call_arguments.delta", || json!({"delta": text}));
                }
            }
            self.open = Some(item);
        }
    }

    /// Returns the status.
    fn complete(&mut self, Usage { prompt, cached, generated, reasoning }: &Usage) -> &'static str {
        let status = if self.is_cut_short { "incomplete" } else { "completed" };
        // Clients expect a message, even from a model that said nothing.
        if !self.is_cut_short && self.open.as_ref().is_none_or(|item| item.kind == Kind::Reasoning)
        {
            self.open = Some(self.item(Kind::Message));
        }
        self.close(status);
        self.object["status"] = status.into();
        match self.is_cut_short {
            true => self.object["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => self.object["completed_at"] = unix_seconds().into(),
        }
        self.object["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        });
        status
    }
}

impl Writer for Response {
    fn start(&mut self) -> Vec<sse::Event> {
        for kind in ["created", "in_progress"] {
            self.emit(kind, |it| json!({"response": it.object}));
        }
        self.take_events()
    }

    fn push(&mut self, _: usize, news: News) -> Vec<sse::Event> {
        match news {
            News::Token(token) => self.add_token(token),
            News::Finished(reason, _) => self.is_cut_short = reason == "length",
            News::Prompt(_) => {}
        }
        self.take_events()
    }

    fn end(&mut self, usage: Result<&Usage>) -> Vec<sse::Event> {
        let status = match usage {
            Ok(usage) => self.complete(usage),
            Err(refusal) => {
                let error = refusal.body()["error"].take();
                let code =
                    if error["type"] == "server_error" { "server_error" } else { "invalid_prompt" };
                self.close("incomplete");
                self.object["status"] = "failed".into();
                self.object["error"] = json!({"code": code, "message": error["message"]});
                "failed"
            }
        };
        self.emit(status, |it| json!({"response": it.object}));
        self.take_events()
    }

    fn whole(&mut self, usage: &Usage) -> String {
        self.complete(usage);
        self.object.to_string()
    }
}

/// The fields of two objects.
fn joined(mut first: Value, second: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (first.as_object_mut(), second) {
        fields.extend(more);
    }
    first
}
