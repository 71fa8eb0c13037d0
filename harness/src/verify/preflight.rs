//! What must agree before activations are worth comparing: shapes, tokens and settings.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};
use tokscope_engine::{Config, Hook, Point};

use crate::trace::Trace;
use crate::verdict::{Check, Failure};

/// A difference in the files, placed at the first hook that it touches.
pub type Blame = (Hook, Failure);

pub fn check_shapes(config: &Config, trace: &Trace) -> Result<()> {
    let name = &trace.name;
    if trace.hooks.is_empty() {
        let found: Vec<_> = trace.others.keys().take(3).collect();
        bail!(
            "{name}: found no hook, so nothing can be compared; expected names such as layers.0.q, not {found:?}"
        );
    }
    let hooks = config.hooks();
    for (hook, table) in &trace.hooks {
        let fix = "use a trace of this model";
        ensure!(
            hooks.binary_search(hook).is_ok(),
            "{name}: found {hook}, which this model of {} layers does not have; {fix}",
            config.layers
        );
        let width = config.width(hook.point());
        ensure!(
            table.width == width,
            "{name}: {hook} is {} wide, expected {width}; {fix}",
            table.width
        );
    }
    if let Some(token) = trace.tokens().iter().find(|&&token| token as usize >= config.vocab_size) {
        bail!(
            "{name}: found token {token}, expected ids below {}; use a trace of this model",
            config.vocab_size
        );
    }
    Ok(())
}

/// `ours` is what the model's tokenizer makes of the trace's text.
pub fn compare_tokens(ours: &[u32], theirs: &[u32]) -> Option<Failure> {
    let mut failure =
        Failure::in_inputs("tokens", [("the model's tokenizer", ours), ("the trace", theirs)])?;
    let extra_start = |name: &str, longer: &[u32], shorter: &[u32]| {
        let (first, _) = longer.split_first().filter(|(_, rest)| *rest == shorter)?;
        Some(match shorter.first() == Some(first) {
            true => format!("{name} has the beginning token, {first}, twice"),
            false => format!("only {name} puts a beginning token, {first}, before the text"),
        })
    };
    let reason = extra_start("the trace", theirs, ours)
        .or_else(|| extra_start("the model's tokenizer", ours, theirs));
    let reason = reason
        .unwrap_or_else(|| "the same text is cut differently, as by another pre-tokenizer".into());
    failure.cause = failure.cause.map(|cause| format!("{cause}; {reason}"));
    Some(Failure { check: Some(Check::Reference), ..failure })
}

pub fn settings_of(config: &Config) -> Map<String, Value> {
    serde_json::to_value(config)
        .ok()
        .and_then(|value| value.as_object().cloned())
        .unwrap_or_default()
}

/// A failure at the first hook that each differing setting touches.
pub fn compare_settings(
    config: &Config,
    other_name: &str,
    other: &Map<String, Value>,
) -> Vec<Blame> {
    let compare = |(key, ours): (String, Value)| {
        let theirs = other.get(&key).filter(|theirs| differ(&ours, theirs))?;
        let hook = match key.as_str() {
            "context_length" => return None,
            "norm_epsilon" => Point::AttnNorm.at(0),
            "heads" | "kv_heads" | "head_dim" => Point::QRope.at(0),
            rope if rope.starts_with("rope_") => Point::QRope.at((0..config.layers)
                .find(|&layer| config.window_at(layer).is_none())
                .unwrap_or(0)),
            "attention_scale" | "score_cap" | "window" => Point::Attn.at(0),
            "experts" => first_with(config, Point::ExpertWeights),
            "state_space" => first_with(config, Point::SsmIn),
            "logit_cap" => Hook::LOGITS,
            _ => Hook::FINAL_NORM,
        };
        let hook = if config.has(hook) { hook } else { first_with(config, Point::Attn) };
        let shown = |value: &Value| match value.as_f64().map(|number| number as f32) {
            Some(small) if small < 0.01 => format!("{small:e}"),
            Some(number) => number.to_string(),
            None => format!("{:.120}", value.to_string()),
        };
        let cause = format!(
            "the configuration differs: {key} is {} in the model but {} in {other_name}",
            shown(&ours),
            shown(theirs)
        );
        Some((hook, Failure::evident(hook, distance(&ours, theirs).unwrap_or(1.0), 0.0, cause)))
    };
    settings_of(config).into_iter().filter_map(compare).collect()
}

fn first_with(config: &Config, point: Point) -> Hook {
    config.hooks().into_iter().find(|hook| hook.point() == point).unwrap_or(Hook::FINAL_NORM)
}

fn distance(a: &Value, b: &Value) -> Option<f64> {
    let (a, b) = (a.as_f64()?, b.as_f64()?);
    Some(if a == b { 0.0 } else { (a - b).abs() / a.abs().max(b.abs()) })
}

/// Numbers that two programs derive in f32 may differ in their last digits.
fn differ(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() != b.len()
                || a.iter().zip(b).any(|(a, b)| distance(a, b).map_or(a != b, |gap| gap > 1e-5))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.iter().any(|(key, a)| b.get(key).is_none_or(|b| differ(a, b)))
        }
        _ => distance(a, b).map_or(a != b, |gap| gap > 2e-7),
    }
}
