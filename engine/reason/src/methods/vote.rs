//! Self-consistency (arXiv 2203.11171): samples vote with their answers.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use tokscope_base::Result;

use crate::sample::Sample;
use crate::solution::{Candidate, Solution, Vote};
use crate::work::Work;

/// The likeliest sample with the commonest answer. It stops once no other answer can catch up.
pub async fn self_consistency(
    work: &Work<'_, '_, '_>,
    count: usize,
    solution: &mut Solution,
) -> Result<Sample> {
    let (mut group, mut finished) = (work.answers(count)?, BTreeMap::new());
    while let Some((place, sample)) = group.next().await? {
        finished.insert(place, (work.candidate(&sample, None), sample));
        solution.votes = tally(finished.values().map(|(candidate, _)| candidate));
        let count_at = |rank| solution.votes.get(rank).map_or(0, |vote: &Vote| vote.count);
        if count_at(0) > count_at(1) + group.unfinished() {
            break;
        }
    }
    let samples: Vec<_>;
    (solution.samples, samples) = finished.into_values().unzip();
    let winner = solution.votes.first().map(|vote| &vote.answer);
    let voters =
        solution.samples.iter().zip(samples).filter(|(it, _)| it.answer.as_ref() == winner);
    Ok(voters.min_by(|a, b| b.0.logprob.total_cmp(&a.0.logprob)).expect("one has finished").1)
}

/// Most votes first, and among equals the greatest sum of the samples' mean logprobs.
fn tally<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Vec<Vote> {
    let mut all = HashMap::<&str, (usize, f64)>::new();
    for Candidate { answer, logprob, .. } in candidates {
        let Some(answer) = answer else { continue };
        let (count, sum) = all.entry(answer).or_default();
        (*count, *sum) = (*count + 1, *sum + logprob);
    }
    all.into_iter()
        .sorted_by(|(first, a), (second, b)| {
            b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(first.cmp(second))
        })
        .map(|(answer, (count, _))| Vote { answer: answer.into(), count })
        .collect()
}
