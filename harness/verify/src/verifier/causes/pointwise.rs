//! Hypotheses about the embeddings, the activations and the sums.

use ndarray::{Array1, Axis};
use tokscope_engine::internal::{Factor, Op, Stretch};
use tokscope_engine::{Node, Tensor};

use super::{Evidence, Freedom, Hypothesis, best_factor, tidy, twice};
use crate::verifier::oracle::Operation;
use crate::verifier::oracle::pointwise::Activation;
use crate::verifier::oracle::projection::matrix_rows;
use crate::verifier::oracle::rounding::Rounding;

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
        _ if evidence.site.node.name == "embed" && (scale / root - 1.0).abs() < 0.01 => {
            scaled("the embedding is not scaled by the square root of the hidden size", 1.0)
        }
        _ => scaled(&format!("the embedding is not scaled by its factor, {}", tidy(scale, 4)), 1.0),
    }];
    if scale != 1.0 {
        all.push(scaled("the embedding is scaled twice", scale * scale));
        all.push(scaled("the embedding's scale is rounded to bf16", Rounding::BF16.value(scale)));
    }
    let ids = &evidence.site.values.sequence().tokens;
    for bits in [8, 15, 16].into_iter().filter(|bits| table.rows() > 1 << bits) {
        let text = format!("the token ids overflow {bits} bits, and wrap modulo {}", 1 << bits);
        all.push(Hypothesis::predicting(text, move |tokens, _| {
            let wrapped = tokens.iter().map(|&token| ids[token] as usize % (1 << bits));
            matrix_rows(table, wrapped, None) * scale
        }));
    }
    if let Some(output) = evidence.site.graph().logits().weights.first() {
        all.push(evidence.changed(
            "the output matrix is used for the embedding",
            Operation::Lookup(output, scale),
        ));
    }
    all
}

pub(super) fn for_position<'a>(evidence: &Evidence<'a>, table: &'a Tensor) -> Vec<Hypothesis<'a>> {
    let shifted =
        |text: String, offset| evidence.changed(text, Operation::LookupPosition(table, offset));
    let mut all = vec![shifted("every token has position 0".into(), f64::MIN)];
    all.extend(
        [-1.0, 1.0, 2.0]
            .map(|offset| shifted(format!("every position is off by {offset:+}"), offset)),
    );
    all
}

pub(super) fn other_activations<'a>(
    evidence: &Evidence<'a>,
    right: Activation,
    operation: fn(Activation) -> Operation<'a>,
) -> Vec<Hypothesis<'a>> {
    let names = [
        (Activation::Silu, "SiLU"),
        (Activation::GeluTanh, "GELU in its tanh form"),
        (Activation::GeluErf, "the exact GELU"),
        (Activation::GeluSigmoid, "GELU in its sigmoid form"),
        (Activation::Relu, "ReLU"),
        (Activation::ReluSquared, "the square of ReLU"),
        (Activation::Sigmoid, "a plain sigmoid"),
        (Activation::Identity, "left out"),
    ];
    let others = names.into_iter().filter(|(activation, _)| *activation != right);
    // A table's rounding is larger than the difference between GELU's forms, and would hide it.
    let has_table = evidence.tolerance.gelu_table_unit > 0.0;
    let replaced = |(activation, name)| {
        let is_table = has_table && activation == Activation::GeluTanh;
        let activation = if is_table { Activation::GeluTable } else { activation };
        evidence.changed(format!("the activation is {name}"), operation(activation))
    };
    others.map(replaced).collect()
}

pub(super) fn for_gate<'a>(evidence: &Evidence<'a>, right: Activation) -> Vec<Hypothesis<'a>> {
    let mut all = other_activations(evidence, right, Operation::Gate);
    all.push(
        evidence.fed_by(
            "gate and up are swapped",
            evidence.site.inputs.iter().rev().copied().collect(),
        ),
    );
    all
}

pub(super) fn for_clamp<'a>(
    evidence: &Evidence<'a>,
    [gate, up]: [[f64; 2]; 2],
) -> Vec<Hypothesis<'a>> {
    let clamped = |text: &str, bounds| evidence.changed(text, Operation::Clamp(bounds));
    let free = [f64::MIN, f64::MAX];
    vec![
        clamped("gate and up are not clamped", [free, free]),
        clamped("the gate is not clamped", [free, up]),
        clamped("up is not clamped", [gate, free]),
        clamped("the gate is clamped from below too", [up, up]),
    ]
}

