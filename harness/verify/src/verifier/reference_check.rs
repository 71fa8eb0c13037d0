//! Exact mode against the trace, each operation on the trace's own inputs.

use std::collections::BTreeSet;

use anyhow::Result;
use tokscope_engine::internal::Op;
use tokscope_engine::{Engine, KvType, Model, Node};
use tokscope_trace::{Precision, Trace};

use super::causes::{self, Search, Suspect};
use super::finding::{Findings, Side, non_finite_hooks};
use super::oracle::experts::Choice;
use super::oracle::rounding::Rounding;
use super::oracle::tolerance::{Tolerance, lengths};
use super::oracle::{Operation, Site, Values, row_scores, rows_of};
use super::span::{Span, recorded};
use super::span_noise::SpanNoise;
use super::{gpu_rounding, non_finite};
use crate::record::compressed_cache;
use crate::reference::isolate;
use crate::verdict::score::{NOT_FINITE, RowScore, Score};
use crate::verdict::{Check, Failure};
use crate::wording::SET_PRECISION;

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
    /// The producer's, if it was compressed.
    cache: KvType,
    noise: SpanNoise,
}

impl<'a> ReferenceCheck<'a> {
    pub fn prepare(model: &'a Model, exact: &mut Engine, trace: &'a Trace) -> Result<Self> {
        let (precision, len) = (trace.precision()?, trace.sequence.len());
        let tolerance = Tolerance::new(precision, trace.storage());
        let isolated = isolate(exact, trace, DECODED_TOKENS.min(len / 2))?;
        let noise = SpanNoise::measure(exact, trace, &isolated, precision, tolerance)?;
        Ok(Self {
            model,
            trace,
            isolated,
            precision,
            tolerance,
            cache: compressed_cache(trace)?,
            noise,
        })
    }

    /// What a reader should know about choices of experts that rounding could tip.
    pub fn near_ties(&self) -> impl Iterator<Item = String> {
        let mut tipped = Vec::new();
        for (node, theirs) in recorded(self.model.graph(), self.trace) {
            let Some(choice) = Choice::of(node) else { continue };
            let site = self.plain_site(node);
            tipped.extend((0..self.trace.sequence.len()).filter_map(|token| {
                let regret = choice
                    .regret(site.input(0, &[token]).row(0), rows_of(theirs, &[token]).row(0))?;
                (regret >= 0.0 && !self.score_tokens(&site, &[token], Side::Engine)[0].fails())
                    .then_some((node, token, regret))
            }));
        }
        let in_trace = tipped.first().map(|(hook, token, regret)| {
            format!(
                "{} choices of experts are near-ties, which is no fault; the first is token {token} at {hook}, between scores {regret:.1e} apart",
                tipped.len()
            )
        });
        let hidden = self.noise.hidden_ties.first().map(|&(id, token)| {
            let hook = &self.model.graph()[id];
            let chosen = if Choice::of(hook).is_some() { "experts" } else { "entries or experts" };
            format!(
                "{} choices of {chosen} that the trace does not record are near-ties, such as token {token} at {hook}; the limits allow for either choice, so record that hook to tighten them",
                self.noise.hidden_ties.len()
            )
        });
        in_trace.into_iter().chain(hidden)
    }

    /// Whether the span before a hook may be off by so much that even zeros would pass.
    fn is_beyond_judging(&self, node: &Node) -> bool {
        self.noise.allowances.get(&node.id).is_some_and(|allowed| {
            allowed.iter().enumerate().all(|(token, &allowed)| {
                allowed > lengths(&rows_of(&self.isolated[&node.name], &[token]))[0]
            })
        })
    }

    pub fn beyond_judging(&self) -> Option<String> {
        let (hook, _) = recorded(self.model.graph(), self.trace)
            .find(|(node, _)| self.is_beyond_judging(node))?;
        Some(format!(
            "rounding alone could change {hook} entirely, since so many operations before it are not recorded; record more hooks, or a finer precision"
        ))
    }

