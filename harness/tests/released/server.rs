use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use ureq::http::Request;

use crate::support::{Facts, Folder};

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Returns the status, the content type and the body.
fn send(address: &str, route: &str, key: &str, body: &Value) -> (u16, String, String) {
    let (method, path) = route.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(format!("http://{address}{path}"));
    let request = request.header("Authorization", format!("Bearer {key}"));
    let agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let mut response = match body {
        Value::Null => agent.run(request.body(()).unwrap()),
        _ => agent.run(request.body(body.to_string()).unwrap()),
    }
    .unwrap();
    let kind = response.body().mime_type().unwrap().to_owned();
    (response.status().as_u16(), kind, response.body_mut().read_to_string().unwrap())
}

#[test]
fn every_route_keeps_its_status_and_fields() {
    let (folder, mut facts) = (Folder::new(), Facts::default());
    let mut command = folder.command("serve --port 0 -t 1 --name a/b --max-body 2");
    let mut server =
        Running(command.env("TOKSCOPE_API_KEY", "key").stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(server.0.stderr.take().unwrap()).lines();
    let address = lines
        .find_map(|line| Some(line.unwrap().split_once("http://")?.1.split_once('/')?.0.to_owned()))
        .unwrap();

    let with = |mut body: Value, more: &Value| {
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        body
    };
    let sampling = json!({
        "model": "a/b", "max_tokens": 3, "temperature": 0, "top_p": 1, "presence_penalty": 0,
        "frequency_penalty": 0, "seed": 1, "n": 2, "stop": ["#"], "top_k": 5, "min_p": 0,
        "repetition_penalty": 1, "ignore_eos": true, "user": "someone",
    });
    let text = with(json!({"prompt": "Once", "logprobs": 1}), &sampling);
    let chat = json!({
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Once"}]}],
        "logprobs": true, "top_logprobs": 1, "max_completion_tokens": 3, "chat_template_kwargs": {"flag": true},
    });
    let chat = with(chat, &sampling);
    let streaming = json!({"stream": true, "stream_options": {"include_usage": true}});
    for (case, route, key, body) in [
        ("without the key", "GET /health", "", Value::Null),
        ("without the key", "GET /v1/models", "", Value::Null),
        ("", "GET /v1/models", "key", Value::Null),
        ("", "GET /v1/models/a/b", "key", Value::Null),
        ("", "GET /v1/models/other", "key", Value::Null),
        ("", "GET /unknown", "key", Value::Null),
        ("", "GET /v1/completions", "key", Value::Null),
        ("streamed", "POST /v1/completions", "key", with(text.clone(), &streaming)),
        ("", "POST /v1/completions", "key", text),
        (
            "of ids",
            "POST /v1/completions",
            "key",
            json!({"prompt": [[5, 6], [7]], "max_tokens": 1}),
        ),
        ("without a prompt", "POST /v1/completions", "key", json!({})),
        ("too long", "POST /v1/completions", "key", json!({"prompt": "a".repeat(3000)})),
        ("streamed", "POST /v1/chat/completions", "key", with(chat.clone(), &streaming)),
        ("", "POST /v1/chat/completions", "key", chat),
        ("", "GET /metrics", "key", Value::Null),
    ] {
        let (status, kind, answer) = send(&address, route, key, &body);
        let subject = format!("{route} {case}");
        let subject = subject.trim();
        facts.add(subject, format!("{status} {kind}"));
        match kind.as_str() {
            "application/json" => facts.add_shape(subject, &serde_json::from_str(&answer).unwrap()),
            "text/event-stream" => {
                for data in answer.lines().filter_map(|line| line.strip_prefix("data: ")) {
                    match serde_json::from_str(data) {
                        Ok(chunk) => facts.add_shape(subject, &chunk),
                        Err(_) => facts.add(subject, data),
                    }
                }
            }
            _ => answer
                .lines()
                .filter_map(|line| line.strip_prefix("# TYPE "))
                .for_each(|it| facts.add(subject, it)),
        }
    }
    facts.assert_cover("server.txt");
}
