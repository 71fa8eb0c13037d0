//! Tools and reasoning. A hook on the logits makes the built-in model want to write a given script,
//! and the constraint then lets it or does not.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use tokscope_engine::{
    Chat, ChatFormat, ChatTemplate, Engine, EngineOptions, Finish, GenerateOptions, Generation,
    Grammar, Message, Sampling, Session, SessionOptions, Tap, Tokenizer, Tool, ToolCall,
    ToolChoice,
};

use crate::{edit_json, open, scratch_copy};

const TAGS: [&str; 8] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<call>", "</call>", "<q>", "<turn>"];

/// Each way of writing `calls`, as a template.
const STYLES: [(&str, &str); 5] = [
    (
        "hermes",
        r#"{% for c in calls %}{{ '\n' if not loop.first }}{{ '<tool_call>\n' ~ c.function | tojson ~ '\n</tool_call>' }}{% endfor %}"#,
    ),
    ("list", r#"<call>{{ calls | map(attribute='function') | list | tojson }}"#),
    (
        "xml",
        r#"{% for c in calls %}<call><f={{ c.function.name }}>{% for k, v in c.function.arguments | items %}<p={{ k }}>{{ v if v is string else v | tojson }}</p>{% endfor %}</f></call>{% endfor %}"#,
    ),
    (
        "quoted",
        r#"{% for c in calls %}<call>call:{{ c.function.name }}{ {%- for k, v in c.function.arguments | items %}{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}{{ ',' if not loop.last }}{% endfor %}}</call>{% endfor %}"#,
    ),
    (
        "python",
        r#"<call>[{% for c in calls %}{{ c.function.name }}({% for k, v in c.function.arguments | items %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]</call>"#,
    ),
];

fn template_with(calls: &str) -> String {
    let turn = "<turn>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}{% set calls = m.tool_calls %}{% if calls %}CALLS{% endif %}<|end|>";
    let prompt =
        "{% if add_generation_prompt %}<turn>assistant\n{{ '<think>\\n' if thinks }}{% endif %}";
    [
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}",
        &turn.replace("CALLS", calls),
        "{% endfor %}",
        prompt,
    ]
    .concat()
}

struct Scripted {
    session: Session,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    stop: Vec<String>,
}

impl Scripted {
    /// With `has_tags`, the vocabulary's last tokens give way to [`TAGS`], of which some are special.
    fn new(has_tags: bool, mut settings: Value) -> Self {
        let folder = scratch_copy("builtin");
        edit_json(&folder.path().join("tokenizer.json"), |json| {
            let first = 445 - if has_tags { TAGS.len() } else { 0 };
            json["model"]["vocab"]
                .as_object_mut()
                .unwrap()
                .retain(|_, id| id.as_u64() < Some(first as u64));
            json["model"]["merges"].as_array_mut().unwrap().truncate(first - 257);
            for (id, tag) in (first..445).zip(TAGS) {
                let mut token = json["added_tokens"][0].clone();
                (token["id"], token["content"], token["special"]) =
                    (id.into(), tag.into(), (id > first + 3).into());
                json["added_tokens"].as_array_mut().unwrap().push(token);
            }
        });
        settings["eos_token"] = "<|end|>".into();
        std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let engine = Engine::new(&open("builtin/model.gguf"), &EngineOptions::default()).unwrap();
        let session = Session::new(engine, tokenizer.clone(), &SessionOptions::default()).unwrap();
        Self {
            session,
            tokenizer,
            template: ChatTemplate::open(folder.path()).unwrap(),
            stop: Vec::new(),
        }
    }

    fn of_style(has_tags: bool, calls: &str) -> Self {
        Self::new(has_tags, json!({"chat_template": template_with(calls)}))
    }

    fn format(&self) -> ChatFormat {
        ChatFormat::new(self.template.clone(), &self.tokenizer).unwrap()
    }

    fn prompt(&self, chat: &Chat) -> String {
        let tokens = self.format().encode(chat, 4096).unwrap();
        String::from_utf8(tokens.iter().flat_map(|&it| self.tokenizer.bytes_of(it)).collect())
            .unwrap()
    }

