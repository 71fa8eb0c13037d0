//! Hypotheses about a matmul.

use ndarray::{Array1, Axis};
use tokscope_engine::{DType, Node};

use super::misreadings::misreadings;
use super::{Case, Evidence, Fit, Freedom, Hypothesis, generic, layouts};
use crate::verifier::oracle::projection::{Projection, matrix_rows};
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Operation, Rows, Site};
use crate::wording::SET_PRECISION;

/// Larger matrices are not copied into another layout.
const MOST_RESHAPED: usize = 1 << 22;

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
    } else if weights.rows() * weights.columns() <= MOST_RESHAPED {
        all.extend([false, true].map(|is_stored_transposed| {
            let text = "the matrix is read in the wrong layout, transposed: row-major for column-major, or the reverse";
            Hypothesis::predicting(text, move |tokens, rows| {
                let matrix = matrix_rows(weights, 0..weights.rows(), None);
                let (outputs, inputs) = matrix.dim();
                let misread = Rows::from_shape_fn(matrix.dim(), |(row, column)| {
                    match is_stored_transposed {
                        true => matrix[((row * inputs + column) % outputs, (row * inputs + column) / outputs)],
                        false => matrix[((column * outputs + row) / inputs, (column * outputs + row) % inputs)],
                    }
                });
                rows + site.input(0, tokens).dot(&(misread - matrix).t())
            })
        }));
    }
    for other in look_alikes(site) {
        let text = match other.id == site.graph().token_embedding().id {
            true => "the embedding is used for the output matrix, which is not tied to it".into(),
            false => format!("the weights of {other} are used"),
        };
        let swapped = right.with_weights(&other.weights[0], other.bias.as_ref());
        all.push(evidence.changed(text, Operation::Project(swapped)));
    }
    for (text, misreading) in misreadings(weights.dtype()) {
        all.push(changed(text, &|it| it.misreading = Some(misreading)));
    }
    all.extend(other_roundings(evidence));
    all
}

pub(super) fn other_roundings<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let mut roundings = Vec::from(Rounding::TF32.map(|rounding| (rounding, "tf32")));
    // f16 has as many bits as TF32, so only the weights' type says which is likelier.
    let place = if site.node.weights[0].dtype() == DType::F16 { 0 } else { roundings.len() };
    roundings.insert(place, (Rounding::F16, "f16"));
    roundings.push((Rounding::BF16, "bf16"));
    let int8 = [Rounding::GROUPS_OF_32, Rounding::Q8_0, Rounding::Q8_K, Rounding::WHOLE_ROW];
    roundings.extend(int8.map(|rounding| (rounding, "int8")));
    roundings.extend(Rounding::fp8(site).map(|rounding| (rounding, "fp8")));
    let mut all = Vec::new();
    for (rounding, precision) in roundings {
        let what = if precision == "tf32" { "both operands are" } else { "the input is" };
        let text =
            format!("{what} rounded to {rounding}; if that is meant, {SET_PRECISION} {precision}");
        let rounded =
            evidence.site.with_matmuls(|it| (it.rounding, it.ties_in_doubt) = (rounding, true));
        all.push(evidence.changed(text, rounded.operation));
    }
    all
}

/// Matmuls with one input are often one matrix, whose output can be split at the wrong places.
pub(super) fn from_fused(site: &Site<'_>, case: &Case<'_>) -> Option<Fit> {
    let sample = &case.failing;
    let is_sibling =
        |node: &&Node| node.kind() == site.node.kind() && node.inputs == site.node.inputs;
    let mut siblings: Vec<_> = site.layer_nodes().filter(is_sibling).collect();
    siblings.sort_by_key(|node| node.id != site.node.id);
    if siblings.len() < 2 || sample.distinct_rows() < 3 {
        return None;
    }
    let parts: Vec<_> = siblings
        .iter()
        .map(|node| Site::new(site.model, node, site.values).evaluate(&sample.tokens))
        .collect();
    let fused =
        ndarray::concatenate(Axis(1), &Vec::from_iter(parts.iter().map(|it| it.view()))).ok()?;
    let order = generic::permutation(&fused, &sample.observed, &Array1::ones(sample.tokens.len()))?;
    let to = order.iter().position(|&from| from >= case.width())?;
    let mut channels = siblings.iter().flat_map(|node| (0..node.width).map(move |it| (node, it)));
    let (node, from) = channels.nth(order[to])?;
    let text = format!(
        "a fused matmul's output is split in the wrong layout or order: channel {to} holds channel {from} of {node}"
    );
    case.confirm(&text, Freedom::PerToken, fused.select(Axis(1), &order))
}

/// The nodes whose matrices are easily taken for this one's: those of its shape in its layer, and
/// those of its role in the layers beside it and in the first.
pub(super) fn look_alikes<'a>(site: &Site<'a>) -> Vec<&'a Node> {
    let node = site.node;
    let Some(layer) = node.layer else {
        let is_output = node.id == site.graph().logits().id;
        return Vec::from_iter(is_output.then(|| site.graph().token_embedding()));
    };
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
