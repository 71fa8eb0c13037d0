//! Hypotheses about a norm.

use itertools::Itertools;
use tokscope_engine::Node;
use tokscope_engine::internal::Op;

use super::{Evidence, Freedom, Hypothesis, tidy};
use crate::verifier::oracle::pointwise::{Activation, Norm};
use crate::verifier::oracle::{Operation, Site, vector_of};

pub(super) fn hypotheses<'a>(evidence: &Evidence<'a>, norm: &Norm) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, norm: Norm| evidence.changed(text, Operation::Norm(norm));
    let weighted = |text: &str, weight| changed(text, Norm { weight, ..norm.clone() });
    let mean = match norm.subtracts_mean {
        true => "the mean is not subtracted, as in RMSNorm",
        false => "the mean is subtracted, as in LayerNorm",
    };
    let mut all = vec![
        weighted(
            "1 is added to the norm's weights, as Gemma does, once too often",
            &norm.weight + 1.0,
        ),
        weighted("the norm's weights lack the 1 that should be added to them", &norm.weight - 1.0),
        weighted("the norm's weights are not applied", &norm.weight * 0.0 + 1.0),
        changed(mean, Norm { subtracts_mean: !norm.subtracts_mean, ..norm.clone() }),
        changed(
            "epsilon is added outside the square root",
            Norm { epsilon_outside_root: true, ..norm.clone() },
        ),
        changed("the norm has no epsilon", Norm { epsilon: 0.0, ..norm.clone() }),
    ];
    if norm.subtracts_mean {
        all.push(changed(
            "the variance is divided by one less than the width",
            Norm { is_unbiased: true, ..norm.clone() },
        ));
    }
    if norm.bias.is_some() {
        all.push(changed("the bias is dropped", Norm { bias: None, ..norm.clone() }));
    }
    if norm.span < evidence.site.node.width {
        all.push(changed(
            "the norm spans all heads or groups together, not each alone",
            Norm { span: usize::MAX, ..norm.clone() },
        ));
    }
    let width = evidence.site.node.width;
    for span in [8, 16, 32, 64, 128, width / 2].into_iter().unique() {
        let text =
            format!("the norm is taken over each {span} channels alone, not over the whole row");
        let is_part = 0 < span && span < norm.span && norm.span.is_multiple_of(span);
        all.extend(is_part.then(|| changed(&text, Norm { span, ..norm.clone() })));
    }
    all.extend(other_counts(evidence, norm));
    for other in look_alikes(evidence, norm) {
        let swapped = Norm {
            weight: vector_of(&other.weights[0]),
            bias: other.bias.as_ref().map(vector_of),
            ..norm.clone()
        };
        all.push(changed(&format!("the weights of {other} are used"), swapped));
    }
    all.push(evidence.changed("the norm is left out", Operation::Add(vec![1.0])));
    all.extend(other_residual(evidence));
    all.extend(gated_late(evidence));
    let epsilon = fitted_epsilon(evidence, norm);
    if epsilon > 1e-3 * norm.epsilon {
        let text = format!(
            "the norm's epsilon is {} instead of {}",
            tidy(epsilon, 2),
            tidy(norm.epsilon, 3)
        );
        all.push(changed(&text, Norm { epsilon, ..norm.clone() }).fitted(Freedom::OneNumber));
    }
    all
}

/// Dividing the squares by another count is the same as scaling epsilon and the weights.
fn other_counts<'a>(evidence: &Evidence<'a>, norm: &Norm) -> Vec<Hypothesis<'a>> {
    let padded = [16, 32, 64, 128, 256].map(|block| norm.span.next_multiple_of(block));
    let counts = padded.into_iter().chain([1]).unique().filter(|&count| count != norm.span);
    let dividing_by = |count: usize| {
        let ratio = count as f64 / norm.span as f64;
        let text = format!(
            "the norm's sum of squares is divided by {count} instead of {}, as when it is taken over a padded row or not averaged, which is a scale of about {}",
            norm.span,
            tidy(ratio.sqrt(), 4)
        );
        let wrong = Norm {
            weight: &norm.weight * ratio.sqrt(),
            epsilon: norm.epsilon * ratio,
            ..norm.clone()
        };
        evidence.changed(text, Operation::Norm(wrong))
    };
    counts.map(dividing_by).collect()
}

/// The norms of the same size in this layer and those beside it.
fn look_alikes<'a>(evidence: &Evidence<'a>, norm: &Norm) -> Vec<&'a Node> {
    let site = evidence.site;
    let layer = site.node.layer.unwrap_or(site.model.config().layers);
    let is_alike = |other: &&Node| {
        other.id != site.node.id
            && other.kind() == site.node.kind()
            && other.layer.is_some_and(|other| other.abs_diff(layer) <= 1)
            && other.weights.first().is_some_and(|it| it.columns() == norm.weight.len())
    };
    site.graph().nodes().iter().filter(is_alike).collect()
}

/// A layer's second block reads the stream after the first, or with a parallel residual, before it.
fn other_residual<'a>(evidence: &Evidence<'a>) -> Option<Hypothesis<'a>> {
    let site = evidence.site;
    let stream = site.inputs[0];
    if stream.op == Op::Add && stream.layer == site.node.layer {
        let text = "the norm reads the layer's input, as with a parallel residual";
        return Some(evidence.fed_by(text, vec![&site.graph()[stream.inputs[0]]]));
    }
    let first_block = site.layer_nodes().find_map(|sum| match sum.inputs[..] {
        [before, first, _] if sum.op == Op::Add && before == stream.id && first < site.node.id => {
            Some(first)
        }
        _ => None,
    })?;
    let text = "the norm reads the stream after attention, as with a sequential residual";
    Some(evidence.fed_by(text, vec![stream, &site.graph()[first_block]]))
}

/// Mamba-2 gates and then normalises. The delta rule's layers do it the other way round.
fn gated_late<'a>(evidence: &Evidence<'a>) -> Option<Hypothesis<'a>> {
    let (site, gated) = (evidence.site, evidence.site.inputs[0]);
    let [gate, input] = site.graph().inputs(gated).collect_array()?;
    let rows = |node| Site { inputs: vec![node], ..site.clone() };
    let (gates, normed) = (rows(gate), rows(input));
    let text = "the norm is taken before the gate, not after it";
    (gated.role() == "ssm_gated").then(|| {
        Hypothesis::predicting(text, move |tokens, _| {
            gates.input(0, tokens).mapv(|it| Activation::Silu.apply(it)) * normed.evaluate(tokens)
        })
    })
}

/// Another epsilon scales each token's row, the smaller rows more.
fn fitted_epsilon(evidence: &Evidence<'_>, norm: &Norm) -> f64 {
    let input = norm.centred(evidence.site.input(0, evidence.tokens));
    let [healthy, observed] =
        [evidence.healthy, evidence.observed].map(|rows| norm.without_bias(rows));
    let (mut sum, mut total) = (0.0, 0.0);
    let [input, healthy, observed] = [&input, &healthy, &observed].map(|rows| rows.flatten());
    let [inputs, healthy, observed] =
        [&input, &healthy, &observed].map(|all| all.exact_chunks(norm.span).into_iter());
    for ((row, healthy), observed) in inputs.zip(healthy).zip(observed) {
        let (mean_square, ratio) =
            (row.dot(&row) / row.len() as f64, healthy.dot(&observed) / healthy.dot(&healthy));
        let weight = (mean_square + norm.epsilon).powi(-2);
        if ratio.is_normal() {
            sum += weight * ((mean_square + norm.epsilon) / ratio.powi(2) - mean_square);
            total += weight;
        }
    }
    sum / total
}
