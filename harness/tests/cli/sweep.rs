use serde_json::{Value, json};

use crate::support::Sandbox;

#[test]
fn every_combination_gets_a_row_in_every_format() {
    let (sandbox, name) = (Sandbox::new(), "=<i>a|b, c");
    sandbox.copy_fixture("llama-biased", name);
    sandbox
        .run(&[
            "bench", "-m", name, "-q", "Q4_0,F16", "-t", "1,2", "-p", "9", "-n", "4", "-d", "3",
            "-r", "3", "-o", "out",
        ])
        .with_status(0);
    let rows = sandbox.rows("out");
    let keys: std::collections::HashSet<_> = rows
        .iter()
        .map(|row| json!([row["quant"], row["threads"], row["phase"]]).to_string())
        .collect();
    assert_eq!((rows.len(), keys.len()), (8, 8));
    for row in &rows {
        let mut samples: Vec<f64> = serde_json::from_value(row["samples"].clone()).unwrap();
        samples.sort_by(f64::total_cmp);
        assert_eq!(
            json!([row["status"], row["model"], row["depth"], row["tok_s"]]),
            json!(["ok", name, 3, samples[1]])
        );
    }
    let table: Vec<_> = csv::Reader::from_path(sandbox.path("out/results.csv"))
        .unwrap()
        .records()
        .map(Result::unwrap)
        .collect();
    assert_eq!((table.len(), &table[0][2]), (8, format!("'{name}").as_str()));
    for file in ["index.html", "prefill.svg", "decode.svg", "results.md"] {
        let text = sandbox.read(&format!("out/{file}"));
        assert!(text.contains("&lt;i&gt;a") && !text.contains("<i>"), "{file}");
    }
}

#[test]
fn a_model_that_computes_nan_is_a_failed_row_and_the_sweep_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "broken");
    let mut bytes = std::fs::read(sandbox.path("broken/model.safetensors")).unwrap();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xff);
    sandbox.write("broken/model.safetensors", bytes);
    sandbox
        .run(&["bench", "-m", "broken,built-in", "-p", "0", "-n", "2", "-r", "1", "-o", "out"])
        .with_status(1);
    let rows = sandbox.rows("out");
    assert!(
        rows[0]["status"].as_str().unwrap().contains("not finite") && rows[0]["tok_s"].is_null()
    );
    assert_eq!((rows.len(), &rows[1]["status"]), (2, &json!("ok")));
}

/// A stand-in for llama-bench that logs its arguments, and is twice as fast with `-fa 1`.
#[cfg(unix)]
fn write_peer(sandbox: &Sandbox, prologue: &str) {
    let body = r#"
        echo "$@" >> calls
        depth=0
        while [ $# -gt 1 ]; do
            case $1 in -p) prompt=$2;; -n) new=$2;; -t) threads=$2;; -d) depth=$2;; -fa) flash=$2;; esac
            shift 2
        done
        echo "[{\"build_commit\": \"abc123\", \"n_prompt\": $prompt, \"n_gen\": $new,
            \"n_depth\": $depth, \"n_threads\": $threads, \"avg_ts\": $((50 + 50 * flash))}]"
    "#;
    sandbox.write_script("peer", &format!("[ $1 = --help ] && exit\n{prologue}\n{body}"));
}

#[test]
#[cfg(unix)]
fn the_peer_does_the_same_work_and_counts_at_its_better_setting() {
    let sandbox = Sandbox::new();
    write_peer(&sandbox, "");
    let arguments = "bench -t 1 -p 9 -n 4 -d 3 -r 3 --peer peer -o out";
    sandbox.run(&arguments.split(' ').collect::<Vec<_>>()).with_status(0);
    let rows = sandbox.rows("out");
    assert_eq!(rows.len(), 4);
    for [ours, theirs] in rows.as_chunks().0 {
        assert_eq!(
            json!([theirs["engine"], theirs["tok_s"], theirs["build"], theirs["phase"]]),
            json!(["llama.cpp", 100.0, "abc123", ours["phase"]])
        );
        assert_eq!(ours["ratio"], ours["tok_s"].as_f64().unwrap() / 100.0);
        assert!(ours["ratio_low"].as_f64() <= ours["ratio"].as_f64());
        assert!(ours["ratio_high"].as_f64() >= ours["ratio"].as_f64());
    }
    let calls = sandbox.read("calls");
    // Doubtful samples are taken again, and a slower setting is dropped.
    for (work, fewest) in
        [("-p 9 -n 0 -t 1 -r 1 -fa 0 -d 3", 1), ("-p 0 -n 4 -t 1 -r 1 -fa 1 -d 3", 3)]
    {
        assert!(calls.matches(work).count() >= fewest, "{calls}");
    }
    assert!(sandbox.read("out/results.md").contains("abc123"));
}

