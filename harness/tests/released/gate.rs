//! The gate compares builds of different revisions, so both ends of its protocol are held.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Facts, Folder, read_json};

#[test]
fn a_build_answers_the_released_gate() {
    // Their outputs need nothing from the C library, and a gate fails a kernel whose output changed.
    let compared = ["rms_norm", "Q4_K/decode/hot", "Q8_0/decode/hot", "F16/decode/hot"];
    let setup = json!({"protocol": 1, "threads": 1, "exact": false, "model": null, "pool": null, "cpu": null});
    let prepares =
        compared.map(|case| json!({"prepare": {"set": "scalar", "case": case, "output": true}}));
    let time = json!({"time": {"warm": 1, "times": 2, "position": 0}});
    let folder = Folder::new();
    let mut command = folder.command("sampling-protocol");
    let mut build = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let asks: String = [&setup]
        .into_iter()
        .chain(&prepares)
        .chain([&time])
        .map(|ask| format!("{ask}\n"))
        .collect();
    build.stdin.take().unwrap().write_all(asks.as_bytes()).unwrap();
    let output = build.wait_with_output().unwrap();
    assert!(output.status.success());
    let lines = String::from_utf8(output.stdout).unwrap();
    let answers: Vec<Value> =
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [catalogue, outputs @ .., timed] = &answers[..] else { panic!("{lines}") };

    let mut facts = Facts::default();
    assert_eq!(catalogue["protocol"], 1);
    assert!(catalogue["sets"].as_array().unwrap().contains(&json!("scalar")));
    facts.add_field_names("catalogue", catalogue);
    for case in catalogue["cases"].as_array().unwrap() {
        let subject =
            format!("cases with threaded={} tolerance={}", case["threaded"], case["tolerance"]);
        facts.add(&subject, case["name"].as_str().unwrap());
    }
    for (case, output) in compared.iter().zip(outputs) {
        let values: Vec<f32> = serde_json::from_value(output.clone()).unwrap();
        facts.add(case, format!("{} values", values.len()));
        facts.add(case, format!("{:016x}", xxh3_64(bytemuck::cast_slice(&values))));
    }
    facts.add_shape("time", timed);
    facts.assert_cover("protocol.txt");
}

/// A build that speaks version 1, and logs what it is asked. Each case has its time and output.
fn write_build(folder: &Folder, name: &str, cases: [(&str, u64, &str); 3]) {
    let infos = cases.map(|(name, ..)| json!({"name": name, "threaded": false, "tolerance": 1e-5}));
    let catalogue = json!({"protocol": 1, "commit": name, "sets": ["fast"], "cases": infos});
    let arms = cases
        .map(|(name, cost, output)| format!("*'\"{name}\"'*) cost={cost}; echo '{output}';;\n"))
        .concat();
    let log = folder.path("asks").display().to_string();
    folder.write("script", format!(
        r#"#!/bin/sh
[ "$*" = sampling-protocol ] || exit 2
read -r setup; printf '%s\n' "$setup" >>'{log}'; echo '{catalogue}'
while read -r ask; do printf '%s\n' "$ask" >>'{log}'; case $ask in
{arms}*) times=${{ask#*'"times":'}}; echo "{{\"nanoseconds\":$((cost * ${{times%%[!0-9]*}})),\"position\":0}}";;
esac; done"#
    ));
    // A file that this process had open could be inherited by another test's child, and be busy.
    let mut install = Command::new("install");
    assert!(
        install
            .args(["-m", "755"])
            .args([folder.path("script"), folder.path(name)])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn the_gate_drives_a_released_build_under_the_released_policy() {
    let (folder, mut facts) = (Folder::new(), Facts::default());
    write_build(
        &folder,
        "old",
        ["plain", "lenient", "accepted"].map(|name| (name, 1_000_000, "[1]")),
    );
    let line = "gate --base old --head new --config @released/gate.toml -o out";
    // Just under each limit in the file, and just over it.
    for (costs, status, verdict) in [([107, 124, 139], 0, "pass"), ([109, 126, 141], 1, "fail")] {
        let [plain, lenient, accepted] = costs.map(|percent| percent * 10_000);
        write_build(
            &folder,
            "new",
            [("plain", plain, "[1]"), ("lenient", lenient, "[1]"), ("accepted", accepted, "[2]")],
        );
        let found = folder.json(line, status);
        let kernels = found["kernels"].as_array().unwrap();
        let verdicts: Vec<_> = kernels.iter().chain([&found]).map(|it| &it["verdict"]).collect();
        assert_eq!(verdicts, [verdict; 4], "{found}");
        facts.add_field_names("--json", &found);
    }
    for path in folder.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap().to_owned();
        if name.ends_with(".json") {
            facts.add_field_names(&name, &read_json(path));
        }
        facts.add("files", name);
    }
    for ask in std::fs::read_to_string(folder.path("asks")).unwrap().lines() {
        let ask: Value = serde_json::from_str(ask).unwrap();
        // A released build ignores a new field, but stops at a new kind of request.
        assert!(
            ask["protocol"] == 1 || ask["prepare"].is_object() || ask["time"].is_object(),
            "{ask}"
        );
        facts.add_field_names("asks", &ask);
    }
    facts.assert_cover("gate.txt");
}
