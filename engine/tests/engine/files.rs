use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use serde_json::json;
use tokscope_engine::internal::Mapping;
use tokscope_engine::{DType, Engine, EngineOptions, Hook, Model, Point, Quant};

use crate::{all_logits, converted, edit_json, exact_logits, fixture, open, scratch_copy};

#[test]
fn lossless_conversion_keeps_every_bit_of_the_logits() {
    for (name, quant) in
        [("llama-biased", Quant::BF16), ("llama-odd", Quant::F32), ("llama-mixed.gguf", Quant::F32)]
    {
        let (original, copy) = (open(name), converted(&open(name), quant));
        assert_eq!(copy.config(), original.config());
        assert_eq!(copy.stop_tokens(), original.stop_tokens());
        assert_eq!(copy.quant_label(), quant.to_string());
        assert_eq!(exact_logits(&copy), exact_logits(&original), "{name}");
    }
}

#[test]
fn quantized_rows_equal_those_that_the_gguf_package_wrote() {
    let theirs = open("llama-mixed.gguf");
    for (quant, point) in
        [(Quant::Q5_0, Point::Q), (Quant::Q4_0, Point::FfnUp), (Quant::Q8_0, Point::V)]
    {
        let ours = converted(&open("llama-biased"), quant);
        assert!(
            ours.weight(point.at(1)).unwrap().to_vec()
                == theirs.weight(point.at(1)).unwrap().to_vec()
        );
    }
}

/// The types are those that llama-quantize gives these two models.
#[test]
fn recipes_mix_types_and_fall_back_as_llama_cpp_does() {
    use DType::*;
    let hooks = [
        Hook::EMBED,
        Point::V.at(0),
        Point::V.at(1),
        Point::AttnOut.at(0),
        Hook::LOGITS,
        Hook::FINAL_NORM,
    ];
    for (name, quant, expected) in [
        ("builtin/model.gguf", Quant::Q4_K_M, [Q6_K, Q4_K, Q6_K, Q4_K, Q6_K, F32]),
        ("builtin/model.gguf", Quant::Q4_0, [Q6_K, Q4_0, Q4_0, Q4_0, Q6_K, F32]),
        ("builtin/model.gguf", Quant::Q8_0, [Q8_0, Q8_0, Q8_0, Q8_0, Q8_0, F32]),
        ("llama-biased", Quant::Q4_K_M, [Q5_0, Q5_0, Q8_0, F16, Q8_0, F32]),
        ("builtin/model.gguf", Quant::Q3_K_L, [Q6_K, Q5_K, Q5_K, Q5_K, Q6_K, F32]),
        ("llama-biased", Quant::Q5_K_M, [Q5_1, Q5_1, Q8_0, F16, Q8_0, F32]),
        ("llama-biased", Quant::IQ4_XS, [IQ4_NL, IQ4_NL, IQ4_NL, F16, Q8_0, F32]),
        ("llama-biased", Quant::Q6_K, [Q8_0, Q8_0, Q8_0, F16, Q8_0, F32]),
    ] {
        let model = converted(&open(name), quant);
        assert_eq!(
            hooks.map(|hook| model.weight(hook).unwrap().dtype()),
            expected,
            "{name} {quant}"
        );
    }
}

#[test]
fn a_label_says_nothing_about_a_tensors_type() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    for quant in [Quant::Q4_1, Quant::IQ4_NL] {
        open("llama-biased").write_gguf(quant, &path, |_, _| {}).unwrap();
        let (key, mut bytes) = (b"general.file_type", fs::read(&path).unwrap());
        let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
        bytes[at + key.len() + 4] = 2;
        let relabelled = Model::from_gguf_bytes("relabelled", bytes).unwrap();
        assert_eq!(relabelled.quant_label(), "Q4_0");
        assert_eq!(exact_logits(&relabelled), exact_logits(&Model::open(&path).unwrap()));
    }
}

#[test]
fn a_split_file_reads_like_the_whole() {
    let parts = ["split/llama-mixed-00001-of-00002.gguf", "split/llama-mixed-00002-of-00002.gguf"];
    assert_eq!(exact_logits(&open(parts[0])), exact_logits(&open("llama-mixed.gguf")));
    assert!(Model::open(fixture(parts[1])).unwrap_err().to_string().contains("name the first"));
    let folder = scratch_copy("split");
    let [first, second] = parts.map(|part| folder.path().join(&part["split/".len()..]));
    fs::remove_file(second).unwrap();
    assert!(Model::open(first).unwrap_err().to_string().contains("part 2 of 2 is missing"));
}

#[test]
fn gguf_version_2_reads_like_version_3() {
    let mut bytes = fs::read(fixture("llama-mixed.gguf")).unwrap();
    bytes[4] = 2;
    assert_eq!(
        exact_logits(&Model::from_gguf_bytes("v2", bytes).unwrap()),
        exact_logits(&open("llama-mixed.gguf"))
    );
}

#[test]
fn any_shard_names_the_whole_checkpoint_and_strays_are_ignored() {
    let folder = scratch_copy("llama-odd");
    fs::write(folder.path().join("consolidated.safetensors"), "stray").unwrap();
    for path in [folder.path().to_owned(), folder.path().join("model-00002-of-00002.safetensors")] {
        assert_eq!(exact_logits(&Model::open(path).unwrap()), exact_logits(&open("llama-odd")));
    }
}

