//! Downloads, from a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Finished, Sandbox, finish, fixture};

const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct State {
    /// The bytes of the weights past this one never arrive.
    breaks_at: Option<usize>,
    corrupts: bool,
    is_gated: bool,
    /// Each file fetched, with the byte that it started from.
    sent: Vec<(String, usize)>,
}

struct Hub {
    sandbox: Sandbox,
    endpoint: String,
    state: Arc<Mutex<State>>,
}

/// `main` is one model, and the tag `v1` another.
fn answer(mut stream: TcpStream, state: &mut State) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name| {
        lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    let (method, path) = lines[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
    let (commit, model) = if path.contains("/v1") {
        ("1".repeat(40), "qwen3")
    } else {
        ("2".repeat(40), "llama-biased")
    };
    let name = path.rsplit('/').next().unwrap();
    let (status, extra, mut body) = if !path.contains("owner/tiny") {
        (404, String::new(), Vec::new())
    } else if path.starts_with("/api/") {
        let names = ["config.json", WEIGHTS, "pytorch_model.bin", "onnx/model.onnx"]
            .map(|name| json!({"rfilename": name}));
        (200, String::new(), json!({"sha": commit, "siblings": names}).to_string().into())
    } else if state.is_gated && header("authorization: ").as_deref() != Some("bearer secret") {
        (401, "X-Error-Code: GatedRepo\r\n".into(), Vec::new())
    } else {
        let bytes = std::fs::read(fixture(&format!("{model}/{name}"))).unwrap();
        let tag: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        let start =
            header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        state.sent.extend((method == "GET").then(|| (name.into(), start)));
        (if start > 0 { 206 } else { 200 }, format!("ETag: \"{tag}\"\r\n"), bytes[start..].to_vec())
    };
    let len = body.len();
    write!(stream, "HTTP/1.1 {status} -\r\nContent-Length: {len}\r\n{extra}X-Repo-Commit: {commit}\r\nConnection: close\r\n\r\n").unwrap();
    if method == "GET" && name == WEIGHTS && len > 0 {
        body[len - 1] ^= u8::from(state.corrupts);
        body.truncate(state.breaks_at.map_or(len, |end| end - state.sent.last().unwrap().1));
    }
    stream.write_all(if method == "HEAD" { &[] } else { &body }).unwrap();
}

impl Hub {
    fn new(state: State) -> Self {
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(state)));
        let (endpoint, shared) =
            (format!("http://{}", listener.local_addr().unwrap()), state.clone());
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| answer(stream.unwrap(), &mut shared.lock().unwrap()))
        });
        Self { sandbox: Sandbox::new(), endpoint, state }
    }

    fn run(&self, line: &str) -> Finished {
        let mut command = self.sandbox.command(&line.split(' ').collect::<Vec<_>>());
        finish(command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint))
    }

    /// Since the last call.
    fn sent(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state.lock().unwrap().sent)
    }
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let hub = Hub::new(State::default());
    hub.run("inspect -m owner/tiny --offline").refused_for("not in the cache");
    let path = hub.run("pull -m owner/tiny").with_status(0).out;
    assert!(path.contains(&format!("hf/hub/models--owner--tiny/snapshots/{}", "2".repeat(40))));
    hub.run("inspect -m owner/tiny").with_status(0);
    hub.run("inspect -m owner/other").refused_for("owner/other: no such file or folder here");
    assert_eq!(hub.sent(), [("config.json".into(), 0), (WEIGHTS.into(), 0)]);
}

#[test]
fn revisions_lie_side_by_side() {
    let hub = Hub::new(State::default());
    hub.run("pull -m owner/tiny --revision v1").with_status(0);
    hub.run("pull -m owner/tiny").with_status(0);
    let family =
        |model: &str| hub.sandbox.json(&["inspect", "-m", model], 0)["config"]["family"].clone();
    let by_commit = format!("owner/tiny@{}", "1".repeat(40));
    assert_eq!(
        ["owner/tiny@v1", "owner/tiny", &by_commit].map(family),
        ["qwen3", "llama", "qwen3"]
    );
    hub.run("pull -m owner/tiny --revision ../x").refused_for("expected a branch");
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let hub = Hub::new(State { breaks_at: Some(5000), ..State::default() });
    hub.run("pull -m owner/tiny").refused_for("again to resume");
    *hub.state.lock().unwrap() = State::default();
    hub.run("pull -m owner/tiny").with_status(0);
    assert_eq!(hub.sent(), [(WEIGHTS.into(), 5000)]);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::new(State { corrupts: true, ..State::default() });
    hub.run("pull -m owner/tiny").refused_for("checksum");
    assert_eq!(hub.sandbox.path("hf/hub/models--owner--tiny/blobs").read_dir().unwrap().count(), 1);
}

#[test]
fn a_gated_model_needs_a_token() {
    let hub = Hub::new(State { is_gated: true, ..State::default() });
    hub.run("pull -m owner/tiny")
        .refused_for("gated; accept its terms on its page, and set HF_TOKEN");
    hub.sandbox.write("hf/token", "secret\r\n");
    hub.run("pull -m owner/tiny").with_status(0);
}
