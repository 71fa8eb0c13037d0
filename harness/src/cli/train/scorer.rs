//! The data of `--method step-scorer` and `reward-model`: labelled answers, given or sampled.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use itertools::{Either, Itertools};
use tokscope_engine::{Engine, GenerateOptions, SessionOptions};
use tokscope_reason::{Labelled, ScorerFormat, Task, Unit, sample_each};
use tokscope_train::{Dataset, DatasetBuilder, GrpoOptions, Options};

use super::Arguments;
use super::data::read_lines;
use crate::models::Located;
use crate::{console, tasks};

/// Tasks that are sampled between two steps of the progress bar.
const TASKS_AT_ONCE: usize = 32;

enum Line {
    Labelled(Vec<Labelled>),
    Task(Box<Task>),
}

pub fn dataset(
    arguments: &Arguments,
    located: &Located,
    unit: Unit,
    (options, sampling): (&Options, &GrpoOptions),
) -> Result<Dataset> {
    let model = &located.model;
    ensure!(
        arguments.text.flags().is_empty(),
        "a scorer always uses its model's own tokenizer and template; leave --template and the like out"
    );
    let read = |fields: serde_json::Map<_, _>| match Labelled::from_json(fields.clone(), unit)? {
        given if !given.is_empty() => Ok(Line::Labelled(given)),
        _ => Task::from_json(fields, arguments.rewards.matching)
            .and_then(|task| task.check_has_answer().map(|()| Line::Task(task.into()))),
    };
    let mut training = read_lines(arguments, &arguments.data, read)?;
    let mut held_out = read_lines(arguments, &arguments.validation_data, read)?;
    if held_out.is_empty() {
        // By lines, or answers to one prompt would fall on both sides.
        let (_, chosen) = tokscope_train::hold_out(training.len(), training.len(), options)?;
        let chosen: HashSet<_> = chosen.into_iter().collect();
        (held_out, training) = training.into_iter().enumerate().partition_map(|(index, line)| {
            match chosen.contains(&index) {
                true => Either::Left(line),
                false => Either::Right(line),
            }
        });
    }
    let format = ScorerFormat::of(model)?;
    let mut builder =
        DatasetBuilder::new(model, model.tokenizer()?, model.chat_template()?, &arguments.output)?;
    if let Some(context) = arguments.context {
        builder = builder.context(context)?;
    }
    let (mut right, mut all) = (0, 0);
    for (is_held_out, lines) in [(false, training), (true, held_out)] {
        if is_held_out && !lines.is_empty() {
            builder.begin_validation();
        }
        for (place, example) in labelled(arguments, located, unit, (options, sampling), &lines)? {
            (right, all) = (right + usize::from(example.parts.iter().all(|it| it.1)), all + 1);
            builder.push_labelled(&format, &example).with_context(|| place.to_owned())?;
        }
    }
    console::note(format_args!("{right} of {all} different answers are right throughout"));
    if right == 0 || right == all {
        console::warn(
            "a scorer needs both right and wrong answers; give tasks that the model gets partly right",
        );
    }
    Ok(builder.finish()?)
}

/// Tasks are answered by the model, and labelled by rules.
fn labelled<'a>(
    arguments: &Arguments,
    located: &Located,
    unit: Unit,
    (options, sampling): (&Options, &GrpoOptions),
    lines: &'a [(String, Line)],
) -> Result<Vec<(&'a str, Labelled)>> {
    let (mut all, mut unanswered) = (Vec::new(), Vec::new());
    for (place, line) in lines {
        match line {
            Line::Labelled(given) => all.extend(given.iter().map(|it| (&**place, it.clone()))),
            Line::Task(task) => unanswered.push((&**place, task)),
        }
    }
    if unanswered.is_empty() {
        return Ok(all);
    }
    let (prompter, extractor) =
        (arguments.prompter(located)?, arguments.rewards.extract.clone().unwrap_or_default());
    let mut lengths = unanswered.iter().map(|(place, it)| {
        prompter.encode(&it.question).map(|it| it.len()).with_context(|| place.to_string())
    });
    let longest = lengths.fold_ok(0, usize::max)? + sampling.max_tokens;
    let engine = Engine::new(&located.model, &options.engine)?;
    let mut session =
        tasks::session(engine, &prompter, 2 * SessionOptions::default().max_batch, longest)?;
    let mut generate = GenerateOptions::default();
    (generate.max_tokens, generate.stop) = (sampling.max_tokens, sampling.stop.clone());
    generate.sampling.temperature = sampling.temperature;
    let bar = console::step_progress("sampling", unanswered.len());
    for (index, chunk) in (0..).zip(unanswered.chunks(TASKS_AT_ONCE)) {
        generate.sampling.seed = options.seed.wrapping_add(index << 32);
        let questions = chunk.iter().map(|(_, it)| &it.question).collect_vec();
        for ((place, task), samples) in chunk.iter().zip(sample_each(
            &mut session,
            &prompter,
            &questions,
            &generate,
            sampling.group,
        )?) {
            let texts = samples.iter().map(|it| &it.text).unique();
            all.extend(
                texts.map(|text| (*place, Labelled::by_rules(task, text, &extractor, unit))),
            );
        }
        bar.inc(chunk.len() as u64);
    }
    Ok(all)
}
