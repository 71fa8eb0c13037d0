use safetensors::Dtype;
use serde_json::{Value, json};
use tokscope::engine::{Engine, EngineOptions, Feed, Hook, Kernels, Logits, Model, Point};
use tokscope::{Precision, TraceWriter};

use crate::support::{Edited, Sandbox, cause, fixture};

const MODEL: &str = "llama-biased";
const TRACE: &str = "traces/llama-biased.safetensors";

/// Verifies the trace of an engine in which `fault` changes activations, with all that follows from it.
fn verify_faulty(recorded: fn(Hook) -> bool, mut fault: impl FnMut(Hook, &mut [f32])) -> Value {
    let (sandbox, model) = (Sandbox::new(), Model::open(fixture(MODEL)).unwrap());
    let tokens: Vec<u32> = (0..20).map(|index| index * 5).collect();
    let mut options = EngineOptions::default();
    options.exact = true;
    let mut engine = Engine::new(&model, &options).unwrap();
    let (mut cache, mut writer) = (
        engine.new_cache(),
        TraceWriter::create(sandbox.path("t"), &tokens, Precision::F32).unwrap(),
    );
    let record = |hook: Hook, rows: &mut [f32]| {
        fault(hook, rows);
        if recorded(hook) {
            writer.append(hook, rows.len() / tokens.len(), rows).unwrap();
        }
    };
    engine
        .step_with_hooks(&mut [Feed::new(&mut cache, &tokens).logits(Logits::All)], record)
        .unwrap();
    writer.finish().unwrap();
    sandbox.json(&["verify", "-m", &fixture(MODEL), "--reference", "t", "-o", "report"], 1)
}

fn scale(at: &[Hook], factor: f32) -> impl FnMut(Hook, &mut [f32]) {
    move |hook, rows| {
        rows.iter_mut().filter(|_| at.contains(&hook)).for_each(|value| *value *= factor)
    }
}

#[test]
fn every_fixture_passes_on_every_kernel_set() {
    let sandbox = Sandbox::new();
    for kernels in Kernels::available() {
        for (model, trace) in [
            (MODEL, TRACE),
            ("llama-mixed.gguf", "traces/llama-mixed.safetensors"),
            ("llama-odd", "traces/llama-odd.safetensors"),
            ("qwen2", "traces/qwen2.safetensors"),
            ("phi3", "traces/phi3.safetensors"),
            ("gemma2", "traces/gemma2.safetensors"),
            ("gemma3", "traces/gemma3.safetensors"),
            ("qwen3-moe", "traces/qwen3-moe.safetensors"),
            ("mamba", "traces/mamba.safetensors"),
            ("jamba", "traces/jamba.safetensors"),
        ] {
            let report = sandbox.json(
                &[
                    "verify",
                    "-m",
                    &fixture(model),
                    "--reference",
                    &fixture(trace),
                    "--kernels",
                    kernels.name(),
                ],
                0,
            );
            assert_eq!(
                (&report["kernels"], &report["first_failure"]),
                (&json!(kernels.name()), &Value::Null)
            );
            for hook in report["hooks"].as_array().unwrap() {
                // RoPE's limit grows with the position, and any token may be the worst.
                let is_rope = hook["hook"].as_str().unwrap().ends_with("_rope");
                let (key, most) = if is_rope { ("smallest_limit", 2e-6) } else { ("limit", 2e-4) };
                assert!(hook["kernel"][key].as_f64().unwrap() < most, "{model}: {hook}");
            }
        }
    }
}

#[test]
fn a_tenth_of_a_percent_at_any_hook_is_blamed_there_alone() {
    for hook in Model::open(fixture(MODEL))
        .unwrap()
        .config()
        .hooks()
        .into_iter()
        .filter(|hook| hook.layer() != Some(0))
    {
        let report = verify_faulty(|_| true, scale(&[hook], 1.001));
        assert_eq!(report["failures"], json!([hook.to_string()]));
        assert!(cause(&report).ends_with("scale of 1.001"), "{hook}: {}", cause(&report));
    }
}

#[test]
fn two_faults_give_two_names_and_a_subset_gives_spans() {
    let planted = [Point::K.at(0), Point::FfnAct.at(1)];
    assert_eq!(
        verify_faulty(|_| true, scale(&planted, 1.5))["failures"],
        json!(["layers.0.k", "layers.1.ffn_act"])
    );

    let report = verify_faulty(
        |hook| hook.point() == Point::ResidPost || hook == Hook::LOGITS,
        scale(&planted[1..], 1.01),
    );
    assert_eq!(report["failures"], json!(["layers.1.resid_post"]));
    assert!(
        report["first_failure"]["detail"]
            .as_str()
            .unwrap()
            .contains("between layers.0.resid_post and")
    );

    // Without the residual stream, later hooks cannot be cleaned of the fault, and are not blamed for it.
    let report = verify_faulty(
        |hook| hook.point() == Point::FfnNorm || hook == Hook::LOGITS,
        scale(&planted[..1], 1.5),
    );
    assert_eq!(report["failures"], json!(["layers.0.ffn_norm"]));
}

