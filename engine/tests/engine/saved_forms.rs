//! Checkpoints as transformers saves them. The fixtures themselves are held to its traces elsewhere.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::Path;

use approx::assert_abs_diff_eq;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::json;
use tempfile::TempDir;
use tokscope_engine::{
    Config, Draft, Feed, GenerateOptions, Kernels, Model, Quant, Sampling, Session, SessionOptions,
    Tokenizer,
};

use crate::{converted, engine, exact_logits, fixture, open, scratch_copy, session, with_settings};

type Tensors = Vec<(String, Dtype, Vec<usize>, Vec<u8>)>;

pub fn with_tensors(name: &str, change: impl FnOnce(&mut Tensors)) -> TempDir {
    let folder = scratch_copy(name);
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut tensors: Tensors =
        stored.map(|(name, it)| (name, it.dtype(), it.shape().into(), it.data().into())).collect();
    change(&mut tensors);
    let views = tensors.iter().map(|(name, dtype, shape, data)| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    folder
}

fn with_extra_tensor(name: &str) -> TempDir {
    with_tensors("llama3", |tensors| tensors.push((name.into(), Dtype::U8, vec![1], vec![0])))
}

#[track_caller]
fn assert_runs_like(path: impl AsRef<Path>, name: &str) {
    assert!(exact_logits(&Model::open(path).unwrap()) == exact_logits(&open(name)), "{name}");
}

fn refusal(path: impl AsRef<Path>) -> String {
    Model::open(path).unwrap_err().to_string()
}

#[test]
fn a_body_or_a_wrapper_may_have_been_saved() {
    for (name, old, new) in [
        ("qwen2", "model.", ""),
        ("mamba", "backbone.", ""),
        ("gemma3-images", "language_model.model.", "model.language_model."),
        ("gemma3-images", "language_model.model.", "language_model."),
        ("gemma3", "model.", "model.language_model.model."),
    ] {
        let folder = with_tensors(name, |tensors| {
            assert!(tensors.iter().any(|it| it.0.starts_with(old)));
            tensors.iter_mut().for_each(|it| it.0 = it.0.replacen(old, new, 1));
        });
        assert_runs_like(folder, name);
    }
}

#[test]
fn a_missing_tensor_is_explained_by_what_is_there() {
    let compiled = with_tensors("llama3", |tensors| {
        tensors.iter_mut().for_each(|it| it.0.insert_str(0, "_orig_mod."));
    });
    assert!(refusal(&compiled).contains("found \"_orig_mod."), "{}", refusal(&compiled));
    let body = with_tensors("llama3", |tensors| tensors.retain(|it| it.0 != "lm_head.weight"));
    assert!(refusal(&body).contains("with its output layer"));
}

#[test]
fn buffers_and_other_heads_are_skipped() {
    for name in [
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.rotary_emb.original_inv_freq",
        "model.position_ids",
        "v_head.summary.weight",
    ] {
        assert_runs_like(with_extra_tensor(name), "llama3");
    }
}

#[test]
fn f64_weights_are_read() {
    let folder = with_tensors("llama3", |tensors| {
        for (_, dtype, _, data) in tensors {
            let values: Vec<half::bf16> = bytemuck::pod_collect_to_vec(data);
            *data = values.iter().flat_map(|value| value.to_f64().to_le_bytes()).collect();
            *dtype = Dtype::F64;
        }
    });
    assert_runs_like(folder, "llama3");
}

#[test]
fn a_variant_is_found_with_all_of_its_shards() {
    let folder = scratch_copy("llama-odd");
    let shard = |stem, n| folder.path().join(format!("{stem}-0000{n}-of-00002.safetensors"));
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    for n in [1, 2] {
        fs::rename(shard("model", n), shard("model.fp16", n)).unwrap();
    }
    assert_runs_like(&folder, "llama-odd");

    fs::write(shard("model.bf16", 1), "").unwrap();
    assert!(refusal(&folder).contains("found 2 checkpoints"));
    assert_runs_like(shard("model.fp16", 2), "llama-odd");
    assert!(refusal(shard("model.bf16", 1)).contains("model.bf16-00002-of-00002.safetensors"));
}

#[test]
fn the_configuration_may_name_the_weights() {
    let folder = with_settings("llama3", json!({"transformers_weights": "tuned.safetensors"}));
    assert!(refusal(&folder).contains("tuned.safetensors"));
    let usual = folder.path().join("model.safetensors");
    fs::rename(&usual, folder.path().join("tuned.safetensors")).unwrap();
    fs::write(usual, "stale").unwrap();
    assert_runs_like(folder, "llama3");
    let outside = with_settings("llama3", json!({"transformers_weights": "../a.safetensors"}));
    assert!(refusal(outside).contains("inside the model's folder"));
}

#[test]
fn pythons_infinity_is_an_error_only_where_it_is_used() {
    let folder = scratch_copy("llama3");
    let path = folder.path().join("config.json");
    let text = fs::read_to_string(&path).unwrap();
    let inert = r#"{"limits": [-Infinity, Infinity], "note": "\" NaN \\", "loss": NaN,"#;
    fs::write(&path, text.replacen('{', inert, 1)).unwrap();
    assert_runs_like(&folder, "llama3");
    fs::write(&path, text.replace("1e-06", "NaN")).unwrap();
    assert!(refusal(&folder).contains("`rms_norm_eps`"));
}

#[test]
fn settings_without_effect_are_accepted() {
    for (name, settings) in [
        ("llama3", json!({"sliding_window": 2, "use_sliding_window": false})),
        ("llama3", json!({"per_layer_config": {}, "dual_chunk_attention_config": {}})),
        (
            "qwen3",
            json!({"use_sliding_window": null, "sliding_window": 2, "max_window_layers": 0, "layer_types": null}),
        ),
        ("gemma2", json!({"hidden_activation": "gelu_fast"})),
        ("gemma2", json!({"layer_types": ["sliding_attention", "attention"]})),
        ("gemma3-images", json!({"final_logit_softcapping": 1})),
        ("jamba", json!({"rope_scaling": {"type": "dynamic", "factor": 2}})),
    ] {
        let model = Model::open(with_settings(name, settings)).unwrap();
        assert_eq!(model.config(), open(name).config());
    }
}

/// The values are the last token's first logits in transformers 5.27.
#[test]
fn the_remaining_rope_types_give_transformers_logits() {
    let dynamic = json!({"rope_type": "dynamic", "factor": 3, "rope_theta": 90});
    let proportional = json!({"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2, "rope_theta": 90});
    let by_layer_type = json!({
        "full_attention": {"rope_type": "default", "rope_theta": 90},
        "sliding_attention": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "rope_theta": 90},
    });
    for (name, rope, expected) in [
        ("llama3", dynamic, [0.15636, 2.17576, 1.54903, -0.81073]),
        ("llama3", proportional, [-0.46762, 3.38031, 1.37644, -0.79586]),
        ("gemma3", by_layer_type, [-1.31392, -0.44258, 0.17322, -0.91301]),
    ] {
        let model = Model::open(with_settings(name, json!({"rope_parameters": rope}))).unwrap();
        assert_abs_diff_eq!(exact_logits(&model)[4 * 101..][..4], expected[..], epsilon = 1e-4);
    }
}

#[test]
fn yarn_extends_a_context_that_was_left_alone() {
    for (stated, expected) in [(1024, 4096), (1280, 4096), (5000, 5000)] {
        let model = Model::open(with_settings("qwen2", json!({"max_position_embeddings": stated})))
            .unwrap();
        assert_eq!(model.config().context_length, expected);
        assert_eq!(converted(&model, Quant::F32).config(), model.config());
    }
}

#[test]
fn qwen_1m_and_a_stray_window_cap_the_context() {
    let chunks = json!({"chunk_size": 262_144, "local_size": 8192, "original_max_position_embeddings": 262_144});
    let million =
        json!({"max_position_embeddings": 1_010_000, "dual_chunk_attention_config": chunks});
    for (name, settings, cap) in
        [("qwen2", million, 262_144), ("llama3", json!({"sliding_window": 2048}), 2048)]
    {
        let folder = with_settings(name, settings);
        let config = Config::of_folder(folder.path()).unwrap();
        assert_eq!((config.context_length, config.context_is_capped), (cap, true));
        assert_runs_like(folder, name);
    }
}

#[test]
fn a_capped_context_cannot_be_exceeded() {
    let dynamic =
        json!({"max_position_embeddings": 8, "rope_scaling": {"type": "dynamic", "factor": 2}});
    let original = Model::open(with_settings("llama3", dynamic)).unwrap();
    for model in [converted(&original, Quant::F32), original] {
        let mut engine = engine(&model, Kernels::default(), 1, true);
        let mut cache = engine.new_cache().with_limit(100);
        engine.forward(&mut cache, &[1; 8]).unwrap();
        let longer = engine.forward(&mut cache, &[1]).unwrap_err();
        cache.truncate(0);
        let farther = engine.step(&mut [Feed::new(&mut cache, &[1]).positions(&[8])]).unwrap_err();
        let mut options = SessionOptions::default();
        options.context = Some(9);
        let tokenizer = Tokenizer::open(fixture("builtin")).unwrap();
        let wider = Session::new(engine, tokenizer, &options).err().unwrap();
        for error in [longer, farther, wider] {
            assert!(error.to_string().contains("expected at most 8"), "{error}");
        }
    }
}

#[test]
fn a_draft_model_may_go_past_its_cap() {
    let dynamic =
        json!({"max_position_embeddings": 4, "rope_scaling": {"type": "dynamic", "factor": 2}});
    let (model, draft) = (open("llama3"), Model::open(with_settings("llama3", dynamic)).unwrap());
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling, options.ignore_eos) = (12, Sampling::greedy(), true);
    let [plain, drafted] = [None, Some(Draft::Model(draft))].map(|draft| {
        let mut session =
            session(&model, true, |it| (it.draft, it.draft_tokens) = (draft, Some(2)));
        session.generate(&[3, 1, 4, 1, 5][..], &options, |_| Continue(())).unwrap()
    });
    assert!(drafted.drafted_tokens > 0 && drafted.tokens == plain.tokens);
}

#[test]
fn an_adapter_is_never_ignored_beside_the_weights_or_alone() {
    let settings = json!({"peft_type": "LORA", "base_model_name_or_path": "some/base"}).to_string();
    let (beside, alone) = (scratch_copy("llama3"), tempfile::tempdir().unwrap());
    for folder in [&beside, &alone] {
        fs::write(folder.path().join("adapter_model.safetensors"), "").unwrap();
    }
    // transformers ignores an adapter's weights that lack their settings.
    Model::open(&beside).unwrap();
    assert!(
        refusal(alone.path().join("adapter_model.safetensors")).contains("found a LoRA adapter")
    );
    for folder in [&beside, &alone] {
        fs::write(folder.path().join("adapter_config.json"), &settings).unwrap();
    }
    assert!(refusal(&beside).contains("adapter_model.safetensors"));
    for message in [refusal(&alone), Config::of_folder(alone.path()).unwrap_err().to_string()] {
        assert!(message.contains("LoRA adapter for \"some/base\""), "{message}");
    }
    let unmerged = with_extra_tensor("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight");
    assert!(refusal(unmerged).contains("found a LoRA adapter"));
}

#[test]
fn a_quantized_checkpoint_is_named_by_its_settings_alone() {
    let method = |name| json!({"quantization_config": {"quant_method": name}});
    let mlx = json!({"group_size": 64, "bits": 4});
    for (settings, expected) in [
        (method("hqq"), "hqq"),
        (method("compressed-tensors"), "compressed-tensors"),
        (json!({"quantization_config": {"load_in_8bit": true}}), "bitsandbytes"),
        (json!({"quantization": mlx, "quantization_config": mlx}), "MLX"),
        (json!({"dtype": "float8_e4m3fn"}), "FP8"),
        (json!({"model_type": "gemma3", "text_config": method("hqq")}), "hqq"),
    ] {
        let folder = with_settings("llama3", settings);
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let message = Config::of_folder(folder.path()).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("use a GGUF file"), "{message}");
    }
}

