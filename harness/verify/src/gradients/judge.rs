//! Compares each gradient, in the order in which the backward pass makes them.

use anyhow::{Result, ensure};
use ndarray::Array1;
use tokscope_engine::{EngineOptions, Model, Node};
use tokscope_trace::dump::Dump;
use tokscope_trace::{Precision, Trace};
use tokscope_train::{Parameters, Shown};

use super::causes::{Source, Wrong};
use super::oracle::{Arithmetic, Backward, Target, Term, loss_gradient};
use super::recorded::Recorded;
use super::run::{Hook, forward_trace, parameters_of};
use super::runs::{Gradient, Runs};
use crate::verdict::coverage::{WIDEST_LIMIT_OVER_A_SPAN, percent, uniform_tokens};
use crate::verdict::score::Score;
use crate::verdict::text::counted;
use crate::verdict::{Check, Failure, HookResult, MOST_DIAGNOSED, Report, Status};
use crate::verifier::oracle::tolerance::Tolerance;
use crate::verifier::oracle::{Rows, Site, Values, row_scores, rows_of};

/// A fast path that drifts further gets a note.
const LARGE_DRIFT: f64 = 0.1;

struct Judge<'a> {
    model: &'a Model,
    parameters: &'a Parameters,
    recorded: &'a Recorded<'a>,
    runs: &'a Runs,
    /// The outputs that each backward operation read.
    forward: &'a Trace,
    /// The trace's.
    tolerance: Tolerance,
}

/// Adds the verdict on the gradients in `dump` to that on its `forward` hooks.
pub fn judge(
    model: &Model,
    options: &EngineOptions,
    (forward, dump): (&Trace, &Dump),
    report: &mut Report,
    progress: &dyn Fn(usize, usize),
) -> Result<()> {
    let (name, precision, parameters) = (&dump.name, forward.precision()?, &parameters_of(model));
    ensure!(
        !precision.rounds_to_int8() && ![Precision::Fp8, Precision::Int16].contains(&precision),
        "{name}: gradients computed in {precision} are not implemented; use a float type"
    );
    let recorded = &Recorded::find(model, parameters.all(), dump, forward)?;
    let stored =
        recorded.arrays().map(|it| it.precision()).max_by(|a, b| a.unit().total_cmp(&b.unit()));
    let Some(stored) = stored else {
        let other =
            recorded.unread.first().map(|it| format!(", not {it:.200?}")).unwrap_or_default();
        anyhow::bail!(
            "{name}: found no gradient of this model; expected names such as layers.0.q.grad, or a \
             parameter's name in transformers and then .grad{other}; an adapter's need --lora"
        );
    };
    let tolerance = Tolerance::new(precision, stored);
    let runs = &Runs::new(model, parameters, options, (forward, recorded), tolerance)?;
    let used = &forward_trace(model, &forward.sequence, &runs.used);
    let judge = Judge { model, parameters, recorded, runs, forward: used, tolerance };
    judge.check_forward(report);
    let (nodes, first) = (model.graph().nodes(), report.hooks.len());
    for (done, node) in nodes.iter().rev().enumerate() {
        progress(done, nodes.len());
        let own = (0..parameters.all().len())
            .filter(|&index| parameters.all()[index].users[0].0 == node.id);
        for gradient in
            [Gradient::OfNode(node.id)].into_iter().chain(own.map(Gradient::OfParameter))
        {
            judge.check(gradient, report);
        }
    }
    judge.account_for_gaps(first, report);
    Ok(())
}

fn rows(values: &[f32], like: &Rows) -> Rows {
    Rows::from_shape_vec(like.raw_dim(), values.iter().copied().map(f64::from).collect())
        .expect("the length was checked")
}

fn score(expected: &Rows, found: &Rows, allowed: &Array1<f64>) -> Score {
    Score(row_scores(expected, found, &allowed.to_vec()))
}

