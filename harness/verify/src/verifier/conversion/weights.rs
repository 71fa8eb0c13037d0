//! Each tensor against the base's, up to the rounding of its type.

use anyhow::{Result, ensure};
use tokscope_engine::{Graph, Model, Node, Tensor};

use super::rounding::{Comparison, row_of};
use crate::verdict::score::RowScore;
use crate::verdict::{Failure, TensorLoss};
use crate::verifier::causes::layouts;
use crate::verifier::non_finite;
use crate::verifier::preflight::Blame;

pub fn compare(model: &Model, base: &Model) -> Result<(Vec<TensorLoss>, Vec<Blame>)> {
    let fix = "name the model that this file was made from";
    let layers = [base, model].map(|model| model.config().layers);
    ensure!(
        layers[0] == layers[1],
        "the base has {} layers but the model has {}; {fix}",
        layers[0],
        layers[1]
    );
    let (mut losses, mut failures) = (Vec::new(), Vec::new());
    let graph = model.graph();
    for node in graph.nodes() {
        let blame = |error, limit, cause| (node.id, Failure::evident(node, error, limit, cause));
        let in_base = base.graph().node(&node.name);
        let mut originals = in_base.into_iter().flat_map(|node| &node.weights);
        let mut pairs: Vec<_> =
            node.weights.iter().map(|ours| (Some(ours), originals.next())).collect();
        pairs.push((None, originals.next()));
        pairs.push((node.bias.as_ref(), in_base.and_then(|node| node.bias.as_ref())));
        let mut loss = None;
        for pair in pairs {
            let (ours, original) = match pair {
                (Some(ours), Some(original)) => (ours, original),
                (Some(extra), None) => {
                    failures.push(blame(
                        1.0,
                        0.0,
                        format!(
                            "the conversion added {}, which the base does not have",
                            extra.name()
                        ),
                    ));
                    continue;
                }
                (None, Some(lost)) => {
                    failures.push(blame(
                        1.0,
                        0.0,
                        format!("the conversion dropped the base's {}", lost.name()),
                    ));
                    continue;
                }
                (None, None) => continue,
            };
            let shapes = [original, ours].map(|tensor| [tensor.rows(), tensor.columns()]);
            // Their rows are tokens, and the vocabularies may differ in their padding.
            let may_be_padded = [graph.token_embedding().id, graph.logits().id].contains(&node.id);
            ensure!(
                shapes[0] == shapes[1] || (may_be_padded && original.columns() == ours.columns()),
                "{} has shape {:?} in the base but {:?} in the model; {fix}",
                ours.name(),
                shapes[0],
                shapes[1]
            );
            let comparison = Comparison::new(ours, original, |row| row_of(original, row));
            if let Some(RowScore { error, limit }) = comparison.excess() {
                let how = explain(graph, node, ours, original, &comparison);
                failures.push(blame(
                    error,
                    limit,
                    format!("the conversion is wrong: {} {how}", ours.name()),
                ));
            }
            // Of a layer's experts, the worst stands for all.
            if ours.rows() > 1
                && loss.as_ref().is_none_or(|it: &TensorLoss| it.error < comparison.error())
            {
                loss = Some(TensorLoss {
                    hook: node.name.clone(),
                    tensor: ours.name().into(),
                    dtype: ours.dtype().to_string(),
                    error: comparison.error(),
                });
            }
        }
        losses.extend(loss);
    }
    Ok((losses, failures))
}

fn explain(
    graph: &Graph,
    node: &Node,
    ours: &Tensor,
    original: &Tensor,
    comparison: &Comparison,
) -> String {
    if let Some(damage) = non_finite::in_tensor(ours) {
        let is_inherited = non_finite::in_tensor(original).is_some();
        return if is_inherited {
            format!("{damage}, and the base is damaged too")
        } else {
            damage
        };
    }
    let matches = |expected_row: &(dyn Fn(usize) -> Vec<f32> + Sync)| {
        Comparison::new(ours, original, expected_row).excess().is_none()
    };
    let mapped = |change: &(dyn Fn(f32) -> f32 + Sync)| {
        matches(&|row| row_of(original, row).into_iter().map(change).collect())
    };
    for (text, order) in layouts::wrong_orders(graph, node) {
        let reordered = |row: usize| match ours.rows() {
            1 => {
                let values = original.to_vec();
                order.iter().map(|&from| values[from]).collect()
            }
            _ => row_of(original, order[row]),
        };
        if matches(&reordered) {
            return format!("matches the base when {text}");
        }
    }
    let (slope, offset) = (comparison.slope() as f32, comparison.mean_offset() as f32);
    if node.is_tied {
        "is used for the output, but the base has an output matrix of its own".into()
    } else if mapped(&|value| value + offset) {
        format!("is the base's with {offset:.4} added to every value")
    } else if mapped(&|value| value * slope) {
        format!("is the base's times {slope:.4}")
    } else {
        format!("differs from the base's by more than rounding to {} explains", ours.dtype())
    }
}
