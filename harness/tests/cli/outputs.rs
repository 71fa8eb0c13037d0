//! No command replaces an input, or a file that it did not write.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::support::{Sandbox, fixture};

const BENCH: &str = "bench -p 8 -n 0 -r 1 -t 1 -o out";
const LIST: &str = "out/tokscope-files.txt";

/// Every file below `folder`, with its contents or its link's target.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files_at = |path: PathBuf| match path.read_link() {
        Ok(target) => [(path, target.into_os_string().into_encoded_bytes())].into(),
        Err(_) if path.is_dir() => snapshot(&path),
        Err(_) => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    folder.read_dir().unwrap().flat_map(|entry| files_at(entry.unwrap().path())).collect()
}

/// Nothing has changed afterwards, not even in the cache, so no work was done.
#[track_caller]
fn is_refused(sandbox: &Sandbox, line: &str, reason: &str) {
    let before = snapshot(&sandbox.path(""));
    sandbox.run_line(line).refused_for(reason);
    assert!(snapshot(&sandbox.path("")) == before, "{line}");
}

fn with_inputs() -> Sandbox {
    let sandbox = Sandbox::new();
    for (from, to) in [
        ("llama-mixed.gguf", "z.gguf"),
        ("traces/llama-mixed.safetensors", "trace"),
        ("builtin/tokenizer.json", "words.json"),
        ("results/llama-bench.csv", "theirs.csv"),
    ] {
        sandbox.write(to, fs::read(fixture(from)).unwrap());
    }
    sandbox
}

#[test]
fn an_input_is_refused_as_the_output_by_any_name() {
    let sandbox = with_inputs();
    symlink("z.gguf", sandbox.path("soft")).unwrap();
    symlink(".", sandbox.path("here")).unwrap();
    fs::hard_link(sandbox.path("z.gguf"), sandbox.path("hard")).unwrap();
    for name in ["z.gguf", "soft", "hard", "here/z.gguf", "absent/../z.gguf", "absent/../soft"] {
        is_refused(&sandbox, &format!("quantize -m z.gguf:Q8_0 -q Q4_0 -o {name}"), "is an input");
        is_refused(&sandbox, &format!("trace -m soft:F16 --tokens 1 -o {name}"), "is an input");
    }
    sandbox.copy_fixture("split", "s");
    for line in [
        "quantize -m s:Q8_0 -q F16 -o s/llama-mixed-00002-of-00002.gguf",
        "trace -p Hi --tokenizer words.json -o words.json",
        "trace --tokens 1 --tokenizer words.json -o words.json",
        "diff trace trace -o trace",
        "report theirs.csv -o theirs.csv",
    ] {
        is_refused(&sandbox, line, "is an input");
    }
}

#[test]
fn a_models_folder_takes_new_results_but_keeps_its_own_files() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "m");
    sandbox.write("m/tokenizer.model", "unread");
    sandbox.write("m/additional_chat_templates/tools.jinja", "unread");
    sandbox.write("elsewhere", "unread");
    symlink("../elsewhere", sandbox.path("m/merges.txt")).unwrap();
    for model in ["m", "m:Q8_0", "m/model.safetensors"] {
        for name in [
            "m/config.json",
            "m/model.safetensors",
            "m/tokenizer.model",
            "m/additional_chat_templates/tools.jinja",
            "m/chat_template.jinja",
            "m/adapter_config.json",
            "elsewhere",
        ] {
            is_refused(&sandbox, &format!("trace -m {model} --tokens 1 -o {name}"), "is an input");
        }
    }
    for _ in 0..2 {
        sandbox.run_line("trace -m m --tokens 1 -o m/trace.safetensors").with_status(0);
        sandbox.run_line("quantize -m m -q F16 -o m/m.gguf").with_status(0);
    }
}

#[test]
fn a_download_is_never_an_output() {
    let (sandbox, repository) = (Sandbox::new(), "hf/hub/models--owner--tiny");
    sandbox.write(&format!("{repository}/blobs/abc"), "shared");
    fs::create_dir_all(sandbox.path(&format!("{repository}/snapshots/1"))).unwrap();
    symlink("../../blobs/abc", sandbox.path(&format!("{repository}/snapshots/1/m.gguf"))).unwrap();
    for name in ["blobs/abc", "snapshots/1/m.gguf"] {
        is_refused(&sandbox, &format!("quantize -q F16 -o {repository}/{name}"), "from the hub");
    }
}

