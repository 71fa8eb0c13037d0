use serde_json::json;
use tokscope_engine::{Feed, Hook, Kernels, KvType, Logits, Model, Point, Quant, Tap};

use crate::{all_logits, converted, engine, families, fixture, open, with_settings};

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
    let mut recorded = trace.names();
    recorded.retain(|name| !["tokens", "positions"].contains(name));
    assert_eq!(model.graph().nodes().len(), recorded.len());

    let (mut engine, mut worst) = (engine(model, kernels, 2, true), 0.0f32);
    let mut cache = engine.new_cache().reaching(positions[tokens.len() - 1] as usize + 1);
    for (tokens, positions) in tokens.chunks(chunk).zip(positions.chunks(chunk)) {
        let (first, feed) = (cache.len(), Feed::new(&mut cache, tokens).positions(positions));
        let compare = |tap: Tap<'_>| {
            let rows = tap.values();
            let expected: Vec<f32> =
                bytemuck::pod_collect_to_vec(trace.tensor(tap.name()).unwrap().data());
            let width = rows.len() / tokens.len();
            for (found, expected) in rows.chunks(width).zip(expected[first * width..].chunks(width))
            {
                let gap: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
                // Rows of zeros are right only as zeros.
                let size = expected.iter().map(|value| value * value).sum::<f32>();
                let error = (gap / size.max(f32::MIN_POSITIVE)).sqrt();
                worst = std::cmp::max_by(worst, error.abs(), f32::total_cmp);
            }
            Ok(())
        };
        engine.step_with_taps(&mut [feed.logits(Logits::All)], &["*"], compare).unwrap();
    }
    worst
}

