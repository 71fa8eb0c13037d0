//! The library as a program uses it, on the fixtures and with no network.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use tokscope_engine::{Engine, EngineOptions};
use tokscope_hub::{Event, Hub, HubOptions, ModelSpec};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

fn copy_fixture(name: &str, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

struct Sandbox {
    folder: TempDir,
    events: Arc<Mutex<Vec<String>>>,
}

impl Sandbox {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), events: Arc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn hub(&self) -> Hub {
        let events = self.events.clone();
        let mut options = HubOptions::default();
        options.cache_dir = self.path("cache");
        options.download_dir = Some(self.path("downloads"));
        options.offline = true;
        options.on_event = Some(Arc::new(move |event| {
            events.lock().unwrap().push(match event {
                Event::Progress { done, total } if done == total => "complete".into(),
                Event::Progress { .. } => return,
                other => format!("{other:?}"),
            });
        }));
        Hub::new(options)
    }

    fn take_events(&self) -> Vec<String> {
        std::mem::take(&mut self.events.lock().unwrap())
    }
}

#[test]
fn a_folder_is_quantized_once_and_continues_a_prompt_as_pytorch_does() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("fables")).unwrap();
    std::fs::copy(fixture("builtin/model.gguf"), sandbox.path("fables/model.gguf")).unwrap();
    let name = format!("{}:q8_0", sandbox.path("fables").display());

    let located = sandbox.hub().open(&name).unwrap();
    assert_eq!(located.model.quant_label(), "Q8_0");
    assert_eq!(located.base.as_ref().unwrap().model.quant_label(), "F16");
    assert!(located.path().unwrap().starts_with(sandbox.path("cache")));
    let events = sandbox.take_events();
    assert!(events[0].contains("to Q8_0, once"), "{events:?}");
    assert_eq!(events[1..], ["Quantizing(Q8_0)", "complete", "Finished"]);

    let expected = std::fs::read(fixture("builtin/expected.json")).unwrap();
    let expected = &serde_json::from_slice::<serde_json::Value>(&expected).unwrap()["greedy"];
    let prompt = located.tokenizer().unwrap().encode(expected["prompt"].as_str().unwrap()).unwrap();
    let mut options = EngineOptions::default();
    options.cache_dir = None;
    let mut engine = Engine::new(&located.model, &options).unwrap();
    let mut cache = engine.new_cache();
    let logits = engine.forward(&mut cache, &prompt).unwrap();
    let next = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
    assert_eq!(next, expected["tokens"][0]);

    assert_eq!(sandbox.hub().open(&name).unwrap().path(), located.path());
    assert_eq!(sandbox.take_events(), [""; 0]);
}

#[test]
fn a_hub_id_is_found_at_its_revision_among_the_downloads() {
    let sandbox = Sandbox::new();
    let repository = sandbox.path("downloads/models--owner--tiny");
    copy_fixture("llama-odd", &repository.join("snapshots/abc"));
    std::fs::create_dir(repository.join("refs")).unwrap();
    std::fs::write(repository.join("refs/v1"), "abc").unwrap();

    let spec = "owner/tiny:F16".parse::<ModelSpec>().unwrap().at_revision("v1").unwrap();
    let located = sandbox.hub().locate(&spec).unwrap();
    assert_eq!(located.title(), "owner/tiny@v1 (F16)");
    assert_eq!(located.base.unwrap().path(), Some(&*repository.join("snapshots/abc")));

    let error = format!("{:#}", sandbox.hub().open("owner/tiny").unwrap_err());
    assert!(error.contains("not in the cache") && !error.contains("--"), "{error}");
    let error = format!("{:#}", spec.at_revision("v2").unwrap_err());
    assert!(error.contains("revision of its own") && !error.contains("--"), "{error}");
}

#[test]
fn without_a_writable_cache_the_file_lasts_as_long_as_the_model() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("cache"), "a file is in the way").unwrap();
    let name = format!("{}:Q8_0", fixture("builtin/model.gguf").display());
    let located = sandbox.hub().open(&name).unwrap();
    assert!(sandbox.take_events()[0].starts_with("Warning(\"cannot write to"));
    let path = located.path().unwrap().to_owned();
    assert!(path.exists());
    drop(located);
    assert!(!path.exists());
}

#[test]
fn what_only_the_command_can_open_is_refused_with_the_fix() {
    let sandbox = Sandbox::new();
    let error = sandbox.hub().open("built-in").unwrap_err().to_string();
    assert!(error.contains("name a file"), "{error}");

    std::fs::create_dir(sandbox.path("old")).unwrap();
    std::fs::copy(fixture("llama-odd/config.json"), sandbox.path("old/config.json")).unwrap();
    // An empty zip archive, which is as far as the file is read without PyTorch.
    std::fs::write(sandbox.path("old/pytorch_model.bin"), b"PK\x05\x06").unwrap();
    let error = sandbox.hub().open(&sandbox.path("old").to_string_lossy()).unwrap_err().to_string();
    assert!(error.contains("use a safetensors copy"), "{error}");
}
