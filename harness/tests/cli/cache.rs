//! What is damaged in the cache folder is made again, and what is the user's stays.

use std::fs;
use std::path::PathBuf;

use crate::support::{Sandbox, finish, fixture};

fn only_file(sandbox: &Sandbox, folder: &str, ending: &str) -> PathBuf {
    let paths = sandbox.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let found: Vec<_> = paths.filter(|path| path.extension().unwrap() == ending).collect();
    assert_eq!(found.len(), 1);
    found[0].clone()
}

/// `run` makes the file if it has to, and says whether it did.
fn is_made_once_and_after_damage(run: impl Fn() -> bool, find: impl Fn() -> PathBuf) {
    assert_eq!([run(), run()], [true, false]);
    let whole = fs::read(find()).unwrap();
    let mut damaged = whole.clone();
    damaged[whole.len() - 3] ^= 1;
    fs::write(find(), damaged).unwrap();
    assert_eq!([run(), run()], [true, false]);
    assert!(fs::read(find()).unwrap() == whole);
}

#[test]
fn a_damaged_quantized_copy_is_made_again() {
    let sandbox = Sandbox::new();
    is_made_once_and_after_damage(
        || sandbox.run_line("inspect -m :Q4_0").with_status(0).errors.contains("quantizing"),
        || only_file(&sandbox, "cache/models", "gguf"),
    );
}

#[test]
fn a_damaged_reference_is_made_again() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "m");
    sandbox.write("trace", fs::read(fixture("traces/llama-biased.safetensors")).unwrap());
    sandbox.write_script("no-python", r#"cp trace "$3""#);
    is_made_once_and_after_damage(
        || sandbox.run_line("verify -m m").with_status(0).errors.contains("in PyTorch"),
        || only_file(&sandbox, "cache/references", "safetensors"),
    );
}

#[test]
fn a_damaged_divergence_is_measured_again() {
    let sandbox = Sandbox::new();
    let bench = ["bench", "-q", "Q8_0", "-p", "2", "-n", "0", "-r", "1", "-t", "1", "-o", "out"];
    is_made_once_and_after_damage(
        || finish(&mut sandbox.command(&bench)).with_status(0).errors.contains("measuring the KL"),
        || only_file(&sandbox, "cache/divergences", "bin"),
    );
}

#[test]
fn removing_everything_spares_the_users_files() {
    let (sandbox, id) = (Sandbox::new(), "0123456789abcdef0123456789abcdef");
    sandbox.run_line("inspect -m :Q4_0").with_status(0);
    let mine = [
        format!("cache/models/{id}-mine.gguf"),
        format!("cache/references/{id}.pdf"),
        "cache/models/0123456789abcdef.bin".into(),
        "cache/models/.partial-notes".into(),
        "cache/gate/index.html".into(),
        "cache/gate/target/notes".into(),
    ];
    mine.iter().for_each(|name| sandbox.write(name, "the user's"));
    sandbox.run_line("models --remove all").with_status(0);
    assert!(mine.iter().all(|name| sandbox.read(name) == "the user's"));
    let count = |folder| sandbox.path(folder).read_dir().unwrap().count();
    assert_eq!([count("cache/models"), count("cache/checksums")], [3, 0]);
}

#[test]
fn a_huge_template_is_refused_without_being_hashed() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("llama-biased", "m");
    // It is sparse, and reading it would take a minute.
    fs::File::create(sandbox.path("m/chat_template.jinja")).unwrap().set_len(1 << 36).unwrap();
    sandbox.write(
        "m/tokenizer.json",
        r#"{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}"#,
    );
    sandbox.run_line("inspect -m m:Q8_0").refused_for("chat_template.jinja");
}
