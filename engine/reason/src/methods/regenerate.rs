//! Writes an unsure answer again from its first weak step.

use tokscope_base::Result;
use tokscope_engine::Sampling;

use crate::confidence::{Confidence, Step};
use crate::options::Verification;
use crate::sample::Sample;
use crate::solution::Solution;
use crate::work::Work;

/// The surest of the answers, once one reaches the threshold or the retries are used.
pub async fn regenerate(
    work: &Work<'_, '_, '_>,
    (mut best, mut confidence): (Sample, Confidence),
    Verification { threshold, retries, combine, .. }: Verification,
    solution: &mut Solution,
) -> Result<(Sample, Confidence)> {
    while confidence.confidence < threshold
        && solution.regenerations < retries
        && !best.tokens.is_empty()
    {
        let sound = &confidence.steps[..confidence.first_weak(threshold)];
        let kept =
            sound.iter().map(|step| step.tokens.len()).sum::<usize>().min(best.tokens.len() - 1);
        let mut options = work.options();
        options.max_tokens -= kept;
        // Greedy decoding would only write the same again.
        if options.sampling.temperature == 0.0 {
            options.sampling.temperature = Sampling::default().temperature;
        }
        let rest = work.generate(&[&best.prompt, &best.ids()[..kept]].concat(), options).await?;
        let tokens = [&best.tokens[..kept], &rest.tokens].concat();
        let text = tokens.iter().map(|it| &*it.text).collect();
        let next = Sample { prompt: best.prompt.clone(), tokens, text, finish: rest.finish };
        let found = work.confidence(Step::all_of(&next), combine)?;
        solution.regenerations += 1;
        if found.confidence > confidence.confidence {
            (best, confidence) = (next, found);
        }
    }
    Ok((best, confidence))
}
