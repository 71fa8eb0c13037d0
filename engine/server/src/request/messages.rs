//! A chat's messages.

use serde_json::{Value, json};
use tokscope_engine::{Message, ToolCall};

use super::fields::{Fields, wrong};
use super::tools;
use crate::refusal::Result;

pub fn read(fields: &mut Fields) -> Result<Vec<Message>> {
    const EXPECTED: &str = r#"a list such as [{"role": "user", "content": "Hello"}]"#;
    let turns: Vec<Value> = fields.need("messages", EXPECTED)?;
    if turns.is_empty() {
        return Err(wrong("messages", &json!([]), EXPECTED));
    }
    let turns = turns.into_iter().enumerate();
    turns.map(|(index, turn)| message(Fields::at(&format!("messages[{index}]"), turn)?)).collect()
}

fn message(mut fields: Fields) -> Result<Message> {
    let mut message = Message::new(role(&mut fields, &["tool"])?, "");
    let is_assistant = message.role == "assistant";
    if is_assistant {
        let [newer, older] = ["reasoning_content", "reasoning"].map(|it| fields.get(it, "a text"));
        message.reasoning_content = newer?.or(older?).filter(|text: &String| !text.is_empty());
        let calls = fields.objects("tool_calls")?.into_iter().enumerate();
        message.tool_calls = calls.map(|(index, it)| call(it, index)).collect::<Result<_>>()?;
    } else if message.role == "tool" {
        message.tool_call_id = fields.get("tool_call_id", "the id of a call")?;
    }
    let content = text(&mut fields, "content");
    let refusal = fields.get("refusal", "a text")?;
    // Clients send an answer back with what they have added to it, and no template reads a name.
    fields.finish(|name, value| {
        ["name", "parsed", "annotations", "cache_control", "provider_specific_fields"]
            .contains(&name)
            || value == ""
            || *value == json!([])
    })?;
    message.content = content?.or(refusal).or(is_assistant.then(String::new)).ok_or_else(|| {
        wrong(&fields.path("content"), &Value::Null, "a text, or a list of text parts")
    })?;
    Ok(message)
}

/// `more` are allowed beside the usual roles.
pub fn role(fields: &mut Fields, more: &[&str]) -> Result<String> {
    let roles = [&["system", "developer", "user", "assistant"], more].concat();
    let expected = format!("one of {}", roles.join(", "));
    match fields.need::<String>("role", &expected)?.as_str() {
        "developer" => Ok("system".into()),
        known if roles.contains(&known) => Ok(known.into()),
        other => Err(wrong(&fields.path("role"), &json!(other), expected)),
    }
}

fn call(mut fields: Fields, index: usize) -> Result<ToolCall> {
    let id = fields.get("id", "a text")?.unwrap_or_else(|| format!("call_{index}"));
    call_of(id, &mut tools::function(fields)?)
}

pub fn call_of(id: String, function: &mut Fields) -> Result<ToolCall> {
    let name: String = function.need("name", "a function's name")?;
    let arguments = function.read("arguments", "a JSON object, as text", |value| match value {
        Value::String(text) => Some(text.clone()),
        other => other.is_object().then(|| other.to_string()),
    })?;
    Ok(ToolCall::new(id, name, arguments.unwrap_or_default()))
}

/// A text, or a list of parts that are joined by newlines.
pub fn text(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    if !fields.peek(name).is_some_and(Value::is_array) {
        return fields.get(name, "a text, or a list of text parts");
    }
    let texts = fields.objects(name)?.into_iter().map(|mut part| {
        let kinds =
            ["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"];
        let expected = r#""text", since other kinds are not implemented"#;
        let kind = part.read("type", expected, |kind| kinds.into_iter().find(|it| kind == it))?;
        part.need::<String>(if kind == Some("refusal") { "refusal" } else { "text" }, "a text")
    });
    Ok(Some(texts.collect::<Result<Vec<_>>>()?.join("\n")))
}
