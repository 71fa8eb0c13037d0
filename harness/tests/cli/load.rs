use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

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

/// A server with only chat, which refuses fields that it does not know and counts no tokens.
fn strict_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            let head: Vec<_> =
                (&mut stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
            let len =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = String::new();
            (&mut stream).take(len.unwrap_or(0)).read_to_string(&mut body).unwrap();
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
