//! Hypotheses about a matmul.

use ndarray::Axis;
use tokscope_engine::Node;

use super::misreadings::misreadings;
use super::{Evidence, Hypothesis, layouts};
use crate::verifier::oracle::projection::Projection;
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Operation, Site};
use crate::wording::SET_PRECISION;

pub(super) fn hypotheses<'a>(
    evidence: &Evidence<'a>,
    right: &Projection<'a>,
) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let weights = right.weights;
    let changed = |text: &str, change: &dyn Fn(&mut Projection<'a>)| {
        evidence.changed(text, Operation::Project(right.but(change)))
    };
    let mut all = Vec::new();
    if let Some(bias) = &right.bias {
        all.push(changed("the bias is dropped", &|it| it.bias = None));
        all.push(changed("the bias is added twice", &|it| it.bias = Some(bias * 2.0)));
    }
    if right.cap.is_some() {
        all.push(changed("the logits are not soft-capped", &|it| it.cap = None));
        let text = "the logits are soft-capped with attention's cap";
        all.extend(
            site.model.config().score_cap.map(|cap| changed(text, &|it| it.cap = Some(cap.into()))),
        );
    }
    for (text, order) in layouts::wrong_orders(site.graph(), site.node) {
        all.push(Hypothesis::after(text, move |rows| rows.select(Axis(1), &order)));
    }
    if weights.rows() == weights.columns() {
        all.push(changed("the matrix is transposed", &|it| it.transposed = true));
    }
    for other in look_alikes(site) {
        let text = match other.id == site.graph().token_embedding().id {
            true => "the embedding is used for the output matrix, which is not tied to it".into(),
            false => format!("the weights of {other} are used"),
        };
        let swapped = right.with_weights(&other.weights[0], other.bias.as_ref());
        all.push(evidence.changed(text, Operation::Project(swapped)));
    }
    // A loop that stops short: at the last whole vector or block, or one before it.
    let mut ends: Vec<_> =
        [1, 4, 8, 16, 32, 64, 256].map(|stride| (weights.columns() - 1) / stride * stride).into();
    ends.dedup();
    for end in ends {
        all.push(changed(
            &format!("the last {} input channels are left out of the sum", weights.columns() - end),
            &|it| it.columns = end,
        ));
    }
    for (text, misreading) in misreadings(weights.dtype()) {
        all.push(changed(text, &|it| it.misreading = Some(misreading)));
    }
    all.extend(other_roundings(evidence));
    all
}

pub(super) fn other_roundings<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let mut all = Vec::new();
    for (rounding, precision) in [
        (Rounding::F16, "f16"),
        (Rounding::BF16, "bf16"),
        (Rounding::GROUPS_OF_32, "int8"),
        (Rounding::Q8_0, "int8"),
        (Rounding::Q8_K, "int8"),
        (Rounding::WHOLE_ROW, "int8"),
    ] {
        let text = format!(
            "the input is rounded to {rounding}; if that is meant, {SET_PRECISION} {precision}"
        );
        let rounded =
            evidence.site.with_matmuls(|it| (it.rounding, it.ties_in_doubt) = (rounding, true));
        all.push(evidence.changed(text, rounded.operation));
    }
    all
}

/// The nodes whose matrices are easily taken for this one's: those of its shape in its layer, and
/// those of its role in the layers beside it and in the first.
pub(super) fn look_alikes<'a>(site: &Site<'a>) -> Vec<&'a Node> {
    let node = site.node;
    let Some(layer) = node.layer else { return vec![site.graph().token_embedding()] };
    let shape =
        |node: &Node| (node.weights.len(), node.weights[0].rows(), node.weights[0].columns());
    let is_near = |other: &Node| match other.layer {
        Some(other_layer) if other_layer == layer => other.id != node.id,
        Some(other_layer) => {
            other.role() == node.role() && (other_layer == 0 || other_layer.abs_diff(layer) == 1)
        }
        None => false,
    };
    let is_alike = |other: &&Node| {
        is_near(other) && other.kind() == node.kind() && shape(other) == shape(node)
    };
    site.graph().nodes().iter().filter(is_alike).collect()
}
