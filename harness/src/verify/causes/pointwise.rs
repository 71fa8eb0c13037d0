//! Hypotheses about the embedding, the norms, the gate and the residual sums.

use tokscope_engine::{Hook, Point, Tensor};

use super::{Evidence, Freedom, Hypothesis, best_factor, tidy};
use crate::verify::graph;
use crate::verify::oracle::pointwise::{Activation, Norm};
use crate::verify::oracle::{Operation, vector_of};

pub(super) fn for_lookup<'a>(evidence: &Evidence<'a>, table: &'a Tensor) -> Vec<Hypothesis<'a>> {
    let root = (table.columns() as f64).sqrt();
    let mut all = vec![
        evidence.followed_by(
            "the embedding is scaled by the square root of the hidden size, as Gemma's is",
            move |rows| rows * root,
        ),
        evidence.followed_by(
            "the embedding is not scaled by the square root of the hidden size",
            move |rows| rows / root,
        ),
    ];
    if let Some(output) = evidence.site.model.weight(Hook::LOGITS) {
        all.push(
            evidence
                .changed("the output matrix is used for the embedding", Operation::Lookup(output)),
        );
    }
    all
}

pub(super) fn for_norm<'a>(evidence: &Evidence<'a>, norm: &Norm) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, norm: Norm| evidence.changed(text, Operation::Norm(norm));
    let weighted = |text: &str, weight| changed(text, Norm { weight, ..norm.clone() });
    let mut all = vec![
        weighted(
            "1 is added to the norm's weights, as Gemma does, once too often",
            &norm.weight + 1.0,
        ),
        weighted("the norm's weights lack the 1 that should be added to them", &norm.weight - 1.0),
        weighted("the norm's weights are not applied", &norm.weight * 0.0 + 1.0),
        changed(
            "the mean is subtracted, as in LayerNorm",
            Norm { subtracts_mean: true, ..norm.clone() },
        ),
        changed(
            "epsilon is added outside the square root",
            Norm { epsilon_outside_root: true, ..norm.clone() },
        ),
        changed("the norm has no epsilon", Norm { epsilon: 0.0, ..norm.clone() }),
    ];
    let (model, hook) = (evidence.site.model, evidence.site.hook);
    let layer = hook.layer().unwrap_or(model.config().layers);
    let nearby = (layer.saturating_sub(1)..=layer + 1)
        .flat_map(|layer| [Point::AttnNorm.at(layer), Point::FfnNorm.at(layer)]);
    for (other, weight) in nearby
        .filter(|&other| other != hook)
        .filter_map(|other| Some((other, model.weight(other)?)))
    {
        all.push(weighted(&format!("the weights of {other} are used"), vector_of(weight)));
    }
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

/// Another epsilon scales each token's row, the smaller rows more.
fn fitted_epsilon(evidence: &Evidence<'_>, norm: &Norm) -> f64 {
    let input = evidence.site.input(0, evidence.tokens);
    let (mut sum, mut total) = (0.0, 0.0);
    for (index, row) in input.rows().into_iter().enumerate() {
        let (healthy, observed) = (evidence.healthy.row(index), evidence.observed.row(index));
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

pub(super) fn for_gate<'a>(evidence: &Evidence<'a>, right: Activation) -> Vec<Hypothesis<'a>> {
    let names = [
        (Activation::Silu, "SiLU"),
        (Activation::GeluTanh, "GELU in its tanh form"),
        (Activation::GeluErf, "the exact GELU"),
        (Activation::GeluSigmoid, "GELU in its sigmoid form"),
        (Activation::Relu, "ReLU"),
        (Activation::Sigmoid, "a plain sigmoid"),
        (Activation::Identity, "left out"),
    ];
    let others = names.into_iter().filter(|(activation, _)| *activation != right);
    let mut all: Vec<_> = others
        .map(|(activation, name)| {
            evidence.changed(format!("the activation is {name}"), Operation::Gate(activation))
        })
        .collect();
    all.push(
        evidence.fed_by(
            "gate and up are swapped",
            evidence.site.inputs.iter().rev().copied().collect(),
        ),
    );
    all
}

pub(super) fn for_sum<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let [stream, branch] = [0, 1].map(|index| site.input(index, evidence.tokens));
    let factor = best_factor(&branch, &(evidence.observed - stream));
    let scaled = format!(
        "the block's output is multiplied by a scale of {} before it is added",
        tidy(factor, 5)
    );
    let layer = site.hook.layer().unwrap_or(0);
    let layer_input = graph::inputs(site.model.config(), Point::AttnNorm.at(layer))[0];
    let normed =
        if site.hook.point() == Point::ResidMid { Point::AttnNorm } else { Point::FfnNorm };
    vec![
        evidence.changed("the residual stream is not added", Operation::Add([0.0, 1.0])),
        evidence.changed("the block's output is not added", Operation::Add([1.0, 0.0])),
        evidence.changed(scaled, Operation::Add([1.0, factor])).fitted(Freedom::OneNumber),
        evidence.fed_by(
            "the residual is taken after the norm instead of before it",
            vec![normed.at(layer), site.inputs[1]],
        ),
        evidence.fed_by(
            "the residual is the layer's input, without attention's output",
            vec![layer_input, site.inputs[1]],
        ),
    ]
}
