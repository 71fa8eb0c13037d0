use serde_json::{Value, json};
use tokscope_engine::{ChatTemplate, Message, Tokenizer};

use crate::{fixture, json_fixture};

fn template_in(files: &[(&str, String)]) -> tokscope_engine::Result<ChatTemplate> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    ChatTemplate::open(folder.path())
}

fn settings(template: Value) -> (&'static str, String) {
    let settings =
        json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
    ("tokenizer_config.json", settings.to_string())
}

fn hello() -> [Message; 1] {
    [Message::new("user", "the")]
}

#[test]
fn templates_render_as_in_transformers_wherever_they_are_kept() {
    let expected = json_fixture("templates/expected.json");
    let conversations: Vec<Vec<(String, String)>> =
        serde_json::from_value(expected["conversations"].clone()).unwrap();
    for (name, rendered) in expected["rendered"].as_object().unwrap() {
        let text = std::fs::read_to_string(fixture(&format!("templates/{name}"))).unwrap();
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for files in [
            vec![settings(json!(text))],
            vec![settings(
                json!([{"name": "tool_use", "template": "x"}, {"name": "default", "template": text}]),
            )],
            vec![settings(json!("outranked")), ("chat_template.jinja", from_windows)],
        ] {
            for (index, turns) in conversations.iter().enumerate() {
                let messages: Vec<_> =
                    turns.iter().map(|(role, text)| Message::new(role, text)).collect();
                assert_eq!(
                    template_in(&files).unwrap().render(&messages).unwrap(),
                    rendered[index],
                    "{name}"
                );
            }
        }
    }
}

#[test]
fn a_template_that_fails_or_never_ends_is_an_error() {
    for (text, expected) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "does not end",
        ),
        ("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "does not end"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% if %}", "syntax error"),
    ] {
        let message = template_in(&[settings(json!(text))])
            .unwrap()
            .render(&hello())
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(expected) && message.contains("tokenizer_config.json"),
            "{message}"
        );
    }
}

#[test]
fn a_conversation_never_starts_with_two_beginning_tokens() {
    let tokenizer = Tokenizer::open(fixture("tokenizers/sentencepiece.gguf")).unwrap();
    let starts = |template: ChatTemplate| {
        let tokens = template.encode(&hello(), &tokenizer).unwrap();
        tokens.into_iter().take_while(|&token| Some(token) == tokenizer.id_of("<s>")).count()
    };
    let own = |text: &str| template_in(&[settings(json!(text))]).unwrap();
    assert_eq!(
        ["{{ bos_token }}x", "{{ bos_token }}<s>x", "x"].map(|text| starts(own(text))),
        [1, 1, 0]
    );
    for name in ["smollm", "llama", "default"] {
        assert_eq!(starts(own("x").replaced_by(name, &tokenizer).unwrap()), 1);
    }
    let turns = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
        .map(|(role, text)| Message::new(role, text));
    let llama_2 = own("x").replaced_by("llama", &tokenizer).unwrap().render(&turns).unwrap();
    assert_eq!(llama_2, "[INST] <<SYS>>\nS\n<</SYS>>\n\na [/INST] b </s><s>[INST] c [/INST]");
}
