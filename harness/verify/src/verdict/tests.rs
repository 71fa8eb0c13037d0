use tokscope_trace::Precision;

use super::kinds::{Kinds, layer_in};
use super::score::{RowScore, Score};
use super::{Check, Failure, HookResult, Report, Status};

const TOKENS: usize = 32;

fn add(report: &mut Report, hook: &str, failing: std::ops::Range<usize>, cause: Option<&str>) {
    let row = |token| RowScore { error: f64::from(failing.contains(&token)), limit: 0.1 };
    let score = Score((0..TOKENS).map(row).collect());
    if let Some(failure) = score.failure(hook) {
        let (cause, check) = (cause.map(str::to_owned), Some(Check::Reference));
        report.blame(Failure {
            cause,
            check,
            tensor: Some(format!("t_{}", report.hooks.len())),
            ..failure
        });
    }
    let status = if score.fails() { Status::Fail } else { Status::Pass };
    report.hooks.push(HookResult::new(hook, status, Some(score)));
}

fn report() -> Report {
    Report::new("title".into(), Precision::F32, TOKENS)
}

fn extents(report: &Report) -> Vec<String> {
    let faults = report.faults();
    faults.iter().map(|it| it.extent().unwrap_or_else(|| it.first().hook.clone())).collect()
}

#[test]
fn failures_without_a_cause_join_the_fault_whose_tokens_they_share() {
    let mut report = report();
    for layer in 0..30 {
        let cause = format!("it reads transformer.h.{layer}.ln_1");
        let cause = (layer < 12).then_some(cause.as_str());
        add(&mut report, &format!("transformer.h.{layer}.attn.c_proj"), 16..29, cause);
        add(&mut report, &format!("transformer.h.{layer}.mlp"), 0..usize::from(layer == 20), None);
    }
    assert_eq!(
        extents(&report),
        ["attn.c_proj, all 30 layers, tokens 16 to 28", "transformer.h.20.mlp"]
    );
    let text = report.to_string();
    for part in [
        "transformer.h.0.attn.c_proj (your t_0) is wrong from token 16 on",
        "it reads transformer.h.0.ln_1 (cause confirmed in layers 0 to 11)",
        "transformer.h.20.mlp (your t_41) is wrong",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(report.summary().rows.len(), 2);
}

#[test]
fn other_causes_or_other_tokens_are_other_faults() {
    let mut report = report();
    for (layer, tokens, cause) in [
        (0, 16..32, Some("a scale of 2")),
        (1, 16..32, Some("a scale of 3")),
        (2, 16..32, Some("a scale of 2")),
        (3, 0..4, None),
        (4, 0..0, None),
    ] {
        add(&mut report, &format!("layers.{layer}.q"), tokens, cause);
    }
    assert_eq!(extents(&report), ["q, layers 0, 2, tokens 16 to 31", "layers.1.q", "layers.3.q"]);
}

#[test]
fn any_modules_path_has_a_layer_and_a_kind() {
    let kinds = Kinds::of(&report());
    let cases = [
        ("layers.3.q_rope", Some(3), "q_rope"),
        ("model.decoder.layers.12.self_attn:queries", Some(12), "self_attn:queries"),
        ("gpt2.h.4", Some(4), "layer"),
        ("gpt2.h.4:input", Some(4), "layer:input"),
        ("model.layers.1.mlp.experts.7.w1", Some(1), "mlp.experts.*.w1"),
        ("blocks.2.mlp.0", Some(2), "mlp.0"),
        ("transformer.ln_f:0", None, "transformer.ln_f:0"),
    ];
    for (name, layer, kind) in cases {
        assert_eq!((layer_in(name), kinds.name(name).as_str()), (layer, kind));
    }
}

#[test]
fn two_stacks_of_layers_are_kept_apart() {
    let mut report = report();
    for name in ["encoder.0.ffn", "encoder.1.ffn", "decoder.0.ffn"] {
        add(&mut report, name, 0..TOKENS, None);
    }
    assert_eq!(extents(&report), ["encoder.*.ffn, all 2 layers, all 32 tokens", "decoder.0.ffn"]);
}

#[test]
fn a_failing_kernel_brings_the_kernels_columns_back() {
    let mut report = report().judging_the_trace();
    report.kernels = Some("scalar");
    add(&mut report, "layers.0.q", 0..0, None);
    report.hooks[0].kernel = report.hooks[0].reference.clone();
    assert!(!report.to_string().contains("kernel"));
    report.hooks[0].kernel = Some(Score(vec![RowScore { error: 1.0, limit: 0.1 }]));
    assert!(report.to_string().contains("kernel error"));
}
