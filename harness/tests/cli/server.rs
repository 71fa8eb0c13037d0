//! A running `tokscope serve`, on a loopback port of its own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{Request, Response};

use crate::support::Sandbox;

pub struct Server {
    pub child: Child,
    pub address: String,
    pub sandbox: Sandbox,
    pub errors: BufReader<ChildStderr>,
}

impl Server {
    pub fn start(options: &str) -> Self {
        let (sandbox, line) = (Sandbox::new(), format!("serve --port 0 -t 1 {options}"));
        Self::spawn(sandbox.command(&line.split_whitespace().collect::<Vec<_>>()), sandbox)
    }

    pub fn spawn(mut command: Command, sandbox: Sandbox) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut errors = BufReader::new(child.stderr.take().unwrap());
        let address = (&mut errors).lines().find_map(|line| {
            Some(line.unwrap().split_once("http://")?.1.split_once('/')?.0.to_owned())
        });
        Self { child, address: address.unwrap(), sandbox, errors }
    }

    /// `line` is a method and a path.
    pub fn send(&self, line: &str, headers: &[(&str, &str)], body: &str) -> Response<String> {
        let (method, path) = line.split_once(' ').unwrap();
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .build()
            .new_agent();
        let response = match body {
            "" => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body).unwrap()),
        };
        response.unwrap().map(|mut body| body.read_to_string().unwrap())
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.send(&format!("POST /v1/{path}"), &[], &body.to_string());
        (response.status().as_u16(), serde_json::from_str(response.body()).unwrap())
    }

    /// Sends a completion, and reads nothing.
    pub fn open(&self, body: &Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nConnection: close";
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (page, prefix) = (self.send("GET /metrics", &[], ""), format!("tokscope_{name} "));
        page.body().lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap_or(0.0)
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str, value: f64) {
        let started = Instant::now();
        while self.metric(name) != value {
            assert!(
                started.elapsed() < Duration::from_secs(120),
                "{name} is {}",
                self.metric(name)
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
