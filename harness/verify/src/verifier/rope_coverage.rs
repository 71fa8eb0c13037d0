//! Tries the usual faults of RoPE on a trace's own values, to see whether they would have shown.

use std::collections::BTreeMap;

use anyhow::Result;
use tokscope_engine::internal::Op;
use tokscope_engine::{Engine, Node, NodeId, Rope, RopeScaling};

use super::finding::Findings;
use super::oracle::rotation::{self, Rotation};
use super::oracle::{Operation, Rows, gaps};
use super::reference_check::ReferenceCheck;
use super::span_noise::disturb;
use crate::verdict::coverage::WIDEST_LIMIT_OVER_A_SPAN;

pub struct RopeCoverage<'a> {
    pub check: &'a ReferenceCheck<'a>,
    pub findings: &'a Findings,
}

/// The rotations that share one rotary embedding, each with the judged hook at which it shows.
type Group = BTreeMap<NodeId, NodeId>;
type Rotations = BTreeMap<NodeId, Rotation>;

impl RopeCoverage<'_> {
    pub fn positions_too_near(
        &self,
        exact: &mut Engine,
        seen_at: &BTreeMap<NodeId, NodeId>,
    ) -> Result<Option<String>> {
        // The values of a faulty trace say little about what a healthy one would show.
        if !self.findings.failures.is_empty() {
            return Ok(None);
        }
        let model = exact.model().clone();
        let rotations = seen_at.iter().filter_map(|(&id, &end)| match &model.graph()[id].op {
            Op::Rope { rope, .. } => Some((&**rope, id, end)),
            _ => None,
        });
        let mut groups: Vec<(&Rope, Group)> = Vec::new();
        for (rope, id, end) in rotations {
            match groups.iter_mut().find(|(known, _)| *known == rope) {
                Some((_, group)) => drop(group.insert(id, end)),
                None => groups.push((rope, [(id, end)].into())),
            }
        }
        for (rope, group) in groups {
            if let Some(fault) = self.hidden_fault(exact, rope, &group)? {
                return Ok(Some(format!(
                    "the positions end at {}, where {fault} stays within the limit; use more tokens, or give some a far position",
                    self.check.values().sequence().reach() - 1
                )));
            }
        }
        Ok(None)
    }

    fn hidden_fault(
        &self,
        exact: &mut Engine,
        rope: &Rope,
        group: &Group,
    ) -> Result<Option<&'static str>> {
        let is_wide = |end| self.findings.scores[end].median_limit() > WIDEST_LIMIT_OVER_A_SPAN;
        if group.iter().all(|(hook, end)| hook != end && is_wide(end)) {
            return Ok(None); // The width of the limit is the reason, and has its own sentence.
        }
        let model = exact.model().clone();
        let sequence = self.check.values().sequence();
        // The rotations differ in their heads and channels, as an indexer's do from attention's.
        let rotation_of = |&id| match self.check.plain_site(&model.graph()[id]).operation {
            Operation::Rotate(rotation) => Some((id, rotation)),
            _ => None,
        };
        let rotations: Rotations = group.keys().filter_map(rotation_of).collect();
        let Some(right) = rotations.values().next() else {
            return Ok(None);
        };
        let pairs = right.frequencies.len();
        let slowed = rotation::frequencies(2.0, pairs).into_iter().zip(&right.frequencies);
        let unscaled = rotation::frequencies(rope.base.into(), pairs);
        let mut passes = |frequencies| match group.iter().find(|(hook, end)| hook == end) {
            Some((&recorded, _)) => {
                let wrong = Rotation { frequencies, ..rotations[&recorded].clone() };
                Ok(self.passes_at(&model.graph()[recorded], wrong))
            }
            None => self.passes_over_spans(exact, group, &rotations, &frequencies),
        };
        Ok(match rope.scaling {
            // A single pair turns at the same rate whatever the base.
            _ if (pairs > 1 || sequence.reach() == 1)
                && passes(slowed.map(|(by, it)| by * it).collect())? =>
            {
                Some("a wrong RoPE base")
            }
            RopeScaling::LongRope { original_context, .. }
                if (sequence.reach()..model.config().context_length)
                    .contains(&original_context) =>
            {
                Some("a fault in LongRoPE's long factors")
            }
            _ if unscaled != right.frequencies && passes(unscaled)? => {
                Some("a missing RoPE scaling")
            }
            _ => None,
        })
    }

    /// At the furthest token, where the fault is largest.
    fn passes_at(&self, node: &Node, wrong: Rotation) -> bool {
        let positions = &self.check.values().sequence().positions;
        let token = (0..positions.len()).max_by_key(|&token| positions[token]).unwrap_or(0);
        let site = self.check.plain_site(node);
        let wrong = site.with(Operation::Rotate(wrong)).evaluate(&[token]);
        gaps(&site.evaluate(&[token]), &wrong)[0].error()
            <= self.findings.scores[&node.id].0[token].limit
    }

    /// Attention dilutes the fault by a factor that no formula gives, so the engine runs with it.
    fn passes_over_spans(
        &self,
        exact: &mut Engine,
        group: &Group,
        rotations: &Rotations,
        wrong_frequencies: &[f64],
    ) -> Result<bool> {
        let mut further = rotations.clone();
        for rotation in further.values_mut() {
            rotation.amplitude = 1.0;
            for (frequency, wrong) in rotation.frequencies.iter_mut().zip(wrong_frequencies) {
                *frequency = wrong - *frequency;
            }
        }
        let (values, ends) = (self.check.values(), Vec::from_iter(group.values().copied()));
        let strayed = disturb(exact, values, &ends, 1, |node, token, row| {
            if let Some(further) = further.get(&node.id) {
                let rows = Rows::from_shape_fn((1, row.len()), |(_, at)| row[at].into());
                let turned = further.apply(rows, &[values.sequence().positions[token].into()]);
                row.iter_mut().zip(turned).for_each(|(value, turned)| *value = turned as f32);
            }
        })?;
        Ok(strayed.iter().all(|(end, gaps)| {
            gaps.iter().zip(&self.findings.scores[end].0).all(|(gap, row)| gap.error() <= row.limit)
        }))
    }
}
