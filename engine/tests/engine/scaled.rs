//! Weights in their published forms. `reference/scaled_fixtures.py` has the outside decoders' results.

use std::fs;
use std::path::Path;

use approx::assert_abs_diff_eq;
use safetensors::tensor::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokscope_engine::{DType, Engine, EngineOptions, Kernels, Model, Quant, Tensor};

use crate::saved_forms::with_tensors;
use crate::{
    all_logits, converted, distance, edit_json, engine, exact_logits, json_fixture, scratch_copy,
};

const UP: &str = "model.layers.0.mlp.up_proj";

fn open(form: &str) -> Model {
    crate::open(&format!("scaled/{form}"))
}

fn forms() -> serde_json::Map<String, Value> {
    let forms = json_fixture("scaled/expected.json").as_object().unwrap().clone();
    assert!(forms.len() >= 18);
    forms
}

fn quantized(model: &Model) -> impl Iterator<Item = &Tensor> {
    model.tensors().filter(|tensor| !tensor.dtype().is_float())
}

fn fast_logits(model: &Model, kernels: Kernels, chunk: usize) -> Vec<f32> {
    all_logits(&mut engine(model, kernels, 2, false), &[3, 1, 4, 1, 5], chunk)
}

fn with_settings(form: &str, settings: Value) -> TempDir {
    let folder = scratch_copy(&format!("scaled/{form}"));
    edit_json(&folder.path().join("config.json"), |config| {
        let own = config["quantization_config"].as_object_mut().unwrap();
        own.extend(settings.as_object().unwrap().clone());
    });
    folder
}

/// With the type, shape and bytes of one of the up projection's tensors changed.
fn with_part(
    form: &str,
    part: &str,
    change: impl FnOnce(&mut Dtype, &mut Vec<usize>, &mut Vec<u8>),
) -> TempDir {
    with_tensors(&format!("scaled/{form}"), |tensors| {
        let found = tensors.iter_mut().find(|it| it.0 == format!("{UP}.{part}"));
        let (_, dtype, shape, data) = found.unwrap();
        change(dtype, shape, data);
    })
}

#[track_caller]
fn assert_refused(folder: impl AsRef<Path>, expected: &str) {
    let message = Model::open(&folder).unwrap_err().to_string();
    let names_the_file = message.contains(folder.as_ref().to_str().unwrap());
    assert!(message.contains(expected) && names_the_file, "{message}");
}

#[test]
fn every_form_decodes_to_the_outside_decoders_bits() {
    for (form, expected) in forms() {
        let mut sum = 0;
        for matrix in quantized(&open(&form)) {
            for row in matrix.to_vec().chunks(matrix.columns()) {
                sum += u64::from(crc32fast::hash(bytemuck::cast_slice(row)));
            }
        }
        assert_eq!(expected["row_crcs"], sum, "{form}");
    }
}

#[test]
fn every_form_runs_like_transformers() {
    for (form, expected) in forms() {
        let expected: Vec<f32> = serde_json::from_value(expected["logits"].clone()).unwrap();
        let (model, last) = (open(&form), 4 * expected.len());
        let exact = exact_logits(&model);
        assert_abs_diff_eq!(exact[last..], expected[..], epsilon = 1e-4);
        for kernels in Kernels::available() {
            let fast = fast_logits(&model, kernels, 5);
            assert!(distance(&exact, &fast) < 0.05, "{form} {kernels:?}");
            assert!(fast == fast_logits(&model, kernels, 1), "{form} {kernels:?}");
        }
    }
}

#[test]
fn each_form_runs_as_the_smallest_type_that_holds_it() {
    for (form, dtype, is_exact) in [
        ("gptq-2", DType::Q4_0, true),
        ("gptq-3", DType::Q4_0, true),
        ("gptq-4", DType::Q4_0, true),
        ("packed-4", DType::Q4_0, true),
        ("gptq-4-v2", DType::Q5_0, true),
        ("awq", DType::Q5_0, true),
        ("packed-4-zeros", DType::Q5_0, true),
        ("compressed-int8", DType::Q8_0, true),
        ("gptq-4-act-order", DType::Q8_0, false),
        ("gptq-8", DType::Q8_0, false),
        ("fp8-blocks", DType::Q8_0, false),
    ] {
        let model = open(form);
        for matrix in quantized(&model) {
            let multiplied = matrix.as_multiplied();
            let distance = distance(&matrix.to_vec(), &multiplied.to_vec());
            assert_eq!((multiplied.dtype(), distance == 0.0), (dtype, is_exact), "{form}");
            assert!(distance < 0.01, "{form}");
        }
        let notes = engine(&model, Kernels::default(), 1, false).warnings().join("\n");
        assert!(notes.contains(&format!("MiB of {dtype}")), "{notes}");
        assert_eq!(notes.contains("keeps their codes"), is_exact, "{notes}");
    }
}

