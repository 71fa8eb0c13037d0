use serde_json::json;

use crate::support::{Sandbox, fixture};

#[test]
fn run_writes_the_same_with_any_draft() {
    let sandbox = Sandbox::new();
    let plain = ["run", "-p", "Once upon a time, a fox", "-n", "90", "--seed", "3"];
    let expected = sandbox.json(&plain, 0);
    for draft in ["lookup", "built-in:Q4_0"] {
        let found =
            sandbox.json(&[&plain[..], &["--draft", draft, "--draft-tokens", "3"]].concat(), 0);
        assert_eq!((&found["tokens"], &found["text"]), (&expected["tokens"], &expected["text"]));
        assert!(found["accepted_tokens"].as_u64() > Some(0), "{found}");
    }
    sandbox.run_line("run -p a --draft look-up").refused_for("`lookup` or a model");
    sandbox
        .run(&["run", "-p", "a", "--draft", &fixture("mamba")])
        .refused_for("another vocabulary");
}

#[test]
fn a_sweep_keeps_drafts_apart_from_the_plain_speeds() {
    let sandbox = Sandbox::new();
    sandbox.write("<fable>.txt", "Once upon a time");
    let line = "bench -t 1 -p 0 -n 20 -r 2 --draft lookup --draft-text <fable>.txt -o out";
    sandbox.run_line(line).with_status(0);
    let [plain, guessed] = &sandbox.rows("out")[..] else { panic!("expected two rows") };
    assert_eq!(json!([plain["draft"], plain["speedup"]]), json!([null, null]));
    assert_eq!(json!([guessed["draft"], guessed["text"]]), json!(["lookup", "<fable>.txt"]));
    assert!(guessed["speedup_low"].as_f64().unwrap() <= guessed["speedup"].as_f64().unwrap());
    let page = sandbox.read("out/results.md");
    assert_eq!(page.matches("&lt;fable&gt;.txt |").count(), 1, "{page}");
    assert_eq!(sandbox.read("out/devices.csv").lines().count(), 2);
}

#[test]
#[cfg(unix)]
fn the_server_answers_as_run_does_with_experts_state_a_draft_and_a_compressed_cache() {
    let (model, tokenizer) = (fixture("jamba"), fixture("builtin"));
    let options = format!("-m {model} --tokenizer {tokenizer} --kv-type tq4");
    let server =
        crate::server::Server::start(&format!("{options} --draft lookup --draft-tokens 2"));
    let line = format!("run {options} -p 1,2 -n 30 --temp 0 --ignore-eos");
    let expected = server.sandbox.json(&Vec::from_iter(line.split(' ')), 0);
    for n in [1, 3] {
        let body = json!({"prompt": "1,2", "max_tokens": 30, "temperature": 0, "ignore_eos": true, "n": n});
        let (_, answer) = server.post("completions", &body);
        assert_eq!(answer["choices"][n - 1]["text"], expected["text"], "{answer}");
    }
}

#[test]
fn texts_of_one_name_stay_apart_and_one_too_long_is_not_measured() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("long")).unwrap();
    sandbox.write("t.txt", "Once upon a time");
    sandbox.write("long/t.txt", "1".repeat(5000));
    let line = "bench -t 1 -p 0 -n 4 -r 1 --draft lookup --draft-text t.txt --draft-text long/t.txt -o out";
    sandbox.run_line(line).with_status(1);
    let rows = sandbox.rows("out");
    let found = rows[1..].iter().map(|row| json!([row["text"], row["status"] == "ok"]));
    assert_eq!(Vec::from_iter(found), [json!(["t.txt", true]), json!(["long/t.txt", false])]);
}
