//! Hypotheses about a mixture of experts.

use tokscope_engine::internal::Scoring;

use super::misreadings::misreadings;
use super::{Evidence, Hypothesis, Sample, projection, tidy};
use crate::verifier::oracle::experts::{Choice, Combination, Routed, Weighting};
use crate::verifier::oracle::{Operation, Site, parameter};

pub(super) fn for_choice<'a>(evidence: &Evidence<'a>, right: &Choice) -> Vec<Hypothesis<'a>> {
    let changed = |text: &str, wrong| evidence.changed(text, Operation::Choose(wrong));
    let ranked = |text: &str, merit| changed(text, Choice { merit, ..Choice::new(right.used) });
    let mut all = vec![
        ranked("the experts with the lowest scores are chosen", |_, score| -score),
        ranked(
            "the experts are ranked by the size of their scores, without the sign",
            |_, score| score.abs(),
        ),
        ranked("the first experts are chosen, whatever their scores", |expert, _| -(expert as f64)),
        Hypothesis::after("the experts are numbered from 1", |rows| rows + 1.0),
    ];
    if right.bias.is_some() {
        let raw = Choice { merit: |_, score| score, ..right.clone() };
        all.push(changed(
            "the router's bias is left out of the choice",
            Choice { bias: None, ..right.clone() },
        ));
        all.push(changed("the router's bias is added to its outputs, not to their scores", raw));
    }
    if right.groups > 1 {
        let (text, best_of_group) = match right.best_of_group {
            1 => ("groups are ranked by their two best experts, not by the best", 2),
            _ => ("groups are ranked by their best expert, not by the two best", 1),
        };
        // Two are added after the softmax.
        let merit = if best_of_group == 2 { |_, score: f64| score.exp() } else { right.merit };
        all.push(changed(text, Choice { best_of_group, merit, ..right.clone() }));
        all.push(changed(
            "the experts' groups are ignored",
            Choice { groups: 1, groups_used: 1, ..right.clone() },
        ));
    }
    all
}

pub(super) fn for_lookup<'a>() -> Vec<Hypothesis<'a>> {
    vec![Hypothesis::after("the experts are numbered from 1", |rows| rows + 1.0)]
}

/// Why a choice was not taken for a near-tie.
pub(super) fn describe_choice(
    site: &Site<'_>,
    failing: &Sample,
    choice: &Choice,
) -> Option<String> {
    let (scores, chosen) = (site.input(0, failing.tokens.get(..1)?), failing.observed.row(0));
    let choices = format!("the first chose {chosen}, not {}", failing.healthy.row(0));
    Some(match choice.regret(scores.row(0), chosen) {
        Some(regret) => format!(
            "{choices}, and passed over a score higher by {}, which is no near-tie",
            tidy(regret, 2)
        ),
        None if choice.groups > 1 => format!(
            "{choices}; expected different numbers below {}, in at most {} groups",
            scores.ncols(),
            choice.groups_used
        ),
        None => format!("{choices}; expected different numbers below {}", scores.ncols()),
    })
}

pub(super) fn for_weights<'a>(evidence: &Evidence<'a>, right: &Weighting) -> Vec<Hypothesis<'a>> {
    let changed = evidence.varying(right, Operation::Weigh);
    let other = match right.normalises {
        true => "the chosen experts' weights are not renormalised to add up to 1",
        false => "the chosen experts' weights are renormalised, which this model does not do",
    };
    let mut all = vec![
        changed(other, &|it| it.normalises = !it.normalises),
        changed("the chosen experts get equal weights", &|it| {
            (it.is_even, it.normalises) = (true, true)
        }),
        changed("the routed scaling factor is left out", &|it| it.routing.scale = 1.0),
        changed("each expert's own scale is left out", &|it| it.scales = None),
        changed("the router's bias is in the weights, though it is only for the choice", &|it| {
            it.bias = parameter(evidence.site.inputs[1], "bias")
        }),
    ];
    all.push(match right.routing.scoring {
        Scoring::Softmax => changed("the scores go through a sigmoid, not softmax", &|it| {
            (it.routing.scoring, it.normalises) = (Scoring::Sigmoid, true)
        }),
        _ => changed("the scores go through softmax, which this model does not use", &|it| {
            it.routing.scoring = Scoring::Softmax
        }),
    });
    all
}

pub(super) fn for_matmul<'a>(evidence: &Evidence<'a>, right: &Routed<'a>) -> Vec<Hypothesis<'a>> {
    let (site, count) = (evidence.site, right.0.len());
    let remapped = |text: &str, used_for: &dyn Fn(usize) -> usize| {
        evidence.changed(
            if site.inputs.len() > 1 { text.into() } else { text.replace("expert", "head") },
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