#[test]
fn gguf_types_lose_no_more_than_their_notes_say() {
    for matrix in quantized(&open("mixed.gguf")) {
        // An f16 scale may be subnormal, or too small altogether.
        let (share, floor) = match matrix.dtype() {
            DType::IQ3_S | DType::Q4_0 => (0.0, 0.0),
            DType::MXFP4 => (0.0, 1e-30),
            DType::IQ3_XXS => (0.0, 3e-5),
            _ => (0.013, 3e-5),
        };
        for (stored, multiplied) in matrix.to_vec().iter().zip(matrix.as_multiplied().to_vec()) {
            assert!((stored - multiplied).abs() <= share * stored.abs() + floor, "{matrix:?}");
        }
    }
}

#[test]
fn exact_mode_notes_only_that_activations_stay_as_they_are() {
    let notes = |form| engine(&open(form), Kernels::default(), 1, true).warnings().to_vec();
    assert!(matches!(&notes("fp8-static")[..], [note] if note.contains("activations")));
    assert!(notes("gptq-4").is_empty());
}

#[test]
fn panels_made_for_each_use_give_the_same_logits() {
    let mut options = EngineOptions::default();
    options.cache_dir = None;
    for form in ["awq", "mixed.gguf"] {
        let mut uncached = Engine::new(&open(form), &options).unwrap();
        let expected = fast_logits(&open(form), Kernels::default(), 5);
        assert!(all_logits(&mut uncached, &[3, 1, 4, 1, 5], 5) == expected, "{form}");
    }
}

#[test]
fn quantizing_to_the_type_that_a_form_runs_as_keeps_its_weights() {
    for (form, quant) in [("gptq-4", Quant::Q4_0), ("awq", Quant::Q5_0), ("gptq-3", Quant::F32)] {
        let model = open(form);
        let copy = converted(&model, quant);
        let pairs = model.tensors().zip(copy.tensors()).filter(|(it, _)| !it.dtype().is_float());
        assert!(pairs.map(|(a, b)| a.to_vec() == b.to_vec()).reduce(|a, b| a && b).unwrap());
    }
}

#[test]
fn a_mixed_file_is_packed_and_unpacked() {
    let folder = tempfile::tempdir().unwrap();
    let [packed, back] = ["m.tokscope", "m.gguf"].map(|name| folder.path().join(name));
    let model = open("mixed.gguf");
    model.pack(&packed, |_, _| {}).unwrap();
    let logits = |model: &Model| fast_logits(model, Kernels::default(), 5);
    assert!(logits(&Model::open(&packed).unwrap()) == logits(&model));
    Model::unpack(&packed, &back, |_, _| {}).unwrap();
    assert!(fs::read(back).unwrap() == fs::read(model.files().next().unwrap()).unwrap());
    let refusal = open("gptq-4").pack(&packed, |_, _| {}).unwrap_err().to_string();
    assert!(refusal.contains("append :Q4_0"), "{refusal}");
}

#[test]
fn early_checkpoints_have_their_settings_in_another_file() {
    for (form, file, settings) in [
        ("gptq-4", "quantize_config.json", json!({"bits": 4, "group_size": 64})),
        ("awq", "quant_config.json", json!({"w_bit": 4, "q_group_size": 32, "version": "GEMM"})),
    ] {
        let folder = scratch_copy(&format!("scaled/{form}"));
        edit_json(&folder.path().join("config.json"), |it| it["quantization_config"] = json!(null));
        assert_refused(&folder, "no settings say which");
        fs::write(folder.path().join(file), settings.to_string()).unwrap();
        assert!(exact_logits(&Model::open(&folder).unwrap()) == exact_logits(&open(form)));
    }
}

#[test]
fn a_bias_without_a_place_is_ignored_only_if_it_is_zero() {
    let with_bias = |byte| {
        let bias = (format!("{UP}.bias"), Dtype::F16, vec![96], vec![byte; 192]);
        with_tensors("scaled/gptq-4", |tensors| tensors.push(bias))
    };
    assert!(exact_logits(&Model::open(with_bias(0)).unwrap()) == exact_logits(&open("gptq-4")));
    assert_refused(with_bias(1), "has no place");
}

#[test]
fn a_setting_that_changes_the_weights_changes_the_id() {
    let other = Model::open(with_settings("gptq-4", json!({"checkpoint_format": "gptq_v2"})));
    assert_ne!(other.unwrap().content_id(None), open("gptq-4").content_id(None));
}

