//! Hypotheses about attention.

use tokscope_engine::internal::Op;

use super::{Evidence, Freedom, Hypothesis, tidy};
use crate::verifier::oracle::attention::Attention;
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Operation, gaps};
use crate::wording::SET_PRECISION;

pub(super) fn hypotheses<'a>(evidence: &Evidence<'a>, right: &Attention) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::Attend);
    let config = evidence.site.model.config();
    let mut all = vec![
        changed(
            "the key-value heads are tiled across the query heads instead of repeated",
            &|it| it.tiled = true,
        ),
        changed("there is no causal mask", &|it| it.lookahead = isize::MAX / 2),
        changed("the causal mask lets each token see the next one", &|it| it.lookahead = 1),
        changed("the causal mask hides each token from itself", &|it| it.lookahead = -1),
        changed("the attention scores are not scaled", &|it| it.scale = 1.0),
        changed("the attention scale is 1 over the head size, without the square root", &|it| {
            it.scale = (it.dim as f64).recip()
        }),
    ];
    if evidence.observed.iter().any(|value| !value.is_finite()) {
        return vec![
            changed("the attention scores overflow f16 before they are scaled", &|it| {
                it.score_rounding = Rounding::F16
            }),
            changed("a key or value overflows an f16 cache, whose largest value is 65504", &|it| {
                it.cache_rounding = Rounding::F16
            }),
        ];
    }
    all.extend(wrong_inputs(evidence, right));
    let size = right.value_dim;
    all.push(Hypothesis::after("the accumulator is not cleared between heads", move |mut rows| {
        for mut row in rows.rows_mut() {
            (size..row.len()).for_each(|channel| row[channel] += row[channel - size]);
        }
        rows
    }));
    for (name, size) in [
        ("hidden size", config.hidden_size),
        ("hidden size over the heads", config.hidden_size / right.heads),
    ] {
        let text = format!(
            "the attention scale comes from the {name}, {size}, instead of {}",
            tidy(right.scale.powi(-2), 5)
        );
        all.push(changed(&text, &|it| it.scale = (size as f64).sqrt().recip()));
    }
    let usual = (right.dim as f64).sqrt().recip();
    if (right.scale / usual - 1.0).abs() > 1e-6 {
        let name = if right.is_latent { "size of the cached keys" } else { "head size" };
        let text = format!(
            "the attention scale comes from the {name}, {}, instead of the model's own setting",
            right.dim
        );
        all.push(changed(&text, &|it| it.scale = usual));
    }
    if right.score_cap.is_some() {
        all.push(changed("the scores are not soft-capped", &|it| it.score_cap = None));
    }
    if right.window < usize::MAX {
        all.push(changed("the sliding window is one token too wide", &|it| it.window += 1));
        all.push(changed("the sliding window is one token too narrow", &|it| it.window -= 1));
        all.push(changed("this layer's sliding window is not applied", &|it| {
            it.window = usize::MAX
        }));
    } else if let Some(window) = &config.window {
        let text = "the sliding window is applied in this layer, which has none";
        all.push(changed(text, &|it| it.window = window.tokens));
    }
    for cap in [30.0, 50.0].into_iter().chain(config.logit_cap.map(f64::from)) {
        all.push(changed(&format!("the scores are soft-capped at {cap}"), &|it| {
            it.score_cap = Some(cap)
        }));
    }
    for (rounding, precision) in [(Rounding::F16, "f16-cache"), (Rounding::BF16, "bf16")] {
        let text = format!(
            "keys and values are rounded to {rounding}; if that is meant, {SET_PRECISION} {precision}"
        );
        all.extend(
            (rounding != right.cache_rounding)
                .then(|| changed(&text, &|it| it.cache_rounding = rounding)),
        );
    }

    let scale = fitted_scale(evidence, right);
    let text =
        format!("the attention scale is {} instead of {}", tidy(scale, 4), tidy(right.scale, 4));
    all.push(changed(&text, &|it| it.scale = scale).fitted(Freedom::OneNumber));
    all
}

fn wrong_inputs<'a>(evidence: &Evidence<'a>, right: &Attention) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let mut all = Vec::new();
    for (index, text) in [
        (1, "the keys are cached before their rotation"),
        (0, "the queries are used before their rotation"),
    ] {
        if matches!(site.inputs[index].op, Op::Rope { .. }) {
            let mut inputs = site.inputs.clone();
            inputs[index] = &site.graph()[inputs[index].inputs[0]];
            all.push(evidence.fed_by(text, inputs));
        }
    }
    if right.dim == right.value_dim {
        all.push(evidence.fed_by(
            "keys and values are swapped",
            [0, 2, 1].map(|index| site.inputs[index]).into(),
        ));
    }
    all
}

/// Gauss-Newton steps on the logarithm of the scale.
fn fitted_scale(evidence: &Evidence<'_>, right: &Attention) -> f64 {
    let output = |scale| {
        evidence
            .site
            .with(Operation::Attend(Attention { scale, ..right.clone() }))
            .evaluate(evidence.tokens)
    };
    let mut scale = right.scale;
    for _ in 0..12 {
        let (here, nearby) = (output(scale), output(scale * 1e-4f64.exp()));
        let (slope, miss) = ((nearby - &here) / 1e-4, evidence.observed - &here);
        let step = ((&slope * &miss).sum() / slope.pow2().sum()).clamp(-1.0, 1.0);
        if !step.is_finite()
            || step.abs() < 1e-8
            || gaps(&here, evidence.observed).iter().all(|gap| gap.error() < 1e-7)
        {
            break;
        }
        scale *= step.exp();
    }
    scale
}
