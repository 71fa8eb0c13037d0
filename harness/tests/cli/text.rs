//! Long, piped and hostile texts and templates, and `eval` across paddings.

use std::io::Write;
use std::process::Stdio;

use safetensors::tensor::{SafeTensors, TensorView};
use serde_json::{Value, json};

use crate::server::Server;
use crate::support::{Sandbox, fixture};

fn piped(sandbox: &Sandbox, line: &str, input: &str) -> Value {
    let mut command = sandbox.command(&line.split(' ').collect::<Vec<_>>());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap()
}

#[test]
fn texts_and_templates_may_come_through_a_pipe() {
    let (sandbox, text) = (Sandbox::new(), "Once upon a time, a clever fox lived by the river.\n");
    sandbox.write("text", text);
    let line = |file| format!("eval --base built-in -t 1 --json -f {file}");
    let expected: Value = serde_json::from_str(&sandbox.run_line(&line("text")).out).unwrap();
    for file in ["-", "/dev/stdin"] {
        assert_eq!(piped(&sandbox, &line(file), text), expected);
    }
    let found = piped(&sandbox, "tokenize --json -p a --template /dev/stdin", "{{ 6 * 7 }}");
    assert_eq!(found["text"], "42");
}

#[test]
fn a_huge_prompt_or_template_is_refused_with_the_fix() {
    let sandbox = Sandbox::new();
    sandbox.write("digits", "1234567,".repeat(2_000_000));
    for line in ["run -t 1 -f digits", "run -t 1 -f digits --chat"] {
        sandbox.run_line(line).refused_for("larger context with -c");
    }
    sandbox.run_line("run -t 1 -p a --template /dev/zero").refused_for("over 262144 bytes");
    let found = sandbox.run_line("eval --base built-in -t 1 -f digits -c 16 --chunks 2 --json");
    assert!(found.with_status(0).out.contains("\"tokens\": 14,"));
}

#[test]
fn the_server_outlives_a_template_and_stops_at_a_special_token() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jinja", "{% set ns = namespace(s=1) %}{% set ns.s = ns %}{{ ns }}");
    let server = Server::start(&format!("--template {}", sandbox.path("t.jinja").display()));
    let messages = json!({"messages": [{"role": "user", "content": "a"}]});
    assert_eq!(server.post("chat/completions", &messages).0, 400);
    let (status, refusal) = server.post("completions", &json!({"prompt": "7".repeat(1 << 20)}));
    assert_eq!((status, &refusal["error"]["code"]), (400, &json!("context_length_exceeded")));

    let expected = std::fs::read(fixture("builtin/expected.json")).unwrap();
    let expected = &serde_json::from_slice::<Value>(&expected).unwrap()["greedy"];
    let request = json!({"prompt": expected["prompt"], "temperature": 0, "max_tokens": 200,
        "ignore_eos": true, "stop": "<|end|>"});
    let (_, reply) = server.post("completions", &request);
    assert_eq!(reply["choices"][0]["finish_reason"], "stop", "{reply}");
    assert!(!reply["choices"][0]["text"].as_str().unwrap().contains("<|end|>"));
}

/// The Llama fixture with only the first `rows` tokens, and a tokenizer of these letters.
fn write_model(sandbox: &Sandbox, name: &str, rows: usize, letters: &str) {
    sandbox.copy_fixture("llama3", name);
    let mut config: Value =
        serde_json::from_str(&sandbox.read(&format!("{name}/config.json"))).unwrap();
    config["vocab_size"] = json!(rows);
    sandbox.write(&format!("{name}/config.json"), config.to_string());
    let bytes = std::fs::read(fixture("llama3/model.safetensors")).unwrap();
    let tensors =
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
            if !name.contains("embed_tokens") && !name.contains("lm_head") {
                return (name, view);
            }
            let data = &view.data()[..view.data().len() / view.shape()[0] * rows];
            (name, TensorView::new(view.dtype(), vec![rows, view.shape()[1]], data).unwrap())
        });
    sandbox.write(
        &format!("{name}/model.safetensors"),
        safetensors::serialize(tensors, None).unwrap(),
    );
    let vocab: serde_json::Map<_, _> =
        letters.chars().map(String::from).zip((0..).map(Value::from)).collect();
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}});
    sandbox.write(&format!("{name}/tokenizer.json"), tokenizer.to_string());
}

#[test]
fn eval_looks_past_padding_rows_and_refuses_other_tokens() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "abcdcbaddcab");
    for (name, rows, letters) in [
        ("padded", 32, "abcd"),
        ("trimmed", 4, "abcd"),
        ("swapped", 32, "abdc"),
        ("longer", 32, "abcde"),
    ] {
        write_model(&sandbox, name, rows, letters);
    }
    let eval = |model, base| {
        sandbox.run_line(&format!("eval -m {model} --base {base} -f text --exact --json"))
    };
    for (model, base) in [("padded", "trimmed"), ("trimmed", "padded")] {
        let found: Value = serde_json::from_str(&eval(model, base).with_status(0).out).unwrap();
        assert_eq!([&found["kl_max"], &found["perplexity_ratio"]], [0.0, 1.0]);
    }
    for (model, base) in [("swapped", "trimmed"), ("padded", "swapped"), ("trimmed", "longer")] {
        eval(model, base).refused_for("one vocabulary");
    }
}
