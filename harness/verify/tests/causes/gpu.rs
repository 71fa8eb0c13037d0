//! Healthy traces from an H100.

use crate::*;

const RUNS: [(&str, Precision); 4] = [
    ("bf16-flash", Precision::BF16),
    ("tf32", Precision::Tf32),
    ("f16-accumulate", Precision::F16Accumulate),
    ("fp8-inputs", Precision::Fp8),
];

fn run(name: &str) -> Recording {
    Recording::of(Trace::open(fixture(&format!("gpu/{name}.safetensors"))).unwrap())
}

#[test]
fn each_passes_at_its_precision_with_all_hooks_or_few() {
    for (name, precision) in RUNS {
        let mut trace = run(name);
        let report = trace.verify(precision);
        assert!(report.passed() && !report.is_partial(), "{name}: {report}");
        trace.hooks.retain(|hook, _| hook.contains("resid") || !hook.starts_with("layers"));
        let report = trace.verify(precision);
        assert!(report.passed(), "{name}: {report}");
        assert_eq!(precision.to_string().parse(), Ok(precision));
    }
}

#[test]
fn faults_below_the_rounding_or_near_it_are_still_caught() {
    for (name, precision, hook, factor) in [
        ("tf32", Precision::Tf32, "layers.1.ffn_up", 1.00002),
        ("tf32", Precision::Tf32, "layers.1.attn", 1.01),
        ("f16-accumulate", Precision::F16Accumulate, "layers.1.ffn_up", 1.005),
        ("fp8-inputs", Precision::Fp8, "layers.1.ffn_up", 1.02),
        ("fp8-inputs", Precision::Fp8, "layers.1.ffn_act", 1.1),
    ] {
        let report = run(name).with(hook, |_, row| scaled(&row, factor)).verify(precision);
        assert!(report.failed_hooks().starts_with(&[hook.into()]), "{name}: {report}");
    }
}

#[test]
fn an_undeclared_rounding_gets_its_own_precision_suggested() {
    for (name, declared, needed) in [
        ("tf32", Precision::F32, "precision to tf32"),
        ("fp8-inputs", Precision::BF16, "precision to fp8"),
    ] {
        let report = run(name).verify(declared);
        assert!(report.failures()[0].cause.is_some(), "{report}");
        for Failure { hook, cause, detail, .. } in report.failures().iter().take(12) {
            let advice = cause.as_ref().unwrap_or(detail);
            assert!(
                advice.contains(needed) && !advice.contains("int8"),
                "{name}, {hook}: {advice}"
            );
        }
    }
    // At this width f16's limits hide the sums' rounding, so finer ones are declared.
    let cause = run("f16-accumulate").failure("layers.0.q").cause.unwrap();
    assert!(cause.contains("every 16 terms") && cause.contains("to f16-accumulate"), "{cause}");
}
