//! A checkpoint's `response_template`, in which transformers describes a model's answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex_syntax::hir::{Class, Hir, HirKind};
use serde::Deserialize;
use serde_json::Value;

use super::call_syntax::{CallSyntax, Pairs};
use super::delimiter::{Delimiter, Match};
use super::regions::{Field, Layout, Region};
use crate::text::markers::{self, Markers};

/// Around reasoning, for a model without a response template whose chat template has the second.
pub(crate) const THINKING: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<|channel>thought\n", "<channel|>"],
    ["<seed:think>", "</seed:think>"],
];
const CONTENTS: [&str; 8] =
    ["text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"];
const MOST_FIELDS: usize = 16;
/// Stands on both sides of a named group's name, in a text that a pattern matches.
const GROUP: char = '\0';

type Result<T> = std::result::Result<T, String>;

#[derive(Debug)]
pub(crate) struct ResponseTemplate {
    pub layout: Layout,
    /// What comes before an answer in the prompt.
    anchor: Option<Delimiter>,
    /// What opens a call, and the syntax that the template describes, if that could be worked out.
    pub calls: Option<(Delimiter, Option<CallSyntax>)>,
}

#[derive(Deserialize)]
struct Spec {
    version: Option<u32>,
    start_anchor: Option<Literals>,
    start_anchor_pattern: Option<String>,
    fields: BTreeMap<String, FieldSpec>,
}

#[derive(Deserialize)]
struct FieldSpec {
    open: Option<Literals>,
    open_pattern: Option<String>,
    close: Option<Literals>,
    close_pattern: Option<String>,
    content: Option<String>,
    #[serde(default)]
    content_args: Value,
    #[serde(default)]
    repeats: bool,
    #[serde(default)]
    transform: Value,
    #[serde(default)]
    transform_each: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of them")]
enum Literals {
    One(String),
    Any(Vec<String>),
}

impl Literals {
    fn all(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Any(texts) => texts,
        }
    }
}

impl ResponseTemplate {
    /// For a model that has none.
    pub fn guessed(chat_template: &str, markers: &Markers) -> Self {
        let literal = |text| Some(Delimiter::literals([text], markers));
        let thinking = THINKING.iter().filter(|[_, close]| chat_template.contains(close));
        let thinking = thinking.map(|[open, close]| Field {
            region: Region::Reasoning,
            open: literal(*open),
            close: literal(*close),
            strips: true,
        });
        let content = Field { region: Region::Content, open: None, close: None, strips: true };
        let fields = [content].into_iter().chain(thinking).collect();
        let layout = Layout { fields, strips_ends: false, calls: None, forced: None };
        Self { layout, anchor: None, calls: None }
    }

    pub fn read(json: &Value, markers: &Arc<Markers>) -> Result<Self> {
        let spec = Spec::deserialize(json).map_err(|cause| cause.to_string())?;
        if spec.version.is_some_and(|it| it != 1) || spec.fields.len() > MOST_FIELDS {
            return Err(format!("expected version 1, with at most {MOST_FIELDS} fields"));
        }
        let delimiter = |literals: &Option<Literals>, pattern: &Option<String>| match literals {
            Some(texts) => {
                Ok(Some(Delimiter::literals(texts.all().iter().map(|it| &**it), markers)))
            }
            None => pattern.as_ref().map(|it| Delimiter::pattern(it, markers)).transpose(),
        };
        let mut fields =
            vec![Field { region: Region::Ignored, open: None, close: None, strips: true }];
        let mut calls = None;
        for (name, field) in &spec.fields {
            let delimiter = |literals, pattern| {
                delimiter(literals, pattern).map_err(|it| format!("in `{name:.40}`, {it}"))
            };
            if let Some(kind) = field.content.as_deref().filter(|it| !CONTENTS.contains(it)) {
                return Err(format!(
                    "`{name:.40}` has the content `{kind:.40}`, expected one of {}",
                    CONTENTS.join(", ")
                ));
            }
            let open = delimiter(&field.open, &field.open_pattern)?;
            let region = match name.as_str() {
                "tool_calls" => {
                    calls = open.map(|open| (open, field.call_syntax()));
                    continue;
                }
                "reasoning_content" | "reasoning" | "thinking" => Region::Reasoning,
                "content" => Region::Content,
                _ => Region::Ignored,
            };
            let close = delimiter(&field.close, &field.close_pattern)?;
            let field = Field { region, open, close, strips: field.content_args["strip"] != false };
            if field.open.is_some() { fields.push(field) } else { fields[0] = field }
        }
        Ok(Self {
            layout: Layout { fields, strips_ends: true, calls: None, forced: None },
            anchor: delimiter(&spec.start_anchor, &spec.start_anchor_pattern)?,
            calls,
        })
    }

