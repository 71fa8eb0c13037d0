//! Turns a response's input items into a chat's messages.

use serde_json::{Value, json};
use tokscope_engine::Message;

use super::fields::{Fields, wrong};
use super::messages::{call_of, role, text};
use crate::recent::{BUDGET_BYTES, REASONING_PREFIX, RecentMessages};
use crate::refusal::{Refusal, Result};

const KINDS: &str = "message, reasoning, function_call or function_call_output";

pub fn read(fields: &mut Fields, recent: &RecentMessages) -> Result<Vec<Message>> {
    let instructions = fields.get::<String>("instructions", "a text")?;
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    match fields.peek("input") {
        Some(Value::Array(_)) => {
            // References must not make a small request a large one.
            let mut room = BUDGET_BYTES;
            let mut look_up = |id: &str| {
                let text = recent.get(id)?;
                room = room.checked_sub(text.len())?;
                Some(text)
            };
            for item in fields.objects("input")? {
                add(item, &mut messages, &mut look_up)?;
            }
        }
        _ => messages.push(Message::new(
            "user",
            fields.need::<String>("input", "a text, or a list of items")?,
        )),
    }
    if messages.is_empty() {
        return Err(wrong("input", &json!([]), "at least one message"));
    }
    Ok(messages)
}

fn add(
    mut item: Fields,
    messages: &mut Vec<Message>,
    look_up: impl FnOnce(&str) -> Option<String>,
) -> Result<()> {
    let usual = if item.peek("role").is_some() { "message" } else { "item_reference" };
    match item.get::<String>("type", KINDS)?.as_deref().unwrap_or(usual) {
        "message" => {
            let role = role(&mut item, &[])?;
            match text(&mut item, "content")? {
                content if role == "assistant" => {
                    add_answer(messages, &content.unwrap_or_default())
                }
                Some(content) => match &mut messages[..] {
                    // Most templates read only the first system message.
                    [first] if first.role == "system" && role == "system" => {
                        first.content += &format!("\n\n{content}");
                    }
                    _ => messages.push(Message::new(role, content)),
                },
                None => return Err(wrong(&item.path("content"), &Value::Null, "a text")),
            }
        }
        "reasoning" => {
            let [content, summary] = ["content", "summary"].map(|name| text(&mut item, name));
            let mut turn = Message::new("assistant", "");
            turn.reasoning_content = content?.into_iter().chain(summary?).find(|it| !it.is_empty());
            messages.extend(turn.reasoning_content.is_some().then_some(turn));
        }
        "function_call" => {
            let call = call_of(item.need("call_id", "a text")?, &mut item)?;
            assistant_turn(messages).tool_calls.push(call);
        }
        "function_call_output" => {
            let id: String = item.need("call_id", "the id of a call")?;
            messages.push(Message::tool_result(id, text(&mut item, "output")?.unwrap_or_default()));
        }
        "item_reference" => match item.need::<String>("id", "an item's id, or else a `role`")? {
            // Templates leave out nearly all earlier reasoning anyway.
            id if id.starts_with(REASONING_PREFIX) => {}
            id => {
                let problem = "names no recent message; send the item itself, as clients do with `store: false`";
                let unknown = || Refusal::invalid(&item.path("id"), problem);
                add_answer(messages, &look_up(&id).ok_or_else(unknown)?);
            }
        },
        other => return Err(wrong(&item.path("type"), &json!(other), KINDS)),
    }
    Ok(())
}

/// An answer's reasoning, text and calls are separate items, but one message.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    let earlier = messages.pop_if(|last| last.role == "assistant");
    messages.push(earlier.unwrap_or(Message::new("assistant", "")));
    messages.last_mut().expect("it has just been pushed")
}

fn add_answer(messages: &mut Vec<Message>, text: &str) {
    let content = &mut assistant_turn(messages).content;
    if !content.is_empty() && !text.is_empty() {
        content.push('\n');
    }
    *content += text;
}