    pub fn judge(&self, mut progress: impl FnMut()) -> Findings {
        let mut findings = Findings::default();
        let graph = self.model.graph();
        let broken = non_finite_hooks(graph, self.trace);
        // Unrecorded operations that may hold a fault already blamed. Their outputs cannot be replaced.
        let mut tainted = BTreeSet::new();
        for (node, _) in recorded(graph, self.trace) {
            progress();
            let span = Span::ending_at(node, graph, self.trace);
            if broken.iter().any(|hook| span.sources.contains(hook)) {
                continue;
            }
            let sites = self.sites(node, span.hidden.is_empty());
            let mut score = self.score(&sites, Side::Engine);
            if let Some(first) = score.failure(&node.name) {
                if !span.hidden.is_disjoint(&tainted) {
                    continue;
                }
                let engine_is_wrong = self.engine_is_wrong(node, &[first.token, score.worst().0]);
                if engine_is_wrong {
                    score = self.score(&sites, Side::Trace);
                }
                findings.blames_trace |= !engine_is_wrong;
                let failure = score.failure(&node.name).unwrap_or(first);
                let mut failure = Failure { check: Some(Check::Reference), ..failure };
                if findings.wants_causes() {
                    // Few engines save their rotated queries and keys, and attention's causes are
                    // too particular to fit a fault in those. A wrong multiplier shows as a scale.
                    let is_slight =
                        |id: &_| matches!(graph[*id].op, Op::Rope { .. } | Op::Scale(_));
                    let search = if span.hidden.iter().all(is_slight) {
                        findings.search_at(node, graph)
                    } else {
                        Search::None
                    };
                    self.explain(&sites, engine_is_wrong, &score, search, &mut failure);
                    if failure.cause.is_none()
                        && span.hidden.is_empty()
                        && !engine_is_wrong
                        && let Some(precision) = gpu_rounding::coarser_precision(
                            &self.plain_site(node),
                            self.trace,
                            self.precision,
                            &score,
                        )
                    {
                        failure.detail += &format!(
                            "; rounding as in {precision} is of this size, so if the engine does that, {SET_PRECISION} {precision}"
                        );
                        findings.may_be_rounding = true;
                    }
                }
                if !span.hidden.is_empty() {
                    failure.detail = format!("{}; {}", span.describe(node, graph), failure.detail);
                }
                if score.largest_error() == NOT_FINITE {
                    let operations = span.hidden.iter().map(|&id| &graph[id]).chain([node]);
                    failure.cause = non_finite::in_weights(operations).or(failure.cause);
                }
                tainted.extend(span.hidden);
                findings.failures.insert(node.id, failure);
            } else if self.is_beyond_judging(node) {
                continue;
            }
            findings.scores.insert(node.id, score);
        }
        findings
    }

    pub fn plain_site<'s>(&'s self, node: &'s Node) -> Site<'s> {
        Site::new(self.model, node, self.values().into())
    }