pub(super) fn for_scale<'a>(
    evidence: &Evidence<'a>,
    right: Factor,
    weight: f64,
) -> Vec<Hypothesis<'a>> {
    let scaled =
        |text: &str, weight| evidence.changed(text, Operation::Scale(Factor::Learned, weight));
    let mut all = vec![scaled("the multiplier is left out", 1.0)];
    all.extend(
        match right {
            Factor::Fixed(factor) => Some(f64::from(factor)),
            Factor::Learned => Some(weight),
            Factor::ByPosition { .. } => None,
        }
        .map(|factor| scaled("the row is divided by its multiplier", factor.recip())),
    );
    if let Factor::ByPosition { strength, period } = right {
        let site = evidence.site;
        let text = "the count of periods in the position is not rounded down";
        all.push(Hypothesis::predicting(text, move |tokens, _| {
            let at = |position: f64| 1.0 + f64::from(strength) * (position / period as f64).ln_1p();
            let factors = Array1::from(site.positions(tokens)).mapv_into(at);
            site.input(0, tokens) * factors.insert_axis(Axis(1))
        }));
    }
    all
}

pub(super) fn for_gather<'a>(evidence: &Evidence<'a>, right: &[Stretch]) -> Vec<Hypothesis<'a>> {
    let gathered = |text: &str, stretches| evidence.changed(text, Operation::Gather(stretches));
    let (inputs, width) = (&evidence.site.inputs, evidence.site.node.width);
    let whole = |input, start, len| Stretch { input, start, len };
    match inputs[..] {
        [input] if input.width == width => {
            vec![gathered("the heads are left in their order", vec![whole(0, 0, width)])]
        }
        [input] if input.width > width => vec![
            gathered(
                "the start of the row is taken, not a part of each head",
                vec![whole(0, 0, width)],
            ),
            gathered(
                "the end of the row is taken, not a part of each head",
                vec![whole(0, input.width - width, width)],
            ),
        ],
        [_, _] => vec![gathered(
            "the two parts of each head are in the other order",
            right.chunks(2).flat_map(|head| head.iter().rev()).copied().collect(),
        )],
        _ => Vec::new(),
    }
}

pub(super) fn for_sum<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let mut all = Vec::new();
    for (index, term) in site.inputs.iter().enumerate() {
        let name = match (site.node.layer, index, site.inputs.len()) {
            (Some(_), 0, _) => "the residual stream",
            (Some(_), _, 2) => "the block's output",
            _ => &term.name,
        };
        let times = |factor| {
            let mut factors = vec![1.0; site.inputs.len()];
            factors[index] = factor;
            Operation::Add(factors)
        };
        all.push(evidence.changed(format!("{name} is not added"), times(0.0)));
        if index == 0 {
            all.push(evidence.changed(format!("{name} is added twice"), times(2.0)));
        }
        if index > 0 || site.node.layer.is_none() {
            let others = site.with(times(0.0)).evaluate(evidence.tokens);
            let factor =
                best_factor(&site.input(index, evidence.tokens), &(evidence.observed - others));
            let text = format!(
                "{name} is multiplied by a scale of {} before it is added{}",
                tidy(factor, 5),
                twice(factor)
            );
            all.push(evidence.changed(text, times(factor)).fitted(Freedom::OneNumber));
        }
    }
    all.extend(wrong_terms(evidence));
    all
}

/// Other nodes of the layer in place of a residual sum's own.
fn wrong_terms<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let input_of = |node: &Node| &site.graph()[node.inputs[0]];
    let replacing = |text, index: usize, other| {
        let mut inputs = site.inputs.clone();
        inputs[index] = other;
        evidence.fed_by(text, inputs)
    };
    let (stream, block) = (site.inputs[0], site.inputs[1]);
    let normed = site.layer_nodes().filter(|node| node.op.is_norm() && node.inputs[0] == stream.id);
    let mut all: Vec<_> = normed
        .map(|norm| replacing("the residual is taken after the norm instead of before it", 0, norm))
        .collect();
    if stream.op == Op::Add && stream.layer == site.node.layer {
        let text = "the residual is the layer's input, without attention's output";
        all.push(replacing(text, 0, input_of(stream)));
    }
    if block.op.is_norm() {
        all.push(replacing("the block's output is added without its norm", 1, input_of(block)));
    }
    all
}
