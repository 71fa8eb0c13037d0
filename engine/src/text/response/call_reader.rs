//! Turns the calls that a grammar has let through into names and JSON arguments, as they arrive.

use std::sync::Arc;

use serde_json::Value;

use super::call_syntax::CallSyntax;
use super::delimiter::{Match, longest_start};
use crate::text::constraint::json_scanner::JsonScanner;
use crate::text::markers::{self, Markers};
use crate::text::tools::{Part, Tool};

/// A [`CallSyntax`] for some tools, as the marked texts that may come at each point.
#[derive(Debug)]
pub(crate) struct CallTable {
    /// Where the first call may start.
    first: Vec<Step>,
    /// What may follow a call's arguments.
    after_call: Vec<Step>,
    /// For each tool, its keys as the first of a call, and as later ones.
    keys: Vec<[Vec<Step>; 2]>,
    has_pairs: bool,
}

type Step = (Vec<u8>, Meaning);

#[derive(Clone, Debug)]
enum Meaning {
    /// A tool's index and name.
    Call(usize, String),
    /// In JSON with its colon; and what ends its value.
    Key {
        spelt: String,
        is_text: bool,
        end: Vec<u8>,
    },
    End,
}

impl CallTable {
    pub fn new(syntax: &CallSyntax, tools: &[&Tool], markers: &Markers) -> Self {
        let calls = |lead: &str| -> Vec<Step> {
            let call = |(index, tool): (usize, &&Tool)| {
                let head = [lead, &tool.name, &syntax.after_name].concat();
                (markers.mark(&head), Meaning::Call(index, tool.name.clone()))
            };
            tools.iter().enumerate().map(call).collect()
        };
        let keys = |tool: &&Tool| {
            let Some(pairs) = &syntax.pairs else { return Default::default() };
            ["", &pairs.separator].map(|lead| {
                let keys = pairs.parameters(tool).into_iter().map(|parameter| {
                    let [before, after] = pairs.around(&parameter);
                    let text = [lead, &pairs.before_key, parameter.name, before].concat();
                    let spelt = format!("{}: ", Value::from(parameter.name));
                    let (is_text, end) = (parameter.is_text, markers.mark(after));
                    (markers.mark(&text), Meaning::Key { spelt, is_text, end })
                });
                keys.collect()
            })
        };
        let mut after_call = syntax.between.as_deref().map(calls).unwrap_or_default();
        after_call.push((markers.mark(&syntax.close), Meaning::End));
        Self {
            first: calls(&syntax.open),
            after_call,
            keys: tools.iter().map(keys).collect(),
            has_pairs: syntax.pairs.is_some(),
        }
    }
}

pub(super) struct CallReader {
    table: Arc<CallTable>,
    pending: Vec<u8>,
    state: State,
    /// The tool of the call that is open, and how many arguments it has had.
    call: Option<(usize, usize)>,
}

enum State {
    /// Before a call, a key or the end.
    Between,
    /// With what follows the value.
    Json {
        scanner: JsonScanner,
        has_begun: bool,
        end: Vec<u8>,
    },
    Text {
        end: Vec<u8>,
    },
    /// These bytes are still to be passed.
    Closing(usize),
    Done,
}

impl CallReader {
    pub fn new(table: Arc<CallTable>) -> Self {
        Self { table, pending: Vec::new(), state: State::Between, call: None }
    }

    /// `is_complete` says that the grammar ends with this text.
    pub fn push(&mut self, text: &[u8], is_complete: bool, parts: &mut Vec<Part>) {
        let text = [&self.pending, text].concat();
        let mut rest = &text[..];
        while let Some(len) = self.read(rest, is_complete, parts) {
            rest = &rest[len..];
        }
        self.pending = rest.to_vec();
    }

    /// How many bytes it has used, or `None` if it needs more.
    fn read(&mut self, text: &[u8], is_complete: bool, parts: &mut Vec<Part>) -> Option<usize> {
        let mut add =
            |json: &[u8]| parts.push(Part::Arguments(String::from_utf8_lossy(json).into()));
        match &mut self.state {
            State::Between => self.read_step(text, is_complete, parts),
            State::Json { scanner, has_begun, end } => {
                let (len, is_over) = json_len(scanner, has_begun, text);
                add(&text[..len]);
                if is_over || (is_complete && len == text.len()) {
                    self.state = State::Closing(end.len());
                    return Some(len);
                }
                (len > 0).then_some(len)
            }
            State::Text { end } => {
                let may_end =
                    |at: &usize| text[*at..].starts_with(end) || end.starts_with(&text[*at..]);
                let len = (0..text.len()).find(may_end).unwrap_or(text.len());
                let quoted = Value::from(markers::shown_text(&text[..len])).to_string();
                add(&quoted.as_bytes()[1..quoted.len() - 1]);
                if text[len..].starts_with(end) {
                    add(b"\"");
                    self.state = State::Closing(end.len());
                    return Some(len);
                }
                (len > 0).then_some(len)
            }
            &mut State::Closing(len) => (text.len() >= len).then(|| {
                self.state = State::Between;
                len
            }),
            State::Done => None,
        }
    }

    fn read_step(
        &mut self,
        text: &[u8],
        is_complete: bool,
        parts: &mut Vec<Part>,
    ) -> Option<usize> {
        let table = self.table.clone();
        let (keys, calls) = match self.call {
            None => (&[][..], &table.first),
            Some((tool, count)) => (&table.keys[tool][count.min(1)][..], &table.after_call),
        };
        let mut steps = keys.iter().chain(calls);
        let len = match longest_start(steps.clone().map(|it| &it.0[..]), text, is_complete) {
            Match::Yes(len) => len,
            // The closing may be empty.
            Match::No if is_complete => 0,
            Match::No | Match::Maybe => return None,
        };
        let (_, meaning) = steps.find(|(literal, _)| literal[..] == text[..len])?;
        let mut add = |json: &str| parts.push(Part::Arguments(json.into()));
        if table.has_pairs && self.call.is_some() && !matches!(meaning, Meaning::Key { .. }) {
            add("}");
        }
        let json = |end: &[u8]| State::Json {
            scanner: JsonScanner::default(),
            has_begun: false,
            end: end.into(),
        };
        self.state = match meaning {
            Meaning::End => State::Done,
            Meaning::Call(tool, name) => {
                self.call = Some((*tool, 0));
                parts.push(Part::Call(name.clone()));
                parts.extend(table.has_pairs.then(|| Part::Arguments("{".into())));
                if table.has_pairs { State::Between } else { json(&[]) }
            }
            Meaning::Key { spelt, is_text, end } => {
                let (_, count) = self.call.as_mut()?;
                add(&[if *count > 0 { ", " } else { "" }, spelt, if *is_text { "\"" } else { "" }]
                    .concat());
                *count += 1;
                if *is_text { State::Text { end: end.clone() } } else { json(end) }
            }
        };
        Some(len)
    }
}

/// How much of `text` belongs to the value that `scanner` follows, and whether that is all of it.
fn json_len(scanner: &mut JsonScanner, has_begun: &mut bool, text: &[u8]) -> (usize, bool) {
    for (index, &byte) in text.iter().enumerate() {
        let was_inside = scanner.is_inside();
        let is_in_scalar = byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
        if std::mem::replace(has_begun, true) && !was_inside && !is_in_scalar {
            return (index, true);
        }
        scanner.push(byte);
        if was_inside && !scanner.is_inside() {
            return (index + 1, true);
        }
    }
    (text.len(), false)
}
