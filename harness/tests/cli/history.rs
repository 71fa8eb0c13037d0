//! Merging sweeps of several commits, and llama-bench's rows with ours.

use serde_json::{Value, json};

use crate::advice::row;
use crate::support::{Sandbox, fixture, merged};

#[test]
fn several_commits_make_a_history_and_the_latest_decides() {
    let sandbox = Sandbox::new();
    for (day, commit, speeds) in
        [(1, "aaaaaaa1", [20.0, 10.0]), (2, "bbbbbbb2", [20.1, 10.0]), (3, "ccccccc3", [8.0, 10.1])]
    {
        let rows = ["Q4_0", "Q8_0"].into_iter().zip(speeds).map(|(quant, speed)| {
            let origin = json!({"board": "local", "machine": "one", "commit": commit, "binary_hash": commit, "cell_id": quant,
                "model_hash": format!("{quant}{day}"), "bits_per_byte": if speed < 9.0 { 1.4 } else { 1.0 }, "base": "m", "base_hash": "h", "timestamp": format!("2026-01-0{day}T00:00:00Z")});
            row("m", quant, speed, origin)
        });
        sandbox.write(commit, json!({"version": 1, "rows": Vec::from_iter(rows)}).to_string());
    }
    sandbox.run_line("report ccccccc3 aaaaaaa1 bbbbbbb2 aaaaaaa1 -o out").with_status(0);
    let (text, plot) = (sandbox.read("out/results.md"), sandbox.read("out/history.svg"));
    assert!(sandbox.rows("out").len() == 6 && !text.contains("(2)"), "{text}");
    for line in [
        "| ccccccc | 2026-01-03T00:00:00Z | bbbbbbb | local | m | Q4_0 | 4 | decode | 64 | 0 | 20.1 | 8.00 | -60.2% slower; bits per byte from 1.000 to 1.400 |",
        "| bbbbbbb | 2026-01-02T00:00:00Z | aaaaaaa | local |  |  |  |  |  |  |  |  | none beyond noise |",
        "**local: m Q8_0, 4 threads**",
    ] {
        assert!(text.contains(line), "{text}");
    }
    assert!(plot.contains("▼ -60%") && plot.matches('%').count() == 1);
    assert!(
        plot.find("aaaaaaa") < plot.find("bbbbbbb") && plot.find("bbbbbbb") < plot.find("ccccccc")
    );
    assert_eq!(sandbox.read("out/devices.csv").lines().count(), 3);
}

/// Our rows for the file and the work of the stored llama-bench run, at twice its speed.
fn counterparts(more: Value) -> String {
    let tests: Value =
        serde_json::from_slice(&std::fs::read(fixture("results/llama-bench.json")).unwrap())
            .unwrap();
    let rows = [("prefill", 16), ("decode", 8)].into_iter().enumerate().map(|(index, (phase, tokens))| {
        let mut samples: Vec<f64> = serde_json::from_value(tests[index]["samples_ts"].clone()).unwrap();
        samples.sort_by(f64::total_cmp);
        let cell = json!({"board": "local", "machine": "AMD EPYC (family 25, model 1), 2 cores", "phase": phase,
            "tokens": tokens, "depth": 4, "threads": 1, "cell_id": phase});
        row("models/SmolLM2-135M-Q4_K_M.gguf", "Q4_K_M", 2.0 * samples[1], merged(cell, more.clone()))
    });
    json!({"version": 1, "rows": Vec::from_iter(rows)}).to_string()
}

#[test]
fn llama_benchs_rows_line_up_with_ours_for_the_same_file() {
    let by_contents =
        json!({"model": "owner/name", "parameters": 134_515_008, "weight_bytes": 103_668_480});
    for (ours, flags, complaint) in [
        (json!({}), "", None),
        (by_contents, "", None),
        (json!({"board": "pi", "machine": "a Pi"}), " --board pi", None),
        (json!({"board": "pi", "machine": "a Pi"}), "", Some("add --board \"pi\"")),
        (json!({"threads": 2}), "", Some("with -t 1")),
        (json!({"kv_type": "q8_0"}), "", Some("its type of cache")),
        (json!({"gpu": "RTX"}), "", Some("and of device")),
        (json!({"weight_bytes": 5}), "", Some("no sweep ran SmolLM2-135M-Q4_K_M.gguf")),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("ours", counterparts(ours));
        let line = format!("report {} ours -o out{flags}", fixture("results/llama-bench.json"));
        let log = sandbox.run_line(&line).with_status(0).errors;
        let (rows, text) = (sandbox.rows("out"), sandbox.read("out/results.md"));
        assert_eq!(rows[0]["timestamp"], "2026-12-25T09:12:28Z");
        if let Some(complaint) = complaint {
            assert!(rows[0]["peer_ratio"].is_null() && log.contains(complaint), "{log}");
            continue;
        }
        for (theirs, ours) in rows[..2].iter().zip(&rows[2..]) {
            let expected = json!([ours["board"], ours["model"], 2.0, 2.0]);
            assert_eq!(
                json!([theirs["board"], theirs["model"], theirs["peer_ratio"], ours["ratio"]]),
                expected
            );
        }
        assert!(text.contains("| 2.00 |") && text.contains("| separate run |"), "{text}");
        sandbox.run_line(&line.replace("ours -o out", "out -o again")).with_status(0);
        assert_eq!(sandbox.rows("again"), rows);
    }
}
