use serde_json::json;
use tokscope_engine::{Feed, Hook, Kernels, Logits, Model, Quant};

use crate::{FAMILIES, all_logits, converted, edit_json, engine, fixture, open, scratch_copy};

/// The worst relative distance of a token's row from transformers', at any hook of a whole run.
fn worst_error(model: &Model, trace: &str, kernels: Kernels, chunk: usize) -> f32 {
    let bytes = std::fs::read(fixture(&format!("traces/{trace}.safetensors"))).unwrap();
    let trace = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let ids = |name| {
        let ids: Vec<i64> = bytemuck::pod_collect_to_vec(trace.tensor(name).ok()?.data());
        Some(ids.into_iter().map(|id| id as u32).collect::<Vec<_>>())
    };
    let tokens = ids("tokens").unwrap();
    let positions = ids("positions").unwrap_or((0..tokens.len() as u32).collect());
    assert_eq!(
        model.config().hooks().len(),
        trace.names().iter().filter(|name| name.parse::<Hook>().is_ok()).count()
    );

    let (mut engine, mut worst) = (engine(model, kernels, 2, true), 0.0f32);
    let mut cache = engine.new_cache().reaching(positions[tokens.len() - 1] as usize + 1);
    for (tokens, positions) in tokens.chunks(chunk).zip(positions.chunks(chunk)) {
        let (first, feed) = (cache.len(), Feed::new(&mut cache, tokens).positions(positions));
        let compare = |hook: Hook, rows: &mut [f32]| {
            let expected: Vec<f32> =
                bytemuck::pod_collect_to_vec(trace.tensor(&hook.to_string()).unwrap().data());
            let width = rows.len() / tokens.len();
            for (found, expected) in rows.chunks(width).zip(expected[first * width..].chunks(width))
            {
                let gap: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
                let error = (gap / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
                worst = std::cmp::max_by(worst, error.abs(), f32::total_cmp);
            }
        };
        engine.step_with_hooks(&mut [feed.logits(Logits::All)], compare).unwrap();
    }
    worst
}

#[test]
fn every_family_matches_transformers_from_both_formats() {
    for (name, trace) in
        FAMILIES.map(|name| (name, name)).into_iter().chain([("phi3", "phi3-short")])
    {
        let (original, copy) = (open(name), converted(&open(name), Quant::F32));
        assert_eq!(copy.config(), original.config());
        for kernels in Kernels::available() {
            for (model, chunk) in [(&original, 99), (&original, 1), (&copy, 3)] {
                let error = worst_error(model, trace, kernels, chunk);
                assert!(error < 1e-4, "{trace} {kernels:?} in chunks of {chunk}: {error}");
            }
        }
    }
}

#[test]
fn windows_experts_and_scans_give_the_same_bits_in_any_chunks() {
    let tokens: Vec<u32> = (0..270).map(|i| (i * i + 3) % 101).collect();
    for model in ["mistral", "gemma2", "gemma3", "qwen3-moe", "mamba", "jamba"].map(open) {
        let whole = all_logits(&mut engine(&model, Kernels::default(), 1, false), &tokens, 999);
        for (threads, chunk) in [(2, 1), (3, 50)] {
            assert!(
                whole
                    == all_logits(
                        &mut engine(&model, Kernels::default(), threads, false),
                        &tokens,
                        chunk
                    )
            );
        }
    }
}

#[test]
fn longrope_changes_its_factors_as_a_sequence_grows_and_shrinks() {
    let mut engine = engine(&open("phi3"), Kernels::default(), 2, false);
    let tokens: Vec<u32> = (0..514).map(|i| (i * i + 3) % 101).collect();
    let mut at_once = |len: usize, reach| {
        engine.forward(&mut engine.new_cache().reaching(reach), &tokens[..len]).unwrap().to_vec()
    };
    let [short, long] = [512, 513].map(|len| at_once(len, len));
    assert_ne!(short, at_once(512, 513));

    let mut cache = engine.new_cache();
    assert_eq!(engine.forward(&mut cache, &tokens[..512]).unwrap(), short);
    assert_eq!(engine.forward(&mut cache, &tokens[512..513]).unwrap(), long);
    cache.truncate(511);
    assert_eq!(engine.forward(&mut cache, &tokens[511..512]).unwrap(), short);
}

fn with_settings(name: &str, settings: serde_json::Value) -> tokscope_engine::Result<Model> {
    let folder = scratch_copy(name);
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone())
    });
    Model::open(folder.path())
}

#[test]
fn the_spellings_of_transformers_4_mean_the_same() {
    let yarn =
        |key: &str| json!({key: "yarn", "factor": 4, "original_max_position_embeddings": 1024});
    let su = json!({"type": "su", "short_factor": [1, 1.1, 1.3], "long_factor": [1.2, 5, 31]});
    for (name, mut settings) in [
        ("qwen2", json!({"rope_theta": 200, "rope_scaling": yarn("type"), "sliding_window": 5})),
        ("qwen2", json!({"rope_theta": 200.0, "rope_scaling": yarn("rope_type")})),
        ("phi3", json!({"rope_scaling": su, "partial_rotary_factor": 0.75})),
        ("gemma", json!({"hidden_act": "gelu", "hidden_activation": null})),
        ("gemma2", json!({})),
        (
            "gemma3",
            json!({"rope_theta": 3e4, "rope_local_base_freq": 300, "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ),
    ] {
        (settings["rope_parameters"], settings["layer_types"]) = (json!(null), json!(null));
        assert_eq!(with_settings(name, settings).unwrap().config(), open(name).config());
    }
}

#[test]
fn a_familys_unimplemented_settings_are_named() {
    for (name, settings, expected) in [
        ("llama3", json!({"sliding_window": 9}), "`sliding_window`"),
        ("qwen2", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (
            "qwen3",
            json!({"rope_scaling": {"type": "default", "mrope_section": [1, 2]}}),
            "`mrope_section`",
        ),
        (
            "phi3",
            json!({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}),
            "expected 3",
        ),
        ("gemma2", json!({"hidden_activation": "gelu"}), "`hidden_activation`"),
        (
            "gemma2",
            json!({"layer_types": ["chunked_attention", "full_attention"]}),
            "`layer_types`",
        ),
        ("gemma3", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        ("gemma3", json!({"attn_logit_softcapping": 50}), "`attn_logit_softcapping`"),
        ("mixtral", json!({"num_experts_per_tok": 6}), "expected 1 to 5"),
        ("mixtral", json!({"num_local_experts": 4}), "calls for [4, 48]"),
        ("qwen3-moe", json!({"decoder_sparse_step": 0}), "`decoder_sparse_step`"),
        ("mamba", json!({"hidden_act": "gelu"}), "`hidden_act`"),
        ("mamba", json!({"conv_kernel": 0}), "size of the convolution is 0"),
        ("mamba", json!({"use_conv_bias": false}), "has no place"),
        ("jamba", json!({"attn_layer_period": 0}), "`attn_layer_period`"),
        ("jamba", json!({"sliding_window": 4}), "`sliding_window`"),
        ("qwen3", json!({"model_type": "llama"}), "has no place"),
    ] {
        let message = with_settings(name, settings).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
