//! Judges the greedy answers of a server. Asking for them is the caller's job.

mod answer;
mod prompts;
mod vocabulary;

use anyhow::{Result, ensure};
use tokscope_engine::Tokenizer;
use tokscope_trace::Precision;

use super::causes;
use super::judge::{Entry, Judged, Test, hook_result};
use super::source::LogitSource;
use crate::verdict::coverage::unreached_window;
use crate::verdict::text::{counted, number};
use crate::verdict::{Check, Failure, Report};
pub use answer::{Answer, Piece, Route, Step};
use vocabulary::Vocabulary;

const TEMPLATE: &str = "chat_template";
/// With fewer tokens than this, a pass shows little.
const FEW_TOKENS: usize = 32;

/// What came of asking a server.
#[derive(Clone, Debug, Default)]
pub struct Transcript {
    pub answers: Vec<Answer>,
    /// A sentence for each class of faults that the requests could not have shown.
    pub unchecked: Vec<String>,
    /// Whether the model has no chat template, so that the server is free to use another.
    pub template_is_assumed: bool,
}

struct ServerCheck<'a> {
    source: &'a mut dyn LogitSource,
    tokenizer: &'a Tokenizer,
    vocabulary: Vocabulary<'a>,
    precision: Precision,
}

/// Without a `precision`, the source's usual one is taken.
pub fn judge_server(
    source: &mut dyn LogitSource,
    tokenizer: &Tokenizer,
    transcript: Transcript,
    precision: Option<Precision>,
) -> Result<Report> {
    let Transcript { mut answers, unchecked, template_is_assumed } = transcript;
    let precision = precision.unwrap_or(source.usual_precision());
    let vocabulary = Vocabulary::new(tokenizer, source.vocab_size());
    let mut check = ServerCheck { source, tokenizer, vocabulary, precision };
    let mut report = Report::new("the server".into(), precision, 0);
    if let Some(piece) = answers.iter().find_map(|answer| answer.foreign_piece(&check.vocabulary)) {
        let id = piece.id.map(|id| format!(" as id {id}")).unwrap_or_default();
        let cause = format!(
            "the server has the token {:.40?}{id}, and the model does not; it runs another model, or has another tokenizer",
            piece.text
        );
        report.blame(Failure::evident("tokenizer", 1.0, 0.0, cause));
        return Ok(report);
    }
    for route in [Route::Completions, Route::Chat] {
        match check.judge_counts(&answers, route)? {
            Some(failure) if failure.hook == TEMPLATE && template_is_assumed => {
                report.leave_unchecked([UNKNOWN_TEMPLATE.to_owned()])
            }
            Some(failure) => report.blame(failure),
            None => {}
        }
    }
    if answers.iter().any(|answer| answer.prompt_tokens.is_none()) {
        report.leave_unchecked([
            "the server does not count its prompts' tokens, so a wrong template or a doubled first token shows only if it moves the outputs enough".to_owned(),
        ]);
    }
    // What the server read for these is unknown, so their outputs cannot be replayed.
    answers.retain(|answer| !prompts::is_miscounted(answer));
    check.judge_outputs(&answers, template_is_assumed, &mut report)?;
    ensure!(
        !report.passed() || !report.hooks.is_empty(),
        "the server gave no tokens that can be replayed, so nothing can be judged; try another prompt, or name the server's chat template"
    );
    report.leave_unchecked(unchecked);
    Ok(report)
}

const UNKNOWN_TEMPLATE: &str = "the model has no chat template and the server's is not the default one, so chat is untested; name the server's template";