#[test]
fn what_follows_a_nan_is_left_unjudged() {
    let report = verify_faulty(
        |_| true,
        |hook, rows| rows[300] = if hook == Point::FfnUp.at(0) { f32::NAN } else { rows[300] },
    );
    assert_eq!(
        (&report["failures"], &report["first_failure"]["token"]),
        (&json!(["layers.0.ffn_up"]), &json!(1))
    );
    assert!(report["first_failure"]["detail"].as_str().unwrap().contains("channel 140"));
    assert_eq!(report["hooks"][32]["status"], "unjudged");
}

#[test]
fn a_fault_of_no_known_form_gets_a_place_and_no_cause() {
    let scramble = |hook, rows: &mut [f32]| {
        for (token, row) in
            rows.chunks_mut(144).enumerate().skip(7).filter(|_| hook == Point::Attn.at(1))
        {
            row[48..72].rotate_left(token);
        }
    };
    let failure = &verify_faulty(|_| true, scramble)["first_failure"];
    assert_eq!((&failure["cause"], &failure["check"]), (&Value::Null, &json!("reference")));
    assert!(
        failure["detail"]
            .as_str()
            .unwrap()
            .contains("the trace: tokens 7 to 19 (13 of 20); head 2"),
        "{failure}"
    );
}

#[test]
fn a_wrong_setting_is_named_from_the_metadata_or_from_the_numbers() {
    for (right, wrong, hook, named, fitted) in [
        (
            "0.0001",
            "0.001",
            "layers.0.attn_norm",
            "norm_epsilon is",
            "epsilon is 1e-4 instead of 0.001",
        ),
        ("500.0", "10000.0", "layers.0.q_rope", "rope_base is", "base is 500 instead of 10000"),
    ] {
        let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
        sandbox.copy_fixture(MODEL, "m");
        sandbox.write("m/config.json", sandbox.read("m/config.json").replace(right, wrong));
        trace.metadata.remove("config");
        trace.save(&sandbox, "bare");
        for (reference, expected) in [(fixture(TRACE).as_str(), named), ("bare", fitted)] {
            let report = sandbox.json(&["verify", "-m", "m", "--reference", reference], 1);
            assert!(
                report["first_failure"]["hook"] == hook && cause(&report).contains(expected),
                "{}",
                report["first_failure"]
            );
        }
    }
}

#[test]
fn coarse_and_int8_traces_pass_at_their_precision_only() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.dtype = Dtype::BF16;
    trace.metadata.remove("precision");
    trace.save(&sandbox, "coarse");
    sandbox.json(&["verify", "-m", &fixture(MODEL), "--reference", "coarse"], 0);

    let verify = ["verify", "-m", "built-in:Q4_K_M", "--reference", "fast"];
    sandbox
        .run(&["trace", "-m", verify[2], "-p", "Once upon a time, a fox", "-o", "fast"])
        .with_status(0);
    let report = sandbox.json(&verify, 0);
    assert!(report["hooks"][2]["smallest_limit"].as_f64().unwrap() < 2e-5);
    assert!(
        cause(&sandbox.json(&[&verify[..], &["--precision", "f32"]].concat(), 1))
            .contains("--precision int8")
    );
}

#[test]
fn a_reference_from_other_weights_is_status_2_with_or_without_its_hash() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of("builtin/trace.safetensors"));
    sandbox.run(&["quantize", "-q", "Q8_0", "-o", "q.gguf"]).with_status(0);
    for _ in 0..2 {
        trace.save(&sandbox, "t");
        sandbox.run(&["verify", "-m", "q.gguf", "--reference", "t"]).refused_for("--weights");
        trace.metadata.remove("weights_hash");
    }
}

#[test]
fn tokens_are_checked_against_the_text() {
    let (sandbox, trace) = (Sandbox::new(), fixture("builtin/trace.safetensors"));
    let report = sandbox.json(&["verify", "--reference", &trace, "-p", "Once upon a hill"], 1);
    assert_eq!(
        (&report["failures"], &report["first_failure"]["token"]),
        (&json!(["tokens"]), &json!(3))
    );
}