#[test]
fn a_quantized_checkpoint_is_named_by_its_tensors_alone() {
    let stem = "model.layers.0.mlp.up_proj";
    let bytes = with_tensors("llama3", |tensors| {
        tensors[0].1 = Dtype::U8;
        tensors[0].3 = vec![0; tensors[0].2.iter().product()];
    });
    for (folder, expected) in [
        (bytes, "has type U8"),
        (with_extra_tensor(&format!("{stem}.weight_scale_2")), "NVFP4"),
        (with_extra_tensor(&format!("{stem}.weight.absmax")), "bitsandbytes"),
    ] {
        let message = refusal(folder);
        assert!(message.contains(expected) && message.contains("use a GGUF file"), "{message}");
    }
}

/// Caches and stored sweeps are found by these.
#[test]
fn content_ids_stay_as_they_are() {
    let id = |model: Model| model.content_id(None);
    assert_eq!(id(open("llama-mixed.gguf")), "2d7b8152d1f91049279fa3ffc5274d55");
    assert_eq!(id(open("gemma3")), "1a28d27f4c45cf1ccaba68ef4e9c3cb7");
    let changed = Model::open(with_settings("gemma3", json!({"sliding_window": 5}))).unwrap();
    assert_ne!(id(changed), id(open("gemma3")));
}

#[test]
fn a_model_keeps_its_weights_when_another_file_is_renamed_over_them() {
    let folder = scratch_copy("llama3");
    let (model, new) = (Model::open(&folder).unwrap(), folder.path().join("new"));
    fs::write(&new, "other").unwrap();
    fs::rename(new, folder.path().join("model.safetensors")).unwrap();
    assert!(exact_logits(&model) == exact_logits(&open("llama3")));
}
