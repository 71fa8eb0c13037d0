//! Judges a dump's outputs, and the tokens that it generated after a prompt.

use anyhow::Result;
use tokscope_trace::{Precision, Sequence};

use super::causes;
use super::judge::{Entry, Judged, hook_result};
use super::observed::{Choice, Observation, Run};
use super::outputs::Outputs;
use super::source::LogitSource;
use crate::verdict::coverage::{uniform_tokens, unreached_window};
use crate::verdict::text::{counted, number};
use crate::verdict::{Check, Failure, Report};
use crate::verifier::preflight::compare_tokens;

/// `prompt` is what the dump's tokens should be, or should start with.
pub fn judge_outputs(
    source: &mut dyn LogitSource,
    mut outputs: Outputs,
    prompt: Option<&[u32]>,
) -> Result<Report> {
    outputs.fit_to(source.vocab_size())?;
    let (sequence, precision) = (outputs.sequence.clone(), outputs.precision);
    let mut report = Report::new(outputs.name.clone(), precision, sequence.len());
    let continued = prompt.filter(|it| sequence.continues(it));
    if let Some(failure) = prompt.and_then(|it| compare_tokens(it, &sequence.tokens))
        && continued.is_none()
    {
        report.blame(failure);
    }
    let mut judged = Judged::new(source, vec![run_of(&outputs, 0)], precision)?;
    let mut cause = judged.values.fails().then(|| causes::of_dump(&judged)).flatten();
    if judged.values.fails() && outputs.rows_are_implied && outputs.rows[0].0 > 0 {
        let earlier = Judged::new(source, vec![run_of(&outputs, 1)], precision)?;
        let chose_them = outputs
            .rows
            .iter()
            .all(|(row, values)| values.lead_over(sequence.tokens[*row]) == Some(0.0));
        match (earlier.values.fails(), chose_them) {
            (true, _) => {}
            (false, true) => {
                report.notes.push("the rows are those that chose the last tokens, as generation saves them".into());
                judged = earlier;
            }
            (false, false) => cause = Some("each row is that of the token before; if that is meant, name the rows' tokens in an array `rows`".into()),
        }
    }

    let score = judged.values.score(sequence.len(), |entry| judged.at(entry).0.row);
    if let Some(failure) = score.failure("logits") {
        let wrong = score.failing_tokens().len();
        report.blame(Failure {
            tensor: Some(outputs.tensor.clone()),
            check: Some(Check::Reference),
            detail: format!(
                "{wrong} of the {} in `{}` are over their limit; record more hooks to find the operation",
                counted(outputs.rows.len(), "row"),
                outputs.tensor
            ),
            cause,
            ..failure
        });
    }
    report.hooks.push(hook_result("logits", score));
    report.notes.extend(judged.notes());
    report.leave_unchecked(judged.wide_limit());
    report.leave_unchecked(outputs.omissions());
    let last = judged.runs[0].run.observations.last().map_or(0, |seen| seen.row);
    let mut read = sequence.clone();
    read.tokens.truncate(last + 1);
    read.positions.truncate(last + 1);
    report.leave_unchecked(uniform_tokens(&read));
    let window = source.window();
    report.leave_unchecked(
        window.and_then(|it| unreached_window(&read, it, source.context_length())),
    );
    if let Some(prompt) = continued {
        judge_continuation(source, &sequence, prompt.len(), precision, &mut report)?;
    }
    Ok(report)
}

/// Each row is taken to be that of the token `earlier` before its own.
fn run_of(outputs: &Outputs, earlier: usize) -> Run {
    let observations = outputs.rows.iter().map(|(row, values)| Observation {
        row: row - earlier,
        values: Some(values.clone()),
        choice: None,
    });
    Run {
        scale: outputs.scale,
        lists_are_whole: true,
        storage_unit: outputs.storage.unit(),
        ..Run::new(&outputs.name, outputs.sequence.clone(), observations.collect())
    }
}

impl Outputs {
    /// The classes of faults that lie in what the dump leaves out.
    pub(crate) fn omissions(&self) -> Vec<String> {
        let (Self { name, rows, .. }, len) = (self, self.sequence.len());
        let few_rows = (rows.len() < len).then(|| {
            format!(
                "{name} has outputs for {} of its {len} tokens, so a fault that touches only the others' outputs cannot show",
                rows.len()
            )
        });
        let few_ids = rows.first().and_then(|(_, row)| row.ids.as_ref()).map(|ids| {
            format!(
                "{name} lists only the {} of each row, so a fault in the other logits shows only if it changes those",
                counted(ids.len(), "likeliest token")
            )
        });
        few_rows.into_iter().chain(few_ids).collect()
    }
}

/// Adds to a report whether the tokens after the first `prompt_len` are what greedy decoding gives,
/// but for near-ties.
pub fn judge_continuation(
    source: &mut dyn LogitSource,
    sequence: &Sequence,
    prompt_len: usize,
    precision: Precision,
    report: &mut Report,
) -> Result<()> {
    let observations = (prompt_len.max(1)..sequence.len()).map(|next| Observation {
        row: next - 1,
        values: None,
        choice: Some(Choice { token: sequence.tokens[next], alternatives: Vec::new() }),
    });
    let run = Run::new("", sequence.clone(), observations.collect());
    let judged = Judged::new(source, vec![run], precision)?;
    let parting = |entry: &Entry| {
        let (seen, row) = judged.at(entry);
        format!(
            "token {} is {} where the reference takes {}, by a margin of {} nats",
            seen.row + 1,
            sequence.tokens[seen.row + 1],
            row.top[0].0,
            number(entry.error)
        )
    };
    let generated =
        format!("the {} after the prompt", counted(sequence.len() - prompt_len, "token"));
    let mut ties = judged.margins.entries.iter().filter(|entry| entry.error > 0.0);
    match (judged.margins.first_failing(), ties.next()) {
        (Some(entry), _) => {
            let cause = format!(
                "the tokens go on past the prompt, and {}; rounding in {precision} explains {}, so that is no near-tie: it is a fault, or the tokens were not generated greedily from this prompt",
                parting(entry),
                number(entry.limit)
            );
            let failure = Failure::evident("tokens", entry.error, entry.limit, cause);
            report.blame(Failure { token: judged.at(entry).0.row + 1, ..failure });
        }
        (None, Some(entry)) => report.notes.push(format!(
            "{generated} are greedy but for {}, which is no fault; {}",
            counted(ties.count() + 1, "near-tie"),
            parting(entry)
        )),
        (None, None) => report.notes.push(format!("greedy decoding gives {generated}")),
    }
    Ok(())
}
