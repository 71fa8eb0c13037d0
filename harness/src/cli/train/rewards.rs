//! `--method grpo`, and the scorers: training on a model's own answers to tasks.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokscope_engine::Message;
use tokscope_reason::{Combine, Extractor, Matching, RewardSpec, Rewards, Task};
use tokscope_train::{
    Environment, Event, GrpoOptions, LossType, Method, Options, Outcome, reinforce,
};

use super::Arguments;
use super::data::read_lines;
use super::rollout_log::RolloutLog;
use super::settings::one_of;
use crate::cli::options::{context_of, with_context_flag};
use crate::models::Located;
use crate::{console, tasks};

const SAMPLES: &str = "Sampling, for grpo and the scorers";
const GRPO: &str = "GRPO";

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct RewardChoice {
    /// Answers sampled for each prompt [default: 8]
    #[arg(long, value_name = "N", visible_alias = "num-generations", help_heading = SAMPLES)]
    group: Option<usize>,
    /// The most tokens in one [default: 128]
    #[arg(short = 'n', long, value_name = "N", help_heading = SAMPLES)]
    max_tokens: Option<usize>,
    /// Their temperature [default: 1]
    #[arg(long, value_name = "X", visible_alias = "temperature", help_heading = SAMPLES)]
    temp: Option<f32>,
    /// End an answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = SAMPLES)]
    stop: Vec<String>,
    /// A system message for every prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw", help_heading = SAMPLES)]
    pub system: Option<String>,
    /// Where the answer is, as in `eval --tasks` [default: auto]
    #[arg(long, value_name = "HOW", help_heading = SAMPLES)]
    pub extract: Option<Extractor>,
    /// How it is compared, as in `eval --tasks` [default: by the answer's form]
    #[arg(long = "match", value_name = "HOW", help_heading = SAMPLES)]
    pub matching: Option<Matching>,

    /// answer, format:PATTERN, schema:FILE, arithmetic, model:DIR, gain or python:FILE.py:FUNCTION.
    /// Repeat it for a sum, with weights as in arithmetic=0.3 [default: answer]
    #[arg(long, value_name = "NAME", help_heading = GRPO)]
    reward: Vec<RewardSpec>,
    /// How the scores of steps become one: min, mean, product, last or weighted [default: min]
    #[arg(long, value_name = "HOW", help_heading = GRPO)]
    combine: Option<Combine>,
    /// The weight of the KL divergence from the model before training [default: 0]
    #[arg(long, value_name = "X", visible_alias = "kl", help_heading = GRPO)]
    beta: Option<f64>,
    /// Updates from each set of rollouts [default: 1]
    #[arg(long, value_name = "N", help_heading = GRPO)]
    iterations: Option<usize>,
    /// With several of those, how far the ratio of probabilities counts, from 1 [default: 0.2]
    #[arg(long, value_name = "X", help_heading = GRPO)]
    epsilon: Option<f64>,
    /// The same above 1 [default: --epsilon]
    #[arg(long, value_name = "X", help_heading = GRPO)]
    epsilon_high: Option<f64>,
    /// The loss is a mean over all tokens; over each rollout's first; or over the most there could be [default: dapo]
    #[arg(long, help_heading = GRPO,
        value_parser = one_of(&[("dapo", LossType::Dapo), ("grpo", LossType::Grpo), ("dr_grpo", LossType::DrGrpo)]))]
    loss_type: Option<LossType>,
    /// Do not divide advantages by their group's standard deviation
    #[arg(long, help_heading = GRPO)]
    no_scale_rewards: bool,
    /// Write every rollout here, with its rewards, as JSON Lines
    #[arg(long, value_name = "FILE", help_heading = GRPO)]
    log_rollouts: Option<String>,
}

