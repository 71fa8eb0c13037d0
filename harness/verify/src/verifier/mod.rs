//! Checks the engine, or another engine's trace, one operation at a time.

mod attention_maps;
pub(crate) mod causes;
mod conversion;
mod coverage;
mod drift;
mod finding;
mod fusion;
mod gpu_rounding;
mod kernel_check;
mod long_step;
pub(crate) mod noise;
mod non_finite;
pub(crate) mod oracle;
mod other_weights;
pub(crate) mod preflight;
pub mod probes;
mod ranks;
mod reference_check;
mod rope_coverage;
mod span;
mod span_noise;
mod stand_ins;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tokscope_engine::{Engine, EngineOptions, Graph, KvType, Model, Node, NodeId};
use tokscope_trace::{Precision, Trace};

use crate::record::{DEFAULT_CHUNK, in_exact_mode, precision_of};
use crate::verdict::{Failure, HookResult, Report, Status};
use coverage::Coverage;
use finding::{Findings, Side};
pub use kernel_check::spot_check;
pub use oracle::run::oracle_trace;
pub use other_weights::OtherWeights;
use reference_check::ReferenceCheck;

/// Judges a trace against a model: what `tokscope verify --reference` does.
///
/// Every operation runs on the trace's own inputs, so a hook is blamed only for its own error,
/// whichever side is wrong.
#[derive(Clone, Debug)]
pub struct Verifier<'a> {
    pub(crate) model: &'a Model,
    pub(crate) options: EngineOptions,
    base: Option<&'a Model>,
    expected_tokens: Option<Vec<u32>>,
    pub(crate) progress: Progress<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct Progress<'a>(pub &'a (dyn Fn(usize, usize) + Sync));

impl std::fmt::Debug for Progress<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Progress")
    }
}

impl<'a> Verifier<'a> {
    /// A verifier with the engine's default options.
    pub fn new(model: &'a Model) -> Self {
        Self {
            model,
            options: EngineOptions::default(),
            base: None,
            expected_tokens: None,
            progress: Progress(&|_, _| {}),
        }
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

    /// Calls `progress` with the steps done and the steps in all, from 0 on, during each check.
    /// It is called from another thread.
    pub fn progress(self, progress: &'a (dyn Fn(usize, usize) + Sync)) -> Self {
        Self { progress: Progress(progress), ..self }
    }

    /// For tests of another engine.
    ///
    /// ```
    /// use tokscope_verify::Verifier;
    /// use tokscope_verify::engine::Model;
    /// use tokscope_verify::trace::Trace;
    ///
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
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
        self.thread_pool()?.install(|| self.run(trace))
    }

    pub(crate) fn thread_pool(&self) -> Result<rayon::ThreadPool> {
        Ok(rayon::ThreadPoolBuilder::new().num_threads(self.options.threads.min(16)).build()?)
    }

