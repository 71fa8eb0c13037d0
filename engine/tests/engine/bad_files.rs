use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tokscope_engine::{Kernels, Model};

use crate::{edit_json, engine, families, fixture, scratch_copy};

#[test]
fn settings_that_are_wrong_or_not_implemented_are_named() {
    for (key, value, expected) in [
        ("model_type", json!("bert"), "\"bert\""),
        ("hidden_act", json!("relu"), "`hidden_act`"),
        ("rope_scaling", json!({"type": "mrope", "factor": 2}), "\"mrope\""),
        ("rope_parameters", json!({"rope_type": "axial"}), "\"axial\""),
        ("rope_parameters", json!({"rope_type": "ntk"}), "types that run are default, linear"),
        ("quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("hidden_size", json!("96"), "expected a whole number"),
        ("num_key_value_heads", json!(4), "multiple of the 4"),
        ("num_attention_heads", json!(0), "head count is 0"),
        ("intermediate_size", json!(161), "[161, 96]"),
        ("num_hidden_layers", json!(3), "model.layers.2.input_layernorm.weight\" is missing"),
        ("num_hidden_layers", json!(1), "has no place"),
        ("attention_bias", json!(false), "has no place"),
    ] {
        let folder = scratch_copy("llama-biased");
        edit_json(&folder.path().join("config.json"), |config| config[key] = value);
        let message = Model::open(folder.path()).unwrap_err().to_string();
        assert!(
            message.contains(expected) && message.contains(folder.path().to_str().unwrap()),
            "{message}"
        );
    }
}

#[test]
fn failed_downloads_are_recognised() {
    for (name, source) in [
        ("model.gguf", "llama-mixed.gguf"),
        ("model.safetensors", "llama-biased/model.safetensors"),
    ] {
        let whole = fs::read(fixture(source)).unwrap();
        for (contents, expected) in [
            (&b""[..], "empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
            (b"\n<!DOCTYPE html><html>", "web page"),
            (&whole[..100], "cut short"),
            (&whole[..whole.len() - 100], "cut short"),
        ] {
            let folder = scratch_copy("llama-biased");
            fs::write(folder.path().join(name), contents).unwrap();
            let message = Model::open(folder.path().join(name)).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains(name), "{message}");
        }
    }
}

#[test]
fn a_missing_shard_is_named() {
    let (folder, shard) = (scratch_copy("llama-odd"), "model-00002-of-00002.safetensors");
    fs::remove_file(folder.path().join(shard)).unwrap();
    assert!(Model::open(folder.path()).unwrap_err().to_string().contains(shard));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_cut_gguf_file_is_refused(len in prop_oneof![0..3000usize, 0..222_000usize]) {
        let bytes = fs::read(fixture("llama-mixed.gguf")).unwrap();
        let error = Model::from_gguf_bytes("cut.gguf", bytes[..len].to_vec()).unwrap_err();
        prop_assert!(error.to_string().contains("cut.gguf"));
    }

    #[test]
    fn a_damaged_configuration_is_refused_or_still_runs(
        name in prop::sample::select(families()),
        line in any::<prop::sample::Index>(),
        value in prop::sample::select(&["0", "1", "3", "-1", "0.5", "1e300", "4294967297", "null", "true", "[]", "{}", "\"x\"", ""][..]),
    ) {
        let folder = scratch_copy(&name);
        let path = folder.path().join("config.json");
        let text = fs::read_to_string(&path).unwrap();
        let line = *line.get(&text.lines().collect::<Vec<_>>());
        let (key, comma) = (line.split_inclusive(':').next().unwrap(), if line.ends_with(',') { "," } else { "" });
        let cut = &text[..text.find(line).unwrap()];
        fs::write(&path, if value.is_empty() { cut.into() } else { text.replace(line, &format!("{key}{value}{comma}")) }).unwrap();
        match Model::open(folder.path()) {
            Err(error) => prop_assert!(error.to_string().contains(folder.path().to_str().unwrap())),
            Ok(model) => {
                let mut engine = engine(&model, Kernels::default(), 1, false);
                let logits = engine.forward(&mut engine.new_cache().with_limit(2), &[0, 1]).unwrap();
                prop_assert_eq!(logits.len(), model.config().vocab_size);
            }
        }
    }

    #[test]
    fn a_damaged_gguf_header_is_refused_or_still_runs(changes in prop::collection::vec((0..2600usize, any::<u8>()), 1..4)) {
        let mut bytes = fs::read(fixture("llama-mixed.gguf")).unwrap();
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        match Model::from_gguf_bytes("damaged.gguf", bytes) {
            Err(error) => prop_assert!(error.to_string().contains("damaged.gguf")),
            Ok(model) => {
                let mut engine = engine(&model, Kernels::default(), 1, false);
                let logits = engine.forward(&mut engine.new_cache().with_limit(2), &[0, 1]).unwrap();
                prop_assert_eq!(logits.len(), 131);
            }
        }
    }
}
