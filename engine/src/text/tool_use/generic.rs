//! Writes into a conversation's text whatever its template would leave out.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::{Value, json};

use super::probe::ToolStyle;
use crate::text::chat::spaced;
use crate::text::response::call_syntax::CallSyntax;

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl ToolStyle {
    /// The turns for the template, and its variable `tools`.
    pub fn adapt(&self, turns: Vec<Value>, mut tools: Vec<Value>) -> (Vec<Value>, Value) {
        let mut adapted: Vec<Value> = Vec::new();
        // For each call's id, its tool and the id that the template gets.
        let mut calls = HashMap::new();
        let mut follows_result = false;
        for mut turn in turns {
            for call in
                turn.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
            {
                let id = text_of(&call["id"]).to_owned();
                if let Some(shape) = self.calls.filter(|it| it.wants_short_ids) {
                    call["id"] = shape.id(calls.len()).into();
                }
                calls.insert(id, (call["function"]["name"].clone(), call["id"].clone()));
            }
            if let Some((name, id)) = calls.get(text_of(&turn["tool_call_id"])) {
                turn["name"] = name.clone();
                turn["tool_call_id"] = id.clone();
            }
            if turn["tool_calls"].is_array() {
                self.adapt_calls(&mut turn);
            }
            let is_result = turn["role"] == "tool" && !self.shows_results;
            if is_result {
                let result =
                    format!("<tool_response>\n{}\n</tool_response>", text_of(&turn["content"]));
                // Many templates insist that the user and the assistant take turns.
                let earlier = adapted.pop_if(|_| follows_result);
                let texts = earlier.iter().map(|it| text_of(&it["content"])).chain([&*result]);
                turn = json!({"role": "user", "content": texts.collect::<Vec<_>>().join("\n")});
            }
            follows_result = is_result;
            adapted.push(turn);
        }
        if !(tools.is_empty() || self.lists_tools && self.is_native) {
            self.add_instructions(&mut adapted, &tools);
        }
        for tool in tools.iter_mut().filter(|_| self.needs_descriptions) {
            tool["function"]["description"] = text_of(&tool["function"]["description"]).into();
        }
        (adapted, Some(tools).filter(|it| self.lists_tools && !it.is_empty()).into())
    }

    fn adapt_calls(&self, turn: &mut Value) {
        if let Some(shape) = self.calls {
            return shape.apply(turn);
        }
        let calls = turn.as_object_mut().and_then(|it| it.shift_remove("tool_calls"));
        let functions: Vec<_> =
            calls.iter().flat_map(Value::as_array).flatten().map(|it| &it["function"]).collect();
        let content = text_of(&turn["content"]);
        let gap = if content.is_empty() { "" } else { "\n" };
        turn["content"] = format!("{content}{gap}{}", written(&self.syntax, &functions)).into();
    }

    fn add_instructions(&self, turns: &mut Vec<Value>, tools: &[Value]) {
        let example = json!({"name": "TOOL_NAME", "arguments": {"ARGUMENT": "VALUE"}});
        let mut instructions = format!(
            "To call a tool, write:\n{}\nYou will then be given its result. If you need no tool, just answer.",
            written(&self.syntax, &[&example])
        );
        if !self.lists_tools {
            let list = tools.iter().map(|tool| spaced(&tool["function"])).join("\n");
            instructions = format!("You can call these tools:\n{list}\n\n{instructions}");
        }
        match turns.first_mut() {
            Some(first) if first["role"] == "system" => {
                first["content"] =
                    format!("{}\n\n{instructions}", text_of(&first["content"])).into();
            }
            Some(first) if !self.has_system_role => {
                first["content"] =
                    format!("{instructions}\n\n{}", text_of(&first["content"])).into();
            }
            _ => turns.insert(0, json!({"role": "system", "content": instructions})),
        }
    }
}

/// Calls as the model writes them. Each has a `name` and `arguments`.
fn written(syntax: &CallSyntax, calls: &[&Value]) -> String {
    let call = |function: &&Value| {
        let arguments = match (&syntax.pairs, &function["arguments"]) {
            (_, Value::String(unfinished)) => unfinished.clone(),
            (Some(pairs), Value::Object(arguments)) => {
                let pair = |(key, value): (&String, &Value)| {
                    let ([before, after], value) = match (&pairs.around_text, value) {
                        (Some(around), Value::String(text)) => (around, text.clone()),
                        _ => (&pairs.around_json, spaced(value)),
                    };
                    format!("{}{key}{before}{value}{after}", pairs.before_key)
                };
                arguments.iter().map(pair).join(&pairs.separator)
            }
            (_, arguments) => spaced(arguments),
        };
        format!("{}{}{arguments}", text_of(&function["name"]), syntax.after_name)
    };
    let apart = format!("{}\n{}", syntax.close, syntax.open);
    let calls = calls.iter().map(call).join(syntax.between.as_ref().unwrap_or(&apart));
    format!("{}{calls}{}", syntax.open, syntax.close)
}
