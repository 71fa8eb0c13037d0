//! The classes of faults that a trace could not have shown, had they been there.

use std::collections::BTreeMap;

use anyhow::Result;
use tokscope_engine::{Config, Engine, Hook, RopeScaling};

use super::finding::Findings;
use super::graph::Span;
use super::reference_check::ReferenceCheck;
use super::rope_coverage::RopeCoverage;
use crate::trace::Trace;
use crate::trace::unmatched::Missing;
use crate::verdict::Report;
use crate::verdict::coverage::{
    WIDEST_LIMIT_OVER_A_SPAN, describe_hooks, percent, uniform_tokens, unreached_window,
};
use crate::verdict::score::Score;

/// At one operation, most faults move a row by more than this.
const WIDEST_LIMIT_AT_AN_OPERATION: f64 = 0.25;
/// A wrong epsilon, or another form of GELU, moves a row by about this much.
const SMALL_FAULT: f64 = 0.002;

pub struct Coverage<'a> {
    config: &'a Config,
    trace: &'a Trace,
    check: &'a ReferenceCheck<'a>,
    findings: &'a Findings,
    /// For each operation whose faults can show, the first judged hook at which they do.
    seen_at: BTreeMap<Hook, Hook>,
}

impl<'a> Coverage<'a> {
    pub fn new(
        config: &'a Config,
        trace: &'a Trace,
        check: &'a ReferenceCheck<'a>,
        findings: &'a Findings,
    ) -> Self {
        let mut seen_at = BTreeMap::new();
        for &end in findings.scores.keys() {
            for hook in Span::ending_at(end, config, trace).hidden.into_iter().chain([end]) {
                seen_at.entry(hook).or_insert(end);
            }
        }
        Self { config, trace, check, findings, seen_at }
    }

    pub fn add_to(&self, report: &mut Report, exact: &mut Engine) -> Result<()> {
        let (config, sequence) = (self.config, &self.trace.sequence);
        let absent = config.hooks().into_iter().filter(|hook| !self.trace.hooks.contains_key(hook));
        let missing = absent.map(|hook| Missing {
            name: hook.to_string(),
            floats: sequence.len() * config.width(hook.point()),
        });
        report.account_for_unmatched("the trace", self.trace, &missing.collect::<Vec<_>>());
        report.leave_unchecked(self.operations_never_judged());
        report.leave_unchecked(self.too_few_tokens());
        let rope = RopeCoverage { check: self.check, findings: self.findings };
        report.leave_unchecked(rope.positions_too_near(exact, &self.seen_at)?);
        report.leave_unchecked(self.wide_limits());
        report.notes.extend(self.layers_without_hooks());
        report.notes.extend(self.small_faults());
        if let RopeScaling::LongRope { original_context, .. } = config.rope.scaling
            && sequence.reach() > original_context
        {
            report.notes.push(format!(
                "the trace reaches past position {original_context}, so it tests LongRoPE's long factors; a shorter one tests the short factors"
            ));
        }
        Ok(())
    }

    fn operations_never_judged(&self) -> Option<String> {
        let all = self.config.hooks();
        let count = all.len() - self.seen_at.len();
        let advice = match self.findings.failures.is_empty() {
            true => "record hooks there",
            false => "mend the failure and verify again, with hooks there",
        };
        (count > 0).then(|| {
            format!(
                "{count} of the model's {} operations reach no hook that was judged: {}; {advice}",
                all.len(),
                describe_hooks(&all, |hook| !self.seen_at.contains_key(hook))
            )
        })
    }

    fn too_few_tokens(&self) -> Vec<String> {
        let (config, sequence) = (self.config, &self.trace.sequence);
        let mut found = Vec::new();
        found.extend(uniform_tokens(sequence).filter(|_| config.attention_layers() > 0));
        found.extend(
            (config.window.as_ref()).and_then(|window| {
                unreached_window(sequence, window.tokens, config.context_length)
            }),
        );
        let needed = config.state_space.as_ref().map_or(0, |it| it.conv_size.max(2));
        if sequence.len() < needed {
            found.push(format!(
                "the trace is too short to show a fault in the convolution's history or the scan's state; it takes {needed} tokens"
            ));
        }
        if let Some(experts) = &config.experts
            && sequence.len() * experts.used < experts.count
        {
            found.push(format!(
                "the trace's tokens go through at most {} of a layer's {} experts, so a fault in the others cannot show; use more tokens",
                sequence.len() * experts.used,
                experts.count
            ));
        }
        found
    }

    fn is_span_end(&self, hook: Hook) -> bool {
        !Span::ending_at(hook, self.config, self.trace).hidden.is_empty()
    }

    fn wide_limits(&self) -> Option<String> {
        let widest_allowed = |hook| match self.is_span_end(hook) {
            true => WIDEST_LIMIT_OVER_A_SPAN,
            false => WIDEST_LIMIT_AT_AN_OPERATION,
        };
        let wide: Vec<_> = self
            .passing_limits()
            .filter(|&(hook, limit)| {
                limit > WIDEST_LIMIT_OVER_A_SPAN && limit > widest_allowed(hook)
            })
            .collect();
        let &(hook, limit) = wide.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let others = match wide.len() - 1 {
            0 => String::new(),
            count => format!(", as is that of {count} more"),
        };
        let advice = if self.is_span_end(hook) { "the hooks before it, or " } else { "" };
        Some(format!(
            "the limit at {hook} is {} of a row, too wide to see a real fault{others}; record {advice}a run at a finer precision",
            percent(limit)
        ))
    }

    fn passing_limits(&self) -> impl Iterator<Item = (Hook, f64)> {
        let passes = |(_, score): &(&Hook, &Score)| !score.fails();
        self.findings.scores.iter().filter(passes).map(|(&hook, it)| (hook, it.median_limit()))
    }

    fn small_faults(&self) -> Option<String> {
        let limits: Vec<_> = self.passing_limits().map(|(_, limit)| limit).collect();
        let typical = crate::statistics::median(&limits).filter(|&it| it > SMALL_FAULT)?;
        Some(format!(
            "a typical limit here is {} of a row; a smaller fault, such as a wrong norm epsilon, needs a trace in f32",
            percent(typical)
        ))
    }

    fn layers_without_hooks(&self) -> Option<String> {
        let recorded: Vec<_> = self.trace.hooks().filter_map(Hook::layer).collect();
        let is_bare = |hook: &Hook| {
            self.seen_at.contains_key(hook)
                && hook.layer().is_some_and(|layer| recorded.binary_search(&layer).is_err())
        };
        let all = self.config.hooks();
        all.iter().any(is_bare).then(|| {
            format!(
                "the trace has no hook in {}, so a fault there shows only at a later one",
                describe_hooks(&all, is_bare)
            )
        })
    }
}
