//! A sweep over layouts.

use serde_json::{Value, json};

use super::launch::{json, run};
use crate::support::Sandbox;

#[test]
fn a_sweep_has_each_ranks_time_and_labels_its_predictions() {
    let sandbox = Sandbox::new();
    let line = "bench --pipeline-parallel 1,2 --tensor-parallel 1,2 -t 1 -p 70 -n 4 -c 2 -r 1 --no-kl -o out --json";
    let results = json(run(&sandbox, 2, line), 0);
    let rows = results["rows"].as_array().unwrap();
    let layouts = rows.iter().map(|row| json!([row["pipeline_parallel"], row["tensor_parallel"]]));
    assert_eq!(layouts.step_by(3).collect::<Value>(), json!([["1", "1"], ["1", "2"], ["2", "1"]]));
    assert!(rows[..3].iter().all(|row| row.get("cluster").is_none()));
    for row in &rows[3..] {
        let cluster = &row["cluster"];
        assert!(cluster["link"]["latency_seconds"].as_f64() > Some(0.0));
        let ranks = cluster["ranks"].as_array().unwrap();
        let is_busy = |it: &Value| {
            ["computing", "communicating"]
                .iter()
                .all(|part| it[format!("{part}_seconds")].as_f64() > Some(0.0))
        };
        assert!(ranks.len() == 2 && ranks.iter().all(is_busy), "{cluster}");
    }
    // The model has eight heads and two layers.
    let predicted = |row: &Value, axis: &str| {
        row["cluster"]["predicted"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[axis].clone())
            .collect::<Value>()
    };
    assert_eq!(predicted(&rows[4], "tensor_parallel"), json!([2, 4, 8]));
    assert_eq!(predicted(&rows[6], "pipeline_parallel"), json!([2]));

    sandbox.run_line("report out -o again").with_status(0);
    let page = sandbox.read("again/results.md");
    for title in ["Each rank's time", "Larger clusters (predicted)", "Suggested pools", "2 stages"]
    {
        assert!(page.replace('\\', "").contains(title), "{title}");
    }
}