#[test]
fn a_tied_checkpoint_may_store_only_its_output_matrix() {
    let folder = scratch_copy("qwen2");
    let path = folder.path().join("model.safetensors");
    let (old, new) = (br#""model.embed_tokens.weight""#, br#""lm_head.weight"           "#);
    fs::write(&path, crate::patched(fs::read(&path).unwrap(), old, new)).unwrap();
    assert_eq!(exact_logits(&Model::open(path).unwrap()), exact_logits(&open("qwen2")));
}

#[test]
fn the_inverse_yarn_amplitude_of_deepseeks_files_is_not_applied() {
    let (model, folder) = (open("qwen2"), tempfile::tempdir().unwrap());
    let (path, usual) = (folder.path().join("model.gguf"), model.config().rope.amplitude);
    model.write_gguf(Quant::F32, &path, |_, _| {}).unwrap();
    for (stated, expected) in [(0.878_248_9, usual), (1.25, 1.25)] {
        let [old, new] = [usual, stated].map(f32::to_le_bytes);
        let bytes = crate::patched(fs::read(&path).unwrap(), &old, &new);
        assert_eq!(Model::from_gguf_bytes("m", bytes).unwrap().config().rope.amplitude, expected);
    }
}

#[test]
fn unaligned_safetensors_data_is_read() {
    let folder = scratch_copy("llama-biased");
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes.insert(8 + header as usize, b' ');
    bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
    fs::write(&path, bytes).unwrap();
    assert_eq!(exact_logits(&Model::open(path).unwrap()), exact_logits(&open("llama-biased")));
}

#[test]
fn older_and_windows_spellings_of_the_configuration_are_read() {
    let folder = scratch_copy("llama-biased");
    let path = folder.path().join("config.json");
    edit_json(&path, |config| {
        (config["rope_parameters"], config["rope_scaling"], config["rope_theta"]) =
            (json!(null), json!(null), json!(500));
        config["eos_token_id"] = json!([7, 2]);
    });
    edit_json(&folder.path().join("generation_config.json"), |config| {
        config["eos_token_id"] = json!(9)
    });
    fs::write(
        &path,
        format!("\u{feff}{}\r\n", fs::read_to_string(&path).unwrap().replace(',', ",\r\n")),
    )
    .unwrap();
    let model = Model::open(folder.path()).unwrap();
    assert_eq!(model.config(), open("llama-biased").config());
    assert_eq!(model.stop_tokens(), [7, 2, 9]);
}

/// A model too large for its panels to stay on the heap: a fixture with a wide vocabulary.
fn large_model(folder: &Path) -> PathBuf {
    use safetensors::tensor::{Dtype, SafeTensors, TensorView};
    const VOCAB: usize = 48_000;
    let source = scratch_copy("llama-biased");
    let bytes = fs::read(source.path().join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let head = tensors.iter().find(|(name, _)| name == "lm_head.weight").unwrap().1.data();
    let wide: Vec<u8> = head.iter().copied().cycle().take(VOCAB * 96 * 2).collect();
    for (_, view) in tensors.iter_mut().filter(|(_, view)| view.shape()[0] == 131) {
        *view = TensorView::new(Dtype::BF16, vec![VOCAB, 96], &wide).unwrap();
    }
    fs::write(
        source.path().join("model.safetensors"),
        safetensors::serialize(tensors, None).unwrap(),
    )
    .unwrap();
    edit_json(&source.path().join("config.json"), |config| config["vocab_size"] = json!(VOCAB));
    let path = folder.join("large.gguf");
    Model::open(source.path()).unwrap().write_gguf(Quant::Q8_0, &path, |_, _| {}).unwrap();
    path
}

#[test]
fn results_are_the_same_with_a_good_damaged_unwritable_or_absent_cache() {
    let folder = tempfile::tempdir().unwrap();
    let (path, cache) = (large_model(folder.path()), folder.path().join("cache"));
    let run = |cache_dir| {
        let mut options = EngineOptions::default();
        options.cache_dir = cache_dir;
        let mut engine = Engine::new(&Model::open(&path).unwrap(), &options).unwrap();
        (all_logits(&mut engine, &[1, 2], 1), engine.warnings().len())
    };
    let expected = run(None);
    assert!(!cache.exists());
    assert!(run(Some(cache.clone())) == expected);

    let stored = cache.join("panels").read_dir().unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&stored).unwrap();
    let (mut flipped, mut reordered) = (whole.clone(), whole.clone());
    flipped[whole.len() / 2] ^= 0x40;
    reordered.rotate_left(4096);
    for damaged in [&whole[..1000], &flipped, &reordered] {
        fs::write(&stored, damaged).unwrap();
        assert!(run(Some(cache.clone())) == expected);
        assert!(fs::read(&stored).unwrap() == whole);
    }

    assert!(run(Some(path.join("not-a-folder"))) == (expected.0, 1));
}

/// The command warns when a file that it has mapped gets another time.
#[test]
fn new_panels_keep_the_time_that_they_were_mapped_with() {
    static MAPPED: Mutex<Vec<(PathBuf, SystemTime)>> = Mutex::new(Vec::new());
    Mapping::observe(|path, file, _| {
        MAPPED.lock().unwrap().push((path.into(), file.metadata().unwrap().modified().unwrap()));
    });
    let folder = tempfile::tempdir().unwrap();
    let (path, cache) = (large_model(folder.path()), folder.path().join("cache"));
    let mut options = EngineOptions::default();
    options.cache_dir = Some(cache.clone());
    Engine::new(&Model::open(&path).unwrap(), &options).unwrap();

    let stored = cache.join("panels").read_dir().unwrap().next().unwrap().unwrap();
    let now = (stored.path(), stored.metadata().unwrap().modified().unwrap());
    assert!(MAPPED.lock().unwrap().contains(&now));
}
