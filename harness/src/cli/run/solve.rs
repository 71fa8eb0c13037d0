//! `run` with a method that spends more compute. Its answer is known only at the end, so nothing streams.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use tokscope_engine::{Finish, Message};
use tokscope_reason::{Method, Question, Settings, Solution, SolveOptions};
use tokscope_verify::verdict::text::counted;

use super::Arguments;
use super::prompt_file::{Content, PromptFile};
use crate::cli::Outcome;
use crate::cli::generation::Checked;
use crate::cli::options::{compute_flags, with_context_flag};
use crate::cli::prompt::{Prompt, read_prompt};
use crate::models::Located;
use crate::{console, tasks};

/// Of the votes, so many are shown.
const SHOWN_VOTES: usize = 5;

struct Asked {
    question: Question,
    /// In a file of prompts: its line, and the user's own name for it.
    entry: Option<(usize, Option<Value>)>,
}

pub fn run(arguments: &Arguments, settings: &Settings, options: Checked<'_>) -> Result<Outcome> {
    let method = settings.method()?;
    let document = arguments.document.as_deref().map(read_document).transpose()?;
    let file = arguments.batch.prompts.as_deref().map(PromptFile::read).transpose()?;
    let prompt = file.is_none().then(|| arguments.prompt.read()).transpose()?;
    let located = arguments.model.locate()?;
    let mut all = match (&file, prompt) {
        (Some(file), _) => of_file(file)?,
        (_, prompt) => {
            Vec::from_iter(prompt.map(|it| of_prompt(arguments, &located, it)).transpose()?)
        }
    };
    all.iter_mut().for_each(|it| it.question.document.clone_from(&document));

    let is_chat = arguments.prompt.is_chat();
    // The steps of recursive calls are taught by a conversation, in which -p is only the input.
    let is_raw = !is_chat && !matches!(method, Method::Recursive(_));
    let mut prompter = arguments.prompt.text.prompter(
        &located,
        arguments.context.of(&located.model),
        is_raw,
        is_chat,
    )?;
    if file.is_some() {
        prompter.opening = arguments.prompt.opening()?;
    }
    let generate = options
        .greedy_by_default(matches!(method, Method::Recursive(_)))
        .for_model(&located, &prompter.tokenizer)?;
    let can_grow = located.model.check_reach(prompter.context + 1).is_ok();
    let engine = arguments.compute.engine(&located.model)?;
    let origin = json!({ "device": engine.options().device, "adapter": engine.adapter() });
    let (flags, mut solver) =
        (compute_flags(&engine), tasks::solver(settings, &engine, prompter, generate)?);
    let options = solver.options().clone();
    options.warning().inspect(|it| console::warn(it));
    let located_error = |asked: &Asked, cause| {
        let error = with_context_flag(anyhow::Error::from(cause), can_grow);
        match file.as_ref().zip(asked.entry.as_ref()) {
            Some((file, (line, _))) => error.context(file.at(*line)),
            None => error,
        }
    };
    let mut lengths = all
        .iter()
        .map(|it| solver.prompt_len(&it.question).map_err(|cause| located_error(it, cause)));
    let longest = lengths.fold_ok(0, usize::max)?.saturating_add(options.generate.max_tokens);
    let mut session =
        tasks::session(engine, solver.prompter(), arguments.batch.max_batch, longest)?;

    let (started, mut early, mut printed) = (Instant::now(), BTreeMap::new(), 0);
    let (mut outcome, mut tokens) = (Ok(Outcome::Passed), 0);
    solver.solve_all(&mut session, all.iter().map(|it| &it.question), |index, solution| {
        early.insert(index, solution);
        while let Some(solution) = early.remove(&printed) {
            let shown = solution.map_err(|cause| located_error(&all[printed], cause)).and_then(
                |solution| {
                    tokens += solution.generated_tokens;
                    if solution.rejected {
                        outcome = Ok(Outcome::Failed);
                    }
                    show(&all[printed], &solution, &options, arguments.json.then_some(&origin))
                },
            );
            printed += 1;
            match shown {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => outcome = Err(error),
            }
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    })?;
    if !arguments.json && outcome.is_ok() {
        let (seconds, seed) = (started.elapsed().as_secs_f64(), options.generate.sampling.seed);
        console::note(format_args!(
            "{tokens} tokens generated in {seconds:.1} s ({flags} --seed {seed})"
        ));
    }
    outcome
}

fn read_document(path: &Path) -> Result<Arc<str>> {
    let text = read_prompt(path)?;
    ensure!(
        !text.trim().is_empty(),
        "{}: the file is empty; expected the text that the prompt is about",
        path.display()
    );
    Ok(text.into())
}

fn of_messages(messages: Vec<Message>) -> Result<Question> {
    Question::of_messages(messages).map_err(|cause| anyhow!(cause))
}

fn of_prompt(arguments: &Arguments, located: &Located, prompt: Prompt) -> Result<Asked> {
    let question = match arguments.prompt.suited_to(located, prompt)? {
        Prompt::Text(text) => Question::new(text),
        Prompt::Conversation(messages) => of_messages(messages)?,
        Prompt::Opening(_) => bail!(
            "a method answers one prompt, and holds no chat; give the prompt after the model, or with -p, -f or --prompts"
        ),
    };
    Ok(Asked { question, entry: None })
}

fn of_file(file: &PromptFile) -> Result<Vec<Asked>> {
    let asked = file.entries().map(|entry| {
        let entry = entry?;
        let question = match entry.content {
            Content::Text(text) => Question::new(text),
            Content::Messages(messages) => {
                of_messages(messages).with_context(|| file.at(entry.line))?
            }
        };
        Ok(Asked { question, entry: Some((entry.line, entry.id)) })
    });
    asked.collect()
}

/// It is shown as JSON if there is an `origin`, with those fields. False if the reader has left.
fn show(
    asked: &Asked,
    solution: &Solution,
    options: &SolveOptions,
    origin: Option<&serde_json::Value>,
) -> Result<bool> {
    let (mut fields, as_json) = (json!(solution), origin.is_some());
    for (name, value) in origin.and_then(|it| it.as_object()).into_iter().flatten() {
        fields[name] = value.clone();
    }
    fields["method"] = options.method.name().into();
    if let Some((line, id)) = &asked.entry {
        fields["line"] = json!(line);
        id.iter().for_each(|id| fields["id"] = id.clone());
    }
    let text = if solution.rejected { "" } else { &solution.text };
    let has_reader = console::print(&match (&asked.entry, as_json) {
        (Some(_), true) => format!("{fields}\n"),
        (None, true) => format!("{fields:#}\n"),
        (Some((line, _)), false) => format!("==> line {line} <==\n{text}\n"),
        (None, false) => format!("{text}\n"),
    })?;
    if !as_json {
        working(solution, options).iter().for_each(|line| console::note(console::printable(line)));
    }
    match (solution.finish, options.method) {
        (Finish::MaxTokens, Method::Recursive(_)) => console::warn(
            "the calls met a limit, so the answer may be unfinished; see -n, --rlm-steps and --rlm-tokens",
        ),
        (Finish::MaxTokens, _) => console::warn("the answer ran out of tokens; -n allows more"),
        (Finish::ContextFull, _) => console::warn("the answer stopped, since the context is full"),
        _ => {}
    }
    Ok(has_reader)
}

/// How the answer was reached.
fn working(solution: &Solution, options: &SolveOptions) -> Vec<String> {
    let Solution { votes, samples, rounds, calls, .. } = solution;
    let mut lines = Vec::new();
    match (options.method, votes.first()) {
        (Method::SelfConsistency(count), Some(first)) => {
            let shown = votes
                .iter()
                .take(SHOWN_VOTES)
                .map(|it| format!("{} for \"{:.40}\"", it.count, it.answer))
                .join(", ");
            lines.push(format!("votes of {} of {count} samples: {shown}", samples.len()));
            if first.count == 1 && count > 1 {
                lines.push("no two samples agree, so this is the likeliest; --extract says what to compare".into());
            }
        }
        (Method::SelfConsistency(_), None) => {
            lines.push("--extract found no answer in any sample, so this is the likeliest".into())
        }
        (Method::BestOfN(_), _) => {
            let scores = samples.iter().filter_map(|it| it.score).sorted_by(|a, b| b.total_cmp(a));
            lines.push(format!(
                "the best scores: {}",
                scores.take(SHOWN_VOTES).map(|it| format!("{it:.3}")).join(", ")
            ));
        }
        (Method::Refine(_), _) if rounds.is_empty() => {
            lines.push("the context has no room for a critique, so this is the first draft".into())
        }
        _ => {}
    }
    lines.extend((1..).zip(rounds).map(|(number, it)| {
        format!("revision {number} changed {:.0}% of the tokens", 100.0 * it.distance)
    }));
    lines.extend(
        calls.iter().map(|it| format!("{}{}  # {}", "  ".repeat(it.depth), it.step, it.result)),
    );
    if let Some(found) = &solution.confidence {
        for step in &found.steps {
            let remark = if step.computed == Some(false) { " (does not hold)" } else { "" };
            lines.push(format!("{:.2} {:.70}{remark}", step.confidence, step.text.trim()));
        }
        let after = match solution.regenerations {
            0 => String::new(),
            count => format!(" after {}", counted(count, "regeneration")),
        };
        let verdict =
            if solution.rejected { ", under the threshold: the answer is rejected" } else { "" };
        lines.push(format!("confidence {:.2}{after}{verdict}", found.confidence));
    }
    lines
}
