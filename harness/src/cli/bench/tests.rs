//! In unit tests the sweep has a second axis, `panel_store`, which only its declaration names.

use clap::Parser;
use serde_json::{Value, json};

use super::*;
use crate::bench::export;
use crate::bench::results::Results;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    arguments: Arguments,
}

fn plan(file: &str, flags: &str) -> Result<Plan> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("plan.toml");
    std::fs::write(&path, file)?;
    let start = ["bench", "--dry-run", "--plan", path.to_str().unwrap()];
    Command::try_parse_from(start.into_iter().chain(flags.split_whitespace()))?.arguments.plan()
}

#[test]
fn axes_multiply_and_a_flag_overrides_the_plan() {
    let file = "kv_types = ['TQ4', 'f16', 'tq4']\npanel_stores = ['kept']";
    let sweep = plan(file, "--panel-store kept,unkept -p 0").unwrap().sweep(&[], (1, 1)).unwrap();
    let cells = sweep.cells().unwrap().into_iter().map(|planned| {
        let options = &planned.setup.options;
        json!([planned.setup.variant.flags(false), options.kv_type, options.cache_dir.is_some()])
    });
    let expected = json!([
        [" --kv-type tq4", "tq4", true],
        [" --kv-type tq4 --panel-store unkept", "tq4", false],
        ["", "f16", true],
        [" --panel-store unkept", "f16", false],
    ]);
    assert_eq!(cells.collect::<Value>(), expected);
}

#[test]
fn a_mistake_on_an_axis_is_refused_with_its_line() {
    for (file, flags, expected) in [
        ("\npanel_stores = ['kept',\n 2]", "", "line 3: expected kept or unkept"),
        ("panel_stores = 'kept'", "", "expected a list; put it in [ ]"),
        ("panel_store = ['kept']", "", "did you mean `panel_stores`?"),
        ("[[boards]]\npanel_stores = ['kept']", "", "move it above the first [[boards]]"),
        ("exact = true", "--panel-store lost", "expected kept or unkept"),
    ] {
        let error = plan(file, flags).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_axis_has_its_column_its_label_and_its_table() {
    let row = |mut fields: Value| {
        let shared = json!({"engine": "tokscope", "board": "b", "model": "m", "quant": "Q4_0",
            "threads": 1, "phase": "decode", "tokens": 1, "depth": 0, "status": "ok", "tok_s": 9.0});
        fields.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
        fields
    };
    // The first row was stored before the axis existed.
    let rows = [json!({"kv_type": "f16"}), json!({"kv_type": "f16", "panel_store": "unkept"})];
    let stored = json!({"version": 1, "rows": rows.map(row)}).to_string();
    let results: Results = serde_json::from_str(&stored).unwrap();

    let csv = String::from_utf8(export::csv(&results).unwrap().1.unwrap()).unwrap();
    let [header, old, new] = csv.lines().collect_array().unwrap();
    let axes = ",concurrency,device,pipeline_parallel,tensor_parallel,kv_type,panel_store,draft,";
    assert!(header.contains(axes), "{header}");
    assert!(old.contains(",f16,,,,ok,") && new.contains(",f16,unkept,,,ok,"), "{csv}");

    let folder = tempfile::tempdir().unwrap();
    let summary = Report::new(&results, &Default::default()).write(folder.path()).unwrap();
    assert!(summary.contains("Repacked weights") && !summary.contains("KV cache"), "{summary}");
    let plot = std::fs::read_to_string(folder.path().join("decode.svg")).unwrap();
    assert!(plot.contains("Q4_0, unkept panels"), "{plot}");
}
