use std::io::Read;

use serde_json::{Value, json};

use crate::server::Server;
use crate::support::{Sandbox, fixture, merged};

fn endless() -> Value {
    json!({"prompt": "Once", "max_tokens": 900_000, "ignore_eos": true})
}

fn events(text: &str) -> Vec<Value> {
    assert!(text.contains("data: [DONE]"), "{text}");
    text.lines()
        .filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok())
        .collect()
}

#[test]
fn a_completion_is_that_of_transformers_whole_or_streamed() {
    let expected = std::fs::read(fixture("builtin/expected.json")).unwrap();
    let expected = &serde_json::from_slice::<Value>(&expected).unwrap()["greedy"];
    let server = Server::start("--exact");
    let body =
        json!({"prompt": expected["prompt"], "temperature": 0, "max_tokens": 200, "logprobs": 2});
    let (_, whole) = server.post("completions", &body);
    let (choice, count) = (&whole["choices"][0], expected["tokens"].as_array().unwrap().len());
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&expected["text"], &json!("stop")));
    assert_eq!(whole["usage"]["completion_tokens"], count);

    let body = merged(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let chunks = events(server.send("POST /v1/completions", &[], &body.to_string()).body());
    let [tokens @ .., finish, usage] = &chunks[..] else { panic!() };
    let text: String = tokens.iter().map(|it| it["choices"][0]["text"].as_str().unwrap()).collect();
    assert_eq!(
        (json!(text), &finish["choices"][0]["finish_reason"]),
        (expected["text"].clone(), &json!("stop"))
    );
    for field in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let streamed = tokens.iter().map(|it| it["choices"][0]["logprobs"][field][0].clone());
        assert_eq!(streamed.collect::<Value>(), choice["logprobs"][field]);
    }
    assert_eq!(
        (&usage["choices"], &usage["usage"]["total_tokens"]),
        (&json!([]), &whole["usage"]["total_tokens"])
    );
}

#[test]
fn each_choice_of_a_chat_is_what_run_gives_for_its_seed() {
    let server = Server::start("");
    let parts = json!([{"type": "text", "text": "Once upon"}, {"type": "text", "text": "a time"}]);
    let body = json!({"messages": [{"role": "user", "content": parts}], "n": 3, "seed": 5, "temperature": 1.5,
        "max_completion_tokens": 20, "frequency_penalty": 0.5, "tools": [], "logit_bias": null, "user": "x"});
    let (_, found) = server.post("chat/completions", &body);
    let options = "run --chat -n 20 --temp 1.5 --top-k 0 --top-p 1 --frequency-penalty 0.5";
    for (index, seed) in ["5", "6", "7"].into_iter().enumerate() {
        let line = options.split(' ').chain(["-p", "Once upon\na time", "--seed", seed]);
        let expected = server.sandbox.json(&line.collect::<Vec<_>>(), 0);
        assert_eq!(found["choices"][index]["message"]["content"], expected["text"], "{found}");
        assert_eq!(
            found["usage"]["prompt_tokens"],
            expected["prompt_tokens"].as_array().unwrap().len()
        );
    }
}