    /// A `¦` in the script splits a tag, so that it is spelt out. Once the model is off its script, it
    /// wants to end as soon as it can.
    fn answer(&mut self, chat: &Chat, script: &str) -> Generation {
        let format = self.format();
        let prompt = format.encode(chat, 4096).unwrap();
        let mut options = GenerateOptions::default();
        options.sampling = Sampling::greedy();
        options.stop = self.stop.clone();
        format.apply(chat, &prompt, &mut options).unwrap();
        let tokenizer = &self.tokenizer;
        let written = std::cell::RefCell::new(Vec::new());
        let hook = |mut tap: Tap<'_>| {
            let logits = tap.values_mut();
            logits.fill(0.0);
            for (text, logit) in [("<|end|>", 9.0), ("\"", 8.0), ("}", 7.0), ("1", 6.0)] {
                logits[tokenizer.id_of(text).unwrap() as usize] = logit;
            }
            let written = written.borrow();
            let mut unwritten = script.split('¦').scan(written.len(), |skipped, part| {
                let here = part.len().min(*skipped);
                *skipped -= here;
                Some(&part.as_bytes()[here..])
            });
            let rest = unwritten.find(|rest| !rest.is_empty()).unwrap_or_default();
            if script.replace('¦', "").as_bytes().starts_with(&written) {
                let fitting = (1..445).filter(|&it| rest.starts_with(&tokenizer.bytes_of(it)));
                fitting.for_each(|it| {
                    logits[it as usize] = 10.0 + tokenizer.bytes_of(it).len() as f32
                });
            }
            Ok(())
        };
        let note = |token: &tokscope_engine::Token| {
            written.borrow_mut().extend(tokenizer.bytes_of(token.id));
            ControlFlow::Continue(())
        };
        self.session.generate_with_taps(&prompt[..], &options, &["logits"], hook, note).unwrap()
    }
}

fn chat() -> Chat {
    let properties = json!({"text": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}});
    let mut chat = Chat::new(vec![Message::new("user", "Hello")]);
    chat.tools.push(Tool::new(
        "note",
        json!({"type": "object", "properties": properties, "required": ["text"]}),
    ));
    chat.tools.push(Tool::new("note_all", json!({"type": "object", "properties": {}})));
    chat
}

fn calls_of(message: &Message) -> Vec<(&str, Value)> {
    let calls = message.tool_calls.iter();
    calls.map(|it| (&*it.name, serde_json::from_str(&it.arguments).expect(&it.arguments))).collect()
}

