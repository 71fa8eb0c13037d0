//! Tells a trace that was made from other weights from one with a fault.

use anyhow::Result;
use tokscope_engine::{Model, Node, NodeId};
use tokscope_trace::Trace;

use super::finding::Findings;
use super::reference_check::ReferenceCheck;
use super::span::{Span, recorded};
use crate::weights_id;

/// The trace was made from other weights, so it says nothing about the engine.
#[derive(Debug)]
pub struct OtherWeights(pub String);

impl std::fmt::Display for OtherWeights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OtherWeights {}

/// Whether the trace is known to come from this model's weights. An error if it is known not to.
pub fn by_hash(model: &Model, trace: &Trace, notes: &mut Vec<String>) -> Result<bool> {
    let Some(theirs) = trace.metadata().get(weights_id::VALUES_KEY) else { return Ok(false) };
    let ours = weights_id::of_values(model);
    // Another producer may use the key for a hash of its own kind.
    if theirs.len() != ours.len() || *theirs == ours {
        return Ok(*theirs == ours);
    }
    let same_files =
        |theirs: &String| weights_id::of_files(model).is_ok_and(|ours| ours == *theirs);
    if trace.metadata().get(weights_id::FILES_KEY).is_some_and(same_files) {
        notes.push("both sides read the same file but decode it to different weights, so one of their decoders is wrong".into());
        return Ok(true);
    }
    let source =
        trace.metadata().get("model").map(|model| format!(", from {model:?}")).unwrap_or_default();
    Err(OtherWeights(format!(
        "{} was made from other weights (hash {theirs}{source}; this model's is {ours})",
        trace.name
    ))
    .into())
}

/// Without a hash, other weights show as failures with no cause wherever weights are used, while
/// the other operations are clean. That is an error if every matrix in the layers is off, and a
/// note if only some are, or if the trace cannot show each alone.
pub fn by_failures(
    model: &Model,
    trace: &Trace,
    check: &ReferenceCheck<'_>,
    findings: &Findings,
) -> Result<Option<String>> {
    let failures = &findings.failures;
    let graph = model.graph();
    let has_weights = |id: &NodeId| !graph[*id].weights.is_empty();
    let uses_weights = |id: &NodeId| {
        has_weights(id) || Span::ending_at(&graph[*id], graph, trace).hidden.iter().any(has_weights)
    };
    // Other weights are wrong for every token, unlike a fault of some chunks or of decode.
    let is_everywhere = |id: &NodeId| {
        let score = &findings.scores[id];
        score.0.iter().all(|row| row.fails() || row.error > score.largest_error() / 100.0)
    };
    let is_unexplained =
        |id: &NodeId| failures.get(id).is_some_and(|it| it.cause.is_none() && is_everywhere(id));
    // Only the first failures are diagnosed, so it is among those that causes are counted.
    let diagnosed: Vec<_> = findings.diagnosed().collect();
    let unexplained: Vec<_> = diagnosed.iter().filter(|hook| is_unexplained(hook)).collect();
    if unexplained.len() < 2
        || 2 * unexplained.len() < diagnosed.len()
        || !failures.keys().all(uses_weights)
        || check.engine_is_wrong(&graph[*unexplained[0]], &[0])
    {
        return Ok(None);
    }
    // The embedding, the output matrix and routers are often left as they were.
    let is_layer_matrix =
        |node: &&Node| node.layer.is_some() && node.op.is_matmul() && node.role() != "router";
    let nodes = recorded(graph, trace).map(|(node, _)| node);
    let matrices: Vec<_> = nodes.filter(is_layer_matrix).map(|node| node.id).collect();
    if !findings.may_be_rounding && matrices.len() >= 3 && matrices.iter().all(is_unexplained) {
        return Err(OtherWeights(format!(
            "{} seems to be made from other weights, or by a wrong decoder of these: all {} matmuls in the layers are off, and the operations without weights are clean",
            trace.name,
            matrices.len()
        ))
        .into());
    }
    Ok(Some("only operations that use weights fail, mostly with no known cause, so the trace may be made from other weights, such as another quantization or a fine-tune".into()))
}