impl<'a> Judge<'a> {
    fn site(&self, node: &'a Node) -> Site<'a> {
        Site::new(self.model, node, Values { trace: self.forward, fallback: self.forward }.into())
    }

    /// The trainer has a forward pass of its own, which the checks of the engine do not reach.
    fn check_forward(&self, report: &mut Report) {
        let ours = forward_trace(self.model, &self.forward.sequence, &self.runs.exact.hooks);
        for node in self.model.graph().nodes() {
            let site = self.site(node);
            let found =
                site.score(|tokens| site.judge(Tolerance::f32(), tokens, &ours[&node.name]));
            // Inputs that are not finite are the trace's fault, and have been blamed.
            if let Some(failure) = found.failure(&node.name).filter(|_| report.passed()) {
                let detail =
                    format!("the fault is in the trainer's forward pass; {}", failure.detail);
                report.blame(Failure { detail, check: Some(Check::Reference), ..failure });
            }
        }
    }

    /// The operations that add to a gradient.
    fn sources(&self, gradient: Gradient) -> Vec<Source<'a>> {
        let graph = self.model.graph();
        let pairs: Vec<_> = match gradient {
            Gradient::OfNode(id) => {
                let inputs = graph
                    .nodes()
                    .iter()
                    .flat_map(|node| node.inputs.iter().enumerate().map(move |it| (node, it)));
                inputs
                    .filter(|(_, (_, input))| **input == id)
                    .map(|(node, (index, _))| (node, Target::Input(index)))
                    .collect()
            }
            Gradient::OfParameter(index) => self.parameters.all()[index]
                .users
                .iter()
                .map(|&(node, role)| (&graph[node], Target::Parameter(role)))
                .collect(),
        };
        let source = |(node, target): (&'a Node, Target)| {
            let values =
                self.runs.used.get(&Hook::Gradient(node.id)).filter(|_| !node.op.is_choice())?;
            let gradient =
                Rows::from_shape_fn((values.len() / node.width, node.width), |(row, at)| {
                    values[row * node.width + at].into()
                });
            let backward = Backward { site: self.site(node), gradient, mistake: None };
            Some(Source { term: backward.term(target), backward, target })
        };
        pairs.into_iter().filter_map(source).collect()
    }

    fn logits(&self) -> Rows {
        rows_of(
            &self.forward[&self.model.graph().logits().name],
            &Vec::from_iter(0..self.forward.sequence.len()),
        )
    }

    fn check(&self, gradient: Gradient, report: &mut Report) {
        let Some(ours) = self.runs.exact.get(gradient) else { return };
        let (name, array, theirs) = match gradient {
            Gradient::OfNode(id) => {
                let name = Shown::Gradient(&self.model.graph()[id]).name();
                (name, self.recorded.of_nodes.get(&id), self.recorded.of_node(id, ours.len()))
            }
            Gradient::OfParameter(index) => {
                let parameter = &self.parameters.all()[index];
                let name = Shown::ParameterGradient(parameter).name();
                (
                    name,
                    self.recorded.of_parameters[index].as_ref(),
                    self.recorded.of_parameter(index, parameter),
                )
            }
        };
        let (sources, tokens) = (self.sources(gradient), &self.forward.sequence.tokens);
        let terms = sources.iter().map(|it| it.term.clone());
        let whole =
            terms.reduce(Term::plus).unwrap_or_else(|| loss_gradient(&self.logits(), &tokens[1..]));
        let mut result = HookResult::new(&name, Status::Unjudged, None);
        // What follows from values that are not finite says nothing more.
        if !whole.value.iter().all(|it| it.is_finite()) {
            return report.hooks.extend(array.map(|_| result));
        }
        let allowed = |tolerance, is_int16| whole.allowance(Arithmetic { tolerance, is_int16 });
        let (ours, in_f32) = (rows(ours, &whole.value), allowed(Tolerance::f32(), false));
        let of_engine = score(&whole.value, &ours, &in_f32);
        let mut wrong = of_engine
            .fails()
            .then(|| (of_engine.clone(), ours.clone(), in_f32, Check::Reference, "the engine"));
        if let Some(theirs) = theirs.map(|it| rows(&it, &whole.value)) {
            let mut allowed = allowed(self.tolerance, false);
            self.runs.span_noise.get(&gradient).inspect(|&noise| allowed += noise);
            // Some gradients are zero but for rounding, such as that of a bias of the keys.
            let is_noise = allowed.pow2().sum() > theirs.pow2().sum();
            [result.exact_drift, result.fast_drift] = self
                .runs
                .drifts
                .each_ref()
                .map(|all| all.get(&gradient).filter(|_| !is_noise).map(|gap| gap.error()));
            let found = if wrong.is_some() {
                score(&theirs, &ours, &allowed)
            } else {
                score(&ours, &theirs, &allowed)
            };
            wrong = wrong.or_else(|| {
                found
                    .fails()
                    .then(|| (found.clone(), theirs, allowed, Check::Reference, "the trace"))
            });
            (result.status, result.reference) = (Status::Pass, Some(found));
        }
        if let Some(fast) = self.runs.fast.as_ref().and_then(|it| it.get(gradient)) {
            let (fast, allowed) = (rows(fast, &whole.value), allowed(Tolerance::f32(), true));
            let found = score(&whole.value, &fast, &allowed);
            wrong = wrong.or_else(|| {
                found.fails().then(|| (found.clone(), fast, allowed, Check::Kernel, "the engine"))
            });
            result.kernel = Some(found);
        }
        if let Some((score, found, allowed, check, side)) = wrong {
            let mut failure = score.failure(&result.hook).expect("it fails");
            let wrong = Wrong { found: &found, expected: &whole.value, allowed: &allowed };
            self.explain(
                &wrong,
                &sources,
                side,
                report.failures().len() < MOST_DIAGNOSED,
                &mut failure,
            );
            failure.tensor = array.filter(|_| check == Check::Reference).map(|it| it.name.clone());
            failure.is_whole = matches!(gradient, Gradient::OfParameter(_));
            report.view.judges_trace |= side == "the trace";
            report.blame(Failure { check: Some(check), ..failure });
            result.status = Status::Fail;
        }
        if array.is_some() || result.status == Status::Fail {
            report.hooks.push(result);
        }
    }

