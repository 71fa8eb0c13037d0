//! The verifier and `diff` as a library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;
use serde_json::{Value, json};
use tokscope_verify::engine::Model;
use tokscope_verify::trace::{Precision, Trace, TraceBuilder};
use tokscope_verify::{Failure, HookResult, Report, Score, Verifier, diff};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

/// PyTorch's trace of `llama-biased`, copied into memory through `edit`.
fn in_memory(edit: impl Fn(&str, &mut [f32])) -> Result<Trace> {
    let file = Trace::open(fixture("traces/llama-biased.safetensors"))?;
    let mut builder = TraceBuilder::new(file.tokens(), Precision::F32)?;
    builder.set_positions(file.positions())?;
    for name in file.names() {
        let mut rows = file.rows(name).unwrap();
        edit(name, &mut rows);
        builder.insert(name, &[file.tokens().len(), file.width(name).unwrap()], &rows)?;
    }
    Ok(builder.build())
}

fn with_wrong_logits() -> Result<Trace> {
    in_memory(|name, rows| rows[0] += if name == "logits" { 1.0 } else { 0.0 })
}

#[test]
fn a_trace_in_memory_is_verified_and_diffed() -> Result<()> {
    let model = Model::open(fixture("llama-biased"))?;
    let file = Trace::open(fixture("traces/llama-biased.safetensors"))?;
    for (trace, blamed) in [(in_memory(|_, _| {})?, &[][..]), (with_wrong_logits()?, &["logits"])] {
        for report in [Verifier::new(&model).check(&trace)?, diff(&file, &trace, None)?] {
            assert_eq!(report.failed_hooks(), blamed, "{report}");
            assert_eq!(report.hooks().len(), file.names().count());
        }
    }
    Ok(())
}

#[test]
fn diff_blames_the_terms_of_the_embedding_before_their_sum() -> Result<()> {
    let names = ["token_embed", "position_embed", "embed", "layers.0.something_new", "logits"];
    let trace = |first: f32| {
        let mut builder = TraceBuilder::new(&[1, 2], Precision::F32)?;
        names.iter().try_for_each(|name| builder.insert(name, &[2, 2], &[first, 2.0, 3.0, 4.0]))?;
        anyhow::Ok(builder.build())
    };
    let report = diff(&trace(0.0)?, &trace(1.0)?, None)?;
    assert_eq!(report.failed_hooks(), names);
    assert_eq!(report.notes(), [""; 0]);
    Ok(())
}

#[test]
fn progress_counts_every_step() -> Result<()> {
    let model = Model::open(fixture("llama-biased"))?;
    let calls = Mutex::new(Vec::new());
    let note = |done, total| calls.lock().unwrap().push((done, total));
    Verifier::new(&model).progress(&note).check(&in_memory(|_, _| {})?)?;
    // Each hook is judged against the trace, and then on the fast path.
    let total = 2 * model.config().hooks().len();
    assert_eq!(calls.into_inner()?, Vec::from_iter((0..=total).map(|done| (done, total))));
    Ok(())
}

#[test]
fn advice_names_no_flag() -> Result<()> {
    let round = |value: &mut f32| *value = half::bf16::from_f32(*value).to_f32();
    let trace =
        in_memory(|name, rows| rows.iter_mut().filter(|_| name == "logits").for_each(round))?;
    let verified = Verifier::new(&Model::open(fixture("llama-biased"))?).check(&trace)?;
    let diffed = diff(&trace, &trace, Some(0.5))?;
    for (report, advice) in [(verified, "precision to bf16"), (diffed, "`Verifier` sees")] {
        let text = report.to_string();
        assert!(text.contains(advice) && !text.contains("--"), "{text}");
    }
    Ok(())
}

fn score_json(score: &Score) -> Value {
    json!({
        "token": score.token(),
        "error": score.error(),
        "limit": score.limit(),
        "largest_error": score.largest_error(),
        "smallest_limit": score.smallest_limit(),
    })
}

fn hook_json(result: &HookResult) -> Value {
    let mut json = result.reference.as_ref().map_or(json!({}), score_json);
    json["hook"] = json!(result.hook);
    json["status"] = json!(result.status);
    json["kernel"] = json!(result.kernel.as_ref().map(score_json));
    json["exact_drift"] = json!(result.exact_drift);
    json["fast_drift"] = json!(result.fast_drift);
    json
}

fn failure_json(failure: &Failure) -> Value {
    let Failure { hook, tensor, token, error, limit, cause, check, detail, .. } = failure;
    json!({"hook": hook, "tensor": tensor, "token": token, "error": error, "limit": limit,
        "cause": cause, "check": check, "detail": detail})
}

/// The report's JSON, rebuilt from its public methods and fields alone.
fn report_json(report: &Report) -> Value {
    let quantization = report.quantization().map(|loss| {
        let tensors = loss.tensors.iter().map(
            |it| json!({"hook": it.hook, "tensor": it.tensor, "dtype": it.dtype, "error": it.error}),
        );
        let layers = loss.layers.iter().map(|it| json!({"hook": it.hook, "error": it.error}));
        json!({"tensors": Value::from_iter(tensors), "layers": Value::from_iter(layers)})
    });
    json!({
        "verdict": report.verdict(),
        "partial": report.is_partial(),
        "unchecked": report.unchecked(),
        "first_failure": report.first_failure().map(failure_json),
        "failures": report.failed_hooks(),
        "failure_details": Value::from_iter(report.failures().iter().map(failure_json)),
        "title": report.title(),
        "kernels": report.kernels(),
        "kv_type": report.kv_type(),
        "device": report.device(),
        "precision": report.precision().to_string(),
        "token_count": report.token_count(),
        "notes": report.notes(),
        "hooks": Value::from_iter(report.hooks().iter().map(hook_json)),
        "quantization": quantization,
    })
}

#[test]
fn a_report_exposes_all_that_its_json_has() -> Result<()> {
    let model = Model::open(fixture("llama-biased"))?;
    // A failure, a base and the fast path leave no field out of the JSON.
    let report = Verifier::new(&model).base(&model).check(&with_wrong_logits()?)?;
    assert_eq!(report_json(&report), serde_json::to_value(&report)?);
    assert!(report.first_failure().is_some() && !report.quantization().unwrap().tensors.is_empty());
    Ok(())
}

/// The names of all that a user of `package` compiles.
fn dependencies(package: &str) -> Result<Vec<String>> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges=normal,build", "--prefix=none", "--package", package])
        .output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout)?;
    Ok(tree.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
}

#[test]
fn the_libraries_compile_no_server_plots_or_command_line() -> Result<()> {
    for (package, has_engine) in [("tokscope-trace", false), ("tokscope-verify", true)] {
        let found = dependencies(package)?;
        let has = |name: &str| found.iter().any(|it| it == name);
        assert!(has("tokscope-base"), "{found:?}");
        assert_eq!(has("tokscope-engine"), has_engine, "{package}");
        for name in ["axum", "plotters", "clap", "indicatif", "ureq", "crossterm"] {
            assert!(!has(name), "{package} depends on {name}");
        }
    }
    Ok(())
}
