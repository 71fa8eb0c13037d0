//! Hypotheses about a mixture of experts.

use super::misreadings::misreadings;
use super::{Evidence, Hypothesis, Sample, projection, tidy};
use crate::verifier::oracle::experts::{Choice, Combination, Routed, Weighting};
use crate::verifier::oracle::{Operation, Site};

pub(super) fn for_choice<'a>(evidence: &Evidence<'a>, right: Choice) -> Vec<Hypothesis<'a>> {
    let ranked =
        |text: &str, merit| evidence.changed(text, Operation::Choose(Choice { merit, ..right }));
    vec![
        ranked("the experts with the lowest scores are chosen", |_, score| -score),
        ranked(
            "the experts are ranked by the size of their scores, without the sign",
            |_, score| score.abs(),
        ),
        ranked("the first experts are chosen, whatever their scores", |expert, _| -(expert as f64)),
        Hypothesis::after("the experts are numbered from 1", |rows| rows + 1.0),
    ]
}

/// Why a choice was not taken for a near-tie.
pub(super) fn describe_choice(site: &Site<'_>, failing: &Sample, choice: Choice) -> Option<String> {
    let (scores, chosen) = (site.input(0, failing.tokens.get(..1)?), failing.observed.row(0));
    let choices = format!("the first chose {chosen}, not {}", failing.healthy.row(0));
    Some(match choice.regret(scores.row(0), chosen) {
        Some(regret) => format!(
            "{choices}, and passed over a score higher by {}, which is no near-tie",
            tidy(regret, 2)
        ),
        None => format!("{choices}; expected different numbers below {}", scores.ncols()),
    })
}

pub(super) fn for_weights<'a>(evidence: &Evidence<'a>, right: Weighting) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, wrong| evidence.changed(text, Operation::Weigh(wrong));
    let other = match right.normalises {
        true => "the chosen experts' weights are not renormalised to add up to 1",
        false => "the chosen experts' weights are renormalised, which this model does not do",
    };
    vec![
        changed(other, Weighting::new(!right.normalises)),
        changed(
            "the chosen experts get equal weights",
            Weighting { weight: |_, _| 1.0, normalises: true },
        ),
        changed(
            "the scores go through a sigmoid, not softmax",
            Weighting { weight: |score, _| (1.0 + (-score).exp()).recip(), normalises: true },
        ),
    ]
}

pub(super) fn for_matmul<'a>(evidence: &Evidence<'a>, right: &Routed<'a>) -> Vec<Hypothesis<'a>> {
    let (site, count) = (evidence.site, right.0.len());
    let remapped = |text: &str, used_for: &dyn Fn(usize) -> usize| {
        evidence.changed(
            text,
            Operation::Route(Routed((0..count).map(|it| right.0[used_for(it)].clone()).collect())),
        )
    };
    let mut as_text: Vec<_> = (0..count).collect();
    as_text.sort_by_key(usize::to_string);
    let mut all = vec![
        remapped("the first expert's weights are used for all", &|_| 0),
        remapped("each expert has the next one's weights", &|expert| (expert + 1) % count),
        remapped("each expert has the previous one's weights", &|expert| {
            (expert + count - 1) % count
        }),
        remapped("the experts are in the order of their names, with 10 before 2", &|expert| {
            as_text[expert]
        }),
    ];
    for other in projection::look_alikes(site) {
        let swapped = other
            .weights
            .iter()
            .zip(&right.0)
            .map(|(weights, like)| like.with_weights(weights, None));
        all.push(evidence.changed(
            format!("the weights of {other} are used"),
            Operation::Route(Routed(swapped.collect())),
        ));
    }
    for (text, misreading) in misreadings(right.0[0].weights.dtype()) {
        all.push(
            evidence
                .changed(text, site.with_matmuls(|it| it.misreading = Some(misreading)).operation),
        );
    }
    all.extend(projection::other_roundings(evidence));
    all
}

pub(super) fn for_sum<'a>(evidence: &Evidence<'a>) -> Vec<Hypothesis<'a>> {
    let weighted =
        |text: &str, weight| evidence.changed(text, Operation::Combine(Combination(weight)));
    vec![
        weighted("the experts' outputs are added without their weights", |_, _| 1.0),
        weighted("the experts' weights are applied twice", |weights, place| weights[place].powi(2)),
        weighted("the experts' weights are applied in reverse order", |weights, place| {
            weights[weights.len() - 1 - place]
        }),
        weighted(
            "each expert's output replaces the sum instead of joining it",
            |weights, place| {
                if place + 1 == weights.len() { weights[place] } else { 0.0 }
            },
        ),
    ]
}
