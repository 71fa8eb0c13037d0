//! `serve` on several ranks gives one server's answers, and ends in order when a rank is lost.

use std::io::Read;
use std::process::Command;
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde_json::{Value, json};

use super::launch::{TOKSCOPE, mpirun};
use crate::server::Server;
use crate::support::{Sandbox, fixture};

fn start(ranks: usize, options: &str) -> Server {
    let (sandbox, line) = (Sandbox::new(), format!("{TOKSCOPE} serve --port 0 -t 1 -q {options}"));
    Server::spawn(mpirun(&sandbox, &[(ranks, line)]), sandbox)
}

/// The ranks' process ids, in the order of the ranks.
fn processes(server: &Server) -> Vec<String> {
    let all = std::fs::read_dir("/proc").unwrap().map(|it| it.unwrap().path());
    let ours = all.filter(|it| {
        it.join("cwd").canonicalize().ok() == server.sandbox.path("").canonicalize().ok()
    });
    let mut ranks = Vec::from_iter(ours.filter_map(|process| {
        let variables = std::fs::read_to_string(process.join("environ")).ok()?;
        let is_rank =
            |it: &&str| it.starts_with("OMPI_COMM_WORLD_RANK=") || it.starts_with("PMI_RANK=");
        let rank = variables.split('\0').find(is_rank)?.to_owned();
        Some((rank, process.file_name()?.to_str()?.to_owned()))
    }));
    ranks.sort();
    ranks.into_iter().map(|(_, process)| process).collect()
}

fn signal(name: &str, process: &str) {
    let kill = format!("kill -{name} {process}");
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

fn stop(mut server: Server) {
    signal("TERM", &processes(&server)[0]);
    server.child.wait().unwrap();
}

/// Two waves of requests at once. They share starts with each other and with the first wave, and
/// span several pages and several steps.
fn answers(server: &Server) -> Vec<Value> {
    let ask = |wave: usize, index: usize| {
        let shared = (0..[0, 70, 150][index % 3]).map(|it| it * 7 % 97);
        let own = (0..1 + 23 * index).map(|it| (it * (index + 3) + wave) % 89);
        let body = json!({"prompt": Vec::from_iter(shared.chain(own)), "max_tokens": 1 + 5 * index,
            "logprobs": 2, "echo": index == 2, "seed": index, "ignore_eos": true});
        let (status, mut reply) = match index {
            3 => server.post("embeddings", &json!({"input": body["prompt"]})),
            _ => server.post("completions", &body),
        };
        assert_eq!(status, 200, "{reply}");
        json!([reply["choices"].take(), reply["data"].take()])
    };
    let wave = |wave| {
        std::thread::scope(|scope| {
            let clients = Vec::from_iter((0..8).map(|index| scope.spawn(move || ask(wave, index))));
            Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
        })
    };
    // These start together, and outgrow a small cache.
    let growing = json!({"prompt": [5], "n": 8, "max_tokens": 130, "seed": 1, "ignore_eos": true});
    [wave(0), wave(1), wave(0), vec![server.post("completions", &growing).1["choices"].take()]]
        .concat()
}

#[test]
fn pipelines_and_pools_give_one_servers_answers() {
    let pools = |prefill: usize, decode: usize, placement| {
        let flags = format!(
            "--prefill-workers {prefill} --decode-workers {decode} --placement {placement}"
        );
        (prefill + decode, flags)
    };
    let pipeline = |stages| (stages, format!("--pipeline-parallel {stages}"));
    let both = (4, "--prefill-workers 1 --pipeline-parallel 2".to_owned());
    // Pages alone, windows, recurrent states, LongRoPE, and entries that are written to earlier pages.
    let cases = [
        (
            "llama-mixed.gguf",
            "--kv-type tq4",
            vec![pipeline(2), pools(2, 2, "prefix"), pools(0, 2, "turn")],
        ),
        (
            "builtin/model.gguf",
            "--kv-memory 1 -c 512 --kv-type f32",
            vec![both.clone(), pools(1, 1, "load")],
        ),
        ("gemma4", "", vec![pipeline(3), pools(2, 1, "turn")]),
        ("jamba", "", vec![pipeline(4), pools(1, 2, "prefix"), both]),
        ("phi3", "", vec![pools(1, 1, "turn")]),
        ("deepseek4", "", vec![pools(2, 2, "load")]),
    ];
    cases.par_iter().for_each(|(model, settings, layouts)| {
        let options =
            format!("{} --tokenizer {} {settings}", fixture(model), fixture("builtin/model.gguf"));
        let expected = answers(&Server::start(&format!("-q {options}")));
        for (ranks, flags) in layouts {
            let server = start(*ranks, &format!("{options} {flags}"));
            assert!(answers(&server) == expected, "{model} {flags}");
            assert!(server.metric("cached_tokens_total") > 0.0, "{model} {flags}");
            assert!(
                settings.contains("memory") == (server.metric("preemptions_total") > 0.0),
                "{model} {flags}"
            );
            stop(server);
        }
    });
}

#[test]
fn the_cache_is_no_larger_than_the_ranks_have_memory_for() {
    let pages = |options: &str| {
        let server = start(2, &format!("-c 200000 --pipeline-parallel 2 {options}"));
        let pages = server.metric("kv_pages_limit");
        stop(server);
        pages
    };
    let ratio = pages("--rank-memory 200") / pages("--rank-memory 100");
    assert!((1.9..2.1).contains(&ratio), "{ratio}");
}

#[test]
fn a_lost_rank_ends_the_job_and_open_requests_get_an_error() {
    let is_open_mpi = Command::new("mpirun")
        .arg("--version")
        .output()
        .unwrap()
        .stdout
        .starts_with(b"mpirun (Open MPI)");
    // A stopped rank is as silent as one behind a cut link. MPICH answers a death with SIGKILL.
    let cases = [("STOP", "has heard nothing from rank 1"), ("KILL", "")];
    cases[..1 + usize::from(is_open_mpi)].par_iter().for_each(|(name, reason)| {
        let mut server = start(3, "--tensor-parallel 3 --rank-timeout 3 --max-batch 1 -c 200000");
        let body = |stream| json!({"prompt": "Once", "ignore_eos": true, "max_tokens": 190000, "stream": stream});
        let streamed = server.open(&body(true));
        server.wait_for("sequences_running", 1.0);
        let waiting = server.open(&body(false));
        server.wait_for("sequences_waiting", 1.0);
        signal(name, &processes(&server)[1]);
        for (mut request, status) in [(streamed, "HTTP/1.1 200"), (waiting, "HTTP/1.1 503")] {
            let mut reply = String::new();
            request.read_to_string(&mut reply).unwrap();
            let end = &reply[reply.len().saturating_sub(500)..];
            assert!(reply.starts_with(status) && end.contains("device_error") && end.contains(reason), "{name}: {end}");
        }
        assert!(!server.child.wait().unwrap().success());
        let started = Instant::now();
        while !processes(&server).is_empty() {
            assert!(started.elapsed() < Duration::from_secs(60), "{name}: a rank is left");
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}