    fn explain(
        &self,
        wrong: &Wrong<'_>,
        sources: &[Source<'a>],
        side: &str,
        seeks_cause: bool,
        failure: &mut Failure,
    ) {
        if sources.is_empty() {
            failure.operation = Some("loss".into());
            failure.cause = wrong
                .cause_in_loss(&self.logits(), &self.forward.sequence.tokens)
                .map(|it| format!("in {side}, {it}"));
            failure.detail = format!(
                "in {side}, the fault is in the loss, which is to be the mean cross-entropy of each next token"
            );
            return;
        }
        let cause = seeks_cause.then(|| wrong.cause(sources)).flatten();
        let (suspect, place) = wrong.suspect(sources);
        let is_hidden = |source: &Source<'_>| {
            !self.recorded.of_nodes.contains_key(&source.backward.site.node.id)
        };
        let or_later = match side == "the trace" && sources.iter().any(is_hidden) {
            true => ", or else that of a later operation, up to the next gradient that is recorded",
            false => "",
        };
        let so_does = if or_later.is_empty() {
            ""
        } else {
            ", or else a later one does, whose gradient is not recorded"
        };
        failure.operation = Some(cause.as_ref().map_or(suspect, |(node, _)| node).name.clone());
        failure.cause = cause.map(|(_, cause)| format!("in {side}, {cause}{so_does}"));
        failure.detail = format!("in {side}, {place}{or_later}");
    }

    /// The gradients' results start at `first`.
    fn account_for_gaps(&self, first: usize, report: &mut Report) {
        let pairs = self.parameters.all().iter().zip(&self.recorded.of_parameters);
        let missing: Vec<_> =
            pairs.filter(|(_, array)| array.is_none()).map(|(it, _)| &it.name).collect();
        let missing = missing.first().map(|name| {
            format!(
                "the trace lacks the gradient of {}, such as {name}, so a fault there cannot show",
                counted(missing.len(), "parameter")
            )
        });
        let limit =
            |result: &HookResult| result.reference.as_ref().map_or(0.0, Score::median_limit);
        let has_spans = self.runs.span_noise.values().any(|noise| noise.sum() > 0.0);
        let wide = report.hooks[first..]
            .iter()
            .filter(|it| limit(it) > 2.0 * WIDEST_LIMIT_OVER_A_SPAN && it.exact_drift.is_some());
        let wide: Vec<_> = wide.filter(|_| has_spans).collect();
        let wide = wide.first().map(|it| {
            format!(
                "rounding alone could move {} by over a tenth, such as {} by {}; record more hooks and their gradients, or a finer precision",
                counted(wide.len(), "gradient"),
                it.hook,
                percent(limit(it))
            )
        });
        let uniform =
            uniform_tokens(&self.forward.sequence).filter(|it| !report.unchecked().contains(it));
        let is_new = |it: &&Node| {
            it.lora.as_ref().is_some_and(|lora| lora.b.to_vec().iter().all(|&value| value == 0.0))
        };
        let new = self.model.graph().nodes().iter().find(is_new).map(|node| {
            format!(
                "the adapter's B at {node} is all zeros, so the gradient of its A is zero in any engine; check one that has had a step"
            )
        });
        report.leave_unchecked(missing.into_iter().chain(wide).chain(uniform).chain(new));
        let unread = &self.recorded.unread;
        report.notes.extend(unread.first().map(|name| {
            format!(
                "{} went unread, such as {name}: no hook or parameter has that name and layout",
                counted(unread.len(), "gradient")
            )
        }));
        let drifts =
            report.hooks[first..].iter().filter_map(|it| Some((it.exact_drift?, &it.hook)));
        let worst = drifts.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| report.passed());
        let note = worst.map(|(drift, hook)| format!("run freely in exact mode, every gradient is within {drift:.1e} of the trace's; the furthest is {hook}"));
        report.notes.extend(note);
        let fast = report.hooks[first..].iter().filter_map(|it| it.fast_drift).fold(0.0, f64::max);
        if fast > LARGE_DRIFT && report.passed() {
            report.notes.push(format!(
                "this model magnifies rounding: on the fast path, gradients drift by up to \
                 {fast:.1e}; `train --exact` avoids that"
            ));
        }
    }
}
