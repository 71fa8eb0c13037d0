//! Takes a JSON object apart, so that every error names its field and none is overlooked.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::refusal::{Refusal, Result};

/// What other servers and routes call a field that this one has.
const OTHER_NAMES: [(&str, &str); 11] = [
    ("inputSchema", "`parameters`"),
    ("input_schema", "`parameters`"),
    ("functions", "`tools`"),
    ("function_call", "`tool_choice`, or in a message `tool_calls`"),
    ("response_format", "`text.format` in a response"),
    ("max_output_tokens", "`max_completion_tokens`"),
    ("guided_json", "`json_schema`"),
    ("guided_regex", "`regex`"),
    ("guided_grammar", "`grammar`"),
    ("guided_choice", "`structured_outputs.choice`"),
    ("enable_thinking", "`chat_template_kwargs.enable_thinking`"),
];

/// A field that is `null` counts as absent.
pub struct Fields {
    /// The object's own path, with a dot.
    prefix: String,
    left: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

impl<T> OneOrMore<T> {
    pub fn into_list(self) -> Vec<T> {
        match self {
            Self::One(item) => vec![item],
            Self::More(items) => items,
        }
    }
}

pub fn wrong(path: &str, found: &Value, expected: impl Display) -> Refusal {
    Refusal::invalid(path, format_args!("is {:.80}, expected {expected}", found.to_string()))
}

impl Fields {
    pub fn new(prefix: String, mut left: Map<String, Value>) -> Self {
        left.retain(|_, value| !value.is_null());
        Self { prefix, left }
    }

    pub fn at(path: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self::new(format!("{path}."), fields)),
            other => Err(wrong(path, &other, "an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name:.80}", self.prefix)
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.left.get(name)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.left.shift_remove(name)
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.take(name).map(|value| Self::at(&self.path(name), value)).transpose()
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let path = self.path(name);
        match self.take(name).unwrap_or(Value::Array(Vec::new())) {
            Value::Array(items) => {
                let each = items.into_iter().enumerate();
                each.map(|(index, item)| Self::at(&format!("{path}[{index}]"), item)).collect()
            }
            other => Err(wrong(&path, &other, "a list of objects")),
        }
    }

    /// `read` gives `None` for a value that is not what was `expected`.
    pub fn read<T>(
        &mut self,
        name: &str,
        expected: impl Display,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.take(name);
        value.map(|it| read(&it).ok_or_else(|| wrong(&self.path(name), &it, expected))).transpose()
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>> {
        self.read(name, expected, |value| T::deserialize(value).ok())
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<T> {
        self.get(name, expected)?.ok_or_else(|| self.missing(name, expected))
    }

    pub fn missing(&self, name: &str, expected: &str) -> Refusal {
        Refusal::of(
            &self.path(name),
            "missing_required_parameter",
            format!("is missing, expected {expected}"),
        )
    }

    /// Drops the field if it is `neutral`.
    pub fn ignore_flag(&mut self, name: &str, neutral: bool) {
        self.left.retain(|key, value| key != name || *value != neutral);
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.get(name, "true or false")?.unwrap_or(false))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, expected, |it| {
            it.as_f64().filter(|it| range.contains(it)).map(|it| it as f32)
        })
    }

    /// 5.0 is whole too.
    pub fn whole(&mut self, name: &str, low: i32, high: i32) -> Result<Option<i32>> {
        let fits = |it: &f64| it.fract() == 0.0 && (f64::from(low)..=f64::from(high)).contains(it);
        let expected = format!("a whole number from {low} to {high}");
        self.read(name, expected, |it| it.as_f64().filter(fits).map(|it| it as i32))
    }

    /// Ignores the fields that are `harmless`, and refuses any other that is left.
    pub fn finish(&self, harmless: impl Fn(&str, &Value) -> bool) -> Result<()> {
        let Some((name, _)) = self.left.iter().find(|(name, value)| !harmless(name, value)) else {
            return Ok(());
        };
        let problem = match OTHER_NAMES.iter().find(|(theirs, _)| theirs == name) {
            Some((_, ours)) => format!("is not read here; use {ours}"),
            None => {
                "is not implemented, and ignoring it could change the answer; leave it out".into()
            }
        };
        Err(Refusal::of(&self.path(name), "unsupported_parameter", problem))
    }
}
