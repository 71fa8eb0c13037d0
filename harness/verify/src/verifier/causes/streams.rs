//! Hypotheses about hyper-connections.

use super::{Evidence, Hypothesis};
use crate::verifier::oracle::Operation;
use crate::verifier::oracle::streams::{StreamSum, StreamWeights};

pub(super) fn for_weights<'a>(
    evidence: &Evidence<'a>,
    right: &StreamWeights,
) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::WeighStreams);
    vec![
        changed("the base is not added", &|it| it.base.fill(0.0)),
        changed("the scales are not applied", &|it| it.scales.fill(1.0)),
        changed("the weights for writing lack their factor of 2", &|it| it.most_written = 1.0),
        changed("the mixing matrix is a softmax, without Sinkhorn's iterations", &|it| {
            it.settings.iterations = 0
        }),
        changed("there is only one of Sinkhorn's iterations", &|it| it.settings.iterations = 1),
        changed("there is one of Sinkhorn's iterations too few", &|it| {
            it.settings.iterations = it.settings.iterations.saturating_sub(1)
        }),
        changed("there is one of Sinkhorn's iterations too many", &|it| {
            it.settings.iterations += 1
        }),
    ]
}

pub(super) fn for_sum<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, wrong| evidence.changed(text, Operation::SumStreams(wrong));
    let mixed = |text: &str, mixing| changed(text, StreamSum { mixing, ..StreamSum::RIGHT });
    let unweighted = StreamSum { share: |_, _| 1.0, ..StreamSum::RIGHT };
    if evidence.site.inputs.len() == 2 {
        return vec![changed("the streams are added without their weights", unweighted)];
    }
    vec![
        changed("the block's output is added without its weights", unweighted),
        mixed("the mixing matrix is transposed", |weights, count, [from, to]| {
            (StreamSum::RIGHT.mixing)(weights, count, [to, from])
        }),
        mixed("the streams are not mixed", |_, _, [from, to]| f64::from(from == to)),
    ]
}
