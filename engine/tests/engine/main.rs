//! The engine through its public API. Expected values come from PyTorch, by way of `fixtures/`.

mod bad_files;
mod determinism;
mod files;
mod hooks;
mod text;

use std::path::{Path, PathBuf};

use tokscope_engine::{Engine, EngineOptions, Feed, Kernels, Logits, Model};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn open(name: &str) -> Model {
    Model::open(fixture(name)).unwrap()
}

fn engine(model: &Model, kernels: Kernels, threads: usize, exact: bool) -> Engine {
    let mut options = EngineOptions::default();
    (options.kernels, options.threads, options.exact) = (kernels, threads, exact);
    Engine::new(model, &options).unwrap()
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