impl RewardChoice {
    /// A flag that the method would not use is an error.
    pub fn options(&self, method: Method) -> Result<GrpoOptions> {
        let samples = self.group.or(self.max_tokens).is_some()
            || self.temp.is_some()
            || !self.stop.is_empty()
            || self.system.is_some()
            || self.extract.is_some()
            || self.matching.is_some();
        let reinforces = !self.reward.is_empty()
            || self.combine.is_some()
            || self.beta.or(self.epsilon).or(self.epsilon_high).is_some()
            || self.iterations.is_some()
            || self.loss_type.is_some()
            || self.no_scale_rewards
            || self.log_rollouts.is_some();
        ensure!(
            !reinforces || method == Method::Grpo,
            "--reward and the other flags under {GRPO} in --help need --method grpo"
        );
        ensure!(
            !samples || matches!(method, Method::Grpo | Method::Scorer(_)),
            "--group, --temp and the other flags for sampling need --method grpo, step-scorer or reward-model"
        );
        ensure!(
            self.combine.is_none() || self.reward.iter().any(RewardSpec::has_steps),
            "--combine has no effect without a reward of steps, such as arithmetic; add one, or leave it out"
        );
        let mut it = GrpoOptions::default();
        it.group = self.group.unwrap_or(it.group);
        it.max_tokens = self.max_tokens.unwrap_or(it.max_tokens);
        it.temperature = self.temp.unwrap_or(it.temperature);
        it.stop.clone_from(&self.stop);
        it.beta = self.beta.unwrap_or(it.beta);
        it.iterations = self.iterations.unwrap_or(it.iterations);
        it.epsilon = [
            self.epsilon.unwrap_or(it.epsilon[0]),
            self.epsilon_high.or(self.epsilon).unwrap_or(it.epsilon[1]),
        ];
        it.loss_type = self.loss_type.unwrap_or_default();
        it.scale_rewards = !self.no_scale_rewards;
        it.check()?;
        Ok(it)
    }
}

impl Arguments {
    pub(super) fn prompter(&self, located: &Located) -> Result<tokscope_reason::Prompter> {
        let system = &self.rewards.system;
        let mut prompter = self.text.prompter(
            located,
            context_of(&located.model, self.context),
            self.raw,
            system.is_some(),
        )?;
        prompter.opening.extend(system.iter().map(|text| Message::new("system", text)));
        Ok(prompter)
    }
}

/// The outer error is of a run that could not start.
pub fn train(
    arguments: &Arguments,
    located: &Located,
    (options, grpo): (&Options, &GrpoOptions),
    on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
) -> Result<tokscope_engine::Result<Outcome>> {
    let (choice, prompter) = (&arguments.rewards, arguments.prompter(located)?);
    let usual = ["answer".parse().map_err(anyhow::Error::msg)?];
    let specs = if choice.reward.is_empty() { &usual } else { &choice.reward[..] };
    let read = |fields| {
        let task = Task::from_json(fields, choice.matching)?;
        specs.iter().try_for_each(|spec| spec.check(&task)).map(|()| task)
    };
    let (training, held_out) = (
        read_lines(arguments, &arguments.data, read)?,
        read_lines(arguments, &arguments.validation_data, read)?,
    );
    for (place, task) in training.iter().chain(&held_out) {
        let tokens = prompter
            .encode(&task.question)
            .map_err(|cause| with_context_flag(cause.into(), arguments.context.is_some()));
        tokens.with_context(|| place.clone())?;
    }
    let trained_on: std::collections::HashSet<_> =
        training.iter().map(|(_, it)| it.question.text()).collect();
    match held_out.iter().filter(|(_, it)| trained_on.contains(&it.question.text())).count() {
        0 => {}
        leaked => console::warn(format_args!(
            "{leaked} of the prompts for validation are trained on too, so its figures will be too good"
        )),
    }
    let extractor = choice.extract.clone().unwrap_or_default();
    let rewards = tasks::with_resources(&located.model, &options.engine, |resources| {
        Rewards::open(specs, &extractor, choice.combine.unwrap_or_default(), &prompter, resources)
    })?;
    let (places, tasks): (Vec<_>, Vec<_>) = training.into_iter().unzip();
    let mut log =
        choice.log_rollouts.as_deref().map(|it| RolloutLog::create(Path::new(it))).transpose()?;
    let mut environment = Environment::new(tasks, prompter, rewards);
    environment.validation = held_out.into_iter().map(|(_, task)| task).collect();
    environment.extractor = extractor;
    if let Some(log) = &mut log {
        environment.on_rollout = Some(Box::new(|rollout| log.push(rollout, &places[rollout.task])));
    }
    let outcome =
        reinforce(&located.model, environment, (options, grpo), &arguments.output, on_event);
    log.map(RolloutLog::finish).transpose()?;
    Ok(outcome)
}
