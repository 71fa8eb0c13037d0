//! What a server's owner sets and sees.

use std::io::BufRead;

use serde_json::{Value, json};

use crate::server::Server;

fn text(server: &Server, mut body: Value) -> Value {
    body["prompt"] = "Once upon".into();
    server.post("completions", &body).1["choices"][0]["text"].take()
}

#[test]
fn flags_give_the_defaults_and_the_longest_answer() {
    let (plain, tuned) =
        (Server::start(""), Server::start("--temperature 0 --repeat-penalty 3 -n 30"));
    let same =
        json!({"temperature": 0, "repetition_penalty": 3, "max_tokens": 30, "ignore_eos": true});
    let expected = text(&plain, same);
    assert_eq!(text(&tuned, json!({"max_tokens": -1, "ignore_eos": true})), expected);
    assert_ne!(
        text(&tuned, json!({"max_tokens": 99, "ignore_eos": true, "temperature": 2, "seed": 1})),
        expected
    );
}

#[test]
fn each_request_has_a_line_without_its_text() {
    let mut server = Server::start("");
    text(&server, json!({"max_tokens": 3, "ignore_eos": true}));
    server.send("GET /health", &[], "");
    server.send("POST /v1/nothing?key=secret", &[], "{}");
    let lines: Vec<_> = (&mut server.errors).lines().take(2).map(Result::unwrap).collect();
    let has =
        |words: &[&str]| lines.iter().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(
        has(&["POST /v1/completions 200 ", " prompt=2 cached=0 generated=3 ", "outcome=length"]),
        "{lines:?}"
    );
    assert!(has(&["POST /v1/nothing 404 ", "outcome=unknown_url"]), "{lines:?}");
    assert!(!has(&["secret"]) && !has(&["Once"]));
}

#[test]
fn a_log_that_nobody_reads_stops_neither_the_server_nor_its_exit() {
    let mut server = Server::start("");
    // Twice what a pipe holds.
    let line = format!("GET /v1/{}", "a".repeat(80));
    for _ in 0..1000 {
        assert_eq!(server.send(&line, &[], "").status(), 404);
    }
    server.terminate();
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_response_may_refer_to_a_recent_message_unless_it_was_not_to_be_stored() {
    let server = Server::start("");
    for store in [true, false] {
        let first =
            json!({"input": "Hello", "max_output_tokens": 8, "temperature": 0, "store": store});
        let message = server.post("responses", &first).1["output"][0].take();
        let after = |item: &Value| {
            let input = json!([{"role": "user", "content": "Hello"}, item, {"role": "user", "content": "Go on"}]);
            server.post("responses", &json!({"input": input, "max_output_tokens": 1})).1["usage"]["input_tokens"].as_u64()
        };
        let whole = after(&message).unwrap();
        assert_eq!(
            after(&json!({"type": "item_reference", "id": message["id"]})),
            store.then_some(whole)
        );
    }
}

#[test]
fn an_answer_that_a_stop_string_keeps_from_its_constraint_is_cut_short() {
    let body = json!({"prompt": "Once", "regex": "abc", "stop": "b"});
    let choice = Server::start("").post("completions", &body).1["choices"][0].take();
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!("a"), &json!("length")));
}