#[test]
fn the_base_shows_faults_of_conversion_that_shared_weights_hide() {
    let (sandbox, trace) = (Sandbox::new(), fixture("traces/llama-mixed.safetensors"));
    let against = |base: &str, status| {
        sandbox.json(
            &["verify", "-m", &fixture("llama-mixed.gguf"), "--base", base, "--reference", &trace],
            status,
        )
    };
    let healthy = against(&fixture(MODEL), 0);
    assert_eq!(healthy["quantization"]["tensors"].as_array().unwrap().len(), 16);

    // The converted file is right about a base whose K has its halves interleaved already.
    sandbox.copy_fixture(MODEL, "base");
    let mut bytes = std::fs::read(sandbox.path("base/model.safetensors")).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = header.info("model.layers.1.self_attn.k_proj.weight").unwrap().data_offsets;
    let matrix = &mut bytes[8 + header_len..][start..end];
    let rows: Vec<_> = matrix.chunks(2 * 96).map(<[u8]>::to_vec).collect();
    for (row, out) in matrix.chunks_mut(2 * 96).enumerate() {
        out.copy_from_slice(&rows[row / 24 * 24 + row % 24 / 2 + row % 2 * 12]);
    }
    sandbox.write("base/model.safetensors", bytes);
    let report = against("base", 1);
    assert!(
        report["failures"] == json!(["layers.1.k"]) && cause(&report).contains("interleaved"),
        "{}",
        report["first_failure"]
    );
}

#[test]
fn names_stay_text_in_every_report() {
    let (sandbox, mut trace, name) = (Sandbox::new(), Edited::of(TRACE), "<b>a&b|*c*");
    trace.row("logits", 3)[0] += 1.0;
    trace.save(&sandbox, name);
    sandbox
        .run(&["verify", "-m", &fixture(MODEL), "--reference", name, "-o", "out"])
        .with_status(1);
    for file in ["out/index.html", "out/junit.xml", "out/report.md"] {
        let text = sandbox.read(file);
        assert!(
            text.contains("&lt;b&gt;a&amp;b")
                && !text.contains("<b>")
                && text.contains("logits is wrong"),
            "{file}"
        );
    }
    assert_eq!(sandbox.read("out/index.html").matches("<svg").count(), 3);
    assert!(
        sandbox.read("out/junit.xml").contains(r#"tests="33""#)
            && sandbox.read("out/report.md").contains(r"\|\*c\*")
    );
}

#[test]
fn an_error_is_a_share_of_the_expected_row() {
    let report = verify_faulty(|_| true, scale(&[Point::V.at(1)], 0.125));
    let hook =
        report["hooks"].as_array().unwrap().iter().find(|it| it["status"] == "fail").unwrap();
    for error in [&report["first_failure"]["error"], &hook["error"], &hook["exact_drift"]] {
        approx::assert_relative_eq!(error.as_f64().unwrap(), 0.875, max_relative = 1e-4);
    }
}

/// A copy of the model, as `m`, with each weight of some BF16 tensors changed.
fn with_weights(is_chosen: fn(&str) -> bool, change: impl Fn(usize, f32) -> f32) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture(MODEL, "m");
    let mut bytes = std::fs::read(sandbox.path("m/model.safetensors")).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    for (_, info) in header.tensors().into_iter().filter(|(name, _)| is_chosen(name)) {
        let data = &mut bytes[8 + header_len..][info.data_offsets.0..info.data_offsets.1];
        for (index, weight) in data.as_chunks_mut().0.iter_mut().enumerate() {
            let changed = change(index, half::bf16::from_le_bytes(*weight).to_f32());
            *weight = half::bf16::from_f32(changed).to_le_bytes();
        }
    }
    sandbox.write("m/model.safetensors", bytes);
    let mut trace = Edited::of(TRACE);
    trace.metadata.remove("weights_hash");
    trace.save(&sandbox, "unmarked");
    sandbox
}

#[test]
fn a_weight_that_is_nan_is_named() {
    let poison = |index, weight| if index == 3 * 96 + 95 { f32::NAN } else { weight };
    let sandbox = with_weights(|name| name.ends_with("1.mlp.up_proj.weight"), poison);
    sandbox.run_line("trace -m m --exact --tokens 1,2,3 -o own").with_status(0);
    sandbox.run_line("trace -m m --exact --tokens 1,2,3 --hooks logits -o last").with_status(0);
    for reference in ["unmarked", "own", "last"] {
        let report = sandbox.json(&["verify", "-m", "m", "--reference", reference], 1);
        let expected = "model.layers.1.mlp.up_proj.weight holds NaN in row 3, column 95";
        assert!(cause(&report).ends_with(expected), "{reference}: {}", cause(&report));
    }
}

#[test]
fn other_weights_are_known_though_the_embedding_or_most_matrices_are_the_same() {
    let jitter =
        |index: usize, weight: f32| weight * (1.0 + (index * index % 13) as f32 / 60.0 - 0.1);
    let sandbox = with_weights(|name| name.ends_with("_proj.weight"), jitter);
    for line in ["verify -m m --reference unmarked", "verify -m m:F32 --reference unmarked"] {
        sandbox.run_line(line).refused_for("made from other weights");
    }
    let sandbox = with_weights(|name| name.ends_with("v_proj.weight"), jitter);
    let report = sandbox.json(&["verify", "-m", "m", "--reference", "unmarked"], 1);
    assert!(report["notes"].to_string().contains("may be made from other weights"));
}