    fn run(&self, trace: &Trace) -> Result<Report> {
        let model = self.model;
        let graph = model.graph();
        preflight::check_shapes(model, trace)?;
        let trace = &trace.keeping(|name| graph.node(name).is_some());
        let mut report = Report::new(trace.name.clone(), trace.precision()?, trace.sequence.len());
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
        let mut exact = Engine::new(model, &in_exact_mode(&self.options))?;
        report.device = Some(exact.options().device);
        report.adapter = exact.adapter().cloned();
        let in_base = match self.base {
            Some(base) => self.compare_with_base(base, &mut exact, trace, &mut report)?,
            None => Vec::new(),
        };

        let total = trace.tables().len() + graph.nodes().len();
        let mut done = 0;
        (self.progress.0)(done, total);
        let mut advance = || {
            done += 1;
            (self.progress.0)(done, total);
        };
        let check = ReferenceCheck::prepare(model, &mut exact, trace)?;
        let mut reference = check.judge(&mut advance);
        attention_maps::add(graph, &mut reference, |node| check.values().table(node));
        let first_failing = reference.failures.keys().next().copied();
        let mut before_activations = preflight::compare_settings(
            model,
            "the trace",
            &trace.declared_settings(),
            first_failing,
        );
        before_activations.extend(in_base);
        // A difference in the files would explain the failures better.
        if !same_weights && before_activations.is_empty() {
            report.notes.extend(other_weights::by_failures(model, trace, &check, &reference)?);
        }
        report.notes.extend(check.near_ties());
        Coverage::new(model, trace, &check, &reference).add_to(&mut report, &mut exact)?;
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
        if !reference.blames_trace {
            ranks::blame(&mut exact, &trace.sequence, &mut reference)?;
        }
        let exact_notes = exact.device_notes();
        drop(exact);

        let mut fast = Engine::new(model, &self.options)?;
        ranks::check_rounding(&fast)?;
        let prefill = kernel_check::record(&mut fast, &trace.sequence, DEFAULT_CHUNK)?;
        let mut kernel = kernel_check::judge(&mut fast, &prefill, |_| {
            advance();
            true
        })?;
        ranks::judge_each_copy(&mut fast, &trace.sequence, &mut kernel)?;
        ranks::blame(&mut fast, &trace.sequence, &mut kernel)?;
        attention_maps::add(graph, &mut kernel, |node| &prefill[&node.name]);
        let fast_drift = if self.options.exact {
            BTreeMap::new()
        } else {
            drift::of_run(graph, &prefill, trace, expected)
        };

        report.notes.extend(stand_ins::note(&fast));
        let fast_notes = fast.device_notes();
        let only_exact = exact_notes.iter().filter(|note| !fast_notes.contains(note));
        report.notes.extend(only_exact.map(|note| format!("in exact mode, {note}")));
        report.notes.extend(fast_notes);
        report.notes.extend(fast.spread().iter().flat_map(|it| it.description.clone()));
        report.leave_unchecked(kernel.unchecked.take());
        report.notes.append(&mut kernel.notes);
        let has_half_cache = fast.options().kv_type == KvType::F16;
        if has_half_cache && matches!(precision_of(&fast), Precision::F16Cache | Precision::Int16) {
            report.view.fast_path_note = drift::of_half_cache(graph, &exact_drift, &fast_drift);
            report.notes.extend(report.view.fast_path_note.clone());
        }

        let failures = merge_failures(before_activations, &reference, &kernel);
        for node in graph
            .nodes()
            .iter()
            .filter(|node| trace.has(&node.name) || failures.contains_key(&node.id))
        {
            let status =
                match (failures.contains_key(&node.id), reference.scores.contains_key(&node.id)) {
                    (true, _) => Status::Fail,
                    (false, true) => Status::Pass,
                    (false, false) => Status::Unjudged,
                };
            report.hooks.push(HookResult {
                hook: node.name.clone(),
                status,
                reference: reference.scores.get(&node.id).cloned(),
                kernel: kernel.scores.get(&node.id).cloned(),
                exact_drift: exact_drift.get(&node.id).copied(),
                fast_drift: fast_drift.get(&node.id).copied(),
            });
        }
        report.notes.extend(pattern_by_type(graph, &failures));
        failures.into_values().for_each(|failure| report.blame(failure));
        report.name_tensors(trace);
        report.view.layer_count = Some(model.config().layers);
        report.view.judges_trace = reference.blames_trace || !is_from_pytorch(trace);
        Ok(report.with_tokens(trace.tokens(), model.tokenizer().ok().as_ref()))
    }
}

/// Such a trace, while nothing in it is wrong, is the reference for our own engine.
pub(crate) fn is_from_pytorch(trace: &Trace) -> bool {
    trace.metadata().get("producer").is_some_and(|name| name == "transformers")
}

/// One failure for each hook. A difference in the files explains what the activations then show.
fn merge_failures(
    before_activations: Vec<preflight::Blame>,
    reference: &Findings,
    kernel: &Findings,
) -> BTreeMap<NodeId, Failure> {
    let mut failures = kernel.failures.clone();
    for (hook, mut failure) in reference.failures.clone() {
        if let Some(of_kernel) = failures.remove(&hook).filter(|_| failure.ranks.is_empty()) {
            failure.ranks = of_kernel.ranks;
        }
        failures.insert(hook, failure);
    }
    for (hook, failure) in before_activations.into_iter().rev() {
        failures
            .entry(hook)
            .and_modify(|seen| seen.cause.clone_from(&failure.cause))
            .or_insert(failure);
    }
    failures
}

/// Points at a format's decoder or kernel when exactly the tensors of that format fail.
fn pattern_by_type(graph: &Graph, failures: &BTreeMap<NodeId, Failure>) -> Option<String> {
    let dtype_of = |node: &Node| node.op.is_matmul().then(|| node.weights[0].dtype());
    let dtype = dtype_of(&graph[*failures.keys().next()?])?;
    let users = graph.nodes().iter().filter(|node| dtype_of(node) == Some(dtype));
    let exactly = failures.len() > 1 && users.map(|node| &node.id).eq(failures.keys());
    exactly.then(|| format!("every matmul with {dtype} weights is wrong and nothing else is, which points at that type's decoder or kernel"))
}
