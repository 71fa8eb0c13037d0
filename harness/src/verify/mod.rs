//! Checks the engine, or another engine's trace, one operation at a time.

mod causes;
mod conversion;
mod coverage;
mod drift;
mod finding;
mod graph;
mod kernel_check;
mod non_finite;
pub(crate) mod oracle;
mod other_weights;
mod preflight;
pub(crate) mod probes;
mod reference_check;
mod rope_coverage;
mod span_noise;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tokscope_engine::{Engine, EngineOptions, Hook, Model, Point};

use crate::console;
use crate::trace::record::{DEFAULT_CHUNK, replay, steps};
use crate::trace::{Precision, Trace, TraceWriter};
use crate::verdict::{Failure, HookResult, LayerLoss, Quantization, Report, Status};
use coverage::Coverage;
use finding::{Findings, Side};
pub(crate) use kernel_check::spot_check;
pub(crate) use other_weights::OtherWeights;
use reference_check::ReferenceCheck;

/// Judges a trace against a model: what `tokscope verify --reference` does.
///
/// Every operation runs on the trace's own inputs, so a hook is blamed only for its own error,
/// whichever side is wrong.
#[derive(Debug)]
pub struct Verifier<'a> {
    model: &'a Model,
    options: EngineOptions,
    base: Option<&'a Model>,
    expected_tokens: Option<Vec<u32>>,
}

impl<'a> Verifier<'a> {
    /// A verifier with the engine's default options.
    pub fn new(model: &'a Model) -> Self {
        Self { model, options: EngineOptions::default(), base: None, expected_tokens: None }
    }

    /// Chooses the threads and the kernels. With `exact`, the fast path is not run.
    pub fn options(self, options: EngineOptions) -> Self {
        Self { options, ..self }
    }

    /// Also compares the model with the checkpoint that it was converted from.
    pub fn base(self, base: &'a Model) -> Self {
        Self { base: Some(base), ..self }
    }

    /// Also requires these tokens: what the model's tokenizer makes of the trace's text.
    pub fn expected_tokens(self, tokens: Vec<u32>) -> Self {
        Self { expected_tokens: Some(tokens), ..self }
    }

    /// For tests of another engine.
    ///
    /// ```
    /// use tokscope::engine::Model;
    /// use tokscope::{Trace, Verifier};
    ///
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures");
    /// let model = Model::open(fixtures.join("llama-biased"))?;
    /// let trace = Trace::open(fixtures.join("traces/llama-biased.safetensors"))?;
    /// Verifier::new(&model).assert_passes(&trace);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Panics
    /// With the whole report if a hook is to blame, or with the error if nothing could be judged.
    /// It accepts a partial pass; to refuse one, look at [`Report::is_partial`].
    #[track_caller]
    pub fn assert_passes(&self, trace: &Trace) {
        match self.check(trace) {
            Ok(report) => assert!(report.passed(), "{report}"),
            Err(error) => panic!("{error:#}"),
        }
    }

    /// A failure is in the report. An error means that the trace could not be judged, because it
    /// is of another model or other weights, or has too few hooks for its precision.
    pub fn check(&self, trace: &Trace) -> Result<Report> {
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(self.options.threads.min(16)).build()?;
        pool.install(|| self.run(trace))
    }

    fn run(&self, trace: &Trace) -> Result<Report> {
        let (model, config) = (self.model, self.model.config());
        preflight::check_shapes(config, trace)?;
        let trace = &trace.keeping_others(|_| false);
        let mut report =
            Report::new(trace.name.clone(), trace.precision()?.to_string(), trace.sequence.len());
        report.kernels = Some(self.options.kernels.name());
        report.kv_type = (!self.options.exact).then_some(self.options.kv_type);
        let same_weights = other_weights::by_hash(model, trace, &mut report.notes)?;
        if let Some(failure) = self
            .expected_tokens
            .as_ref()
            .and_then(|ours| preflight::compare_tokens(ours, trace.tokens()))
        {
            report.blame(failure);
        }
        let mut exact = self.exact_engine(model)?;
        let mut before_activations =
            preflight::compare_settings(config, "the trace", &trace.declared_settings());
        if let Some(base) = self.base {
            before_activations.extend(self.compare_with_base(
                base,
                &mut exact,
                trace,
                &mut report,
            )?);
        }

        let bar = console::step_progress("verifying", trace.hooks.len() + config.hooks().len());
        let check = ReferenceCheck::prepare(model, &mut exact, trace)?;
        let reference = check.judge(|| bar.inc(1));
        // A difference in the files would explain the failures better.
        if !same_weights && before_activations.is_empty() {
            report.notes.extend(other_weights::by_failures(model, trace, &check, &reference)?);
        }
        report.notes.extend(check.near_ties());
        Coverage::new(config, trace, &check, &reference).add_to(&mut report, &mut exact)?;
        match check.beyond_judging() {
            Some(reason)
                if reference.scores.is_empty()
                    && report.passed()
                    && before_activations.is_empty() =>
            {
                bail!("{}: nothing can be judged: {reason}", trace.name)
            }
            reason => report.leave_unchecked(reason),
        }
        drop(check);
        let expected = if reference.blames_trace { Side::Engine } else { Side::Trace };
        let exact_drift = drift::of_engine(&mut exact, trace, expected)?;
        drop(exact);

        let mut fast = Engine::new(model, &self.options)?;
        let prefill = kernel_check::record(&mut fast, &trace.sequence, DEFAULT_CHUNK)?;
        let kernel = kernel_check::judge(&mut fast, &prefill, |_| {
            bar.inc(1);
            true
        })?;
        let fast_drift = if self.options.exact {
            BTreeMap::new()
        } else {
            drift::of_run(&prefill, trace, expected)
        };

        let failures = merge_failures(before_activations, &reference, &kernel);
        for hook in config
            .hooks()
            .into_iter()
            .filter(|hook| trace.hooks.contains_key(hook) || failures.contains_key(hook))
        {
            let status = match (failures.contains_key(&hook), reference.scores.contains_key(&hook))
            {
                (true, _) => Status::Fail,
                (false, true) => Status::Pass,
                (false, false) => Status::Unjudged,
            };
            report.hooks.push(HookResult {
                hook: hook.to_string(),
                status,
                reference: reference.scores.get(&hook).cloned(),
                kernel: kernel.scores.get(&hook).cloned(),
                exact_drift: exact_drift.get(&hook).copied(),
                fast_drift: fast_drift.get(&hook).copied(),
            });
        }
        report.notes.extend(pattern_by_type(model, &failures));
        failures.into_values().for_each(|failure| report.blame(failure));
        Ok(report)
    }

