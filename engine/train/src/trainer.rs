//! The loop: gradients, updates, validation and checkpoints.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};
use tokscope_base::{Error, Result};
use tokscope_engine::Model;

use crate::backprop::Backprop;
use crate::balance::{self, Balance};
use crate::checkpoints::Checkpoints;
use crate::data::Dataset;
use crate::grpo::{Environment, Grpo, GrpoOptions};
use crate::history::{Ending, Outcome, Validation};
use crate::hooks::Tap;
use crate::objective::{Objective, Sizes};
use crate::optimizer::{self, Moments};
use crate::options::{Method, Options};
use crate::output::{self, Output};
use crate::parameters::Parameters;
use crate::supervised::Supervised;
use crate::{depth, export};

const USUAL_SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// By default, training takes at least so many times as long as saving.
const WORK_PER_SAVE: u32 = 20;

/// What [`train`] and [`reinforce`] report.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The run is about to start, or to resume.
    #[non_exhaustive]
    Started {
        /// Those that it will have in all.
        steps: usize,
        /// Those that a checkpoint already had.
        done: usize,
        /// The values that are trained.
        parameters: usize,
        /// Sequences to train on.
        training: usize,
        /// Sequences that are held out.
        validation: usize,
    },
    /// An update is done. This is the run so far.
    Stepped(&'a Outcome),
    /// The held-out examples were scored.
    Validated(Validation),
    /// A checkpoint was written.
    Saved(&'a Path),
}

type OnEvent<'a> = &'a mut dyn FnMut(Event<'_>) -> ControlFlow<()>;

/// Trains `model`, and writes an adapter or the whole model into the folder `output`.
///
/// If that folder has checkpoints of the same run, it resumes from the latest, and ends with the
/// same bits as a run that was never stopped. Returning `Break` for [`Event::Stepped`] pauses it
/// with a checkpoint.
///
/// A loss or a gradient that is not finite is an [`Error::Hook`], which names the first such hook.
/// The checkpoints stay: each had a finite loss and gradient when it was written.
pub fn train(
    model: &Model,
    dataset: Dataset,
    options: &Options,
    output: &Path,
    mut on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
) -> Result<Outcome> {
    options.check()?;
    if options.method == Method::Grpo {
        return Err(Error::Argument("GRPO needs tasks and rewards; call `reinforce`".into()));
    }
    run(model, &mut Supervised::new(dataset, options)?, options, output, &mut on_event)
}

/// [`train`] for an adapter that learns from the rewards of its own answers, by GRPO. Here
/// [`Options::batch`] counts prompts, and the method is taken to be [`Method::Grpo`].
pub fn reinforce(
    model: &Model,
    environment: Environment<'_>,
    (options, grpo): (&Options, &GrpoOptions),
    output: &Path,
    mut on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
) -> Result<Outcome> {
    if ![Method::Lora, Method::Grpo].contains(&options.method) {
        return Err(Error::Argument("GRPO trains an adapter; leave the method as it is".into()));
    }
    let options = &Options { method: Method::Grpo, ..options.clone() };
    options.check()?;
    grpo.check()?;
    let mut objective = Grpo::new(environment, options, grpo, Parameters::of_adapter(model))?;
    run(model, &mut objective, options, output, &mut on_event)
}

fn run(
    model: &Model,
    objective: &mut dyn Objective,
    options: &Options,
    output: &Path,
    on_event: OnEvent<'_>,
) -> Result<Outcome> {
    Backprop::check(model)?;
    output::claim(output, model, options.method)?;
    let mut settings = settings(model, options);
    settings.extend(objective.settings());
    // These may refuse the options, which should leave an earlier run's checkpoints alone.
    let mut backprop = start(model, options, output)?;
    let balance = Balance::start(&mut backprop, options)?;

    let output = Output::open(output, model, settings, options.restart)?;
    let checkpoints = &output.checkpoints;
    let mut moments = optimizer::zero_moments(&backprop, options.optimizer);
    let latest = checkpoints.steps().pop();
    let history =
        latest.map(|step| checkpoints.load(step, &mut backprop, &mut moments)).transpose()?;
    objective.open(checkpoints, latest.is_some())?;
    let Sizes { training, validation, steps_in_epoch } = objective.sizes();
    let steps = options.steps.unwrap_or(options.epochs.saturating_mul(steps_in_epoch));
    let history = history.unwrap_or_default();
    let (done, parameters) = (history.steps(), backprop.parameters.count());
    let _ = on_event(Event::Started { steps, done, parameters, training, validation });
    let mut run =
        Run { model, options, backprop, moments, balance, objective, steps, history, checkpoints };
    run.go(on_event)?;

    let Run { mut backprop, mut moments, mut history, .. } = run;
    history.saved_step = history.steps();
    if history.ending == Ending::Unfinished {
        return Ok(history);
    }
    if let Some(step) = best_step(&history, options) {
        checkpoints.load(step, &mut backprop, &mut moments)?;
        history.saved_step = step;
    }
    drop(moments);
    output.finish(&history, |folder| export::write(model, &backprop, options, balance, folder))?;
    Ok(history)
}

fn settings(model: &Model, options: &Options) -> Map<String, Value> {
    let mut settings = json!(options).as_object().cloned().unwrap_or_default();
    settings.insert("learning_rate".into(), json!(options.peak_learning_rate()));
    settings.insert("model".into(), json!(model.content_id(options.engine.cache_dir.as_deref())));
    settings
}

fn start(model: &Model, options: &Options, scratch: &Path) -> Result<Backprop> {
    let Options { targets, rank, alpha, seed, .. } = options;
    let model =
        &if options.method == Method::Full { model.merged(scratch)? } else { model.clone() };
    let parameters = match (options.method, model.adapter()) {
        (Method::Full, _) => Parameters::full(model),
        (_, Some(_)) => Parameters::of_adapter(model),
        (_, None) => Parameters::lora(model, targets, *rank, *alpha, *seed)?,
    };
    let mut backprop = Backprop::new(model, parameters, &options.engine)?;
    options.memory.inspect(|&bytes| backprop.set_memory(bytes));
    if let Some(share) = options.depth_curriculum {
        backprop.set_active_layers(depth::scheduled(share, model.config().layers, 0, 1))?;
    }
    Ok(backprop)
}

/// The step whose weights a run that may stop early would end with.
fn best_step(history: &Outcome, options: &Options) -> Option<usize> {
    options.patience.and(history.best()).map(|best| best.step)
}

struct Run<'a> {
    model: &'a Model,
    options: &'a Options,
    backprop: Backprop,
    moments: Vec<Moments>,
    balance: Balance,
    objective: &'a mut dyn Objective,
    steps: usize,
    history: Outcome,
    checkpoints: &'a Checkpoints,
}

impl Run<'_> {
    /// Weights are saved only after their own loss and gradient have proved finite, so the last
    /// round has no update.
    fn go(&mut self, on_event: OnEvent<'_>) -> Result<()> {
        let (mut next_save, mut pauses) = (Instant::now() + USUAL_SAVE_INTERVAL, false);
        while self.history.ending == Ending::Unfinished {
            let (done, started) = (self.history.steps(), Instant::now());
            let (loss, norm) = self.gradients()?;
            let busy = started.elapsed();
            if done < self.steps && !self.objective.can_resume_at(done) {
                pauses |= self.update(loss, norm, busy, on_event)?.is_break();
                continue;
            }
            self.validate_if_due(on_event)?;
            self.history.ending = self.ending();

            let is_best = best_step(&self.history, self.options) == Some(done);
            let is_due = match self.options.save_every {
                Some(every) => done > 0 && done.is_multiple_of(every),
                None => Instant::now() >= next_save,
            };
            let is_last = pauses || self.history.ending != Ending::Unfinished;
            if (is_due || is_best || is_last) && !self.checkpoints.path(done).exists() {
                let started = Instant::now();
                self.save()?;
                next_save =
                    Instant::now() + USUAL_SAVE_INTERVAL.max(WORK_PER_SAVE * started.elapsed());
                let _ = on_event(Event::Saved(&self.checkpoints.path(done)));
            }
            if is_last {
                break;
            }
            pauses = self.update(loss, norm, busy, on_event)?.is_break();
        }
        Ok(())
    }

    /// By the depth curriculum, for the next step.
    fn active_layers(&self) -> Option<f64> {
        let layers = self.model.config().layers;
        self.options
            .depth_curriculum
            .map(|start| depth::scheduled(start, layers, self.history.steps(), self.steps))
    }

    /// The step's loss, and its gradient's length.
    fn gradients(&mut self) -> Result<(f64, f64)> {
        self.active_layers().map(|active| self.backprop.set_active_layers(active)).transpose()?;
        self.objective.prepare(&mut self.backprop, self.history.steps())?;
        self.backprop.clear_gradients();
        let loss = self.objective.backward(&mut self.backprop, None)?;
        let norm = optimizer::gradient_norm(&self.backprop);
        if loss.is_finite() && norm.is_finite() {
            return Ok((loss, norm));
        }
        Err(self.find_not_finite())
    }

    /// Runs the step again with a hook on everything.
    fn find_not_finite(&mut self) -> Error {
        self.backprop.clear_gradients();
        let mut hook = |tap: Tap<'_>| match tap.values.iter().all(|it| it.is_finite()) {
            true => Ok(()),
            false => Err("it is not finite".into()),
        };
        let found = self.objective.backward(&mut self.backprop, Some(&mut hook));
        let name = match found {
            Err(Error::Hook { name, .. }) => name,
            Err(other) => return other,
            Ok(loss) if loss.is_finite() => "the gradient's length".into(),
            Ok(_) => "the loss".into(),
        };
        let kept = match self.checkpoints.steps().pop() {
            Some(step) => {
                format!("the last good checkpoint is {}", self.checkpoints.path(step).display())
            }
            None => "no checkpoint had been written".into(),
        };
        let (when, fix) = match self.history.steps() {
            0 => ("before the first step".into(), "the model itself is damaged"),
            done => (
                format!("after step {done}"),
                "the run has diverged, so restart it with a lower learning rate",
            ),
        };
        Error::Hook {
            name,
            cause: format!("it is the first that is not finite, {when}; {kept}; {fix}").into(),
        }
    }

    /// `busy` is the time that the gradients took.
    fn update(
        &mut self,
        loss: f64,
        norm: f64,
        busy: Duration,
        on_event: OnEvent<'_>,
    ) -> Result<ControlFlow<()>> {
        let (options, done, started) = (self.options, self.history.steps(), Instant::now());
        self.history.active_layers.extend(self.active_layers());
        let rate = options.peak_learning_rate()
            * options.schedule.factor(done, options.warmup, self.steps);
        optimizer::update(&mut self.backprop, &mut self.moments, options, done, rate, norm);
        self.balance.update(&mut self.backprop);
        self.history.losses.push(loss);
        self.history.gradient_norms.push(norm);
        self.history.learning_rates.push(rate);
        self.history.expert_imbalance.extend(balance::imbalance(&self.backprop));
        self.objective.record(&mut self.history)?;
        self.history.seconds += (busy + started.elapsed()).as_secs_f64();
        self.history.tok_s = self.history.tokens as f64 / self.history.seconds;
        Ok(on_event(Event::Stepped(&self.history)))
    }

    fn validate_if_due(&mut self, on_event: OnEvent<'_>) -> Result<()> {
        let step = self.history.steps();
        let every = self.options.validate_every.unwrap_or((self.steps / 10).max(10));
        let last = self.history.validations.last().map(|it| it.step);
        let is_due = last
            .is_none_or(|last| step / every > last / every || last < step && step == self.steps);
        if self.objective.sizes().validation == 0 || !is_due {
            return Ok(());
        }
        // What is scored is what would be saved.
        let unsaved =
            (!self.balance.is_stored).then(|| std::mem::take(&mut self.backprop.expert_biases));
        self.backprop.set_active_layers(self.model.config().layers as f64)?;
        let validation = self.objective.validate(&mut self.backprop, step)?;
        if !validation.loss.is_finite() {
            return Err(self.find_not_finite());
        }
        self.backprop.expert_biases.extend(unsaved.into_iter().flatten());
        self.history.validations.push(validation);
        let _ = on_event(Event::Validated(validation));
        Ok(())
    }

    fn ending(&self) -> Ending {
        let Outcome { validations, .. } = &self.history;
        let since_best = self
            .history
            .best()
            .map(|best| validations.iter().filter(|it| it.step > best.step).count());
        match self.options.patience {
            _ if self.history.steps() == self.steps => Ending::Finished,
            Some(patience) if since_best >= Some(patience) => Ending::StoppedEarly,
            _ => Ending::Unfinished,
        }
    }

    fn save(&mut self) -> Result<()> {
        let Self { model, options, backprop, moments, balance, history, checkpoints, .. } = self;
        checkpoints.save(backprop, moments, history, |backprop, folder| {
            export::write(model, backprop, options, *balance, folder)
        })?;
        checkpoints.rotate(options.keep, best_step(history, options))
    }
}