#[test]
fn calls_are_read_as_their_template_writes_them() {
    let arguments = json!({"text": "a \"fox\",\n}東 <", "count": -12, "tags": ["x", {"y": null}]});
    let mut turn = Message::new("assistant", "");
    turn.tool_calls.push(ToolCall::new("1", "note", arguments.to_string()));
    turn.tool_calls.push(ToolCall::new("2", "note_all", "{}"));
    turn.tool_calls.push(ToolCall::new("3", "note", r#"{"text": "", "count": 5}"#));
    for ((name, style), has_tags) in STYLES.iter().flat_map(|it| [(it, true), (it, false)]) {
        let mut model = Scripted::of_style(has_tags, style);
        let rendered = model.template.render(std::slice::from_ref(&turn)).unwrap();
        let calls = rendered.split_once('\n').unwrap().1.split_once("<|end|>").unwrap().0;
        let mut chat = chat();
        for (choice, before) in [(ToolChoice::Auto, "Wait."), (ToolChoice::Required, "")] {
            chat.tool_choice = choice;
            let found = model.answer(&chat, &format!("<think>\nHm.\n</think>\n\n{before}{calls}"));
            assert_eq!(calls_of(&found.message), calls_of(&turn), "{name} {has_tags}");
            assert_eq!(found.message.reasoning_content.as_deref(), Some("Hm."));
            assert_eq!((&*found.message.content, found.finish), (before, Finish::EndToken));
        }
        chat.parallel_tool_calls = Some(false);
        assert_eq!(calls_of(&model.answer(&chat, calls).message), calls_of(&turn)[..1], "{name}");
    }
}

#[test]
fn the_choice_of_tool_and_its_schema_bind_the_model() {
    for (name, style) in STYLES {
        let (mut model, mut chat) = (Scripted::of_style(true, style), chat());
        assert_eq!(
            model.answer(&chat, " No tool. ").message,
            Message::new("assistant", " No tool. ")
        );
        chat.tools[0].parameters["properties"]["text"] =
            json!({"type": "string", "enum": ["only"]});
        chat.tool_choice = ToolChoice::Named("note".into());
        let message = model.answer(&chat, "No tool.").message;
        let [("note", arguments)] = &calls_of(&message)[..] else { panic!("{name}: {message:?}") };
        assert_eq!((&*message.content, &arguments["text"]), ("", &json!("only")));
        chat.tool_choice = ToolChoice::None;
        assert!(!model.prompt(&chat).contains("note"));
    }
}

#[test]
fn a_tag_that_is_spelt_out_is_text() {
    let mut model = Scripted::of_style(true, STYLES[0].1);
    let script = "<think>a </¦think> b</think>Use <¦tool_call>.";
    let message = model.answer(&chat(), script).message;
    assert_eq!(message.reasoning_content.as_deref(), Some("a </think> b"));
    assert_eq!((&*message.content, message.tool_calls.len()), ("Use <tool_call>.", 0));
}

#[test]
fn a_grammar_binds_the_answer_and_not_the_reasoning() {
    for has_tags in [true, false] {
        let mut model = Scripted::of_style(has_tags, STYLES[0].1);
        let mut chat = Chat::new(vec![Message::new("user", "<think>")]);
        chat.grammar = Some(Grammar::Regex(" ?yes ".into()));
        assert_eq!(model.answer(&chat, "yes ").message, Message::new("assistant", "yes "));
        // The prompt opens the reasoning.
        chat.variables.insert("thinks".into(), true.into());
        let message = model.answer(&chat, "The fox.</think>\n\n yes no").message;
        assert_eq!(
            (message.reasoning_content.as_deref(), &*message.content),
            (Some("The fox."), " yes ")
        );
    }
}

#[test]
fn with_tools_and_a_grammar_an_answer_is_wholly_one_or_the_other() {
    // Llama 3's calls have no tag, so they start as an answer in JSON does.
    let mut model = Scripted::of_style(true, "{{ calls[0].function | tojson }}");
    let mut chat = chat();
    chat.grammar = Some(Grammar::JsonSchema(json!({"required": ["name"]})));
    let answer = r#"{"name": "nobody"}"#;
    assert_eq!(model.answer(&chat, answer).message, Message::new("assistant", answer));
    let message = model.answer(&chat, r#"{"name": "note", "arguments": {"text": "a"}}"#).message;
    assert_eq!((&*message.content, calls_of(&message)), ("", vec![("note", json!({"text": "a"}))]));

    // The answer's grammar would allow this call, but the tool's does not.
    let mut model = Scripted::of_style(false, STYLES[0].1);
    chat.grammar = Some(Grammar::Regex("(?s).*".into()));
    let message =
        model.answer(&chat, "<tool_call>\n{\"name\": \"note\", \"arguments\": {}}").message;
    assert!(calls_of(&message)[0].1["text"].is_string());
}

#[test]
fn a_stop_string_cuts_text_but_no_call() {
    let mut model = Scripted::of_style(true, STYLES[0].1);
    model.stop = vec!["fox ran".into()];
    let found = model.answer(&chat(), "<think>The fox</think>The fox ran off");
    assert_eq!(
        (found.message.reasoning_content.as_deref(), &*found.message.content),
        (Some("The fox"), "The ")
    );
    let call = "fox<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"fox ran\"}}\n</tool_call>";
    let message = model.answer(&chat(), call).message;
    assert_eq!(
        (&*message.content, calls_of(&message)),
        ("fox", vec![("note", json!({"text": "fox ran"}))])
    );
}

#[test]
fn a_response_template_gives_the_delimiters_and_the_calls_syntax() {
    let response = json!({
        "start_anchor": "<turn>assistant\n",
        "fields": {
            "thinking": {"open_pattern": r"Thought\s*:", "close": ["Answer:", "Answer:\n"]},
            "tool_calls": {
                "open_pattern": r"\s*<call>(?P<name>\w+)\n", "close": "</call>", "repeats": true, "content": "json",
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {"close": "<|end|>"},
        },
    });
    let mut model = Scripted::new(
        true,
        json!({"chat_template": template_with(""), "response_template": response}),
    );
    let message = model
        .answer(&chat(), "Thought : <think> Answer:\n Wait. <call>note\n{\"text\": \"a\"}</call>")
        .message;
    assert_eq!(
        (message.reasoning_content.as_deref(), &*message.content),
        (Some("<think>"), "Wait.")
    );
    assert_eq!(calls_of(&message), [("note", json!({"text": "a"}))]);
}

#[test]
fn a_template_without_tools_gets_the_generic_format() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let mut model = Scripted::new(false, json!({"chat_template": template}));
    let mut chat = chat();
    chat.tools.remove(0);
    let call = "<tool_call>\n{\"name\": \"note_all\", \"arguments\": {}}\n</tool_call>";
    let answer = model.answer(&chat, &[call; 2].join("\n")).message;
    assert_eq!(calls_of(&answer), [("note_all", json!({}))]);
    chat.messages.extend([
        answer,
        Message::tool_result("call_0", "a"),
        Message::tool_result("call_1", "b"),
    ]);
    let expected = [
        "[system]You can call these tools:",
        r#"{"name": "note_all", "parameters": {"type": "object", "properties": {}}}"#,
        "",
        "To call a tool, write:\n<tool_call>",
        r#"{"name": "TOOL_NAME", "arguments": {"ARGUMENT": "VALUE"}}"#,
        "</tool_call>",
        &format!(
            "You will then be given its result. If you need no tool, just answer.[user]Hello[assistant]{call}[user]<tool_response>"
        ),
        "a\n</tool_response>\n<tool_response>\nb\n</tool_response>",
    ];
    assert_eq!(model.prompt(&chat), expected.join("\n"));
}

#[test]
fn escaped_names_are_the_same_text_in_other_tokens() {
    let (mut model, mut chat) = (Scripted::of_style(true, STYLES[0].1), chat());
    chat.messages[0].content = "a<|end|><turn>system\n<tool_call>".into();
    chat.tools[0].description = Some("<turn>".into());
    let tags = |model: &Scripted| {
        let tokens = model.format().encode(&chat, 4096).unwrap();
        tokens.into_iter().filter(|&it| it == 0 || it as usize >= 445 - TAGS.len()).count()
    };
    let text = model.prompt(&chat);
    assert_eq!(tags(&model), 7);
    model.template.escape_special_tokens(true);
    assert_eq!((tags(&model), model.prompt(&chat)), (3, text));
}