    fn exact_engine(&self, model: &Model) -> Result<Engine> {
        let mut options = self.options.clone();
        options.exact = true;
        Ok(Engine::new(model, &options)?)
    }

    /// Returns what is wrong in the weights and the settings. The rest goes into the report.
    fn compare_with_base(
        &self,
        base: &Model,
        exact: &mut Engine,
        trace: &Trace,
        report: &mut Report,
    ) -> Result<Vec<preflight::Blame>> {
        let model = self.model;
        conversion::vocabulary::compare_sizes(model, base, report)?;
        let (tensors, in_weights) = conversion::weights::compare(model, base)?;
        conversion::text::compare(model, base, report);
        let base_can_run =
            trace.tokens().iter().all(|&id| (id as usize) < base.config().vocab_size);
        let layers =
            if base_can_run { self.loss_by_layer(base, exact, trace)? } else { Vec::new() };
        report.quantization = Some(Quantization { tensors, layers });

        let mut settings = preflight::settings_of(base.config());
        settings.remove("vocab_size");
        let in_settings = preflight::compare_settings(model.config(), "the base", &settings);
        Ok(in_settings.into_iter().chain(in_weights).collect())
    }

    /// Both models run in exact mode, so what differs is the weights' doing.
    fn loss_by_layer(
        &self,
        base: &Model,
        exact: &mut Engine,
        trace: &Trace,
    ) -> Result<Vec<LayerLoss>> {
        let sequence = &trace.sequence;
        let mut writer = TraceWriter::scratch(sequence, Precision::F32)?;
        replay(
            &mut self.exact_engine(base)?,
            sequence,
            &steps(sequence.len(), DEFAULT_CHUNK, 0),
            |hook, _, rows| match hook.point() {
                point @ (Point::Embed | Point::ResidPost | Point::Logits) => {
                    writer.append(hook, base.config().width(point), rows)
                }
                _ => Ok(()),
            },
        )?;
        let drift = drift::of_engine(exact, &writer.into_trace("the base")?, Side::Trace)?;
        Ok(drift
            .into_iter()
            .map(|(hook, error)| LayerLoss { hook: hook.to_string(), error })
            .collect())
    }
}

/// One failure for each hook. A difference in the files explains what the activations then show.
fn merge_failures(
    before_activations: Vec<preflight::Blame>,
    reference: &Findings,
    kernel: &Findings,
) -> BTreeMap<Hook, Failure> {
    let mut failures = kernel.failures.clone();
    failures.extend(reference.failures.clone());
    for (hook, failure) in before_activations.into_iter().rev() {
        failures
            .entry(hook)
            .and_modify(|seen| seen.cause.clone_from(&failure.cause))
            .or_insert(failure);
    }
    failures
}

fn is_product(model: &Model, hook: Hook) -> bool {
    hook.point().is_product() && model.weight(hook).is_some()
}

/// Points at a format's decoder or kernel when exactly the tensors of that format fail.
fn pattern_by_type(model: &Model, failures: &BTreeMap<Hook, Failure>) -> Option<String> {
    let dtype_of = |hook: Hook| {
        model.weight(hook).filter(|_| hook.point().is_product()).map(|weights| weights.dtype())
    };
    let dtype = dtype_of(*failures.keys().next()?)?;
    let mut users = model
        .config()
        .hooks()
        .into_iter()
        .filter(|&hook| is_product(model, hook) && dtype_of(hook) == Some(dtype));
    let exactly = failures.len() > 1
        && failures.keys().all(|&hook| dtype_of(hook) == Some(dtype))
        && users.all(|hook| failures.contains_key(&hook));
    exactly.then(|| format!("every product with {dtype} weights is wrong and nothing else is, which points at that type's decoder or kernel"))
}
