//! Tools, their calls, and the parts in which an answer arrives.

use serde_json::{Value, json};

/// A function that a model may call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// Up to 128 letters, digits and any of `_-.:`.
    pub name: String,
    /// What it does, for the model.
    pub description: Option<String>,
    /// A JSON Schema of an object, which every call's arguments follow.
    pub parameters: Value,
}

impl Tool {
    /// A tool without a description.
    pub fn new(name: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: None, parameters }
    }

    /// As chat templates expect it.
    pub(crate) fn definition(&self) -> Value {
        let mut function = json!({"name": self.name});
        if let Some(description) = &self.description {
            function["description"] = json!(description);
        }
        function["parameters"] = self.parameters.clone();
        json!({"type": "function", "function": function})
    }
}

/// Whether a model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It is shown no tools.
    None,
    /// It decides.
    #[default]
    Auto,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// A call in an assistant's message.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the message with its result names it by.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl ToolCall {
    /// A call of the tool `name`.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}

/// What a token adds to the assistant's message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// More of the reasoning before the answer.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A call of the tool with this name begins.
    Call(String),
    /// More of the JSON arguments of the latest call.
    Arguments(String),
}

impl Part {
    /// Joins neighbours of one kind, and drops what is empty.
    pub(crate) fn merged(parts: Vec<Self>) -> Vec<Self> {
        let mut merged = Vec::new();
        for part in parts {
            match (merged.last_mut(), part) {
                (_, Self::Reasoning(text) | Self::Content(text) | Self::Arguments(text))
                    if text.is_empty() => {}
                (Some(Self::Reasoning(text)), Self::Reasoning(more))
                | (Some(Self::Content(text)), Self::Content(more))
                | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
                (_, part) => merged.push(part),
            }
        }
        merged
    }
}
