use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::Dtype;
use serde_json::json;

use crate::support::{Edited, Sandbox, fixture};

const TRACE: &str = "traces/llama-biased.safetensors";

fn diff_after(change: impl FnOnce(&mut Edited), status: i32) -> serde_json::Value {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    change(&mut trace);
    trace.save(&sandbox, "candidate");
    sandbox.json(&["diff", &fixture(TRACE), "candidate", "-o", "report"], status)
}

#[test]
fn the_engines_own_traces_pass_against_pytorch() {
    let (sandbox, tokens) = (Sandbox::new(), json!(Edited::of(TRACE).tokens).to_string());
    for mode in [&["--exact", "--chunk", "1"][..], &[]] {
        let arguments = [
            "trace",
            "-m",
            &fixture("llama-biased"),
            "--tokens",
            tokens.trim_matches(['[', ']']),
            "-o",
            "ours",
        ];
        sandbox.run(&[&arguments, mode].concat()).with_status(0);
        assert_eq!(
            sandbox.json(&["diff", &fixture(TRACE), "ours"], 0)["hooks"].as_array().unwrap().len(),
            33
        );
    }
}

#[test]
fn one_wrong_row_fails_beside_a_huge_healthy_one() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.row("layers.1.resid_mid", 0)[3] = 1e7;
    trace.save(&sandbox, "a");
    trace.row("layers.1.resid_mid", 6).iter_mut().for_each(|value| *value *= 1.001);
    trace.save(&sandbox, "b");
    let failure = &sandbox.json(&["diff", "a", "b"], 1)["first_failure"];
    assert_eq!((&failure["hook"], &failure["token"]), (&json!("layers.1.resid_mid"), &json!(6)));
    approx::assert_relative_eq!(failure["error"].as_f64().unwrap(), 0.001, max_relative = 1e-3);
}

#[test]
fn values_that_are_not_finite_never_pass_even_on_both_sides() {
    for poison in [f32::NAN, f32::INFINITY] {
        let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
        trace.row("layers.0.v", 2)[0] = poison;
        trace.save(&sandbox, "a");
        assert_eq!(
            sandbox.json(&["diff", "a", "a", "-o", "report"], 1)["failures"],
            json!(["layers.0.v"])
        );
    }
}

#[test]
fn different_tokens_fail_before_any_hook() {
    let failure = &diff_after(|trace| trace.tokens[4] += 1, 1)["first_failure"];
    assert_eq!((&failure["hook"], &failure["token"]), (&json!("tokens"), &json!(4)));
}

#[test]
fn other_float_types_are_judged_at_their_own_precision() {
    for (dtype, name) in [(Dtype::F64, "f32"), (Dtype::F16, "f16"), (Dtype::BF16, "bf16")] {
        let stored_as = |trace: &mut Edited| {
            trace.dtype = dtype;
            trace.metadata.remove("precision");
        };
        assert_eq!(diff_after(stored_as, 0)["precision"], name);
    }
}

#[test]
fn traces_that_cannot_be_compared_are_status_2() {
    let sandbox = Sandbox::new();
    let refused = |change: &dyn Fn(&mut Edited), reason| {
        let mut trace = Edited::of(TRACE);
        change(&mut trace);
        trace.save(&sandbox, "bad");
        sandbox.run(&["diff", &fixture(TRACE), "bad"]).refused_for(reason);
        sandbox
            .run(&["verify", "-m", &fixture("llama-biased"), "--reference", "bad"])
            .refused_for("bad");
    };
    refused(&|trace| trace.hooks.clear(), "share no hook");
    refused(&|trace| trace.hooks.get_mut("logits").unwrap().truncate(11), "131 wide");
    refused(&|trace| trace.tokens[0] = -1, "holds -1");
    refused(&|trace| drop(trace.metadata.insert("version".into(), "2".into())), "newer tokscope");
    refused(&|trace| drop(trace.metadata.insert("precision".into(), "fp4".into())), "--precision");
    sandbox.write("cut", &std::fs::read(fixture(TRACE)).unwrap()[..50_000]);
    sandbox.run(&["diff", "cut", "cut"]).refused_for("cut short");
}

#[test]
fn names_that_are_no_hooks_are_compared_in_the_order_of_their_layers() {
    for (pattern, first, last) in [
        ("gpt2.h.#.ln_1", "gpt2.wte", "gpt2.ln_f"),
        ("block#/fc2", "token_embedding", "a_head"),
        ("ffn_out-#", "inp_embd", "final_norm"),
    ] {
        let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
        let layers = (0..12).map(|layer| pattern.replace('#', &layer.to_string()));
        let names: Vec<_> = [first.into()].into_iter().chain(layers).chain([last.into()]).collect();
        trace.hooks =
            names.iter().map(|name| (name.clone(), trace.hooks["embed"].clone())).collect();
        trace.save(&sandbox, "a");
        for wrong in [&names[3..], &names[..]] {
            wrong.iter().for_each(|name| trace.row(name, 1)[0] += 1.0);
            trace.save(&sandbox, "b");
            assert_eq!(sandbox.json(&["diff", "a", "b"], 1)["failures"], json!(wrong));
        }
    }
}

#[test]
fn a_header_is_measured_before_it_is_read() {
    let (sandbox, len) = (Sandbox::new(), (16u64 << 20) + 1);
    sandbox.write("long", [&len.to_le_bytes()[..], b"{"].concat());
    std::fs::File::options()
        .append(true)
        .open(sandbox.path("long"))
        .unwrap()
        .set_len(8 + len)
        .unwrap();
    sandbox.run(&["diff", "long", "long"]).refused_for("expected at most 16777216");
    let header = json!({"tokens": {"dtype": "U8", "shape": vec![1; 65], "data_offsets": [0, 1]}});
    let header = header.to_string();
    sandbox.write("deep", [&header.len().to_le_bytes(), header.as_bytes(), &[0]].concat());
    sandbox.run(&["diff", "deep", "deep"]).refused_for("has 65 dimensions");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_cut_trace_is_refused_by_name(len in prop_oneof![0..3400usize, 0..160_000usize]) {
        let sandbox = Sandbox::new();
        sandbox.write("cut", &std::fs::read(fixture(TRACE)).unwrap()[..len]);
        prop_assert!(tokscope::Trace::open(sandbox.path("cut")).is_err_and(|error| error.to_string().contains("cut")));
    }

    #[test]
    fn a_damaged_trace_is_judged_or_refused_by_name(at in 0..3400usize, byte in b' '..b'~') {
        let (sandbox, mut bytes) = (Sandbox::new(), std::fs::read(fixture(TRACE)).unwrap());
        bytes[at] = byte;
        sandbox.write("damaged", bytes);
        let reference = tokscope::Trace::open(fixture(TRACE)).unwrap();
        match tokscope::Trace::open(sandbox.path("damaged")).and_then(|trace| tokscope::diff(&reference, &trace, None)) {
            Ok(report) => prop_assert_eq!(report.passed(), report.to_string().contains("PASS")),
            Err(error) => prop_assert!(error.to_string().contains("damaged")),
        }
    }
}
