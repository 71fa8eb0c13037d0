//! `run` with a constraint.

use serde_json::{Value, json};

use crate::support::Sandbox;

const SCHEMA: &str =
    r#"{"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}"#;

#[test]
fn each_flag_constrains_a_prompt_a_chat_and_a_batch() {
    let sandbox = Sandbox::new();
    sandbox.write("schema.json", format!("\u{feff}{SCHEMA}\r\n"));
    sandbox.write("grammar.lark", "start: \"a\" B\r\nB: \"b\"\r\n");
    sandbox.write("prompts.txt", "Once\nThe fox\n");
    let is_valid = |text: &str| {
        let value: Value = serde_json::from_str(text).unwrap();
        value == json!({"on": true}) || value == json!({"on": false})
    };
    for schema in ["schema.json", SCHEMA] {
        assert!(is_valid(
            &sandbox.run(&["run", "-p", "Once", "--json-schema", schema]).with_status(0).out
        ));
    }
    let batch = sandbox
        .run_line("run --prompts prompts.txt --json --json-schema schema.json")
        .with_status(0);
    let answers = batch.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(answers.filter(|it| is_valid(it["text"].as_str().unwrap())).count(), 2);
    assert_eq!(sandbox.run_line("run -p Once --grammar grammar.lark --draft lookup").out, "ab\n");
    // It holds what would end a turn in this model's template.
    assert_eq!(sandbox.run_line(r"run -p Once --chat --regex a\nUser:b").out, "a\nUser:b\n");
    let cut = sandbox.run_line("run -p Once --json-object -n 1").with_status(0);
    assert!(cut.out.starts_with('{') && cut.errors.contains("raise -n"), "{}", cut.errors);
}

#[test]
fn a_bad_schema_is_named_with_its_keyword() {
    let sandbox = Sandbox::new();
    sandbox.write("unique.json", r#"{"type": "array", "uniqueItems": true}"#);
    sandbox.write("broken.json", "{");
    for (file, word) in
        [("unique.json", "`uniqueItems`"), ("broken.json", "JSON Schema"), ("absent.json", "")]
    {
        let errors = sandbox.run(&["run", "-p", "a", "--json-schema", file]).with_status(2).errors;
        assert!(errors.contains(file) && errors.contains(word), "{errors}");
    }
}
