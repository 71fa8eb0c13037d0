//! Answers tasks with a method, and scores the answers.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokscope_engine::{Adapter, Device, Engine, Finish};
use tokscope_reason::{Action, Matching, Solution, SolveOptions, Solver, Step, Task};
use xxhash_rust::xxh3::xxh3_64;

use super::file::{Entry, TaskFile};
use super::paired::{Auroc, Comparison, share_interval};
use crate::statistics::Estimate;

#[derive(Debug, Serialize)]
pub struct Evaluation {
    pub tasks: usize,
    pub right: usize,
    pub accuracy: f64,
    pub accuracy_error: f64,
    pub accuracy_low: f64,
    pub accuracy_high: f64,
    pub generated_tokens: usize,
    pub read_tokens: usize,
    pub seconds: f64,
    pub device: Device,
    pub adapter: Option<Adapter>,
    pub method: &'static str,
    pub budget: Option<usize>,
    pub temperature: f32,
    pub seed: u64,
    /// Answers that ran out of tokens, and texts in which no answer was found.
    pub truncated: usize,
    pub unanswered: usize,
    /// Answers that are not exactly right, but have the right one among their words.
    #[serde(skip)]
    pub wordy: usize,
    #[serde(skip)]
    pub is_verified: bool,
    /// The share of tasks with a right sample: what a perfect choice would score.
    pub any_sample_right: Option<f64>,
    pub rejected: Option<usize>,
    pub accepted_accuracy: Option<f64>,
    /// For the confidence, and for each thing that it is made from.
    pub auroc: BTreeMap<&'static str, Auroc>,
    pub comparison: Option<Comparison>,
    pub results: Vec<TaskResult>,
}

/// What pairs a task's results in two runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// A hash of the task.
    pub key: String,
    /// A rejected answer is not right.
    pub right: bool,
}

