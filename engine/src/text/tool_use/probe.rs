//! Finds out what a chat template does with tools, by rendering small conversations.

use itertools::iproduct;
use serde_json::{Value, json};

use super::sample_calls::{self, ANSWER, NAMES, QUESTION};
use crate::text::chat::ChatTemplate;
use crate::text::response::call_syntax::CallSyntax;
use crate::text::tools::Tool;

#[derive(Debug)]
pub(crate) struct ToolStyle {
    pub(super) lists_tools: bool,
    /// Whether it fails on a tool without one.
    pub(super) needs_descriptions: bool,
    /// Whether the model knows the syntax without our telling it.
    pub is_native: bool,
    /// `None` if it leaves out an assistant's calls.
    pub(super) calls: Option<CallShape>,
    pub(super) shows_results: bool,
    pub(super) has_system_role: bool,
    pub syntax: CallSyntax,
}

/// What a template needs of a message with calls.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallShape {
    wants_text_arguments: bool,
    wants_null_content: bool,
    /// Mistral's accept only nine letters and digits.
    pub wants_short_ids: bool,
}

impl CallShape {
    pub fn apply(self, turn: &mut Value) {
        if self.wants_null_content && turn["content"] == "" {
            turn["content"] = Value::Null;
        }
        for call in turn["tool_calls"].as_array_mut().into_iter().flatten() {
            let arguments = &mut call["function"]["arguments"];
            if self.wants_text_arguments && !arguments.is_string() {
                *arguments = arguments.to_string().into();
            }
        }
    }

    pub fn id(self, number: usize) -> String {
        if self.wants_short_ids { format!("call{number:05}") } else { format!("call_{number}") }
    }

    fn turn(self, arguments: &[Value]) -> Value {
        let call = |(number, (name, arguments))| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": self.id(number), "type": "function", "function": function})
        };
        let calls: Vec<_> = NAMES.iter().zip(arguments).enumerate().map(call).collect();
        let mut turn = json!({"role": "assistant", "content": "", "tool_calls": calls});
        self.apply(&mut turn);
        turn
    }
}

impl ToolStyle {
    /// `choose` has the last word on the syntax that the template shows, if it shows one. Where it
    /// gives none, the generic format is used.
    pub fn of(
        template: &ChatTemplate,
        choose: impl FnOnce(Option<CallSyntax>) -> Option<CallSyntax>,
    ) -> Self {
        let mut template = template.for_tools();
        let schema = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]});
        let mut tools = NAMES.map(|name| Tool::new(name, schema.clone()));
        template.set("tools", tools.iter().map(Tool::definition).collect());
        template.set("add_generation_prompt", false.into());
        let question = json!({"role": "user", "content": QUESTION});
        let needs_descriptions = template.render_turns(std::slice::from_ref(&question)).is_err();
        tools.iter_mut().for_each(|tool| tool.description = Some("A tool".into()));
        template.set("tools", tools.iter().map(Tool::definition).collect());
        let render = |after: &[Value]| {
            template.render_turns(&[std::slice::from_ref(&question), after].concat()).ok()
        };
        let shows = |text: Option<String>, word| text.is_some_and(|text| text.contains(word));

        let plain = render(&[json!({"role": "assistant", "content": ANSWER})]).unwrap_or_default();
        let ends = template.special_token("eos_token");
        let shapes = iproduct!([false, true], [false, true], [false, true]);
        let mut shapes =
            shapes.map(|(wants_short_ids, wants_text_arguments, wants_null_content)| CallShape {
                wants_text_arguments,
                wants_null_content,
                wants_short_ids,
            });
        let found = shapes.find_map(|shape| {
            let render = |arguments: &[Value]| render(&[shape.turn(arguments)]);
            Some((shape, sample_calls::syntax(&plain, ends, render)?))
        });
        let (calls, shown) = found.unzip();
        let chosen = choose(shown.clone());
        let is_native = chosen.is_some() || plain.contains("<tool_call>");
        let syntax = chosen.unwrap_or_else(CallSyntax::generic);
        // The history has to show calls as the model is to write them.
        let calls = calls.filter(|_| shown.as_ref() == Some(&syntax));

        let call = calls.map(|shape| shape.turn(&[json!({"a": "b"})]));
        let call = call.unwrap_or(json!({"role": "assistant", "content": "Wait."}));
        let id = call["tool_calls"][0]["id"].clone();
        let result =
            json!({"role": "tool", "name": NAMES[0], "tool_call_id": id, "content": ANSWER});
        let lists_tools = shows(render(&[]), NAMES[1]) || plain.contains(NAMES[1]);
        let system = json!({"role": "system", "content": ANSWER});
        // One that drops calls may print a result as it prints any text. SmolLM3 then calls again.
        let shows_results = render(&[call, result]).is_some_and(|text| {
            text.contains(ANSWER) && (calls.is_some() || text.contains("tool_response"))
        });
        Self {
            shows_results,
            has_system_role: shows(template.render_turns(&[system, question]).ok(), ANSWER),
            lists_tools,
            needs_descriptions,
            is_native,
            calls,
            syntax,
        }
    }
}
