//! Messages and tools, in the form that OpenAI's API and transformers give them.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokscope_engine::{Message, Tool, ToolCall, ToolChoice};

use crate::error::{Error, Result};

#[derive(Clone, Debug, Deserialize)]
pub struct Turn {
    role: Role,
    content: Option<Content>,
    #[serde(alias = "reasoning")]
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Clone, Debug, Deserialize)]
struct TextPart {
    text: String,
}

#[derive(Clone, Debug, Deserialize)]
struct Call {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(Clone, Debug, Deserialize)]
struct CalledFunction {
    name: String,
    /// An object, or its JSON text.
    arguments: Value,
}

impl Turn {
    pub fn message(&self, index: usize) -> Result<Message> {
        // OpenAI's clients send an answer back with empty fields, and no template reads a name.
        let matters = |(name, value): &(&String, &Value)| {
            *name != "name" && !value.is_null() && **value != json!([])
        };
        if let Some((name, _)) = self.others.iter().find(matters) {
            let problem = format!("messages[{index}] has `{name:.80}`, which is not implemented");
            return Err(Error::argument(problem));
        }
        let content = match &self.content {
            Some(Content::Text(text)) => text.clone(),
            Some(Content::Parts(parts)) => {
                parts.iter().map(|part| part.text.as_str()).collect::<Vec<_>>().join("\n")
            }
            None if self.role == Role::Assistant => String::new(),
            None => return Err(Error::argument(format!("messages[{index}] has no `content`"))),
        };
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = Message::new(role, content);
        message.reasoning_content = self.reasoning_content.clone();
        message.tool_call_id = self.tool_call_id.clone();
        for (number, Call { id, function }) in self.tool_calls.iter().flatten().enumerate() {
            let id = id.clone().unwrap_or_else(|| format!("call_{number}"));
            let text = function.arguments.as_str().map(str::to_owned);
            let arguments = text.unwrap_or_else(|| function.arguments.to_string());
            message.tool_calls.push(ToolCall::new(id, &function.name, arguments));
        }
        Ok(message)
    }
}

/// The form that [`Turn`] reads.
pub fn described(message: &Message) -> Value {
    let mut turn = json!({"role": message.role, "content": message.content});
    if let Some(reasoning) = &message.reasoning_content {
        turn["reasoning_content"] = json!(reasoning);
    }
    if !message.tool_calls.is_empty() {
        let call = |call: &ToolCall| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            json!({"id": call.id, "type": "function", "function": function})
        };
        turn["tool_calls"] = message.tool_calls.iter().map(call).collect();
    }
    turn
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a function's `name`, `description` and `parameters`")]
pub enum ToolDefinition {
    Wrapped { function: Function },
    Bare(Function),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    /// Arguments always follow the schema.
    #[serde(rename = "strict")]
    _strict: Option<bool>,
}

impl ToolDefinition {
    pub fn tool(&self) -> Tool {
        let (Self::Wrapped { function } | Self::Bare(function)) = self;
        let none = || json!({"type": "object", "properties": {}});
        let mut tool = Tool::new(&function.name, function.parameters.clone().unwrap_or_else(none));
        tool.description = function.description.clone();
        tool
    }
}

pub fn tool_choice(value: &Value) -> Result<ToolChoice> {
    match value.as_str().or(value["function"]["name"].as_str()) {
        Some("none") if value.is_string() => Ok(ToolChoice::None),
        Some("auto") if value.is_string() => Ok(ToolChoice::Auto),
        Some("required") if value.is_string() => Ok(ToolChoice::Required),
        Some(name) => Ok(ToolChoice::Named(name.into())),
        None => Err(Error::argument(format!(
            "`tool_choice` is {:.200}, expected none, auto, required or a tool's name",
            value.to_string()
        ))),
    }
}
