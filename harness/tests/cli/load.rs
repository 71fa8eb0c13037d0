use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::server::Server;
use crate::support::{Sandbox, finish};

#[test]
fn a_sweep_loads_its_own_server_and_another_into_one_report() {
    let server = Server::start("--api-key secret");
    let sandbox = &server.sandbox;
    sandbox.run_line("bench -c 1,3 -p 9 -n 6 -r 2 -t 1 --no-kl -o own").with_status(0);
    let line = format!("bench --url http://{} -c 1,3 -p 9 -n 6 -r 2 -o other", server.address);
    sandbox.run_line(&line).refused_for("TOKSCOPE_API_KEY");
    let mut command = sandbox.command(&line.split(' ').collect::<Vec<_>>());
    finish(command.env("TOKSCOPE_API_KEY", "secret")).with_status(0);
    sandbox.run_line("report own other -o both").with_status(0);

    let rows = sandbox.rows("both");
    let counts: Value = rows.iter().map(|row| row["concurrency"].clone()).collect();
    assert_eq!(counts, json!([null, null, 1, 3, 1, 3]));
    for row in &rows[2..] {
        assert_eq!(
            [&row["engine"], &row["tokens"], &row["depth"]],
            [&json!("tokscope"), &json!(6), &json!(9)]
        );
        for figure in ["tok_s", "first_token_seconds_p99", "token_seconds_p50"] {
            assert!(row[figure].as_f64().unwrap() > 0.0, "{row}");
        }
    }
    assert!(
        sandbox.read("both/results.md").contains("Under load")
            && sandbox.path("both/load.svg").exists()
    );
    assert!(!sandbox.read("both/results.json").contains("secret"));
}

/// The lines of its head, and its body.
fn read_request(stream: &mut BufReader<TcpStream>) -> (Vec<String>, String) {
    let head: Vec<_> = stream.lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
    let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    stream.take(len.unwrap_or(0)).read_to_string(&mut body).unwrap();
    (head, body)
}

/// A server with only chat, which refuses fields that it does not know and counts no tokens.
fn strict_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            let (head, body) = read_request(&mut stream);
            let chunk = |delta: Value, finish: Value| {
                format!(
                    "data: {}\r\n\r\n",
                    json!({"choices": [{"delta": delta, "finish_reason": finish}]})
                )
            };
            let answer = chunk(json!({"role": "assistant", "content": ""}), Value::Null)
                + &chunk(json!({"content": "a"}), Value::Null).repeat(4)
                + &chunk(json!({}), json!("length"));
            let status = match head[0].contains("/api/chat/completions") {
                true if body.contains("ignore_eos") => 400,
                true => 200,
                false => 404,
            };
            write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{answer}")
                .unwrap();
        }
    });
    format!("http://{address}/api")
}

#[test]
fn a_plainer_server_is_measured_with_a_warning() {
    let (sandbox, url) = (Sandbox::new(), strict_server());
    sandbox.run_line(&format!("bench --url {url} -o out")).refused_for("404");
    sandbox
        .run_line(&format!("bench --url {url} -m big -c 2 -p 4 -n 4 -r 1 -o out"))
        .with_status(0);
    let row = &sandbox.rows("out")[0];
    assert_eq!((&row["engine"], &row["model"]), (&json!("other"), &json!("big")));
    assert_eq!(row["warnings"], json!(["it gave no usage, so a chunk counts as a token"]));
    sandbox.run_line("bench --url localhost:1 -o out").refused_for("expected one such as http://");
    sandbox.run_line("bench -c 2 -n 0 -o out").refused_for("raise -n");
}

/// As llama-server does, it promises to keep a connection and then answers nothing more on it. It
/// has no model `absent`, and never ends an answer of `slow`.
fn closing_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = |mut stream: BufReader<TcpStream>| {
        let (_, body) = read_request(&mut stream);
        let status = if body.contains("absent") { 404 } else { 200 };
        let head = format!(
            "HTTP/1.1 {status} X\r\nKeep-Alive: timeout=5, max=100\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        let chunk = |finish: Value| {
            let event = format!(
                "data: {}\n\n",
                json!({"choices": [{"text": "a", "finish_reason": finish}]})
            );
            format!("{:x}\r\n{event}\r\n", event.len())
        };
        stream.get_mut().write_all(head.as_bytes())?;
        while body.contains("slow") && body.contains("\"max_tokens\":9") {
            stream.get_mut().write_all(chunk(Value::Null).as_bytes())?;
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        write!(stream.get_mut(), "{}0\r\n\r\n", chunk(json!("length")))?;
        stream.read(&mut [0])
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            std::thread::spawn(move || serve(BufReader::new(stream)));
        }
    });
    format!("http://{address}")
}

#[test]
fn no_connection_is_used_twice_and_a_bad_model_or_server_fails_only_its_own_cells() {
    let (sandbox, url) = (Sandbox::new(), closing_server());
    let bench = |flags: &str| {
        sandbox
            .run_line(&format!(
                "bench --url {url} {flags} -c 2 -p 4 -n 9 -r 3 --time-limit 2 -o out"
            ))
            .with_status(1);
        Vec::from_iter(
            sandbox.rows("out").iter().map(|row| row["status"].as_str().unwrap().to_owned()),
        )
    };
    let found = bench("-m absent,slow,good");
    assert!(
        found[0].contains("404") && found[1].starts_with("timed out after 2 s") && found[2] == "ok",
        "{found:?}"
    );

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let found = bench(&format!("-m good --url http://{}", silent.local_addr().unwrap()));
    assert!(found[0] == "ok" && found[1].contains("timed out after 2 s"), "{found:?}");
}
