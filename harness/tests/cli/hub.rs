use crate::support::{Sandbox, fixture};

const REPOSITORY: &str = "hf/hub/models--owner--tiny";

#[test]
fn hub_ids_are_found_in_the_standard_cache() {
    let sandbox = Sandbox::new();
    sandbox.run(&["inspect", "-m", "owner/tiny"]).refused_for("HF_HUB_OFFLINE");
    sandbox.write(&format!("{REPOSITORY}/refs/main"), "abc");
    sandbox.copy_fixture("llama-odd", &format!("{REPOSITORY}/snapshots/abc"));
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny"], 0)["quant"], "F32");
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny:F16"], 0)["quant"], "F16");

    sandbox.write(
        &format!("{REPOSITORY}/snapshots/abc/tiny-Q8_0.gguf"),
        std::fs::read(fixture("llama-mixed.gguf")).unwrap(),
    );
    assert_eq!(sandbox.json(&["inspect", "-m", "owner/tiny:q8_0"], 0)["config"]["vocab_size"], 131);
}

#[cfg(feature = "hub")]
mod download {
    use std::io::{BufRead, BufReader, Write};
    use std::net::{TcpListener, TcpStream};
    use std::sync::mpsc;

    use serde_json::json;

    use crate::support::{Sandbox, finish, fixture};

    const COMMIT: &str = "0123456789012345678901234567890123456789";

    /// Answers one request as the hub would, and returns its first line.
    fn answer(mut stream: TcpStream) -> String {
        let lines: Vec<_> = BufReader::new(&stream)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let (method, path) = lines[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
        let names = ["config.json", "model.safetensors", "pytorch_model.bin"]
            .map(|name| json!({"rfilename": name}));
        let body = match path.strip_prefix("/owner/tiny/resolve/main/") {
            Some(name) => std::fs::read(fixture(&format!("llama-biased/{name}"))).ok(),
            None if path.starts_with("/api/models/owner/tiny") => Some(
                json!({"id": "owner/tiny", "sha": COMMIT, "siblings": names}).to_string().into(),
            ),
            None => None,
        };
        let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
        let len = body.len();
        write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {len}\r\nETag: \"{len}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n").unwrap();
        stream.write_all(if method == "HEAD" { &[] } else { &body }).unwrap();
        format!("{method} {path}")
    }

    #[test]
    fn only_the_needed_files_are_downloaded_and_only_once() {
        let (sandbox, listener) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (endpoint, (sender, requests)) =
            (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
        std::thread::spawn(move || {
            listener.incoming().try_for_each(|stream| sender.send(answer(stream.unwrap())))
        });
        let inspect = |id| {
            finish(
                sandbox
                    .command(&["inspect", "-m", id])
                    .env_remove("HF_HUB_OFFLINE")
                    .env("HF_ENDPOINT", &endpoint),
            )
        };
        inspect("owner/tiny").with_status(0);
        inspect("owner/tiny").with_status(0);
        inspect("owner/other").refused_for("owner/other: no such file or folder here");
        let downloads: Vec<_> =
            requests.try_iter().filter(|request| request.starts_with("GET /owner")).collect();
        assert_eq!(
            downloads,
            ["config.json", "model.safetensors"]
                .map(|name| format!("GET /owner/tiny/resolve/main/{name}"))
        );
        assert!(
            sandbox
                .path(&format!("{}/snapshots/{COMMIT}/model.safetensors", super::REPOSITORY))
                .exists()
        );
    }
}