    /// What the end of a prompt, in marked text, has written of the answer.
    pub fn prefill<'a>(&self, prompt: &'a [u8]) -> &'a [u8] {
        let rests = markers::units(prompt)
            .scan(prompt, |rest, unit| Some(std::mem::replace(rest, &rest[unit.len()..])));
        let after = |delimiter: &Delimiter, text: &'a [u8]| match delimiter.starts(text, true) {
            Match::Yes(len) => Some(&text[len..]),
            Match::No | Match::Maybe => None,
        };
        let last = match &self.anchor {
            Some(anchor) => rests.filter_map(|rest| after(anchor, rest)).last(),
            // A user's text may hold an opening too, so only one at the very end counts.
            None => {
                let opens = || self.layout.fields.iter().flat_map(|field| &field.open);
                let is_last = |rest: &[u8]| rest.trim_ascii().is_empty();
                rests
                    .filter(|rest| opens().any(|open| after(open, rest).is_some_and(is_last)))
                    .last()
            }
        };
        last.unwrap_or_default()
    }
}

impl FieldSpec {
    /// A way to write calls that this field reads rightly.
    fn call_syntax(&self) -> Option<CallSyntax> {
        let text = |literals: &Option<Literals>, pattern: &Option<String>| match (literals, pattern)
        {
            (Some(texts), _) => texts.all().first().cloned(),
            (_, Some(pattern)) => example(pattern),
            (None, None) => Some(String::new()),
        };
        let open = text(&self.open, &self.open_pattern)?.trim_start().to_owned();
        let close = text(&self.close, &self.close_pattern).filter(|it| !it.contains(GROUP))?;
        // Where the transform takes the name and the arguments from.
        let function = self.transform.get("function").unwrap_or(&self.transform);
        let source = |key: &'static str| {
            let placeholder = function[key].as_str().map(|it| it.trim_matches(['{', '}']));
            placeholder.map_or(key, |it| it.trim_start_matches("content."))
        };
        let named = open.split_once(&format!("{GROUP}{}{GROUP}", source("name")));
        let content = self.content.as_deref().unwrap_or("text");
        let (before, after_name, after, pairs) = match (content, named) {
            ("python-call-list", None) => return Some(CallSyntax::python(&open, &close)),
            ("json", None) => {
                let arguments = format!("\", {}: ", Value::from(source("arguments")));
                (&*format!("{{{}: \"", Value::from(source("name"))), arguments, "}", None)
            }
            (_, Some((_, after_name))) => ("", after_name.into(), "", self.pairs(content)?),
            _ => return None,
        };
        let open = named.map_or(&*open, |(open, _)| open);
        let is_list = self.transform_each;
        let [open_list, close_list] = if is_list { ["[", "]"] } else { ["", ""] };
        let between = match is_list {
            true => Some(format!("{after}, {before}")),
            false => self.repeats.then(|| format!("{after}{close}{open}{before}")),
        };
        let syntax = CallSyntax {
            open: format!("{open}{open_list}{before}"),
            close: format!("{after}{close_list}{close}"),
            after_name,
            between,
            pairs,
        };
        (!syntax.open.contains(GROUP) && !syntax.after_name.contains(GROUP)).then_some(syntax)
    }

    /// `Some(None)` for a JSON object.
    fn pairs(&self, content: &str) -> Option<Option<Pairs>> {
        let setting = |name: &str| self.content_args[name].as_str();
        let pairs = match content {
            "json" => return Some(None),
            "kv-lines" => Pairs::bare(
                "",
                setting("kv_sep").unwrap_or(":"),
                setting("line_sep").unwrap_or("\n"),
            ),
            "xml-inline" => {
                let tag = example(setting("tag_pattern")?)?;
                let [before_key, "key", before, "value", after] =
                    tag.split(GROUP).collect::<Vec<_>>()[..]
                else {
                    return None;
                };
                let around = [before, after].map(String::from);
                Pairs {
                    around_text: (!after.is_empty()).then(|| around.clone()),
                    around_json: around,
                    ..Pairs::bare(before_key, "", "")
                }
            }
            _ => return None,
        };
        Some(Some(pairs))
    }
}

/// The plainest text that a pattern matches, with the names of its named groups in their places.
fn example(pattern: &str) -> Option<String> {
    fn of(hir: &Hir) -> Option<String> {
        match hir.kind() {
            HirKind::Empty | HirKind::Look(_) => Some(String::new()),
            HirKind::Literal(bytes) => String::from_utf8(bytes.0.to_vec()).ok(),
            HirKind::Class(Class::Unicode(class)) => {
                let visible = class.iter().find(|range| range.end() >= ' ');
                Some(visible.map_or(class.iter().next()?.start(), |it| it.start().max(' ')).into())
            }
            HirKind::Class(Class::Bytes(_)) => None,
            HirKind::Repetition(it) => {
                (it.min <= 16).then(|| Some(of(&it.sub)?.repeat(it.min as usize)))?
            }
            HirKind::Capture(group) => match &group.name {
                Some(name) => Some(format!("{GROUP}{name}{GROUP}")),
                None => of(&group.sub),
            },
            HirKind::Concat(parts) => parts.iter().map(of).collect(),
            HirKind::Alternation(options) => of(&options[0]),
        }
        .filter(|text| text.len() <= 1024)
    }
    of(&regex_syntax::parse(&pattern.replace(r"\Z", r"\z")).ok()?)
}
