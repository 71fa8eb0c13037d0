//! `verify --url`, on `tokscope serve` and on proxies that make it answer as other servers do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::server::Server;
use crate::support::{Sandbox, finish, fixture};

/// A short text, for tests that do not need the fixed prompts.
const SHORT: [&str; 2] = ["-p", "Once upon a time there was a"];

fn verify(address: &str, options: &[&str], status: i32) -> Value {
    let url = format!("http://{address}/v1");
    Sandbox::new().json(&[&["verify", "-t", "1", "--url", &url], options].concat(), status)
}

#[track_caller]
fn assert_says(text: &Value, words: &str) {
    assert!(text.to_string().contains(words), "{text:#}");
}

fn read_request(stream: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    let mut body = vec![0; head.iter().find_map(length).unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    let path = head[0].split(' ').nth(1).unwrap().trim_start_matches("/v1/");
    (path.to_owned(), serde_json::from_slice(&body).unwrap_or_default())
}

/// Verifies a server that lists no models, and gives `answer` the path and the body of each request.
fn through(answer: impl Fn(&str, Value) -> (u16, Value) + Sync, run: impl FnOnce(&str) + Send) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    listener.set_nonblocking(true).unwrap();
    std::thread::scope(|scope| {
        let client = scope.spawn(|| run(&address));
        while !client.is_finished() {
            let Ok((mut stream, _)) = listener.accept() else {
                std::thread::sleep(std::time::Duration::from_millis(2));
                continue;
            };
            stream.set_nonblocking(false).unwrap();
            let (status, body) = match read_request(&stream) {
                (path, _) if path == "models" => (404, Value::Null),
                (path, body) => answer(&path, body),
            };
            let body = body.to_string();
            write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
}

/// The built-in model with one number changed, in the sandbox.
fn with_setting(sandbox: &Sandbox, key: &str, value: f32) -> String {
    let mut bytes = std::fs::read(fixture("builtin/model.gguf")).unwrap();
    let start = bytes.windows(key.len()).position(|it| it == key.as_bytes()).unwrap();
    bytes[start + key.len() + 4..][..4].copy_from_slice(&value.to_le_bytes());
    sandbox.write("m.gguf", bytes);
    sandbox.path("m.gguf").display().to_string()
}

#[test]
fn a_healthy_server_passes_at_its_precision_and_at_no_finer_one() {
    let server = Server::start("");
    let report = verify(&server.address, &["--strict", "-o", "out"], 0);
    assert_eq!((&report["precision"], &report["token_count"]), (&json!("bf16"), &json!(192)));
    assert_says(&report["notes"], "false-alarm rate of 0.001");
    verify(&server.address, &[&SHORT[..], &["--precision", "f16-cache"]].concat(), 0);
    let as_f32 = [&SHORT[..], &["--precision", "f32"]].concat();
    assert_eq!(verify(&server.address, &as_f32, 1)["failures"], json!(["logits"]));
    verify(&Server::start("--exact").address, &as_f32, 0);
}

#[test]
fn a_wrong_rope_base_grows_with_position() {
    let sandbox = Sandbox::new();
    let server = Server::start(&format!("-m {}", with_setting(&sandbox, "rope.freq_base", 5e3)));
    let report = verify(&server.address, &[], 1);
    assert_eq!(report["first_failure"]["hook"], "logits");
    assert_says(&report["first_failure"]["cause"], "grow with position");
}

#[test]
fn quantized_weights_pass_only_as_what_they_are() {
    let model = format!("{}:Q4_0", fixture("builtin/model.gguf"));
    let server = Server::start(&format!("-m {model}"));
    assert_says(&verify(&server.address, &[], 1)["first_failure"]["cause"], "-bit weights");
    let report = verify(&server.address, &[&SHORT[..], &["-m", &model]].concat(), 0);
    assert_eq!(report["precision"], "llama.cpp");
}

#[test]
fn a_wrong_template_is_told_from_a_doubled_first_token() {
    let server = Server::start("--template llama");
    assert_eq!(verify(&server.address, &SHORT, 1)["failures"], json!(["chat_template"]));
    verify(&server.address, &[&SHORT[..], &["--template", "llama"]].concat(), 0);

    let sandbox = Sandbox::new();
    let template = |name: &str, start: &str, end: &str| {
        sandbox.write(name, format!("{start}User: {{{{ messages[-1].content }}}}\nAssistant{end}"));
        sandbox.path(name).display().to_string()
    };
    let right = template("right.jinja", "#", ":");
    for (wrong, hook, words) in [
        (template("doubled.jinja", "##", ":"), "tokens", "doubled"),
        (template("longer.jinja", "#", ":#"), "chat_template", "another chat template"),
        (template("as-long.jinja", "#", "#"), "chat_template", "every chat is wrong"),
    ] {
        let server = Server::start(&format!("--template {wrong}"));
        let options = [&SHORT[..], &["--template", &right, "--precision", "f16-cache"]].concat();
        let failure = &verify(&server.address, &options, 1)["first_failure"];
        assert_eq!(failure["hook"], hook, "{failure}");
        assert_says(&failure["cause"], words);
    }
}

#[test]
fn without_logprobs_only_margins_are_judged() {
    let sandbox = Sandbox::new();
    let wrong = format!("-m {}", with_setting(&sandbox, "rope.freq_base", 100.0));
    for (options, status) in [("", 0), (&wrong, 1)] {
        let server = Server::start(options);
        let refusing = |path: &str, body: Value| match body["logprobs"].is_null() {
            true => server.post(path, &body),
            false => (400, json!({"error": {"message": "logprobs are not supported"}})),
        };
        through(refusing, |address| {
            let report = verify(address, &[], status);
            assert_eq!(report["hooks"][0]["hook"], "margins");
            assert_says(&report["unchecked"], "no log-probabilities");
            assert!(report["token_count"].as_u64() > Some(32), "{report:#}");
        });
    }
}

#[test]
fn one_route_is_enough_for_a_partial_pass() {
    let server = Server::start("");
    for (only, missing) in
        [("completions", "chat could"), ("chat/completions", "completions could")]
    {
        let answer = |path: &str, body| {
            let (status, mut reply) = server.post(path, &body);
            reply["usage"].take();
            if path == only { (status, reply) } else { (404, Value::Null) }
        };
        through(answer, |address| {
            let report = verify(address, &[&SHORT[..], &["--strict"]].concat(), 3);
            assert_says(&report["unchecked"], missing);
            assert_says(&report["unchecked"], "does not count");
        });
    }
}

#[test]
fn a_penalty_at_temperature_zero_is_named() {
    let server = Server::start("");
    let penalised = |path: &str, mut body: Value| {
        body["frequency_penalty"] = json!(2.0);
        server.post(path, &body)
    };
    through(penalised, |address| {
        let report = verify(address, &SHORT, 1);
        assert_eq!(report["failures"], json!(["margins"]));
        assert_says(&report["first_failure"]["cause"], "applies a penalty");
    });
}

#[test]
fn another_vocabulary_is_named() {
    let token = json!({"id": 7, "token": "zebra", "logprob": -1.0});
    let reply = json!({"choices": [{"text": "", "logprobs": {"content": vec![token; 8]}}]});
    through(
        |_, _| (200, reply.clone()),
        |address| assert_eq!(verify(address, &SHORT, 1)["failures"], json!(["tokenizer"])),
    );
}

#[test]
fn servers_that_cannot_be_judged_are_status_2() {
    for (status, reply, reason) in [
        (200, json!({"choices": [3]}), "expected a completion"),
        (200, json!({"choices": [{"text": ""}]}), "nothing can be judged"),
        (404, Value::Null, "answered 404"),
        (503, json!({"error": {"message": "loading"}}), "503: loading"),
    ] {
        let refused = |address: &str| {
            Sandbox::new().run_line(&format!("verify --url http://{address}")).refused_for(reason)
        };
        through(|_, _| (status, reply.clone()), refused);
    }
    Sandbox::new().run_line("verify --url nowhere").refused_for("expected one such as");

    let server = Server::start("--api-key sesame");
    let url = format!("http://{}", server.address);
    let arguments = ["verify", "--url", &url, SHORT[0], SHORT[1]];
    server.sandbox.run(&arguments).refused_for("TOKSCOPE_API_KEY");
    finish(server.sandbox.command(&arguments).env("TOKSCOPE_API_KEY", "sesame")).with_status(0);
}
