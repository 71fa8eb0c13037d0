//! Best of N: the sample that scores highest.

use tokscope_base::Result;

use crate::rewards::Attempt;
use crate::sample::Sample;
use crate::solution::Solution;
use crate::work::Work;

/// Logprobs settle ties, and are the score if there is no scorer.
pub async fn best_of_n(
    work: &Work<'_, '_, '_>,
    count: usize,
    solution: &mut Solution,
) -> Result<Sample> {
    let samples = work.answers(count)?.all().await?;
    let attempts: Vec<_> = samples
        .iter()
        .map(|sample| Attempt { question: work.question, task: None, sample })
        .collect();
    let mut scorers = work.tools.scorers.borrow_mut();
    let scores: Vec<_> = match scorers.is_empty() {
        true => samples.iter().map(|it| it.logprob().exp()).collect(),
        false => scorers.score(&attempts)?.into_iter().map(|it| it.total).collect(),
    };
    solution.samples =
        samples.iter().zip(&scores).map(|(it, &score)| work.candidate(it, Some(score))).collect();
    let best = samples
        .into_iter()
        .zip(scores)
        .min_by(|a, b| b.1.total_cmp(&a.1).then(b.0.logprob().total_cmp(&a.0.logprob())));
    Ok(best.expect("there is a sample").0)
}
