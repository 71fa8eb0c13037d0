//! One turn of a conversation.

use serde_json::{Value, json};

use crate::text::tools::{Part, ToolCall};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// What an assistant thought before it answered. Most templates show it only for the last turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// The tools that an assistant called.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result a `tool` message gives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            reasoning_content: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// The result of a tool call.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new("tool", content) }
    }

    /// Adds what a token brought. Calls are numbered from `call_0`.
    pub fn push(&mut self, part: &Part) {
        match part {
            Part::Reasoning(text) => *self.reasoning_content.get_or_insert_default() += text,
            Part::Content(text) => self.content += text,
            Part::Call(name) => {
                let id = format!("call_{}", self.tool_calls.len());
                self.tool_calls.push(ToolCall::new(id, name, ""));
            }
            Part::Arguments(text) => {
                self.tool_calls.last_mut().into_iter().for_each(|call| call.arguments += text);
            }
        }
    }

    /// As transformers gives it to a template. Templates test whether a key is there.
    pub(crate) fn turn(&self) -> Value {
        let mut turn = json!({"role": self.role, "content": self.content});
        if let Some(reasoning) = &self.reasoning_content {
            turn["reasoning_content"] = json!(reasoning);
        }
        if let Some(id) = &self.tool_call_id {
            turn["tool_call_id"] = json!(id);
        }
        if !self.tool_calls.is_empty() {
            turn["tool_calls"] = self.tool_calls.iter().map(call_turn).collect();
        }
        turn
    }
}

fn call_turn(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    // A call that was cut short stays as it was written.
    let arguments = match arguments.trim() {
        "" => json!({}),
        text => serde_json::from_str(text).unwrap_or_else(|_| json!(text)),
    };
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
