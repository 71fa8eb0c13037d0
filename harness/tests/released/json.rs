//! Each command's JSON and exit statuses.

use crate::support::{Facts, Folder, read_json};

#[test]
fn every_command_keeps_its_json_fields() {
    let (folder, mut facts) = (Folder::new(), Facts::default());
    let commit = "0123456789".repeat(4);
    folder.write("hf/hub/models--owner--name/refs/main", &commit);
    folder.copy(
        "builtin/model.gguf",
        &format!("hf/hub/models--owner--name/snapshots/{commit}/model-F16.gguf"),
    );
    folder.run("trace -m @llama-biased --tokens 1,2,3,4 --exact -o good", 0);
    folder.run("trace -m @llama-mixed.gguf --tokens 1,2,3,4 --exact -o other", 0);
    folder.run("quantize -m @llama-biased -q Q8_0 -o q8.gguf", 0);
    folder.run("trace -m q8.gguf --tokens 1,2,3,4 --exact -o q8", 0);
    folder.copy("llama-biased", "wrong");
    let config = std::fs::read_to_string(folder.path("wrong/config.json")).unwrap();
    folder.write("wrong/config.json", config.replace("500.0", "700.0"));
    for (line, status) in [
        ("run -p Once -n 3 --seed 1", 0),
        ("run -p Once -n 3 --seed 1 --draft lookup --system Hello", 0),
        ("tokenize -p Once", 0),
        ("inspect", 0),
        ("inspect -m @gemma3", 0),
        ("inspect -m @jamba", 0),
        ("inspect -m @phi3", 0),
        ("inspect -m @qwen2", 0),
        ("diff good good", 0),
        ("diff good other", 1),
        ("verify -m @llama-biased --reference @traces/llama-biased.safetensors", 0),
        ("verify -m wrong --reference @traces/llama-biased.safetensors", 1),
        ("verify -m q8.gguf --base @llama-biased --reference q8", 0),
        ("eval --kv-type q8_0 -c 32 --chunks 2", 0),
        ("eval -m built-in:Q8_0 -c 32 --chunks 2", 0),
        ("pull -m owner/name", 0),
        ("models", 0),
    ] {
        facts.add_shape(line, &folder.json(line, status));
    }
    facts.assert_cover("json.txt");
}

#[test]
fn every_command_keeps_its_files() {
    let (folder, mut facts) = (Folder::new(), Facts::default());
    for line in [
        "diff @released/trace.safetensors @released/trace.safetensors",
        "verify -m @llama-biased --reference @traces/llama-biased.safetensors",
        "report @released/sweep @results/llama-bench.json",
    ] {
        let output = line.split(' ').next().unwrap();
        folder.run(&format!("{line} -o {output}"), 0);
        for path in folder.path(output).read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap().to_owned();
            if name.ends_with(".json") {
                facts.add_field_names(&format!("{output} {name}"), &read_json(path));
            }
            facts.add(output, name);
        }
    }
    facts.assert_cover("files.txt");
}

/// Statuses 0 and 1 are in the other tests.
#[test]
fn a_job_that_cannot_be_done_is_status_2() {
    let folder = Folder::new();
    folder.write("file", "");
    for line in [
        "",
        "unknown",
        "demo -o file",
        "run -m missing.gguf -p a",
        "serve -m missing.gguf --port 0",
        "tokenize -f missing",
        "inspect -m file",
        "quantize -q Q9 -o out.gguf",
        "trace --tokens 99999 -o out",
        "diff missing missing",
        "verify --reference missing",
        "eval -f missing",
        "bench --plan missing.toml -o out",
        "report missing -o out",
        "gate --base missing --head missing",
        "pull -m owner/missing",
        "models --remove missing",
    ] {
        assert_eq!(folder.run(line, 2), "", "{line}");
    }
}
