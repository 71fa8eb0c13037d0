use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, finish};

fn with_input(line: &str, input: &str) -> Finished {
    let sandbox = Sandbox::new();
    sandbox.write("input", input);
    sandbox.write("echo.jinja", "{% for turn in messages %}{{ turn.content }}{% endfor %}");
    let file = std::fs::File::open(sandbox.path("input")).unwrap();
    finish(sandbox.command(&line.split(' ').collect::<Vec<_>>()).stdin(file))
}

fn json_of(line: &str, input: &str) -> Value {
    serde_json::from_str(&with_input(&format!("{line} --json"), input).with_status(0).out).unwrap()
}

#[test]
fn a_prompt_reads_the_same_from_anywhere() {
    let expected = &Sandbox::new().json(&["tokenize", "-p", "Once\nupon"], 0)["tokens"];
    for line in [
        "run -n 1",
        "run -n 1 -f -",
        "run -n 1 -f input",
        "run -n 1 --template echo.jinja -f input",
    ] {
        assert_eq!(&json_of(line, "\u{feff}Once\r\nupon")["prompt_tokens"], expected, "{line}");
    }
}

#[test]
fn a_chat_keeps_its_cache_until_it_is_cleared() {
    let found = json_of(
        "run --template echo.jinja -n 5 --temp 0",
        "Once upon\r\n\n and then\n/clear\nThe fox\n/exit\nunread\n",
    );
    let [first, second, third] = &found["turns"].as_array().unwrap()[..] else { panic!("{found}") };
    let len = |turn: &Value| turn["prompt_tokens"].as_array().unwrap().len();
    assert_eq!(second["cached_tokens"], len(first) + 4);
    assert!(len(third) < len(second) && third["cached_tokens"] == 0);
}

#[test]
fn a_full_context_is_reported() {
    let line = "run --template echo.jinja -c 12 --ignore-eos";
    let finished = with_input(line, "Once upon\nand then\n").with_status(2);
    assert_eq!(finished.errors.matches("context of 12 tokens is full").count(), 2);
    let finished = with_input(&format!("{line} --json"), "Once upon\nand then\n").with_status(2);
    assert!(finished.out.contains("context_full"), "the first turn is kept");
    assert_eq!(json_of("run -c 12 --ignore-eos -p Once", "")["finish"], "context_full");
    with_input("run -c 2", "Once upon a time").refused_for("do not fit in a context of 2");
}

#[test]
fn messages_and_variables_reach_the_template() {
    let turns = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let found = json_of("tokenize --system S --messages input -p c", &turns.to_string());
    assert_eq!(found["text"], "System: S\nUser: a\nAssistant: b\nUser: c\nAssistant:");
    let found = json_of(
        "tokenize --template input --template-var on=false --template-var name=x -p c",
        "{{ on is false }} {{ name }}",
    );
    assert_eq!(found["text"], "True x");
    with_input("run --template chatty -p a", "").refused_for("smollm, llama or default");
}

#[test]
fn a_template_that_fails_is_reported_with_the_flag_that_replaces_it() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.jinja", "{{ raise_exception('no') }}");
    for command in ["run -t 1", "tokenize"] {
        let found = sandbox.run_line(&format!("{command} --template bad.jinja -p a"));
        assert_eq!(found.errors.matches("--template").count(), 1, "{}", found.errors);
        found.refused_for("the chat template failed");
    }
}

#[test]
fn piped_lines_are_messages_whatever_they_start_with() {
    let found = json_of("run --template echo.jinja -n 1", "/help\n/bye\n/unknown\n");
    assert_eq!(found["turns"].as_array().unwrap().len(), 3);
}
