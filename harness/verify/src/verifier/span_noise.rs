//! Limits for traces that skip hooks.
//!
//! No formula says how much a run of operations magnifies rounding, so it is measured: the engine
//! runs again with noise of the producer's size added at every hook. Choices of experts and entries are held
//! fixed meanwhile, and those that the noise could have tipped are then tipped in one more run.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tokscope_engine::internal::Op;
use tokscope_engine::{Engine, Node, NodeId};
use tokscope_trace::{Precision, Trace};

use super::noise::Noise;
use super::oracle::tolerance::Tolerance;
use super::oracle::{Site, Values};
use super::span::{Span, recorded};
use crate::record::{DEFAULT_CHUNK, replay, steps};
use crate::statistics::median;
use crate::verdict::score::Gap;

const DRAWS: usize = 3;
/// Covers the spread between one draw of the noise and another.
const MARGIN: f64 = 5.0;

/// The same for the effect of one expert in place of another.
const TIE_MARGIN: f64 = 2.0;

/// For each hook, a value for each token.
type ByToken<T> = BTreeMap<NodeId, Vec<T>>;

#[derive(Default)]
pub struct SpanNoise {
    /// For hooks that end a span, the distance by which each token's row may be off.
    pub allowances: ByToken<f64>,
    /// For `experts` hooks, how far the noise moved a score. For `selected`, by what share it moved
    /// what the scores are made of.
    moved_scores: ByToken<f64>,
    /// Choices of experts that the trace lacks, and that could have gone another way.
    pub hidden_ties: BTreeSet<(NodeId, usize)>,
}

impl SpanNoise {
    pub fn measure(
        exact: &mut Engine,
        trace: &Trace,
        isolated: &Trace,
        precision: Precision,
        tolerance: Tolerance,
    ) -> Result<Self> {
        let model = exact.model().clone();
        let graph = model.graph();
        let len = trace.sequence.len();
        let mut found = Self::default();
        let ends: Vec<_> = recorded(graph, trace)
            .filter(|(node, _)| !Span::ending_at(node, graph, trace).hidden.is_empty())
            .map(|(node, _)| node.id)
            .collect();
        if ends.is_empty() {
            return Ok(found);
        }
        let values = Values { trace, fallback: isolated };
        let mut noise = Noise::new(graph, precision, tolerance);
        let choices = graph.nodes().iter().filter(|node| node.op.is_choice());
        let choice_by_input: BTreeMap<_, _> =
            choices.flat_map(|node| node.inputs.iter().map(move |&input| (input, node))).collect();
        let largest = disturb(exact, values, &ends, DRAWS, |node, token, row| {
            if node.op.is_choice() {
                return values.table(node).read(token, row);
            }
            noise.add(node, token, trace.sequence.positions[token], row);
            if let Some(&choice) = choice_by_input.get(&node.id) {
                let moved = found.moved_scores.entry(choice.id).or_insert_with(|| vec![0.0; len]);
                let before = values.table(node).row(token);
                if matches!(choice.op, Op::TopK(_)) {
                    let moves = before.iter().zip(&*row).map(|(old, new)| (old - new).abs().into());
                    moved[token] = moves.fold(moved[token], f64::max);
                } else {
                    // An entry bears on the later tokens' selections too.
                    let earlier = moved[token.saturating_sub(1)];
                    moved[token] =
                        moved[token].max(earlier).max(Gap::between(&before, row).error());
                }
            }
        })?;
        for (hook, gaps) in largest {
            // A token's few draws may all have been lucky.
            let typical =
                median(&gaps.iter().map(|gap| gap.error()).collect::<Vec<_>>()).unwrap_or(0.0);
            let allowed =
                gaps.iter().map(|gap| MARGIN * gap.distance.max(typical / gap.share(1.0)));
            found.allowances.insert(hook, allowed.collect());
        }
        found.allow_for_hidden_ties(exact, values, &ends, tolerance)?;
        found.allowances.retain(|&id, _| !graph[id].op.is_choice());
        Ok(found)
    }

    /// By how much more the rounding before an `experts` hook may have reordered two scores.
    pub fn doubt(&self, hook: NodeId, token: usize) -> f64 {
        self.moved_scores.get(&hook).map_or(0.0, |moved| MARGIN * moved[token])
    }

    fn allow_for_hidden_ties(
        &mut self,
        exact: &mut Engine,
        values: Values<'_>,
        ends: &[NodeId],
        tolerance: Tolerance,
    ) -> Result<()> {
        let model = exact.model().clone();
        let graph = model.graph();
        let is_hidden =
            |id: &&NodeId| !values.trace.has(&graph[**id].name) && ends.last() > Some(id);
        let mut other_choices = BTreeMap::new();
        for &hook in self.moved_scores.keys().filter(is_hidden) {
            let site = Site::new(&model, &graph[hook], values.into());
            for token in 0..values.sequence().len() {
                let other = site.tipped_choice(tolerance, token, self.doubt(hook, token));
                other_choices.extend(other.map(|other| ((hook, token), other)));
            }
        }
        let tipped = disturb(
            exact,
            values,
            ends,
            usize::from(!other_choices.is_empty()),
            |node, token, row| {
                let other = other_choices.get(&(node.id, token)).into_iter().flatten();
                row.iter_mut().zip(other).for_each(|(chosen, &expert)| *chosen = expert as f32);
            },
        )?;
        for (allowed, gaps) in self.allowances.values_mut().zip(tipped.into_values()) {
            allowed
                .iter_mut()
                .zip(gaps)
                .for_each(|(allowed, gap)| *allowed += TIE_MARGIN * gap.distance);
        }
        self.hidden_ties = other_choices.into_keys().collect();
        Ok(())
    }
}

/// Runs the engine on the trace's values, with every row changed, and returns the furthest that
/// each token's row strays at the `ends`.
pub fn disturb(
    exact: &mut Engine,
    values: Values<'_>,
    ends: &[NodeId],
    runs: usize,
    mut change: impl FnMut(&Node, usize, &mut [f32]),
) -> Result<ByToken<Gap>> {
    let Values { trace, fallback: isolated } = values;
    let mut largest: ByToken<Gap> = ends.iter().map(|&hook| (hook, Vec::new())).collect();
    for _ in 0..runs {
        replay(
            exact,
            &trace.sequence,
            &steps(trace.sequence.len(), DEFAULT_CHUNK, 0),
            |node, first, rows| {
                for (token, row) in (first..).zip(rows.chunks_mut(node.width)) {
                    if let Some(gaps) = largest.get_mut(&node.id) {
                        let gap = Gap::between(&isolated[&node.name].row(token), row);
                        match gaps.get_mut(token) {
                            Some(old) if old.distance > gap.distance => {}
                            Some(old) => *old = gap,
                            None => gaps.push(gap),
                        }
                    }
                    if let Some(table) = trace.table(&node.name) {
                        table.read(token, row);
                    }
                    change(node, token, row);
                }
                Ok(())
            },
        )?;
    }
    Ok(largest)
}
