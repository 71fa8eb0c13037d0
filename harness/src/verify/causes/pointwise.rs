//! Hypotheses about the embedding, the norms, the gate and the residual sums.

use tokscope_engine::{Hook, Point, Tensor};

use super::{Evidence, Freedom, Hypothesis, best_factor, tidy};
use crate::verify::graph;
use crate::verify::oracle::pointwise::{Activation, Norm};
use crate::verify::oracle::rounding::Rounding;
use crate::verify::oracle::{Operation, Site, vector_of};

pub(super) fn for_lookup<'a>(
    evidence: &Evidence<'a>,
    table: &'a Tensor,
    scale: f64,
) -> Vec<Hypothesis<'a>> {
    let root = (table.columns() as f64).sqrt();
    let scaled = |text: &str, scale| evidence.changed(text, Operation::Lookup(table, scale));
    let mut all = vec![match scale {
        1.0 => scaled(
            "the embedding is scaled by the square root of the hidden size, as Gemma's is",
            root,
        ),
        _ => scaled("the embedding is not scaled by the square root of the hidden size", 1.0),
    }];
    if scale != 1.0 {
        all.push(scaled("the embedding is scaled twice", scale * scale));
        all.push(scaled("the embedding's scale is rounded to bf16", Rounding::BF16.value(scale)));
    }
    if let Some(output) = evidence.site.model.weight(Hook::LOGITS) {
        all.push(evidence.changed(
            "the output matrix is used for the embedding",
            Operation::Lookup(output, scale),
        ));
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
    let is_of_heads = matches!(hook.point(), Point::QNorm | Point::KNorm);
    if is_of_heads {
        all.push(changed(
            "the norm spans all heads together, not each alone",
            Norm { span: usize::MAX, ..norm.clone() },
        ));
    }
    let points = match hook.point() {
        _ if is_of_heads => &[Point::QNorm, Point::KNorm][..],
        Point::SsmBNorm | Point::SsmCNorm => &[Point::SsmBNorm, Point::SsmCNorm],
        Point::SsmDtNorm => &[Point::SsmDtNorm],
        _ => &[Point::AttnNorm, Point::AttnOutNorm, Point::FfnNorm, Point::FfnOutNorm],
    };
    let nearby = (layer.saturating_sub(1)..=layer + 1)
        .flat_map(|layer| points.iter().map(move |point| point.at(layer)));
    for (other, weight) in nearby
        .filter(|&other| other != hook)
        .filter_map(|other| Some((other, model.weight(other)?)))
    {
        all.push(weighted(&format!("the weights of {other} are used"), vector_of(weight)));
    }
    let input = evidence.site.inputs[0];
    let skipped = Site { inputs: vec![input; 2], ..evidence.site.with(Operation::Add([1.0, 0.0])) };
    all.push(Hypothesis { site: skipped, ..changed("the norm is left out", norm.clone()) });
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
    let [input, healthy, observed] =
        [&input, &evidence.healthy, evidence.observed].map(|rows| rows.flatten());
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
    let normed = if site.inputs[0] == layer_input { Point::AttnNorm } else { Point::FfnNorm };
    let mut all = vec![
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
    ];
    if site.model.config().has(Point::AttnOutNorm.at(layer)) {
        let plain = graph::inputs(site.model.config(), site.inputs[1])[0];
        all.push(
            evidence.fed_by(
                "the block's output is added without its norm",
                vec![site.inputs[0], plain],
            ),
        );
    }
    all
}
