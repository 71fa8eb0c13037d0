//! The engine through its public API. Expected values come from PyTorch, by way of `fixtures/`.

mod bad_files;
mod chat;
mod constraints;
mod determinism;
mod families;
mod files;
mod gguf_forms;
mod hooks;
mod kv_types;
mod long_texts;
mod packed;
mod panicking_hooks;
mod published_tokenizers;
mod saved_forms;
mod scaled;
mod scoring;
mod sessions;
mod speculation;
mod taps;
mod template_limits;
mod text;
mod tokenizers;
mod tools;
mod windows;

use std::path::{Path, PathBuf};

use tokscope_engine::{
    Engine, EngineOptions, Feed, Kernels, Logits, Model, Quant, Session, SessionOptions, Tokenizer,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

/// The checkpoints in one file that have a trace from PyTorch.
fn families() -> Vec<String> {
    let names =
        fixture("").read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names
        .filter(|name| fixture(name).join("model.safetensors").exists())
        .filter(|name| fixture(&format!("traces/{name}.safetensors")).exists())
        .collect();
    names.sort();
    assert!(names.len() >= 22, "{names:?}");
    names
}

fn json_fixture(name: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

fn converted(model: &Model, quant: Quant) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    model.write_gguf(quant, &path, |_, _| {}).unwrap();
    Model::from_gguf_bytes("converted", std::fs::read(path).unwrap()).unwrap()
}

/// Replaces the first `old` by as many other bytes.
fn patched(mut bytes: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..][..old.len()].copy_from_slice(new);
    bytes
}

fn open(name: &str) -> Model {
    Model::open(fixture(name)).unwrap()
}

fn engine(model: &Model, kernels: Kernels, threads: usize, exact: bool) -> Engine {
    let mut options = EngineOptions::default();
    (options.kernels, options.threads, options.exact) = (kernels, threads, exact);
    Engine::new(model, &options).unwrap()
}

/// Any model gets the built-in one's tokenizer.
fn session(model: &Model, exact: bool, change: impl FnOnce(&mut SessionOptions)) -> Session {
    let mut options = SessionOptions::default();
    change(&mut options);
    let tokenizer = Tokenizer::open(fixture("builtin")).unwrap();
    Session::new(engine(model, Kernels::default(), 2, exact), tokenizer, &options).unwrap()
}

fn all_logits(engine: &mut Engine, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let mut cache = engine.new_cache();
    let step = |tokens| {
        engine.step(&mut [Feed::new(&mut cache, tokens).logits(Logits::All)]).unwrap().to_vec()
    };
    tokens.chunks(chunk).flat_map(step).collect()
}

fn exact_logits(model: &Model) -> Vec<f32> {
    all_logits(&mut engine(model, Kernels::default(), 1, true), &[3, 1, 4, 1, 5], 5)
}

/// As a share of the length of `expected`.
fn distance(expected: &[f32], found: &[f32]) -> f32 {
    let misses: f32 = expected.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
    (misses / expected.iter().map(|it| it * it).sum::<f32>()).sqrt()
}

/// A copy of a fixture folder that a test may change.
fn scratch_copy(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(copy.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap())
            .unwrap();
    }
    copy
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

/// A copy of a fixture folder with some settings added or replaced.
fn with_settings(name: &str, settings: serde_json::Value) -> tempfile::TempDir {
    let folder = scratch_copy(name);
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone())
    });
    folder
}
