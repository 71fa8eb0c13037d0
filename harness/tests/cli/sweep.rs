use serde_json::{Value, json};

use crate::support::Sandbox;

fn rows(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_str::<Value>(&sandbox.read("out/results.json")).unwrap()["rows"]
        .as_array()
        .unwrap()
        .clone()
}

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
    let rows = rows(&sandbox);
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
    let rows = rows(&sandbox);
    assert!(
        rows[0]["status"].as_str().unwrap().contains("not finite") && rows[0]["tok_s"].is_null()
    );
    assert_eq!((rows.len(), &rows[1]["status"]), (2, &json!("ok")));
}