    pub fn values(&self) -> Values<'_> {
        Values { trace: self.trace, fallback: &self.isolated }
    }

    /// The operation once for each way in which the producer may have rounded its input.
    fn sites<'s>(&'s self, node: &'s Node, inputs_are_recorded: bool) -> Vec<Site<'s>> {
        let site = self.plain_site(node);
        let may_be_int16 = matches!(self.precision, Precision::Int8 | Precision::Int16)
            && matches!(self.cache, KvType::Q8_0 | KvType::Tq4);
        if may_be_int16 && matches!(site.operation, Operation::Attend(_)) {
            return vec![site.with_cache(self.cache), site.with_int16_cache(self.cache)];
        }
        if !(node.op.is_matmul() && inputs_are_recorded) {
            return vec![site.with_cache(self.cache)];
        }
        let rounding_by =
            |rounding| site.with_matmuls(|it| (it.rounding, it.ties_in_doubt) = (rounding, true));
        Rounding::candidates(self.precision, &site).into_iter().map(rounding_by).collect()
    }

    fn likeliest<'s>(&self, sites: &'s [Site<'s>]) -> &'s Site<'s> {
        if let [only] = sites {
            return only;
        }
        let tokens: Vec<_> = (0..self.trace.sequence.len()).rev().take(4).collect();
        let error = |site: &Site<'_>| {
            self.score_tokens(site, &tokens, Side::Engine)
                .iter()
                .map(|row| row.error.min(1e9))
                .sum::<f64>()
        };
        let errors = sites.iter().map(|site| (error(site), site));
        errors.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a candidate").1
    }

    fn score(&self, sites: &[Site<'_>], expected: Side) -> Score {
        let site = self.likeliest(sites);
        site.score(|tokens| {
            let mut rows = self.score_tokens(site, tokens, expected);
            // A GPU's library chooses a kernel for each shape, so decode may not round as prefill does.
            let varies = matches!(self.precision, Precision::Tf32 | Precision::Fp8);
            for other in sites.iter().filter(|other| varies && !std::ptr::eq(*other, site)) {
                if rows.iter().any(|row| row.fails()) {
                    let pairs = rows.iter_mut().zip(self.score_tokens(other, tokens, expected));
                    pairs
                        .filter(|(old, new)| old.fails() && !new.fails())
                        .for_each(|(old, new)| *old = new);
                }
            }
            rows
        })
    }

    fn score_tokens(&self, site: &Site<'_>, tokens: &[usize], expected: Side) -> Vec<RowScore> {
        let mut ours = rows_of(&self.isolated[&site.node.name], tokens);
        if let Some(effect) = site.effect_of_rounding(tokens) {
            ours += &effect;
        }
        let theirs = rows_of(&self.trace[&site.node.name], tokens);
        let first_recorded = self.trace[&site.node.name].first_recorded;
        for row in (0..tokens.len()).filter(|&row| tokens[row] < first_recorded) {
            ours.row_mut(row).assign(&theirs.row(row));
        }
        if self.precision == Precision::Fp8 {
            gpu_rounding::accept_quantized(site, self.trace, self.tolerance, &mut ours, &theirs);
        }
        site.accept_ties(self.tolerance, tokens, &mut ours, &theirs, |token| {
            self.noise.doubt(site.node.id, token)
        });
        let mut allowed = site.allowance(self.tolerance, tokens, &ours);
        if let Some(in_span) = self.noise.allowances.get(&site.node.id) {
            allowed.iter_mut().zip(tokens).for_each(|(allowed, &token)| *allowed += in_span[token]);
        }
        match expected {
            Side::Engine => row_scores(&ours, &theirs, &allowed),
            Side::Trace => row_scores(&theirs, &ours, &allowed),
        }
    }

    /// The oracle is the third opinion on which side is wrong.
    pub fn engine_is_wrong(&self, node: &Node, tokens: &[usize]) -> bool {
        let rows =
            self.plain_site(node).judge(Tolerance::f32(), tokens, &self.isolated[&node.name]);
        rows.into_iter().any(RowScore::fails)
    }

    fn explain(
        &self,
        sites: &[Site<'_>],
        engine_is_wrong: bool,
        score: &Score,
        search: Search,
        failure: &mut Failure,
    ) {
        let node = sites[0].node;
        let plain = [self.plain_site(node)];
        let suspect = match engine_is_wrong {
            true => Suspect {
                name: "the engine",
                sites: &plain,
                output: &self.isolated[&node.name],
                tolerance: Tolerance::f32(),
            },
            false => Suspect {
                name: "the trace",
                sites,
                output: &self.trace[&node.name],
                tolerance: self.tolerance,
            },
        };
        causes::explain(&suspect, score, search, failure);
    }
}
