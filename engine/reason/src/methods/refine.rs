//! Refinement (after arXiv 2303.17651): the model criticises its answer, and revises it.

use tokscope_base::{Error, Result};

use crate::sample::Sample;
use crate::solution::{Round, Solution};
use crate::wording::without_reasoning;
use crate::work::Work;

const CRITIQUE: &str = "Check that answer, and name any mistake in it. Be brief.";
const REVISE: &str = "Now answer again, without any mistake.";

/// Each round sees only the latest answer. One that would not fit in the context is left out.
pub async fn refine(
    work: &Work<'_, '_, '_>,
    rounds: usize,
    solution: &mut Solution,
) -> Result<Sample> {
    let mut draft = work.answers(1)?.all().await?.remove(0);
    for _ in 0..rounds {
        let (critique, revision) = match revise(work, &draft).await {
            Err(Error::ContextFull { .. }) => break,
            other => other?,
        };
        let (before, after) = (draft.ids(), revision.ids());
        // Inferring these overflows on macOS, once wgpu has brought objc2 in.
        let edits = strsim::generic_levenshtein::<Vec<_>, Vec<_>, _, _>(&before, &after);
        let distance = edits as f64 / before.len().max(after.len()).max(1) as f64;
        solution.rounds.push(Round {
            draft: std::mem::replace(&mut draft, revision).text,
            critique,
            distance,
        });
        if distance <= work.tools.options.refine_distance {
            break;
        }
    }
    Ok(draft)
}

async fn revise(work: &Work<'_, '_, '_>, draft: &Sample) -> Result<(String, Sample)> {
    let (prompter, question) = (&work.tools.prompter, work.question);
    let (text, again) = (question.text(), format!("{REVISE}\n\n{}", question.asked()));
    let mut turns = vec![&*text, without_reasoning(&draft.text).trim(), CRITIQUE];
    // A constraint is for answers.
    let mut free = work.tools.options.generate.clone();
    free.constraint = None;
    let critique = work
        .generate(&prompter.encode_turns(question, &turns)?, prompter.with_stops(question, free))
        .await?
        .text;
    turns.extend([without_reasoning(&critique).trim(), &again]);
    let revision = work.generate(&prompter.encode_turns(question, &turns)?, work.options()).await?;
    Ok((critique, revision))
}
