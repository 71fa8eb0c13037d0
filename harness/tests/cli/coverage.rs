//! A pass says what it could not have shown.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Edited, Sandbox, fixture};

const MODEL: &str = "llama-biased";
const TRACE: &str = "traces/llama-biased.safetensors";

/// The reports of `verify` and of `diff` on a changed PyTorch trace, which both pass.
fn verdicts(change: impl FnOnce(&mut Edited)) -> [Value; 2] {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    change(&mut trace);
    trace.save(&sandbox, "t");
    [
        sandbox.json(&["verify", "-m", &fixture(MODEL), "--reference", "t"], 0),
        sandbox.json(&["diff", &fixture(TRACE), "t"], 0),
    ]
}

#[track_caller]
fn assert_unchecked(report: &Value, words: &[&str]) {
    let sentences = report["unchecked"].as_array().unwrap();
    let text = Vec::from_iter(sentences.iter().map(|it| it.as_str().unwrap())).join("\n");
    assert_eq!(report["partial"], !words.is_empty(), "{text}");
    assert_eq!(sentences.is_empty(), words.is_empty(), "{text}");
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

/// Both verdicts on the engine's own exact trace of some tokens.
fn on_tokens(model: &str, options: &[&str]) -> [Value; 2] {
    let (sandbox, model) = (Sandbox::new(), fixture(model));
    sandbox.run(&[&["trace", "-m", &model, "--exact", "-o", "t"], options].concat()).with_status(0);
    [
        sandbox.json(&["verify", "-m", &model, "--reference", "t"], 0),
        sandbox.json(&["diff", "t", "t"], 0),
    ]
}

#[test]
fn a_trace_that_reaches_every_operation_is_a_whole_pass() {
    let kept: [fn(&str) -> bool; 3] =
        [|_| true, |name| name == "logits", |name| !name.starts_with("layers.0.")];
    for is_kept in kept {
        for report in verdicts(|trace| trace.hooks.retain(|name, _| is_kept(name))) {
            assert_unchecked(&report, &[]);
        }
    }
}

#[test]
fn a_dump_that_stops_early_names_the_layers_after_it() {
    let first_layer = |name: &str| name == "embed" || name.starts_with("layers.0.");
    for report in verdicts(|trace| trace.hooks.retain(|name, _| first_layer(name))) {
        assert_eq!(report["verdict"], "pass");
        assert_unchecked(&report, &["layer 1, final_norm, logits"]);
    }
}

#[test]
fn two_dumps_that_stop_early_under_their_own_names_are_partial() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    let values = trace.hooks["layers.0.resid_post"].clone();
    trace.hooks = [("blk.0.out".into(), values.clone())].into();
    trace.save(&sandbox, "t");
    assert_unchecked(&sandbox.json(&["diff", "t", "t"], 0), &["blk.0.out"]);
    trace.hooks.insert("lm_head".into(), values);
    trace.save(&sandbox, "t");
    assert_unchecked(&sandbox.json(&["diff", "t", "t"], 0), &[]);
}