#[test]
#[cfg(unix)]
fn a_peer_that_fails_or_does_other_work_gives_no_ratio() {
    let sandbox = Sandbox::new();
    let bench = || {
        sandbox.run(&[
            "bench", "-t", "1", "-p", "0", "-n", "2", "-r", "1", "--peer", "peer", "-o", "out",
        ])
    };
    bench().refused_for("install_peer.sh");
    for (prologue, reason) in [
        ("echo no such model >&2; exit 1", "no such model"),
        ("echo '| a | table |'; exit", "not llama-bench's JSON"),
        (r#"set -- "$@" -t 7"#, "other tests"),
    ] {
        write_peer(&sandbox, prologue);
        bench().with_status(1);
        let rows = sandbox.rows("out");
        assert_eq!(json!([rows[0]["status"], rows[0]["ratio"]]), json!(["ok", null]));
        assert!(rows[1]["status"].as_str().unwrap().contains(reason), "{}", rows[1]);
    }
}

#[test]
fn the_profile_covers_the_pass_and_the_limit_follows_the_ceilings() {
    let sandbox = Sandbox::new();
    let model = crate::support::fixture("llama-biased");
    sandbox
        .run(&["bench", "-m", &model, "-t", "1", "-p", "0", "-n", "1", "--profile", "-o", "out"])
        .with_status(0);
    let results: Value = serde_json::from_str(&sandbox.read("out/results.json")).unwrap();
    let row = &results["rows"][0];
    let operations = row["profile"].as_array().unwrap().iter();
    let names: Vec<_> = operations.map(|operation| operation["name"].as_str().unwrap()).collect();
    let expected = "embed; norms; q, k, v; rope; attn; attn_out; residual sums; ffn_gate, ffn_up; \
                    ffn_act; ffn_out; logits";
    assert_eq!(names.join("; "), expected);

    let bytes = std::fs::read(format!("{model}/model.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let read =
        file.iter().filter(|(name, view)| view.shape().len() == 2 && !name.contains("embed"));
    let bytes: f64 = read.map(|(_, view)| view.data().len() as f64).sum();
    let ceiling = |name: &str| results["ceilings"][0][name].as_f64().unwrap();
    let limit =
        (ceiling("read_bytes_per_s") / bytes).min(ceiling("f32_macs_per_s") / (bytes / 2.0));
    approx::assert_relative_eq!(row["limit_tok_s"].as_f64().unwrap(), limit, max_relative = 0.01);
}

#[test]
#[cfg(unix)]
fn the_peer_stays_on_the_cpu_and_gets_only_the_caches_that_it_has() {
    let sandbox = Sandbox::new();
    write_peer(&sandbox, "");
    sandbox
        .run_line("bench -t 1 -p 0 -n 2 -r 1 --no-kl --kv-type f32,q8_0 --peer peer -o out")
        .with_status(0);
    let rows = sandbox.rows("out");
    let has = |row: &Value, warning| row["warnings"].as_array().unwrap().contains(&json!(warning));
    assert!(rows.len() == 3 && has(&rows[0], "the peer has no f32 cache"));
    let calls = sandbox.read("calls");
    assert!(
        calls
            .lines()
            .all(|call| call.contains("-ngl 0") && call.ends_with("-fa 1 -ctk q8_0 -ctv q8_0"))
    );
    assert_eq!(rows[2]["kernels"], "-fa 1");
}

#[test]
#[cfg(unix)]
fn a_peers_gpu_is_turned_off_or_else_recorded() {
    let script = r#"
        case $* in
            --help) echo "$FLAGS"; exit;;
            *-ngl*) case $FLAGS in *-ngl*) ;; *) exit 2;; esac;;
        esac
        case $* in *'-dev none'*) devices=none;; esac
        echo "[{\"gpu_info\": \"$GPU\", \"n_gpu_layers\": 0, \"devices\": \"$devices\",
            \"n_prompt\": 32, \"n_gen\": 0, \"n_threads\": 1, \"avg_ts\": 5}]""#;
    for (flags, gpu, used) in [
        ("-fa, -ngl, -dev,", "RTX", None),
        ("-fa, -ngl,", "RTX", Some("RTX")),
        ("[-fa FA]", "", None),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write_script("peer", &format!("FLAGS='{flags}' GPU={gpu}{script}"));
        // An emulated board is spared the measuring of its limits.
        sandbox.write("plan.toml", "[[boards]]\nhost = 'local'\nemulated = true");
        sandbox
            .run_line("bench --plan plan.toml -t 1 -p 32 -n 0 -r 1 --no-kl --peer peer -o out")
            .with_status(0);
        let theirs = &sandbox.rows("out")[1];
        assert!(
            theirs["gpu"] == json!(used) && theirs["build"].as_str().unwrap().ends_with(gpu),
            "{theirs}"
        );
    }
}
