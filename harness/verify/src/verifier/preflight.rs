//! What must agree before activations are worth comparing: shapes, tokens and settings.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};
use tokscope_engine::internal::Op;
use tokscope_engine::{Config, Graph, Hook, Model, Node, NodeId};
use tokscope_trace::Trace;
use tokscope_trace::order::layer_of;

use crate::verdict::{Check, Failure};

/// A difference in the files, placed at the first hook that it touches.
pub type Blame = (NodeId, Failure);

pub fn check_shapes(model: &Model, trace: &Trace) -> Result<()> {
    let (config, graph) = (model.config(), model.graph());
    let name = &trace.name;
    // A hook that the model lacks is a sign of another model. Any other name is ignored.
    let is_hook = |name: &str| graph.node(name).is_some() || name.parse::<Hook>().is_ok();
    if !trace.names().any(is_hook) {
        let found: Vec<_> = trace.names().take(3).collect();
        bail!(
            "{name}: found no hook, so nothing can be compared; expected names such as layers.0.q, not {found:?}"
        );
    }
    for (hook, table) in trace.tables().iter().filter(|(hook, _)| is_hook(hook)) {
        let fix = "use a trace of this model";
        let Some(&Node { width, .. }) = graph.node(hook) else {
            let is_beyond = layer_of(hook).is_some_and(|layer| layer >= config.layers);
            let size =
                if is_beyond { format!(" of {} layers", config.layers) } else { String::new() };
            bail!("{name}: found {hook}, which this model{size} does not have; {fix}");
        };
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

/// The first node that two graphs compute differently, or that only the first has.
pub fn first_difference(ours: &Graph, theirs: &Graph) -> Option<NodeId> {
    let is_same = |node: &&Node| {
        theirs.node(&node.name).is_some_and(|other| {
            let names =
                |graph: &Graph, node| Vec::from_iter(graph.inputs(node).map(Node::to_string));
            node.op == other.op && names(ours, node) == names(theirs, other)
        })
    };
    ours.nodes().iter().find(|node| !is_same(node)).map(|node| node.id)
}

/// A failure at the first hook that each differing setting touches. For a setting that only its
/// family understands, that is `suspect`.
pub fn compare_settings(
    model: &Model,
    other_name: &str,
    other: &Map<String, Value>,
    suspect: Option<NodeId>,
) -> Vec<Blame> {
    let compare = |(key, ours): (String, Value)| {
        let theirs = other.get(&key).filter(|theirs| differ(&ours, theirs))?;
        let node = first_touched(model, &key, suspect)?;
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
        Some((node.id, Failure::evident(node, distance(&ours, theirs).unwrap_or(1.0), 0.0, cause)))
    };
    settings_of(model.config()).into_iter().filter_map(compare).collect()
}

/// The first node that a setting bears on. `None` if it changes no value.
fn first_touched<'a>(model: &'a Model, setting: &str, suspect: Option<NodeId>) -> Option<&'a Node> {
    let graph = model.graph();
    let has_window = |node: &Node| node.layer.and_then(|it| model.config().window_at(it)).is_some();
    let is_attention = |node: &Node| matches!(node.op, Op::Attention(_));
    let touches = |node: &Node| match setting {
        "norm_epsilon" => node.op.is_norm(),
        "heads" | "kv_heads" | "head_dim" => matches!(node.op, Op::Rope { .. }),
        _ if setting.starts_with("rope_") => {
            matches!(node.op, Op::Rope { .. }) && !has_window(node)
        }
        "attention_scale" | "score_cap" | "window" => is_attention(node),
        "experts" => matches!(node.op, Op::ExpertWeights { .. }),
        "state_space" => matches!(node.role(), "ssm_in" | "ssm_q"),
        "logit_cap" => node.id == graph.logits().id,
        _ => suspect.map_or(node.is_for_logits, |id| id == node.id),
    };
    let is_rope = |node: &Node| setting.starts_with("rope_") && matches!(node.op, Op::Rope { .. });
    let first = |holds: &dyn Fn(&Node) -> bool| graph.nodes().iter().find(|node| holds(node));
    let found = first(&touches).or(first(&is_rope)).or(first(&is_attention));
    (setting != "context_length").then(|| found.unwrap_or(graph.logits()))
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
