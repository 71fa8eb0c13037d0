//! Hypotheses about a matrix product.

use ndarray::Axis;
use tokscope_engine::{Hook, Point};

use super::misreadings::misreadings;
use super::{Evidence, Hypothesis, layouts};
use crate::verify::oracle::Operation;
use crate::verify::oracle::projection::Projection;
use crate::verify::oracle::rounding::Rounding;

pub(super) fn hypotheses<'a>(
    evidence: &Evidence<'a>,
    right: &Projection<'a>,
) -> Vec<Hypothesis<'a>> {
    let (model, hook, weights) = (evidence.site.model, evidence.site.hook, right.weights);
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
            model.config().score_cap.map(|cap| changed(text, &|it| it.cap = Some(cap.into()))),
        );
    }
    for (text, order) in layouts::wrong_orders(model.config(), hook) {
        all.push(evidence.followed_by(text, move |rows| rows.select(Axis(1), &order)));
    }
    if weights.rows() == weights.columns() {
        all.push(changed("the matrix is transposed", &|it| it.transposed = true));
    }
    for other in look_alikes(hook) {
        let Some(found) = model
            .weight(other)
            .filter(|it| (it.rows(), it.columns()) == (weights.rows(), weights.columns()))
        else {
            continue;
        };
        let text = match other {
            Hook::EMBED => {
                "the embedding is used for the output matrix, which is not tied to it".into()
            }
            _ => format!("the weights of {other} are used"),
        };
        let swapped = right.with_weights(found, model.bias(other));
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
            "the input is rounded to {rounding}; if that is meant, pass --precision {precision}"
        );
        let rounded =
            evidence.site.with_products(|it| (it.rounding, it.ties_in_doubt) = (rounding, true));
        all.push(evidence.changed(text, rounded.operation));
    }
    all
}

/// The matrices that are easily taken for this one.
fn look_alikes(hook: Hook) -> Vec<Hook> {
    let Some(layer) = hook.layer() else { return vec![Hook::EMBED] };
    let sibling = match hook.point() {
        Point::Q => Point::K,
        Point::K => Point::V,
        Point::V => Point::K,
        Point::FfnGate => Point::FfnUp,
        Point::FfnUp => Point::FfnGate,
        Point::SsmIn => Point::SsmGate,
        Point::SsmGate => Point::SsmIn,
        Point::SsmB => Point::SsmC,
        Point::SsmC => Point::SsmB,
        _ => Point::Q,
    };
    let layers =
        [Some(layer + 1), layer.checked_sub(1), (layer > 1).then_some(0)].into_iter().flatten();
    layers.map(|layer| hook.point().at(layer)).chain([sibling.at(layer)]).collect()
}
