//! Packed models: GGUF files with their matrices in the kernels' layout.

use std::path::{Path, PathBuf};

use tokscope_engine::{DType, Engine, EngineOptions, Kernels, Model, Quant, Tokenizer};

use crate::saved_forms::with_tensors;
use crate::{all_logits, edit_json, engine, fixture, open};

const SAMPLE: &str = "packed/v1.tokscope";

fn pack(model: &Model, folder: &Path) -> PathBuf {
    let path = folder.join("model.tokscope");
    model.pack(&path, |_, _| {}).unwrap();
    path
}

fn unpack(packed: &Path, folder: &Path) -> tokscope_engine::Result<Vec<u8>> {
    let path = folder.join("unpacked.gguf");
    Model::unpack(packed, &path, |_, _| {}).map(|()| std::fs::read(path).unwrap())
}

fn assert_same(packed: &Model, plain: &Model) {
    assert!(packed.is_packed() && !plain.is_packed());
    for (ours, theirs) in packed.tensors().zip(plain.tensors()) {
        assert_eq!((ours.name(), ours.size_bytes()), (theirs.name(), theirs.size_bytes()));
        assert!((0..ours.rows()).all(|row| ours.row(row) == theirs.row(row)), "{}", ours.name());
    }
    for exact in [false, true] {
        let [ours, theirs] = [packed, plain].map(|model| {
            all_logits(&mut engine(model, Kernels::default(), 2, exact), &[3, 1, 4, 1, 5], 4)
        });
        assert!(ours == theirs, "{plain:?} {exact}");
    }
}

/// The fixture's rows are too short to be quantized.
fn wide_mixtral() -> Model {
    let folder = with_tensors("mixtral", |tensors| {
        for (_, _, shape, data) in tensors {
            shape.iter_mut().filter(|size| **size == 48).for_each(|size| *size = 64);
            let len = 2 * shape.iter().product::<usize>();
            *data = data.iter().copied().cycle().take(len).collect();
        }
    });
    edit_json(&folder.path().join("config.json"), |it| it["hidden_size"] = 64.into());
    Model::open(folder.path()).unwrap()
}

#[test]
fn fused_interleaved_tied_and_stacked_matrices_run_the_same_and_unpack_to_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let gguf = folder.path().join("model.gguf");
    for model in [open("gpt-neox"), open("llama-biased"), open("smollm3"), wide_mixtral()] {
        model.write_gguf(Quant::Q4_0, &gguf, |_, _| {}).unwrap();
        let plain = Model::open(&gguf).unwrap();
        let path = pack(&plain, folder.path());
        assert_same(&Model::open(&path).unwrap(), &plain);
        assert!(unpack(&path, folder.path()).unwrap() == std::fs::read(&gguf).unwrap());
    }
}

/// If this fails, files that users have no longer open. Never write the sample again.
#[test]
fn the_sample_of_version_1_opens_and_unpacks() {
    let folder = tempfile::tempdir().unwrap();
    let gguf = unpack(&fixture(SAMPLE), folder.path()).unwrap();
    assert_eq!(crc32fast::hash(&gguf), 0x6ccdfe97);
    let plain = Model::from_gguf_bytes("unpacked", gguf).unwrap();
    let types: std::collections::BTreeSet<DType> = plain.tensors().map(|it| it.dtype()).collect();
    assert_eq!(types.iter().filter(|it| it.block_len() > 1).count(), 12);
    assert_same(&open(SAMPLE), &plain);
    let in_memory = Model::from_gguf_bytes("packed", std::fs::read(fixture(SAMPLE)).unwrap());
    assert_same(&in_memory.unwrap(), &plain);
}

#[test]
fn a_packed_model_has_its_tokenizer_and_can_be_quantized_again() {
    let folder = tempfile::tempdir().unwrap();
    let [gguf, again] = ["model.gguf", "again.gguf"].map(|name| folder.path().join(name));
    open("builtin/model.gguf").write_gguf(Quant::Q4_K_M, &gguf, |_, _| {}).unwrap();
    let plain = Model::open(&gguf).unwrap();
    let path = pack(&plain, folder.path());
    let packed = Model::open(&path).unwrap();
    let expected = plain.tokenizer().unwrap().encode("Once upon").unwrap();
    for tokenizer in [packed.tokenizer(), Tokenizer::open(&path)] {
        assert_eq!(tokenizer.unwrap().encode("Once upon").unwrap(), expected);
    }
    packed.write_gguf(Quant::Q4_K_M, &again, |_, _| {}).unwrap();
    assert!(std::fs::read(again).unwrap() == std::fs::read(gguf).unwrap());
}

#[test]
fn what_cannot_be_packed_is_refused_with_the_fix() {
    let folder = tempfile::tempdir().unwrap();
    let mut parts = fixture("split").read_dir().unwrap().map(|it| it.unwrap().path());
    let split = parts.find(|path| path.to_string_lossy().contains("-00001-of-")).unwrap();
    for (model, expected) in [
        (open("llama3"), ":Q4_K_M"),
        (open("builtin/model.gguf"), ":Q4_K_M"),
        (open(SAMPLE), "packed already"),
        (Model::open(split).unwrap(), "2 parts; write it as one"),
    ] {
        let error = model.pack(&folder.path().join("out"), |_, _| {}).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let error = unpack(&fixture("llama-mixed.gguf"), folder.path()).unwrap_err();
    assert!(error.to_string().contains("not packed"), "{error}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_damaged_or_newer_file_is_an_error_and_never_a_panic() {
    let folder = tempfile::tempdir().unwrap();
    let sound = std::fs::read(fixture(SAMPLE)).unwrap();
    let with = |at: usize, word: u64| {
        let mut bytes = sound.clone();
        bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
        bytes
    };
    let error = |bytes: Vec<u8>| Model::from_gguf_bytes("m", bytes).unwrap_err().to_string();
    assert!(error(with(8, 2)).contains("version 2, expected 1; update"));
    for len in [8, 39, 100, sound.len() - 1] {
        assert!(error(sound[..len].into()).contains("copy or pack it again"), "{len}");
    }

    let mut options = EngineOptions::default();
    options.threads = 1;
    // The count of pieces, and every word of the first six.
    for at in (16..40 + 6 * 48).step_by(8) {
        for word in [0, 1, 2, 32, 1 << 40, u64::MAX] {
            if let Ok(model) = Model::from_gguf_bytes("m", with(at, word)) {
                let mut engine = Engine::new(&model, &options).unwrap();
                engine.forward(&mut engine.new_cache(), &[1]).unwrap();
            }
        }
    }

    let path = folder.path().join("damaged.tokscope");
    std::fs::write(&path, with(sound.len() / 2, 0)).unwrap();
    let error = unpack(&path, folder.path()).unwrap_err();
    assert!(error.to_string().contains("recorded hash"), "{error}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
