//! Hypotheses about the convolution and the scan.

use ndarray::Axis;

use super::{Evidence, Freedom, Hypothesis};
use crate::verifier::oracle::Operation;
use crate::verifier::oracle::pointwise::Activation;
use crate::verifier::oracle::recurrence::{Convolution, Scan};

/// The tokens before which memory may have been lost, each way with its description.
pub(super) fn losses(evidence: &Evidence<'_>) -> Vec<(String, Vec<usize>, Freedom)> {
    let (first, len) = (evidence.first_failing, evidence.site.values.sequence().len());
    let mut all = vec![("at every token".into(), (0..len).collect(), Freedom::None)];
    if first > 1 {
        let periodic = (0..len).step_by(first).collect();
        all.extend([
            (format!("before token {first}"), vec![first], Freedom::OneNumber),
            (
                format!("at every token from {first} on, as in decode"),
                (first..len).collect(),
                Freedom::OneNumber,
            ),
        ]);
        all.extend(
            (2 * first < len).then(|| {
                (format!("between chunks of {first} tokens"), periodic, Freedom::OneNumber)
            }),
        );
    }
    all
}

pub(super) fn for_convolution<'a>(
    evidence: &Evidence<'a>,
    right: &Convolution,
) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::Convolve);
    let mut all = vec![
        changed("the convolution's taps are in reverse order", &|it| it.taps.invert_axis(Axis(1))),
        changed("the bias is dropped", &|it| it.bias.fill(0.0)),
        changed("SiLU is left out after the convolution", &|it| {
            it.activation = Activation::Identity
        }),
        changed("SiLU is applied after the convolution, which this model does not do", &|it| {
            it.activation = Activation::Silu
        }),
        changed("the convolution lags one token behind", &|it| it.lookahead = -1),
    ];
    for ahead in 1..right.taps.ncols() as isize {
        all.push(changed(
            &format!("the convolution is not causal, and sees {ahead} ahead"),
            &|it| it.lookahead = ahead,
        ));
    }
    for (when, restarts, freedom) in losses(evidence) {
        let text = format!("the convolution's history is lost {when}");
        all.push(changed(&text, &|it| it.restarts.clone_from(&restarts)).fitted(freedom));
    }
    all
}

pub(super) fn for_scan<'a>(evidence: &Evidence<'a>, right: &Scan) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, change: &dyn Fn(&mut Scan)| {
        evidence.changed(text, Operation::Scan(right.but(change)))
    };
    let mut all = vec![
        changed("the skip connection, D, is dropped", &|it| it.skip.fill(0.0)),
        changed("the time step does not go through softplus", &|it| it.softplus = false),
        changed("B and C are swapped", &|it| it.swaps_b_and_c = true),
        changed("the gate is left out", &|it| it.gate = None),
        changed("the gate does not go through SiLU", &|it| it.gate = Some(Activation::Identity)),
        changed("the gate goes through a plain sigmoid", &|it| it.gate = Some(Activation::Sigmoid)),
        changed("-exp is applied to A twice, though GGUF stores the result", &|it| {
            it.rates.mapv_inplace(|rate| -rate.exp())
        }),
        changed("A_log is used for A, without -exp", &|it| {
            it.rates.mapv_inplace(|rate| (-rate).ln())
        }),
        changed("A has the wrong sign", &|it| it.rates *= -1.0),
    ];
    for (when, restarts, freedom) in losses(evidence) {
        let text = format!("the scan's state is lost {when}");
        all.push(changed(&text, &|it| it.restarts.clone_from(&restarts)).fitted(freedom));
    }
    all
}