#[test]
fn what_is_wrong_or_not_implemented_is_refused_by_name() {
    let server = Server::start("-c 20 --name fables");
    let image =
        json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]);
    let call = json!([{"role": "assistant", "content": null, "tool_calls": [{"id": "1"}]}]);
    for (path, change, parameter) in [
        ("completions", json!({"prompt": null}), "prompt"),
        ("completions", json!({"prompt": ""}), "prompt"),
        ("completions", json!({"prompt": []}), "prompt"),
        ("completions", json!({"prompt": [1, 99999]}), "prompt"),
        ("completions", json!({"prompt": vec![1; 21]}), "prompt"),
        ("completions", json!({"prompt": ["a", "b"], "n": 128}), "prompt"),
        ("completions", json!({"prompt": "ab ".repeat(500_000)}), "prompt"),
        ("completions", json!({"suffix": "a"}), "suffix"),
        ("completions", json!({"best_of": 2}), "best_of"),
        ("completions", json!({"mirostat": 2}), "mirostat"),
        ("completions", json!({"temperature": "hot"}), "temperature"),
        ("completions", json!({"max_tokens": -2}), "max_tokens"),
        ("completions", json!({"stop": [1]}), "stop"),
        ("chat/completions", json!({"n": 0}), "n"),
        ("chat/completions", json!({"top_logprobs": 2}), "top_logprobs"),
        ("chat/completions", json!({"logit_bias": {"445": 5}}), "logit_bias"),
        ("chat/completions", json!({"tools": [{"type": "function"}]}), "tools[0].name"),
        ("chat/completions", json!({"tool_choice": "required"}), "tool_choice"),
        ("chat/completions", json!({"regex": "a", "json_schema": {}}), "regex"),
        ("responses", json!({"previous_response_id": "a"}), "previous_response_id"),
        ("responses", json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        ("responses", json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "input[0].id"),
        ("embeddings", json!({"dimensions": 257}), "dimensions"),
        (
            "chat/completions",
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"if": {}}}}}),
            "response_format",
        ),
        ("chat/completions", json!({"messages": []}), "messages"),
        ("chat/completions", json!({"messages": image}), "messages[0].content[0].type"),
        ("chat/completions", json!({"messages": call}), "messages[0].tool_calls[0].name"),
    ] {
        let body = match path {
            "completions" => json!({"prompt": "a"}),
            "responses" | "embeddings" => json!({"input": "a"}),
            _ => json!({"messages": [{"role": "user", "content": "a"}]}),
        };
        let (status, found) = server.post(path, &merged(body, change));
        assert_eq!((status, &found["error"]["param"]), (400, &json!(parameter)), "{found}");
        assert!(found["error"]["message"].as_str().unwrap().contains(parameter));
    }
    let (deep, large) = ("[".repeat(9999), " ".repeat(5 << 20));
    for (line, body, status) in [
        ("POST /v1/completions", "{\"prompt\": ", 400),
        ("POST /v1/completions", &format!("{{\"prompt\": {deep}"), 400),
        ("POST /v1/completions", &large, 413),
        ("POST /v1/completions", r#"{"prompt": "a", "model": "other"}"#, 404),
        ("POST /v1/images/generations", "{}", 404),
        ("GET /v1/completions", "", 405),
        ("POST /health", "{}", 405),
        ("GET /v1/models/%ff", "", 404),
    ] {
        let response = server.send(line, &[], body);
        assert!(
            response.status() == status && response.body().starts_with(r#"{"error":{"message":"#),
            "{response:?}"
        );
    }
    let (_, full) = server.post("completions", &merged(endless(), json!({"model": "fables"})));
    assert_eq!(full["choices"][0]["finish_reason"], "length");
}

#[test]
fn the_key_guards_all_but_health_and_cors_is_only_for_named_origins() {
    let server = Server::start("--api-key secret --cors http://app.test");
    let status = |line, key| server.send(line, &[("authorization", key)], "").status().as_u16();
    for line in
        ["GET /v1/models", "GET /v1/models/built-in:F16/x", "GET /metrics", "GET /v1/completions"]
    {
        assert_eq!(
            ["", "Bearer secre", "Bearer secrets", "Basic secret"].map(|key| status(line, key)),
            [401; 4]
        );
        assert_ne!(status(line, "Bearer secret"), 401);
    }
    assert_eq!(status("GET /health", ""), 200);
    let allows = |server: &Server, origin| {
        let headers = [("origin", origin), ("access-control-request-method", "POST")];
        server
            .send("OPTIONS /v1/completions", &headers, "")
            .headers()
            .contains_key("access-control-allow-origin")
    };
    assert!(allows(&server, "http://app.test") && !allows(&server, "http://other.test"));
    assert!(!allows(&Server::start(""), "http://app.test"));
    Sandbox::new().run(&["serve", "--api-key", ""]).refused_for("empty");
    let port = server.address.strip_prefix("127.0.0.1:").unwrap();
    Sandbox::new().run(&["serve", "--port", port]).refused_for("another --host or --port");
}

#[test]
fn a_full_queue_answers_429_and_clients_that_leave_free_everything() {
    let server = Server::start("-c 999999 --max-batch 2 --max-queue 1");
    let clients = [true, false, true]
        .map(|streams| server.open(&merged(endless(), json!({"stream": streams}))));
    server.wait_for("sequences_waiting", 1.0);
    server.wait_for("sequences_running", 2.0);
    assert_eq!(server.post("completions", &json!({"prompt": "a"})).0, 429);
    drop(clients);
    server.wait_for(r#"sequences_finished_total{reason="cancelled"}"#, 3.0);
    server.wait_for("kv_pages_used", 0.0);
    assert_eq!(server.metric("kv_pages_cached"), 0.0);
    assert_eq!(server.post("completions", &json!({"prompt": "a"})).0, 200);
}

#[test]
fn a_request_with_many_choices_takes_turns_with_others() {
    let server = Server::start("--max-batch 1");
    let _many = server.open(&merged(endless(), json!({"n": 128, "max_tokens": 500})));
    server.wait_for("sequences_running", 1.0);
    assert_eq!(server.post("completions", &json!({"prompt": "a"})).0, 200);
    assert!(server.metric("generated_tokens_total") < 128.0 * 500.0);
}

#[test]
fn a_client_that_never_reads_stalls_neither_others_nor_the_exit() {
    let mut server = Server::start("");
    // About 10 MB, which is more than the sockets hold.
    let wordy = json!({"stream": true, "n": 64, "max_tokens": 200, "logprobs": 20});
    let _unread = server.open(&merged(endless(), wordy));
    server.wait_for(r#"sequences_finished_total{reason="max_tokens"}"#, 64.0);
    assert_eq!(server.post("completions", &json!({"prompt": "a"})).0, 200);
    server.terminate();
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn sigterm_lets_running_and_waiting_requests_finish() {
    let mut server = Server::start("-c 3000 --max-batch 1");
    let clients = [(); 2].map(|()| server.open(&merged(endless(), json!({"max_tokens": 2500}))));
    server.wait_for("sequences_waiting", 1.0);
    server.terminate();
    for mut client in clients {
        let mut answer = String::new();
        client.read_to_string(&mut answer).unwrap();
        assert!(answer.contains(r#""completion_tokens":2500"#), "{answer}");
    }
    assert!(server.child.wait().unwrap().success());
}