impl ServerCheck<'_> {
    fn judge_outputs(
        &mut self,
        answers: &[Answer],
        template_is_assumed: bool,
        report: &mut Report,
    ) -> Result<()> {
        let runs = answers.iter().map(|it| (it.route, it.run(&it.prompt, &self.vocabulary)));
        let (routes, runs): (Vec<_>, Vec<_>) =
            runs.filter(|(_, run)| !run.observations.is_empty()).unzip();
        if runs.is_empty() {
            return Ok(());
        }
        let mut judged = Judged::new(self.source, runs, self.precision)?;
        if fails_only_in_chat(&judged, &routes) {
            let plain = judged.runs.iter().zip(&routes).filter(|(_, route)| **route != Route::Chat);
            let of_completions =
                Judged::of_measured(plain.map(|(it, _)| it.clone()).collect(), self.precision);
            if !of_completions.fails() && template_is_assumed {
                report.leave_unchecked([UNKNOWN_TEMPLATE.to_owned()]);
                judged = of_completions;
            } else if !of_completions.fails() {
                let cause = "every chat is wrong while plain completions are right, so the server probably uses another chat template, or doubles its first token";
                report.blame(Failure::evident(TEMPLATE, 1.0, 0.0, cause.into()));
            }
        }
        report.token_count = judged.margins.entries.len();
        if !judged.values.entries.is_empty() {
            let mut cause = None;
            if judged.values.fails() && report.passed() {
                cause = causes::of_answers(self.source, &judged)?;
            }
            self.add_test(report, "logits", &judged, &judged.values, cause);
        }
        let cause = judged.margins.first_failing().map(|entry| self.lost_choice(&judged, entry));
        self.add_test(report, "margins", &judged, &judged.margins, cause);
        self.add_remarks(report, &judged);
        Ok(())
    }

    /// Tokens are numbered through all the answers.
    fn add_test(
        &self,
        report: &mut Report,
        hook: &str,
        judged: &Judged,
        test: &Test,
        cause: Option<String>,
    ) {
        let before = |run| judged.runs[..run].iter().map(|it| it.rows.len()).sum::<usize>();
        let score = test.score(before(judged.runs.len()), |entry| before(entry.run) + entry.index);
        if let Some((failure, first)) = score.failure(hook).zip(test.first_failing()) {
            let detail = format!(
                "{} of {} generated tokens are over their limit, the first being {}",
                score.failing_tokens().len(),
                test.entries.len(),
                place(judged, first)
            );
            report.blame(Failure { check: Some(Check::Reference), cause, detail, ..failure });
        }
        report.hooks.push(hook_result(hook, score));
    }

    fn lost_choice(&self, judged: &Judged, entry: &Entry) -> String {
        let (seen, row) = judged.at(entry);
        let chosen = seen.choice.as_ref().map_or(0, |choice| choice.token);
        let shown = |id| format!("{:.40?}", String::from_utf8_lossy(&self.tokenizer.bytes_of(id)));
        let reason = match seen.own_regret() {
            Some(_) => "its own log-probabilities prefer another token, so it samples or applies a penalty at temperature 0".into(),
            None => format!("the choices lose by more than near-ties in {} explain", judged.precision),
        };
        format!(
            "as {}, the server takes {} where the reference prefers {} by {} nats; {reason}",
            place(judged, entry),
            shown(chosen),
            shown(row.top[0].0),
            number(entry.error)
        )
    }

    fn add_remarks(&self, report: &mut Report, judged: &Judged) {
        let choices = &judged.margins.entries;
        let longest = judged.runs.iter().map(|it| &it.run.sequence).max_by_key(|it| it.len());
        let others = choices.iter().filter(|entry| entry.error > 0.0).count();
        report.notes.push(format!(
            "replayed {} of {}, up to position {}; the reference takes another token at {others} of them{}",
            counted(choices.len(), "token"),
            counted(judged.runs.len(), "answer"),
            longest.map_or(0, |it| it.len() - 1),
            if others > 0 && !judged.margins.fails() { ", each a near-tie" } else { "" }
        ));
        report.notes.extend(judged.notes());
        report.leave_unchecked(judged.wide_limit());
        report.leave_unchecked(judged.values.entries.is_empty().then(|| {
            "the server gives no log-probabilities, so only a fault that changes which token wins can show".to_owned()
        }));
        report.leave_unchecked((choices.len() < FEW_TOKENS).then(|| {
            format!(
                "only {} could be replayed, so a fault that touches few tokens may not show",
                counted(choices.len(), "token")
            )
        }));
        let window = longest.zip(self.source.window());
        let context = self.source.context_length();
        report.leave_unchecked(window.and_then(|(it, size)| unreached_window(it, size, context)));
    }
}

fn place(judged: &Judged, entry: &Entry) -> String {
    let (label, row) = (&judged.runs[entry.run].run.label, judged.at(entry).0.row);
    format!("token {} of {label} (position {})", entry.index, row + 1)
}

/// Whether every chat is mostly wrong, and there are completions to compare with.
fn fails_only_in_chat(judged: &Judged, routes: &[Route]) -> bool {
    let is_wrong = |run: usize| {
        let entries = judged.values.entries.iter().filter(|entry| entry.run == run);
        3 * entries.clone().filter(|entry| entry.fails()).count() > entries.count()
    };
    let mut chats = (0..routes.len()).filter(|&run| routes[run] == Route::Chat).peekable();
    routes.contains(&Route::Completions) && chats.peek().is_some() && chats.all(is_wrong)
}