#[derive(Debug, Serialize)]
pub struct TaskResult {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    #[serde(flatten)]
    pub outcome: Outcome,
    expected: Value,
    answer: Option<String>,
    text: String,
    finish: Finish,
    generated_tokens: usize,
    read_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<f64>,
    rejected: bool,
    #[serde(skip)]
    has_right_text: bool,
    #[serde(skip)]
    has_right_sample: bool,
    #[serde(skip)]
    is_wordy: bool,
    #[serde(skip)]
    signals: Vec<(&'static str, f64)>,
}

pub fn key_of(Task { question, answer, .. }: &Task) -> String {
    format!(
        "{:016x}",
        xxh3_64(json!([question.earlier, question.text(), answer]).to_string().as_bytes())
    )
}

/// A task that cannot run is refused before any has. `on_solved` is for a progress bar.
pub fn evaluate(
    engine: Engine,
    solver: &mut Solver<'_>,
    (file, tasks): (&TaskFile, &[Entry<Task>]),
    max_batch: usize,
    mut on_solved: impl FnMut(),
) -> Result<Evaluation> {
    let options = solver.options().clone();
    let longest = tasks.iter().try_fold(0, |longest, task| {
        solver
            .prompt_len(&task.value.question)
            .map(|it| it.max(longest))
            .with_context(|| file.at(task.line))
    })?;
    let mut session = super::session(
        engine,
        solver.prompter(),
        max_batch,
        longest.saturating_add(options.generate.max_tokens),
    )?;
    let (started, mut results, mut failure) = (Instant::now(), Vec::new(), Ok(()));
    solver.solve_all(
        &mut session,
        tasks.iter().map(|it| &it.value.question),
        |index, solution| {
            let result = solution
                .map(|solution| results.push(TaskResult::new(&tasks[index], solution, &options)));
            failure = result.with_context(|| file.at(tasks[index].line));
            on_solved();
            if failure.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        },
    )?;
    results.sort_by_key(|it| it.line);
    failure.map(|()| {
        Evaluation::new(results, &options, session.engine(), started.elapsed().as_secs_f64())
    })
}

impl TaskResult {
    fn new(
        Entry { line, value: task }: &Entry<Task>,
        solution: Solution,
        options: &SolveOptions,
    ) -> Self {
        let has_right_text = task.is_right(&solution.text, &options.extractor);
        let mut signals = Vec::new();
        if let Some((found, asked)) = solution.confidence.as_ref().zip(options.verification) {
            let of = |signal: fn(&Step) -> Option<f64>| {
                asked.combine.of(&Vec::from_iter(found.steps.iter().filter_map(signal)))
            };
            let all = [
                ("confidence", Some(found.confidence)),
                ("probability", of(|it| Some(it.probability))),
                ("step_scorer", of(|it| it.score)),
                ("computed", of(|it| Some(f64::from(it.computed != Some(false))))),
            ];
            signals.extend(all.into_iter().filter_map(|(name, score)| Some((name, score?))));
        }
        Self {
            line: *line,
            id: task.question.fields.get("id").cloned(),
            outcome: Outcome { key: key_of(task), right: has_right_text && !solution.rejected },
            expected: task.answer.clone(),
            has_right_sample: solution
                .samples
                .iter()
                .any(|it| task.is_right(&it.text, &options.extractor)),
            is_wordy: !has_right_text
                && task.question.matching == Some(Matching::Exact)
                && task.is_mentioned_in(&solution.text),
            answer: solution.answer,
            text: solution.text,
            finish: solution.finish,
            generated_tokens: solution.generated_tokens,
            read_tokens: solution.read_tokens,
            confidence: solution.confidence.map(|it| it.confidence),
            rejected: solution.rejected,
            has_right_text,
            signals,
        }
    }
}

impl Evaluation {
    fn new(
        results: Vec<TaskResult>,
        options: &SolveOptions,
        engine: &Engine,
        seconds: f64,
    ) -> Self {
        let count = |holds: fn(&TaskResult) -> bool| results.iter().filter(|it| holds(it)).count();
        let (tasks, right) = (results.len(), count(|it| it.outcome.right));
        let estimate =
            Estimate::of(&Vec::from_iter(results.iter().map(|it| f64::from(it.outcome.right))));
        let (accuracy_low, accuracy_high) = share_interval(right, tasks);
        let rejects = options.verification.is_some_and(|it| it.action == Action::Reject);
        let rejected = rejects.then(|| count(|it| it.rejected));
        let mut signals = BTreeMap::<_, Vec<_>>::new();
        for result in &results {
            result.signals.iter().for_each(|&(name, score)| {
                signals.entry(name).or_default().push((score, result.has_right_text))
            });
        }
        Self {
            accuracy: estimate.mean,
            accuracy_error: estimate.error,
            generated_tokens: results.iter().map(|it| it.generated_tokens).sum(),
            read_tokens: results.iter().map(|it| it.read_tokens).sum(),
            method: options.method.name(),
            budget: options.method.budget(),
            temperature: options.generate.sampling.temperature,
            seed: options.generate.sampling.seed,
            truncated: count(|it| matches!(it.finish, Finish::MaxTokens | Finish::ContextFull)),
            wordy: count(|it| it.is_wordy),
            is_verified: options.verification.is_some(),
            unanswered: count(|it| it.answer.is_none()),
            any_sample_right: (options.method.samples() > 1)
                .then(|| count(|it| it.has_right_sample) as f64 / tasks as f64),
            accepted_accuracy: rejected
                .filter(|&it| it < tasks)
                .map(|it| right as f64 / (tasks - it) as f64),
            auroc: signals
                .into_iter()
                .filter_map(|(name, all)| Some((name, Auroc::of(&all)?)))
                .collect(),
            comparison: None,
            tasks,
            right,
            accuracy_low,
            accuracy_high,
            seconds,
            device: engine.options().device,
            adapter: engine.adapter().cloned(),
            rejected,
            results,
        }
    }

    /// On the tasks that both have. A task that is there several times pairs in order.
    pub fn compare_with<'a>(
        &mut self,
        base: impl DoubleEndedIterator<Item = &'a Outcome>,
    ) -> Result<()> {
        let mut theirs = HashMap::<_, Vec<_>>::new();
        base.rev().for_each(|it| theirs.entry(&it.key).or_default().push(it.right));
        let pairs = self
            .results
            .iter()
            .filter_map(|it| Some((it.outcome.right, theirs.get_mut(&it.outcome.key)?.pop()?)));
        let pairs = Vec::from_iter(pairs);
        ensure!(!pairs.is_empty(), "the two runs have no task in common");
        self.comparison = Some(Comparison::of(&pairs));
        Ok(())
    }
}
