use serde_json::json;

use crate::support::Sandbox;

#[test]
fn a_compressed_cache_passes_verify_and_its_trace_is_judged_as_compressed() {
    let sandbox = Sandbox::new();
    for kv_type in ["q8_0", "tq4", "tq3", "tq2-ip"] {
        sandbox.json(&["verify", "--kv-type", kv_type], 0);
        sandbox
            .run_line(&format!("trace --tokens 5,6,7,8 --kv-type {kv_type} -o t"))
            .with_status(0);
        sandbox.json(&["verify", "--reference", "t"], 0);
    }
    let mut unmarked = crate::support::Edited::of(sandbox.path("t"));
    unmarked.metadata.remove("kv_type");
    unmarked.save(&sandbox, "t");
    let report = sandbox.json(&["verify", "--reference", "t"], 1);
    assert_eq!(report["failures"], json!(["layers.0.attn", "layers.1.attn"]));
}

#[test]
fn a_sweep_gives_each_type_its_size_and_its_divergence() {
    let sandbox = Sandbox::new();
    sandbox.write("plan.toml", "kv_types = ['f16', 'TQ4', 'tq1']\nprompt_tokens = [0]");
    sandbox.run_line("bench --plan plan.toml -q F16 -t 1 -n 2 -d 70 -r 1 -o out").with_status(0);
    let rows = sandbox.rows("out");
    let sizes =
        Vec::from_iter(rows.iter().map(|row| [&row["kv_type"], &row["kv_bytes_per_token"]]));
    // Two layers, with keys and values in two heads of 32 channels.
    assert_eq!(json!(sizes), json!([["f16", 8 * 64], ["tq4", 8 * 18], ["tq1", 8 * 6]]));
    assert!(rows.iter().map(|row| row["kl_mean"].as_f64().unwrap()).is_sorted_by(|a, b| a < b));
    assert!(sandbox.read("out/results.md").contains("## Types of KV cache"));
}

#[test]
fn a_wrong_type_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run_line("run -p a --kv-type q4").refused_for("tq4-ip");
    sandbox.run_line("run -p a --kv-type tq4 --exact").refused_for("only one of the two");
    sandbox.write("plan.toml", "kv_types = ['tq5']");
    sandbox.run_line("bench --plan plan.toml -o out").refused_for("plan.toml, line 1");
}
