//! The classes of faults that a trace could not have shown, had they been there.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;
use tokscope_engine::internal::{Factor, Indexer, Op, State};
use tokscope_engine::{Config, Engine, Graph, Model, Node, NodeId, RopeScaling};
use tokscope_trace::Trace;
use tokscope_trace::unmatched::Missing;

use super::finding::Findings;
use super::reference_check::ReferenceCheck;
use super::rope_coverage::RopeCoverage;
use super::span::{Span, recorded};
use crate::verdict::Report;
use crate::verdict::coverage::{
    WIDEST_LIMIT_AT_AN_OPERATION, WIDEST_LIMIT_OVER_A_SPAN, describe_hooks, percent, small_faults,
    uniform_tokens, unreached_window,
};
use crate::verdict::score::Score;

pub struct Coverage<'a> {
    config: &'a Config,
    graph: &'a Graph,
    trace: &'a Trace,
    check: &'a ReferenceCheck<'a>,
    findings: &'a Findings,
    /// For each operation whose faults can show, the first judged hook at which they do.
    seen_at: BTreeMap<NodeId, NodeId>,
}

impl<'a> Coverage<'a> {
    pub fn new(
        model: &'a Model,
        trace: &'a Trace,
        check: &'a ReferenceCheck<'a>,
        findings: &'a Findings,
    ) -> Self {
        let graph = model.graph();
        let mut seen_at = BTreeMap::new();
        for &end in findings.scores.keys() {
            for hook in Span::ending_at(&graph[end], graph, trace).hidden.into_iter().chain([end]) {
                seen_at.entry(hook).or_insert(end);
            }
        }
        Self { config: model.config(), graph, trace, check, findings, seen_at }
    }

    pub fn add_to(&self, report: &mut Report, exact: &mut Engine) -> Result<()> {
        let sequence = &self.trace.sequence;
        let absent = self.graph.nodes().iter().filter(|node| !self.trace.has(&node.name));
        let missing = absent
            .map(|node| Missing { name: node.name.clone(), floats: sequence.len() * node.width });
        report.account_for_unmatched("the trace", self.trace, &missing.collect::<Vec<_>>());
        report.leave_unchecked(self.operations_never_judged());
        report.leave_unchecked(self.too_few_tokens());
        let rope = RopeCoverage { check: self.check, findings: self.findings };
        report.leave_unchecked(rope.positions_too_near(exact, &self.seen_at)?);
        report.leave_unchecked(self.wide_limits());
        report.notes.extend(self.layers_without_hooks());
        report.notes.extend(small_faults(self.passing_limits().map(|(_, limit)| limit)));
        if let RopeScaling::LongRope { original_context, .. } = self.config.rope.scaling
            && sequence.reach() > original_context
        {
            report.notes.push(format!(
                "the trace reaches past position {original_context}, so it tests LongRoPE's long factors; a shorter one tests the short factors"
            ));
        }
        Ok(())
    }

    fn operations_never_judged(&self) -> Option<String> {
        let all = self.graph.nodes();
        let count = all.len() - self.seen_at.len();
        let advice = match self.findings.failures.is_empty() {
            true => "record hooks there",
            false => "mend the failure and verify again, with hooks there",
        };
        (count > 0).then(|| {
            format!(
                "{count} of the model's {} operations reach no hook that was judged: {}; {advice}",
                all.len(),
                self.describe(|node| !self.seen_at.contains_key(&node.id))
            )
        })
    }

    fn too_few_tokens(&self) -> Vec<String> {
        let sequence = &self.trace.sequence;
        let mut found = Vec::new();
        let mut remembered = 0;
        for state in self.graph.nodes().iter().filter_map(|node| node.state) {
            match state {
                State::Kv { window, .. } => {
                    let context = self.config.context_length;
                    found.extend(uniform_tokens(sequence));
                    found.extend(window.and_then(|it| unreached_window(sequence, it, context)));
                }
                State::Conv { history, .. } => remembered = remembered.max(history + 1),
                State::Recurrent { .. } | State::Matrices(_) => remembered = remembered.max(2),
                State::Entries { rate, history, .. } => {
                    remembered = remembered.max(rate.max(history + 2))
                }
            }
        }
        if sequence.len() < remembered {
            found.push(format!(
                "the trace is too short to show a fault in what a convolution, a scan or a compressor remembers; it takes {remembered} tokens"
            ));
        }
        for choice in self.graph.nodes().iter().filter(|node| matches!(node.op, Op::TopK(_))) {
            let (reached, count) =
                (sequence.len() * choice.width, self.graph[choice.inputs[0]].width);
            found.extend((reached < count).then(|| format!(
                "the trace's tokens go through at most {reached} of a layer's {count} experts, so a fault in the others cannot show; use more tokens"
            )));
        }
        found.extend(self.graph.nodes().iter().filter_map(|node| match node.op {
Op::Scale(Factor::ByPosition { period, .. }) if sequence.reach() <= period && period < self.config.context_length => Some(format!(
"the queries are scaled only from position {period} on, so a fault in that cannot show; give some tokens a far position"
)),
Op::SelectEntries(Indexer { rate, .. }) if sequence.len() / rate <= node.width => Some(format!(
"the indexer selects every entry until there are {} tokens, so a fault in its choice cannot show; use more tokens", (node.width + 1) * rate
)),
_ => None,
}));
        found.into_iter().unique().collect()
    }

    fn is_span_end(&self, hook: NodeId) -> bool {
        !Span::ending_at(&self.graph[hook], self.graph, self.trace).hidden.is_empty()
    }

    fn describe(&self, is_chosen: impl Fn(&Node) -> bool) -> String {
        let names: Vec<_> = self.graph.nodes().iter().map(|node| node.name.as_str()).collect();
        describe_hooks(&names, |name| self.graph.node(name).is_some_and(&is_chosen))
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
            "the limit at {} is {} of a row, too wide to see a real fault{others}; record {advice}a run at a finer precision",
            self.graph[hook],
            percent(limit)
        ))
    }

    fn passing_limits(&self) -> impl Iterator<Item = (NodeId, f64)> {
        let passes = |(_, score): &(&NodeId, &Score)| !score.fails();
        self.findings.scores.iter().filter(passes).map(|(&hook, it)| (hook, it.median_limit()))
    }

    fn layers_without_hooks(&self) -> Option<String> {
        let layers: Vec<_> =
            recorded(self.graph, self.trace).filter_map(|(node, _)| node.layer).collect();
        let is_bare = |node: &Node| {
            self.seen_at.contains_key(&node.id)
                && node.layer.is_some_and(|layer| layers.binary_search(&layer).is_err())
        };
        self.graph.nodes().iter().any(is_bare).then(|| {
            format!(
                "the trace has no hook in {}, so a fault there shows only at a later one",
                self.describe(is_bare)
            )
        })
    }
}
