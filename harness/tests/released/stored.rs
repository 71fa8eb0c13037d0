//! Files that the release wrote or read. `fixtures/released/README.md` has their commands.

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tokscope::{Precision, Trace, Verifier};
use tokscope_engine::Model;

use crate::support::{Facts, Folder, assert_includes, binary, fixture, read_json};

#[test]
fn the_trace_opens_and_verifies() {
    let trace = Trace::open(fixture("released/trace.safetensors")).unwrap();
    let model = Model::open(fixture("llama-mixed.gguf")).unwrap();
    assert_eq!(trace.tokens(), [3, 1, 4, 1, 5]);
    assert_eq!(trace.precision().unwrap(), Precision::Int8);
    assert_eq!(trace.hooks().count(), 33);
    let mut options = tokscope_engine::EngineOptions::default();
    options.cache_dir = None;
    Verifier::new(&model).options(options).assert_passes(&trace);
}

#[test]
fn a_new_trace_has_the_same_tensors_and_metadata() {
    let folder = Folder::new();
    folder.run("trace -m @llama-mixed.gguf --tokens 3,1,4,1,5 --last-positions 4000 -o new", 0);
    let header = |path| {
        let (_, header) = SafeTensors::read_metadata(&std::fs::read(path).unwrap()).unwrap();
        let mut fields = json!(header.metadata());
        fields["config"] = serde_json::from_str(fields["config"].as_str().unwrap()).unwrap();
        for key in ["kernels", "producer_version", "model"] {
            fields[key] = fields[key].is_string().into();
        }
        for (name, tensor) in header.tensors() {
            fields[name] = json!([tensor.dtype, tensor.shape]);
        }
        fields
    };
    assert_includes(
        &header(folder.path("new")),
        &header(fixture("released/trace.safetensors")),
        "",
    );
    folder.run("diff @released/trace.safetensors new", 0);
}

#[test]
fn report_keeps_every_value_of_the_sweep() {
    let folder = Folder::new();
    folder.run("report @released/sweep -o out", 0);
    let [found, released] = [folder.path("out"), fixture("released/sweep")];
    let results = [&found, &released].map(|folder| read_json(folder.join("results.json")));
    for key in ["version", "ceilings", "rows"] {
        assert_includes(&results[0][key], &results[1][key], key);
    }
    for name in ["results.csv", "devices.csv"] {
        let rows = |folder: &std::path::Path| {
            let mut reader = csv::Reader::from_path(folder.join(name)).unwrap();
            let rows = reader.deserialize::<std::collections::BTreeMap<String, String>>();
            json!(rows.map(Result::unwrap).collect::<Vec<_>>())
        };
        assert_includes(&rows(&found), &rows(&released), name);
    }
}

/// A row is reused only by the binary that measured it. Any other must keep it apart.
#[test]
fn bench_takes_up_the_sweeps_folder_and_loses_nothing() {
    let folder = Folder::new();
    folder.copy("released/sweep", "sweep");
    let released = read_json(fixture("released/sweep/results.json"));
    let command = released["command"].as_str().unwrap().strip_prefix("tokscope ").unwrap();
    folder.run(command, 0);
    let found = read_json(folder.path("sweep/results.json"));
    let rows = [&found, &released].map(|results| results["rows"].as_array().unwrap());
    if rows[0][0]["binary_hash"] != rows[1][0]["binary_hash"] {
        assert_eq!(read_json(folder.path("sweep/earlier-1.json")), released);
    }
    assert_eq!(rows[0].len(), rows[1].len());
    for (found, released) in rows[0].iter().zip(rows[1]) {
        let keys = "engine board model quant exact threads phase tokens concurrency kv_type draft status parameters";
        keys.split(' ').for_each(|key| assert_eq!(found[key], released[key], "{key}"));
    }
    let mut facts = Facts::default();
    facts.add_field_names("results.json", &found);
    facts.assert_cover("bench.txt");

    folder.run(command, 0);
    let samples = |results: &Value| results["rows"][0]["samples"].clone();
    assert_eq!(samples(&read_json(folder.path("sweep/results.json"))), samples(&found));
}

#[test]
fn the_plan_gives_the_same_cells() {
    let folder = Folder::new();
    for name in ["released/plan.toml", "builtin/model.gguf", "llama-biased"] {
        folder.copy(name, name);
    }
    folder.write("released/text.txt", "Once upon a time");
    std::fs::copy(binary(), folder.path("released/board-binary")).unwrap();
    let listing = folder.run("bench --plan released/plan.toml --dry-run", 0);
    let mut facts = Facts::default();
    for line in listing.lines().filter(|line| line.contains("MiB")) {
        // Without the estimate of memory and what follows it.
        let words: Vec<_> = line.split(" MiB").next().unwrap().split_whitespace().collect();
        let cell = words[4..words.len() - 1].join(" ").replace('\\', "/");
        facts.add(&words[..4].join(" ").replace('\\', "/"), cell);
    }
    facts.assert_cover("plan.txt");
    assert!(listing.contains("60 cells"), "{listing}");
}