#[test]
fn a_folder_with_a_file_in_the_way_is_refused_before_the_work() {
    let verdict = ["report.json", "report.md", "junit.xml", "index.html"];
    let sweep = ["results.json", "results.csv", "devices.csv", "results.md", "index.html"];
    let gate = ["report.json", "report.md", "junit.xml", "bencher.json"];
    for (line, names) in [
        ("verify -o out", &verdict[..]),
        ("diff trace trace -o out", &verdict),
        (BENCH, &sweep),
        ("report theirs.csv -o out", &sweep),
        ("gate --base z.gguf --head z.gguf -o out", &gate),
        ("demo -o out", &["index.html", "verify/report.md", "planted-fault/junit.xml"]),
    ] {
        for name in names {
            let (sandbox, path) = (with_inputs(), format!("out/{name}"));
            let shown = name.rsplit('/').next().unwrap();
            sandbox.write(&path, r#"{"version": 1, "by": "the user"}"#);
            is_refused(&sandbox, line, &format!("would replace {shown}"));
            fs::remove_file(sandbox.path(&path)).unwrap();
            symlink("absent", sandbox.path(&path)).unwrap();
            is_refused(&sandbox, line, &format!("would replace {shown}"));
        }
    }
}

#[test]
fn a_file_of_ours_is_the_users_once_it_is_changed() {
    let sandbox = with_inputs();
    for _ in 0..2 {
        sandbox.run_line("diff trace trace -o out").with_status(0);
    }
    is_refused(&sandbox, BENCH, "would replace index.html");
    sandbox.write("out/report.md", sandbox.read("out/report.md").replace("PASS", "PASS, I think"));
    is_refused(&sandbox, "diff trace trace -o out", "would replace report.md");
}

#[test]
fn only_our_own_plots_are_replaced_or_removed() {
    let sandbox = Sandbox::new();
    let mine = ["out/load.png", "out/decode.svg", "out/notes.txt", "out/earlier-1.json"];
    mine.iter().for_each(|name| sandbox.write(name, "the user's"));
    symlink("../absent", sandbox.path("out/earlier-2.json")).unwrap();
    let errors = sandbox.run_line(&format!("{BENCH} -t 2")).with_status(0).errors;
    assert!(!errors.contains("load.png") && sandbox.path("out/prefill-by-threads.png").exists());

    sandbox.write("out/prefill-by-threads.svg", "the user's");
    sandbox.run_line(BENCH).with_status(0);
    assert!(!sandbox.path("out/prefill-by-threads.png").exists());
    let errors = sandbox.run_line(&format!("{BENCH} -t 2")).with_status(0).errors;
    assert!(errors.contains("prefill-by-threads.svg is not this command's to replace"), "{errors}");
    for name in mine.iter().chain(&["out/prefill-by-threads.svg"]) {
        assert_eq!(sandbox.read(name), "the user's");
    }
    assert!(sandbox.path("out/earlier-3.json").exists() && !sandbox.path("absent").exists());
}

#[test]
fn a_report_into_one_of_its_sweeps_keeps_that_sweeps_results() {
    let sandbox = with_inputs();
    let stored = fs::read_to_string(fixture("results/version-1.json")).unwrap();
    sandbox.write("out/results.json", &stored);
    sandbox.run_line("report out -o out").with_status(0);
    assert!(sandbox.read("out/results.json") == stored && sandbox.path("out/index.html").exists());
    sandbox.run_line("report out theirs.csv -o out").with_status(0);
    assert_eq!(sandbox.read("out/earlier-1.json"), stored);

    sandbox.write("peer/results.json", fs::read(fixture("results/llama-bench.json")).unwrap());
    is_refused(&sandbox, "report peer -o peer", "would replace results.json");
}

#[test]
fn folders_of_the_first_release_are_ours() {
    let sandbox = with_inputs();
    let catalogue =
        r#"{"protocol":1,"sets":["s"],"cases":[{"name":"a","threaded":false,"tolerance":1}]}"#;
    let answers = r#"case $ask in *times*) echo '{"nanoseconds":9000000,"position":0}';; *) echo '[1]';; esac"#;
    sandbox.write_script(
        "build",
        &format!("read -r setup; echo '{catalogue}'; while read -r ask; do {answers}; done"),
    );
    for (kind, line) in [
        ("sweep", BENCH),
        ("verdict", "diff trace trace -o out"),
        ("gate", "gate --base build --head build -o out"),
    ] {
        sandbox.copy_fixture(&format!("outputs/{kind}"), "out");
        let before = snapshot(&sandbox.path("out"));
        sandbox.run_line(line).with_status(0);
        let after = snapshot(&sandbox.path("out"));
        assert!(before.iter().all(|(path, bytes)| after.get(path) != Some(bytes)), "{kind}");
        assert!(sandbox.path(LIST).exists());
        fs::remove_dir_all(sandbox.path("out")).unwrap();
    }
    sandbox.copy_fixture("outputs/sweep", "out");
    sandbox.write("out/results.md", sandbox.read("out/results.md") + "My notes.\n");
    is_refused(&sandbox, BENCH, "would replace results.md");
}