#[test]
fn misnamed_arrays_are_listed_with_the_nearest_name() {
    let misname_all = |trace: &mut Edited| {
        let rename = |(name, values): (String, Vec<f32>)| match name.as_str() {
            "embed" => (name, values),
            _ => (format!("x{name}"), vec![0.0; values.len()]),
        };
        trace.hooks = std::mem::take(&mut trace.hooks).into_iter().map(rename).collect();
    };
    for report in verdicts(misname_all) {
        assert_unchecked(
            &report,
            &["32 arrays", r#""xfinal_norm" (nearest: final_norm)"#, "layers 0 to 1"],
        );
    }
    let misname_one = |trace: &mut Edited| {
        let values = trace.hooks.remove("layers.1.ffn_act").unwrap();
        trace.hooks.insert("layers.1.ffn_activation".into(), values);
    };
    for report in verdicts(misname_one) {
        assert_unchecked(&report, &["(nearest: layers.1.ffn_act)"]);
    }
    for report in verdicts(|trace| drop(trace.hooks.insert("scratch".into(), vec![0.0; 11]))) {
        assert_unchecked(&report, &[]);
        assert!(report["notes"].to_string().contains("scratch"));
    }
}

#[test]
fn under_a_preset_a_near_name_is_a_slip_only_if_its_size_fits() {
    let (sandbox, model) = (Sandbox::new(), fixture(MODEL));
    let verify = ["verify", "-m", &model, "--reference", "t", "--names", "transformers"];
    for (module, copies, words) in [("qkv_proj", 2, &[][..]), ("q_prj", 1, &["q_proj)"])] {
        let mut trace = Edited::of(TRACE);
        let (logits, q) = (trace.hooks["logits"].clone(), trace.hooks["layers.0.q"].repeat(copies));
        trace.hooks =
            [("lm_head".into(), logits), (format!("model.layers.0.self_attn.{module}"), q)].into();
        trace.save(&sandbox, "t");
        assert_unchecked(&sandbox.json(&verify, 0), words);
    }
}

#[test]
fn a_rule_that_fits_no_array_is_listed_with_the_nearest_one() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    for layer in 0..2 {
        let values = trace.hooks.remove(&format!("layers.{layer}.q")).unwrap();
        trace.hooks.insert(format!("blk.{layer}.query"), values);
    }
    trace.save(&sandbox, "t");
    let verify = ["verify", "-m", &fixture(MODEL), "--reference", "t", "--names", "map"];
    sandbox.write("map", r#"{"blk.{N}.querry": "layers.{N}.q"}"#);
    assert_unchecked(&sandbox.json(&verify, 0), &[r#""blk.{N}.querry" (nearest: "blk.0.query")"#]);
    // The second rule is for a hook that this model lacks.
    sandbox.write("map", r#"{"blk.{N}.query": "layers.{N}.q", "n{N}": "layers.{N}.q_norm"}"#);
    assert_unchecked(&sandbox.json(&verify, 0), &[]);
}

#[test]
fn too_few_tokens_name_what_they_cannot_show() {
    for report in on_tokens(MODEL, &["--tokens", "5"]) {
        assert_unchecked(&report, &["only one token", "RoPE"]);
    }
    for report in on_tokens(MODEL, &["--tokens", "5,5,5,5"]) {
        assert_unchecked(&report, &["all tokens alike"]);
    }
    for report in on_tokens("mistral", &["--tokens", "5,6,7"]) {
        assert_unchecked(&report, &["sliding window"]);
    }
    assert_unchecked(&on_tokens("mamba", &["--tokens", "5,6"])[0], &["convolution"]);
    assert_unchecked(&on_tokens("mamba", &["--tokens", "5,6,7,8,9"])[0], &[]);
    assert_unchecked(&on_tokens("mixtral", &["--tokens", "5"])[0], &["experts"]);
    assert_unchecked(&on_tokens("phi3", &["--tokens", "1,2,3,4,5,6,7,8"])[0], &["LongRoPE"]);
}

#[test]
fn one_token_hides_a_wrong_rope_base_and_says_so() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture(MODEL, "m");
    sandbox.write("m/config.json", sandbox.read("m/config.json").replace("500.0", "10000.0"));
    for (tokens, status) in [("5", 3), ("5,6", 1)] {
        sandbox.run_line(&format!("trace -m m --exact --tokens {tokens} -o own")).with_status(0);
        let mut trace = Edited::of(sandbox.path("own"));
        trace.metadata.remove("config");
        trace.save(&sandbox, "t");
        let verify = ["verify", "-m", &fixture(MODEL), "--reference", "t", "--strict"];
        assert!(sandbox.run(&verify).with_status(status).out.contains(if status == 3 {
            "a wrong RoPE base"
        } else {
            "q_rope"
        }));
    }
}

#[test]
fn a_wrong_rope_base_that_attention_dilutes_is_never_a_whole_pass() {
    let sixteen = Vec::from_iter((0..16).map(|it| (5 + 3 * it).to_string())).join(",");
    for (model, base, doubled, tokens) in
        [("llama3", "500.0", "1000.0", "5,8"), ("gemma3", "30000.0", "60000.0", &sixteen)]
    {
        let sandbox = Sandbox::new();
        sandbox.copy_fixture(model, "m");
        sandbox.write("m/config.json", sandbox.read("m/config.json").replace(base, doubled));
        sandbox.run_line(&format!("trace -m m --exact --tokens {tokens} -o own")).with_status(0);
        let mut trace = Edited::of(sandbox.path("own"));
        trace.metadata.remove("config");
        trace.hooks.retain(|name, _| name == "logits" || name.ends_with("resid_post"));
        trace.save(&sandbox, "t");
        let verify = ["verify", "-m", &fixture(model), "--reference", "t", "--precision"];
        assert_unchecked(&sandbox.json(&[&verify[..], &["f16"]].concat(), 0), &["RoPE base"]);
        sandbox.run(&[&verify[..], &["f32"]].concat()).with_status(1);
    }
}

#[test]
fn a_limit_too_wide_for_a_real_fault_is_named() {
    let coarse = |trace: &mut Edited| {
        trace.dtype = Dtype::BF16;
        trace.metadata.remove("precision");
    };
    let [verified, diffed] = verdicts(|trace| {
        coarse(trace);
        trace.hooks.retain(|name, _| name == "logits");
    });
    assert_unchecked(&verified, &["the limit at logits"]);
    assert_unchecked(&diffed, &["only errors above 60%"]);
    assert_unchecked(&verdicts(coarse)[0], &[]);

    let (sandbox, trace) = (Sandbox::new(), fixture(TRACE));
    assert_unchecked(&sandbox.json(&["diff", &trace, &trace, "--limit", "2"], 0), &["200%"]);
}

#[test]
fn a_trace_in_which_nothing_could_fail_is_refused() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    // Every channel is alike and the output's columns cancel, so the logits are rounding alone.
    sandbox.copy_fixture(MODEL, "m");
    let mut bytes = std::fs::read(sandbox.path("m/model.safetensors")).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    for (name, tensor) in header.tensors() {
        let pair = match name.as_str() {
            "lm_head.weight" => [1.0, -1.0],
            "model.embed_tokens.weight" | "model.norm.weight" => [1.0, 1.0],
            _ => [0.0, 0.0],
        };
        let (start, end) = tensor.data_offsets;
        let pair: [u8; 4] = bytemuck::cast(pair.map(half::bf16::from_f32));
        bytes[8 + header_len..][start..end].as_chunks_mut().0.fill(pair);
    }
    sandbox.write("m/model.safetensors", bytes);
    trace.hooks.retain(|name, _| name == "logits");
    trace.hooks.get_mut("logits").unwrap().fill(0.0);
    trace.metadata.remove("weights_hash");
    trace.save(&sandbox, "t");
    let verify = sandbox.run_line("verify -m m --reference t --precision bf16");
    verify.refused_for("nothing can be judged");
}

#[test]
fn two_traces_of_zeros_prove_nothing() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.hooks.get_mut("layers.1.k").unwrap()[48..].fill(0.0);
    trace.save(&sandbox, "one");
    assert_unchecked(&sandbox.json(&["diff", "one", "one"], 0), &["1 of the 33", "layers.1.k"]);
    let logits = trace.hooks.get_mut("logits").unwrap();
    *logits = logits[..logits.len() / trace.tokens.len()].repeat(trace.tokens.len());
    trace.save(&sandbox, "stuck");
    assert_unchecked(&sandbox.json(&["diff", "stuck", "stuck"], 0), &["2 of the 33"]);
    trace.hooks.values_mut().for_each(|values| values.fill(0.0));
    trace.save(&sandbox, "all");
    assert!(
        sandbox.run_line("diff all all").with_status(0).out.contains("no hook could be judged")
    );
    sandbox.run_line("diff all all --strict").with_status(3);
}

#[test]
fn strict_changes_only_the_status_of_a_partial_pass() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.save(&sandbox, "whole");
    trace.hooks.remove("logits");
    trace.save(&sandbox, "partial");
    trace.row("embed", 2)[0] += 1.0;
    trace.save(&sandbox, "wrong");
    for (name, status, verdict) in
        [("whole", 0, "pass"), ("partial", 3, "pass"), ("wrong", 1, "fail")]
    {
        let (model, reference) = (fixture(MODEL), fixture(TRACE));
        for command in [&["verify", "-m", &model, "--reference"][..], &["diff", &reference]] {
            let report =
                sandbox.json(&[command, &[name, "--strict", "-o", "out"]].concat(), status);
            assert_eq!(
                (&report["verdict"], &report["partial"]),
                (&json!(verdict), &json!(status > 0))
            );
            for page in ["out/index.html", "out/report.md", "out/junit.xml"] {
                assert_eq!(sandbox.read(page).to_lowercase().contains("unchecked"), status > 0);
            }
        }
    }
}
