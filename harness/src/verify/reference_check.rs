//! Exact mode against the trace, each operation on the trace's own inputs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tokscope_engine::{Engine, Hook, Model};

use super::causes::{self, Suspect};
use super::finding::{Findings, non_finite_hooks};
use super::graph::Span;
use super::oracle::rounding::Rounding;
use super::oracle::tolerance::Tolerance;
use super::oracle::{Operation, Site, Values, gaps, row_scores, rows_of};
use super::span_noise;
use crate::trace::record::{DEFAULT_CHUNK, replay, steps};
use crate::trace::{Precision, Trace, TraceWriter};
use crate::verdict::score::{RowScore, Score};
use crate::verdict::{Check, Failure};

/// Tokens at the end that go through the cache one at a time. Exact decode is slow on quantized
/// weights, and the kernel check decodes every token.
const DECODED_TOKENS: usize = 2;

pub struct ReferenceCheck<'a> {
    model: &'a Model,
    trace: &'a Trace,
    /// The engine's output at every hook, given the trace's values at the hooks before it.
    isolated: Trace,
    precision: Precision,
    tolerance: Tolerance,
    /// For hooks that end a span, how far rounding inside it may move each row.
    span_allowances: BTreeMap<Hook, Vec<f64>>,
}

impl<'a> ReferenceCheck<'a> {
    pub fn prepare(model: &'a Model, exact: &mut Engine, trace: &'a Trace) -> Result<Self> {
        let (precision, len) = (trace.precision()?, trace.sequence.len());
        let tolerance = Tolerance::new(precision, trace.storage());
        let mut writer = TraceWriter::scratch(&trace.sequence, Precision::F32)?;
        replay(
            exact,
            &trace.sequence,
            &steps(len, DEFAULT_CHUNK, DECODED_TOKENS.min(len / 2)),
            |hook, first, rows| {
                writer.append(hook, model.config().width(hook.point()), rows)?;
                if let Some(table) = trace.hooks.get(&hook) {
                    table.read(first, rows);
                }
                Ok(())
            },
        )?;
        let isolated = writer.into_trace("the engine")?;
        let span_allowances =
            span_noise::allowances(exact, trace, &isolated, precision, tolerance)?;
        Ok(Self { model, trace, isolated, precision, tolerance, span_allowances })
    }

    pub fn judge(&self, mut progress: impl FnMut()) -> Findings {
        let mut findings = Findings::default();
        let broken = non_finite_hooks(self.trace);
        // Unrecorded operations that may hold a fault already blamed. Their outputs cannot be replaced.
        let mut tainted = BTreeSet::new();
        for hook in self.trace.hooks() {
            progress();
            let span = Span::ending_at(hook, self.model.config(), self.trace);
            if broken.iter().any(|hook| span.sources.contains(hook)) {
                continue;
            }
            let sites = self.sites(hook, span.hidden.is_empty());
            let score = self.score(self.likeliest(&sites));
            if let Some(failure) = score.failure(&hook.to_string()) {
                if !span.hidden.is_disjoint(&tainted) {
                    continue;
                }
                let mut failure = Failure { check: Some(Check::Reference), ..failure };
                if findings.wants_causes() {
                    self.explain(&sites, &score, &mut failure);
                }
                if !span.hidden.is_empty() {
                    failure.detail = format!("{}; {}", span.describe(hook), failure.detail);
                    failure.cause = None;
                }
                tainted.extend(span.hidden);
                findings.failures.insert(hook, failure);
            }
            findings.scores.insert(hook, score);
        }
        findings
    }

    fn plain_site(&self, hook: Hook) -> Site<'_> {
        Site::new(self.model, hook, Values { trace: self.trace, fallback: &self.isolated })
    }

    /// The operation once for each way in which the producer may have rounded its input.
    fn sites(&self, hook: Hook, inputs_are_recorded: bool) -> Vec<Site<'_>> {
        let site = self.plain_site(hook);
        let (Operation::Project(projection), true) = (&site.operation, inputs_are_recorded) else {
            return vec![site];
        };
        let rounding_by = |rounding| {
            site.with(Operation::Project(
                projection.but(|it| (it.rounding, it.ties_in_doubt) = (rounding, true)),
            ))
        };
        Rounding::candidates(self.precision, projection.weights.dtype())
            .into_iter()
            .map(rounding_by)
            .collect()
    }

    fn likeliest<'s>(&self, sites: &'s [Site<'s>]) -> &'s Site<'s> {
        if let [only] = sites {
            return only;
        }
        let tokens: Vec<_> = (0..self.trace.sequence.len()).rev().take(4).collect();
        let error = |site: &Site<'_>| {
            self.score_tokens(site, &tokens).iter().map(|row| row.error.min(1e9)).sum::<f64>()
        };
        let errors = sites.iter().map(|site| (error(site), site));
        errors.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a candidate").1
    }

    fn score(&self, site: &Site<'_>) -> Score {
        site.score(|tokens| self.score_tokens(site, tokens))
    }

    fn score_tokens(&self, site: &Site<'_>, tokens: &[usize]) -> Vec<RowScore> {
        let mut ours = rows_of(&self.isolated.hooks[&site.hook], tokens);
        if let Operation::Project(projection) = &site.operation
            && projection.rounding != Rounding::None
        {
            ours += &projection.effect_of_rounding(&site.input(0, tokens));
        }
        let theirs = rows_of(&self.trace.hooks[&site.hook], tokens);
        let mut allowed = site.allowance(self.tolerance, tokens, &ours);
        if let Some(in_span) = self.span_allowances.get(&site.hook) {
            allowed.iter_mut().zip(tokens).for_each(|(allowed, &token)| *allowed += in_span[token]);
        }
        row_scores(&theirs, &ours, &allowed)
    }

    /// The oracle is the third opinion on which side is wrong.
    pub fn engine_is_wrong(&self, hook: Hook, tokens: &[usize]) -> bool {
        let site = self.plain_site(hook);
        let expected = site.evaluate(tokens);
        let allowed = site.allowance(Tolerance::f32(), tokens, &expected);
        let found = rows_of(&self.isolated.hooks[&hook], tokens);
        gaps(&expected, &found)
            .into_iter()
            .zip(allowed)
            .any(|(gap, allowed)| RowScore::new(gap, allowed).fails())
    }

    fn explain(&self, sites: &[Site<'_>], score: &Score, failure: &mut Failure) {
        let hook = sites[0].hook;
        let plain = [self.plain_site(hook)];
        let suspect = match self.engine_is_wrong(hook, &[failure.token, score.worst().0]) {
            true => Suspect {
                name: "the engine",
                sites: &plain,
                output: &self.isolated.hooks[&hook],
                tolerance: Tolerance::f32(),
            },
            false => Suspect {
                name: "the trace",
                sites,
                output: &self.trace.hooks[&hook],
                tolerance: self.tolerance,
            },
        };
        causes::explain(&suspect, score, failure);
    }
}