#[test]
fn settings_that_are_wrong_or_not_implemented_are_named() {
    let nvfp4 = json!({"0": {"weights": {"type": "float", "num_bits": 4}}});
    for (form, settings, expected) in [
        ("awq", json!({"version": "gemv"}), "AWQ whose `version` is \"gemv\""),
        ("awq", json!({"zero_point": false}), "`zero_point` is false"),
        ("gptq-4", json!({"bits": 5}), "`bits` is 5"),
        ("gptq-4", json!({"bits": null}), "lack `bits`"),
        ("gptq-4", json!({"bits": 8}), "has shape"),
        ("gptq-4", json!({"group_size": 0}), "expected -1 or a size"),
        ("gptq-4", json!({"group_size": u64::MAX}), "has shape [2, 64], expected [1, 64]"),
        ("gptq-4", json!({"checkpoint_format": "marlin"}), "\"marlin\""),
        ("gptq-4", json!({"dynamic": {"+:.*up": {"bits": 8}}}), "`dynamic`"),
        ("gptq-4", json!({"rotation": "hadamard"}), "`rotation`"),
        ("fp8-blocks", json!({"weight_block_size": [0, 1]}), "expected two sizes"),
        ("fp8-blocks", json!({"weight_block_size": [16, 16]}), "for blocks of [16, 16]"),
        ("modelopt-e5m2", json!({"quant_algo": "NVFP4"}), "\"NVFP4\""),
        ("packed-4", json!({"format": "marlin-24"}), "\"marlin-24\""),
        ("packed-4", json!({"config_groups": nvfp4}), "`num_bits` is 4"),
        ("packed-4", json!({"transform_config": {"config_groups": {}}}), "`transform_config`"),
        ("packed-4", json!({"sparsity_config": {"format": "sparse-bitmask"}}), "sparse-bitmask"),
    ] {
        assert_refused(with_settings(form, settings), expected);
    }
}

#[test]
fn a_missing_part_is_named() {
    for (form, part) in [
        ("fp8-blocks", "weight_scale_inv"),
        ("gptq-4", "scales"),
        ("gptq-4", "qzeros"),
        ("packed-4", "weight_shape"),
        ("packed-4-zeros", "weight_zero_point"),
        ("gptq-4-act-order", "g_idx"),
    ] {
        let remove =
            |tensors: &mut Vec<(String, _, _, _)>| tensors.retain(|it| !it.0.ends_with(part));
        assert_refused(with_tensors(&format!("scaled/{form}"), remove), part);
    }
}

#[test]
fn damaged_values_are_named() {
    for (form, part, bytes, expected) in [
        ("fp8-blocks", "weight_scale_inv", &f32::NAN.to_le_bytes()[..], "holds the scale NaN"),
        ("fp8-fp4", "scale", &[255], "holds the scale NaN"),
        ("gptq-4", "scales", &[0, 0x7c], "holds the scale inf"),
        ("gptq-4", "g_idx", &[1], "holds group 1, expected 0 to 0"),
        ("gptq-4", "g_idx", &[255; 4], "holds group -1"),
        ("packed-4", "weight_shape", &[127; 16], "is not that of"),
    ] {
        let folder = with_part(form, part, |_, _, data| data[..bytes.len()].copy_from_slice(bytes));
        assert_refused(folder, expected);
    }
}

#[test]
fn a_nan_code_is_not_rounded_away() {
    let model = Model::open(with_part("fp8-blocks", "weight", |_, _, data| data[0] = 0x7f));
    assert!(fast_logits(&model.unwrap(), Kernels::default(), 5)[0].is_nan());
}

#[test]
fn a_part_of_any_other_shape_or_type_is_an_error() {
    for (form, parts) in [
        ("fp8-blocks", &["weight", "weight_scale_inv"][..]),
        ("gptq-2", &["qweight", "qzeros", "scales", "g_idx"]),
        ("packed-4-zeros", &["weight_packed", "weight_scale", "weight_shape", "weight_zero_point"]),
    ] {
        for part in parts {
            for new in [&[0][..], &[3], &[0, 4], &[1 << 40, 0], &[5, 7], &[2, 3, 4]] {
                let folder = with_part(form, part, |dtype, shape, data| {
                    *shape = new.to_vec();
                    data.resize(new.iter().product::<usize>() * dtype.bitsize() / 8, 0);
                });
                assert_refused(folder, UP);
            }
            let folder = with_part(form, part, |dtype, shape, data| {
                *dtype = Dtype::I16;
                data.resize(2 * shape.iter().product::<usize>(), 0);
            });
            assert_refused(folder, UP);
        }
    }
}
