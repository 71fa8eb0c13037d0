//! Several peers at once, ik_llama.cpp's dialect, and adapters that export.

use serde_json::{Value, json};

use crate::support::Sandbox;

/// Logs its arguments, and reads them into variables.
const PROLOGUE: &str = r#"
    echo "$@" >> "$0.calls"
    depth=0 flash=0 repack=0
    for word; do
        case $flag in
            -p) prompt=$word;; -n) new=$word;; -t) threads=$word;; -d) depth=$word;;
            -fa) flash=$word;; -rtr) repack=$word;; -gp) gp=$word;; -c) context=$word;;
            -ub) batch=$word;; --kl-divergence-base) base=$word;;
        esac
        flag=$word
    done"#;
const WORK: &str = r#"\"n_prompt\": $prompt, \"n_gen\": $new, \"n_threads\": $threads"#;

fn write_tool(sandbox: &Sandbox, name: &str, help: &str, body: &str) {
    let help = format!("[ \"$1\" = --help ] && echo '{help}' && exit");
    sandbox.write_script(name, &format!("{help}{PROLOGUE}\n{body}"));
}

fn write_bench(sandbox: &Sandbox, name: &str, speed: &str) {
    let body = format!(r#"echo "[{{{WORK}, \"n_depth\": $depth, \"avg_ts\": $(({speed}))}}]""#);
    write_tool(sandbox, name, "", &body);
}

/// A first repetition is slow, as it is after a warm-up of one token.
fn write_ik(sandbox: &Sandbox) {
    let body = format!(
        r#"[ $depth = 0 ] || exit 1
        [ -z "$gp" ] || prompt=${{gp%,*}} new=${{gp#*,}} test=tg$new@pp$prompt
        echo "[{{{WORK}, \"test\": \"$test\", \"avg_ts\": 30, \"samples_ts\": [20, 40]}}]""#
    );
    write_tool(sandbox, "ik/llama-bench", "-p, --n-prompt -gp -fa -ngl -ctk -rtr", &body);
}

fn bench(sandbox: &Sandbox, flags: &str, peers: &[&str]) -> Vec<Value> {
    let line = format!("bench -t 1 -o out {flags}");
    let peers = peers.iter().flat_map(|peer| ["--peer", peer]);
    sandbox.run(&line.split(' ').chain(peers).collect::<Vec<_>>()).with_status(0);
    sandbox.rows("out")
}

fn columns(rows: &[Value], names: &[&str]) -> Value {
    rows.iter().map(|row| names.iter().map(|&name| row[name].clone()).collect::<Value>()).collect()
}

#[test]
fn each_peer_has_its_fastest_setting_and_its_own_ratio() {
    let sandbox = Sandbox::new();
    write_bench(&sandbox, "a=b c", "50 + 50 * flash");
    write_bench(&sandbox, "my tools/other", "100 - 50 * flash + 100 * repack");
    let peers = ["a=b c", "<i>|x='my tools/other' -rtr 0,1"];
    let rows = bench(&sandbox, "-p 0 -n 2 -r 3 --no-kl", &peers);
    assert_eq!(
        columns(&rows[1..], &["engine", "kernels", "tok_s", "ratio"]),
        json!([["llama.cpp", "-fa 1", 100.0, null], ["<i>|x", "-rtr 1 -fa 0", 200.0, null]])
    );
    let ours = rows[0]["tok_s"].as_f64().unwrap();
    assert_eq!([&rows[0]["ratio"], &rows[1]["peer_ratio"]], [ours / 100.0; 2]);
    assert_eq!(rows[2]["peer_ratio"], ours / 200.0);
    let csv = sandbox.read("out/results.csv");
    assert!(csv.contains(",peer_ratio,") && csv.contains(&rows[2]["peer_ratio"].to_string()));
    for file in ["index.html", "decode-by-peer.svg", "results.md"] {
        let text = sandbox.read(&format!("out/{file}"));
        assert!(text.contains("&lt;i&gt;") && !text.contains("<i>"), "{file}");
    }
    assert!(sandbox.read("out/results.md").contains(&format!(" {:.2} |", ours / 200.0)));
}

#[test]
fn a_plan_names_one_peer_or_several_and_a_changed_peer_is_measured_again() {
    let sandbox = Sandbox::new();
    write_bench(&sandbox, "peer", "10");
    let run = |peer: &str, flags: &[&str]| {
        sandbox.write(
            "plan.toml",
            format!("[[boards]]\nhost = 'local'\nemulated = true\npeer = {peer}"),
        );
        bench(&sandbox, "--plan plan.toml -p 0 -n 1 -r 1 --no-kl", flags)
    };
    let id = |rows: Vec<Value>| rows[0]["cell_id"].clone();
    assert_eq!(id(run("'peer'", &[])), id(run("'missing'", &["peer"])));
    let rows = run("['peer', 'b=peer -rtr 1']", &[]);
    assert_eq!(columns(&rows, &["engine"]), json!([["tokscope"], ["llama.cpp"], ["b"]]));
    assert_ne!(id(rows), id(run("['peer', 'b=peer -rtr 0']", &[])));

    sandbox.write("plan.toml", "[[boards]]\nhost = 'local'\npeer = 3");
    sandbox.run_line("bench --plan plan.toml --dry-run").refused_for("line 3: expected a text");
    sandbox.run(&["bench", "--dry-run", "--peer", "peer -rtr 1"]).refused_for("NAME=PATH FLAGS");
}

#[test]
fn ik_llama_cpp_times_the_same_work_at_a_depth() {
    let sandbox = Sandbox::new();
    write_ik(&sandbox);
    let flags = "-p 4 -n 2 -d 0,8 -r 1 --no-kl --kv-type q8_0 --fresh";
    let run = || bench(&sandbox, flags, &["ik=ik/llama-bench -rtr 1"]);
    let rows = run();
    assert!(rows.len() == 7 && rows[4]["warnings"].to_string().contains("llama-sweep-bench"));

    // Each batch takes a second longer than the one before.
    let steps = r#"for at in $(seq 0 $batch $((context - 1))); do
        echo "{\"n_threads_batch\": $threads, \"pp\": $batch, \"n_kv\": $at, \"t_pp\": $((at / batch))}" >&2
    done"#;
    write_tool(&sandbox, "ik/llama-sweep-bench", "", steps);
    let mut rows = run();
    rows.retain(|row| row["engine"] == "ik");
    assert_eq!(
        columns(&rows, &["phase", "depth", "tok_s"]),
        json!([
            ["prefill", 0, 40.0],
            ["decode", 0, 30.0],
            ["prefill", 8, 2.0],
            ["decode", 8, 30.0]
        ])
    );
    let calls = sandbox.read("ik/llama-bench.calls");
    assert!(
        calls.contains("-p 0 -n 0 -t 1 -r 1 -rtr 1 -fa 1 -gp 8,2 -ctk q8_0 -ctv q8_0"),
        "{calls}"
    );
    let calls = sandbox.read("ik/llama-sweep-bench.calls");
    assert!(calls.contains("-c 12 -ub 4 -n 1 -t 1 -rtr -fa 1 -ctk q8_0 -ctv q8_0"), "{calls}");
}

#[test]
fn a_peers_divergence_comes_from_the_llama_perplexity_beside_it_once() {
    let sandbox = Sandbox::new();
    write_bench(&sandbox, "up/llama-bench", "10 + flash");
    let score =
        r#"cp "$base" "$0.base"; touch llama.log; echo 'Mean    KLD:   0.250000 ±   0.012500'"#;
    write_tool(&sandbox, "up/llama-perplexity", "", score);
    write_bench(&sandbox, "broken/llama-bench", "10");
    write_tool(&sandbox, "broken/llama-perplexity", "", "echo no memory >&2; exit 1");
    let rows = bench(
        &sandbox,
        "-q Q8_0 -p 2 -n 2 -r 1",
        &["up/llama-bench", "b=broken/llama-bench -fa 1"],
    );
    assert_eq!(
        columns(&rows[3..], &["peer_kl_mean", "peer_kl_mean_error"]),
        json!([[null, null], [0.25, 0.0125], [null, null]])
    );
    assert!(rows[5]["warnings"].to_string().contains("no memory"));
    assert_eq!(sandbox.read("broken/llama-perplexity.calls").lines().count(), 1);
    assert!(sandbox.read("out/results.md").contains("0.25000 ± 0.01250"));
    let calls = sandbox.read("up/llama-perplexity.calls");
    assert!(calls.lines().count() == 1 && calls.ends_with("-fa 1\n"), "{calls}");
    assert!(!sandbox.path("llama.log").exists());

    // The file has the predictions that `eval` scores.
    let evaluation = sandbox.json(&["eval", "-m", "built-in:Q8_0"], 0);
    let bytes = std::fs::read(sandbox.path("up/llama-perplexity.base")).unwrap();
    let header = bytes[8..20].as_chunks().0.iter().map(|&it| u32::from_le_bytes(it) as usize);
    let [context, vocab_size, windows] = header.collect::<Vec<_>>()[..] else { unreachable!() };
    let scored = windows * (context - 1 - context / 2);
    assert_eq!([&evaluation["context"], &evaluation["tokens"]], [context, scored]);
    let prediction_bytes = 8 + 2 * vocab_size.next_multiple_of(2);
    assert_eq!(bytes.len(), 20 + 4 * windows * context + scored * prediction_bytes);
}

#[test]
fn an_adapter_exports_once_and_its_row_has_its_own_format_and_size() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "original");
    let body = format!(
        r#"[ $flag = --export-only ] && exit
        echo "[{{{WORK}, \"avg_ts\": 5, \"model_format\": \"int8\", \"type_k\": \"f32\", \"model_size\": 1234}}]""#
    );
    write_tool(&sandbox, "adapter", "--n-prompt -ngl --checkpoint --export-only", &body);
    let flags = "-m original:Q8_0,built-in -p 2 -n 2 -r 1 --no-kl --kv-type f16,q8_0";
    let (theirs, ours): (Vec<_>, Vec<_>) =
        bench(&sandbox, flags, &["x=adapter"]).into_iter().partition(|row| row["engine"] == "x");
    let expected = json!(["Q8_0", "int8, f32 cache", 1234, null, null]);
    assert_eq!(
        columns(&theirs, &["quant", "export", "weight_bytes", "kv_type", "limit_tok_s"]),
        json!([expected, expected])
    );
    assert!(ours[2]["warnings"].to_string().contains("x has no q8_0 cache"));
    assert!(ours[4]["warnings"].to_string().contains("x exports from safetensors"));
    let calls = sandbox.read("adapter.calls");
    assert!(calls.matches("--export-only").count() == 1 && !calls.contains("-fa"), "{calls}");
    assert!(calls.lines().all(|call| call.contains("/original --exports ")), "{calls}");
}

#[test]
fn results_with_the_ratio_only_in_our_row_still_show_it_and_no_borrowed_divergence() {
    let sandbox = Sandbox::new();
    let row = |engine: &str, ratio: Option<f64>| {
        json!({"engine": engine, "board": "b", "model": "m", "quant": "Q4_0", "threads": 1,
            "phase": "decode", "tokens": 1, "depth": 0, "status": "ok", "tok_s": 9.0, "cell_id": "1",
            "kl_mean": 0.125, "kl_mean_error": 0.5, "ratio": ratio, "ratio_low": 1.5, "ratio_high": 2})
    };
    let rows = [row("tokscope", Some(1.75)), row("llama.cpp", None)];
    sandbox.write("old.json", json!({"version": 1, "rows": rows}).to_string());
    sandbox.run_line("report old.json -o out").with_status(0);
    let page = sandbox.read("out/results.md");
    let line = page.lines().find(|line| line.contains("1.50 to 2.00")).unwrap();
    assert!(["llama.cpp", "unknown", "1.75"].iter().all(|it| line.contains(it)), "{line}");
}
