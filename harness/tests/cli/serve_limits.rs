//! What the server does with web pages, and with clients that stall.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::server::Server;

const SHORT: &str = r#"{"prompt": "Once", "max_tokens": 1}"#;

fn status_from(server: &Server, origin: &str) -> u16 {
    let headers = [("Origin", origin), ("Content-Type", "text/plain")];
    server.send("POST /v1/completions", &headers, SHORT).status().as_u16()
}

/// A connection that has sent `start`, and sends no more.
fn stalled(server: &Server, start: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    // Under the server's own timeouts, so that only an eviction can end a read.
    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    stream.write_all(start).unwrap();
    stream
}

fn head(body_bytes: usize) -> String {
    format!("POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {body_bytes}\r\n\r\n")
}

fn status_of(stream: &mut TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8(start[9..].into()).unwrap()
}

fn padded(bytes: usize) -> String {
    SHORT.to_owned() + &" ".repeat(bytes - SHORT.len())
}

#[test]
fn without_a_key_only_local_and_named_pages_may_post() {
    let server = Server::start("--cors HTTPS://App.example:443/ --cors http://lan.example:3000");
    for origin in [
        "https://evil.example",
        "null",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com:8080",
        "http://notlocalhost",
        "http://localhost@evil.example",
        "http://localhost:80@evil.example",
        "http://evil.example/.localhost",
        "http://[::2]:8080",
        "http://0.0.0.0:8080",
        "http://192.168.1.2",
        "http://app.example",
        "https://app.example:8443",
        "https://app.example.com",
        "http://lan.example",
    ] {
        assert_eq!(status_from(&server, origin), 403, "{origin}");
    }
    let foreign = [("Origin", "https://evil.example")];
    let refused = server.send("POST /v1/chat/completions", &foreign, "{}");
    assert!(refused.body().contains("--cors"), "{}", refused.body());
    assert_eq!(server.metric("prompt_tokens_total"), 0.0);
    assert_eq!(server.send("GET /health", &foreign, "").status(), 200);
    for origin in [
        "http://localhost",
        "https://localhost:3000",
        "http://ui.localhost:5173",
        "http://127.0.0.1:8080",
        "http://127.1.2.3",
        "http://[::1]",
        "http://[::1]:3000",
        "https://app.example",
        "http://lan.example:3000",
    ] {
        assert_eq!(status_from(&server, origin), 200, "{origin}");
    }
    let proxied = [("Host", "llm.example"), ("X-Forwarded-For", "192.0.2.1")];
    assert_eq!(server.send("POST /v1/completions", &proxied, SHORT).status(), 200);
}

#[test]
fn a_star_or_the_key_lets_any_page_post() {
    let open = Server::start("--cors *");
    assert_eq!(["https://any.example", "null"].map(|it| status_from(&open, it)), [200, 200]);
    let keyed = Server::start("--api-key k");
    let headers = [("Origin", "https://any.example"), ("Authorization", "Bearer k")];
    assert_eq!(keyed.send("POST /v1/completions", &headers, SHORT).status(), 200);
    assert_eq!(status_from(&keyed, "https://any.example"), 401);
}

#[test]
fn a_seed_of_minus_one_is_random_and_others_are_not() {
    let server = Server::start("");
    let differs = |seed: Value| {
        let body = json!({"prompt": "The", "seed": seed, "temperature": 2, "max_tokens": 64, "ignore_eos": true});
        let text = || server.post("completions", &body).1["choices"][0]["text"].clone();
        let first = text();
        assert!(first.is_string());
        (0..4).any(|_| text() != first)
    };
    let seeds = [json!(-1), json!(-1.0), json!(-2), json!(u64::MAX)];
    assert_eq!(seeds.map(differs), [true, true, false, false]);
}

#[test]
fn stalled_connections_make_way_but_a_running_request_does_not() {
    let server = Server::start("-c 999999");
    let endless = json!({"prompt": "Once", "max_tokens": 900_000, "ignore_eos": true});
    let mut running = server.open(&endless);
    server.wait_for("sequences_running", 1.0);
    let starts = ["", "POST /v1/completions HTTP/1.1\r\nHo", &head(100)];
    let mut streams = Vec::new();
    for count in [3, 527] {
        let more = starts.iter().cycle().take(count);
        streams.extend(more.map(|start| stalled(&server, start.as_bytes())));
        // By its answer, the server has read the earlier ones, which settles their order.
        assert_eq!(server.send("GET /health", &[], "").status(), 200);
    }
    for stream in &mut streams[..3] {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    running.set_nonblocking(true).unwrap();
    assert_eq!(running.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    drop(running);
    assert_eq!(server.send("POST /v1/completions", &[], SHORT).status(), 200);
}

#[test]
fn unfinished_bodies_share_a_budget_and_the_oldest_makes_way() {
    let (server, size) = (Server::start(""), 2 << 20);
    let unfinished = head(size) + &padded(size - 1);
    let mut streams: Vec<_> = (0..40).map(|_| stalled(&server, unfinished.as_bytes())).collect();
    for body in [SHORT, &padded(size)] {
        assert_eq!(server.send("POST /v1/completions", &[], body).status(), 200);
    }
    assert_eq!(status_of(&mut streams[0]), "408");
    streams[39].write_all(b" ").unwrap();
    assert_eq!(status_of(&mut streams[39]), "200");
}

#[test]
fn a_stalled_body_does_not_hold_up_the_exit() {
    let mut server = Server::start("");
    let mut client = stalled(&server, (head(100) + "{").as_bytes());
    assert_eq!(status_from(&server, "http://localhost"), 200);
    server.terminate();
    // The server hangs up before the read's timeout, with no answer.
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn long_headers_and_long_chunked_bodies_are_refused() {
    let server = Server::start("--max-body 1");
    let start = "GET /health HTTP/1.1\r\nCookie: ";
    let long = start.to_owned() + &"a".repeat((64 << 10) - start.len());
    assert_eq!(status_of(&mut stalled(&server, long.as_bytes())), "431");
    for (size, status) in [(1024, "200"), (1025, "413")] {
        let start = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked";
        let request = format!("{start}\r\n\r\n{size:x}\r\n{}\r\n0\r\n\r\n", padded(size));
        assert_eq!(status_of(&mut stalled(&server, request.as_bytes())), status);
    }
}