#[test]
fn every_family_matches_transformers_from_both_formats() {
    let names = families();
    let same_name = names.iter().map(|name| (name.as_str(), name.as_str()));
    for (name, trace) in same_name.chain([("phi3", "phi3-short")]) {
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

/// The `gguf` package wrote these as llama.cpp's converter does.
#[test]
fn converted_files_of_other_writers_match_transformers() {
    let files: Vec<_> = fixture("gguf").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    assert!(files.len() >= 21);
    for file in files {
        let name = file.file_stem().unwrap().to_str().unwrap();
        // Where the converter drops a setting, the file has a trace of its own.
        let own = format!("{name}-gguf");
        let trace =
            if fixture(&format!("traces/{own}.safetensors")).exists() { &own } else { name };
        let original = Model::open(&file).unwrap();
        for model in [converted(&original, Quant::F32), original] {
            let error = worst_error(&model, trace, Kernels::default(), 7);
            assert!(error < 1e-4, "{name}: {error}");
        }
    }
}

#[test]
fn a_configuration_is_a_view_of_the_graph_even_after_a_change() {
    for model in families().iter().map(|name| open(name)) {
        let config = model.config();
        let with_points: Vec<_> =
            model.graph().nodes().iter().filter(|it| it.hook.is_some()).collect();
        assert_eq!(config.hooks(), Vec::from_iter(with_points.iter().filter_map(|it| it.hook)));
        assert!(config.hooks().is_sorted());
        for node in &with_points {
            let hook = node.hook.unwrap();
            let first = with_points.iter().find(|it| it.role() == node.role()).unwrap();
            assert!(config.has(hook) && config.width(hook.point()) == first.width, "{hook}");
        }
        assert!(model.weight(Hook::EMBED).is_some_and(|it| it.rows() == config.vocab_size));
    }
    let mut config = open("llama3").config().clone();
    assert!(config.has(Point::Q.at(0)) && !config.has(Point::Q.at(40)));
    assert_eq!(config.width(Point::QNorm), config.width(Point::Q));
    config.layers = 41;
    assert!(config.has(Point::Q.at(40)));
}

#[test]
fn learned_positions_end_with_the_table() {
    let mut engine = engine(&open("gpt2"), Kernels::default(), 1, false);
    let mut cache = engine.new_cache().with_limit(1000);
    assert!(engine.step(&mut [Feed::new(&mut cache, &[1]).positions(&[511])]).is_ok());
    let refused = engine.step(&mut [Feed::new(&mut cache, &[1]).positions(&[512])]).unwrap_err();
    assert!(refused.to_string().contains("at most 512"), "{refused}");
    assert!(engine.forward(&mut cache, &[1; 512]).is_err());
}

#[test]
fn every_family_gives_the_same_bits_in_any_chunks() {
    let tokens: Vec<u32> = (0..270).map(|i| (i * i + 3) % 101).collect();
    for model in families().iter().map(|name| open(name)) {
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
fn the_last_logits_are_the_same_when_layers_that_share_keys_skip_the_other_tokens() {
    let tokens: Vec<u32> = (0..150).map(|i| (i * i + 3) % 101).collect();
    let mut engine = engine(&open("gemma4"), Kernels::default(), 2, false);
    let all = all_logits(&mut engine, &tokens, 999);
    let (mut first, mut second) = (engine.new_cache(), engine.new_cache());
    let silent = Feed::new(&mut first, &tokens[..70]).logits(Logits::None);
    let last = engine.step(&mut [silent, Feed::new(&mut second, &tokens)]).unwrap().to_vec();
    assert!(all.ends_with(&last) && last.len() == 101);
    assert_eq!(engine.forward(&mut first, &tokens[70..]).unwrap(), last);
}

#[test]
fn caches_hold_a_latent_once_and_shared_keys_not_at_all() {
    let per_token = |model: &Model| model.config().kv_bytes_per_token(KvType::F32) / 4;
    let widths = |model: &Model, roles: &[&str]| -> usize {
        let nodes = model.graph().nodes().iter();
        nodes.filter(|node| roles.contains(&node.role())).map(|node| node.width).sum()
    };
    let (latent, shared) = (open("deepseek3"), open("gemma4"));
    assert_eq!(per_token(&latent), widths(&latent, &["kv_norm", "k_rope"]));
    assert_eq!(per_token(&shared), widths(&shared, &["v_norm", "k_rope"]));
    assert!(shared.config().attention_layers() < shared.config().layers);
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
        assert_eq!(
            Model::open(with_settings(name, settings)).unwrap().config(),
            open(name).config()
        );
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
        ("gpt2", json!({"activation_function": "relu"}), "`activation_function`"),
        ("gpt2", json!({"add_cross_attention": true}), "`add_cross_attention`"),
        ("gpt2", json!({"n_head": 5}), "a multiple of the 5 heads"),
        ("gpt2", json!({"n_positions": 1024}), "calls for [1024,"),
        ("gpt-neox", json!({"hidden_act": "relu"}), "`hidden_act`"),
        ("gpt-neox", json!({"attention_bias": false}), "has no place"),
        ("smollm3", json!({"no_rope_layers": [1]}), "`no_rope_layers`"),
        ("smollm3", json!({"no_rope_layers": null, "no_rope_layer_interval": 0}), "interval` is 0"),
        ("smollm3-window", json!({"use_sliding_window": false}), "the window is off"),
        ("qwen3", json!({"model_type": "llama"}), "has no place"),
        ("qwen35-moe", json!({"attn_output_gate": false}), "`attn_output_gate`"),
        ("qwen3-next", json!({"linear_num_key_heads": 0}), "a multiple of the 0 groups"),
        ("qwen3-next", json!({"layer_types": ["mamba"]}), "`layer_types`"),
        ("gemma4-moe", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional"),
        ("gemma4-moe", json!({"num_kv_shared_layers": 99}), "cannot run alone"),
        ("gemma4-moe", json!({"per_layer_config": {"0": {"skip": true}}}), "`per_layer_config`"),
        ("lfm2", json!({"block_multiple_of": 0}), "feed-forward size is 0"),
        ("granite-hybrid", json!({"time_step_limit": [2, 1]}), "in rising order"),
        ("granite-hybrid", json!({"time_step_limit": 3}), "`time_step_limit`"),
        ("granite", json!({"logits_scaling": 0}), "scaling of the logits"),
        ("deepseek3", json!({"n_group": 7}), "7 groups of experts"),
        ("deepseek2", json!({"norm_topk_prob": true}), "`norm_topk_prob`"),
        ("deepseek2", json!({"topk_method": "noaux_tc"}), "`topk_method`"),
        ("deepseek3", json!({"scoring_func": "softmax"}), "`scoring_func`"),
        ("deepseek4", json!({"hc_mult": 0}), "residual streams is 0"),
        ("mamba3", json!({"ssm_cfg": {"layer": "Mamba3", "d_conv": 4}}), "`ssm_cfg.d_conv`"),
    ] {
        let message = Model::open(with_settings(name, settings)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
