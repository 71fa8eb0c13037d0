//! Replays the reference until every array that can be placed is placed.
//!
//! A faulty array equals no step's output. It is known by its effect: put in the right place, it
//! makes the arrays after it equal to theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use tokscope_trace::{Sequence, Trace};

use super::assignment::{Bindings, Evidence};
use super::probe::error_of;
use crate::reference::Reference;
use crate::verdict::names::Basis;

const MOST_REPLAYS_TO_SETTLE: usize = 4;
const MOST_REPLAYS_TO_TEST: usize = 10;
/// The search ends once its replays have computed so many values, or are so many.
const MOST_VALUES: usize = 1 << 30;
const FEWEST_REPLAYS: usize = 24;
const MOST_REPLAYS: usize = 600;
/// An array this near to a step is taken for it unless its effect says otherwise.
pub const CLOSE: f32 = 0.3;
const RELATED: f32 = 0.7;

/// A trial by its steps, arrays and views.
pub type TrialId = Vec<(usize, usize, String)>;

pub struct Search<'a> {
    pub evidence: Evidence<'a>,
    reference: &'a mut dyn Reference,
    name: &'a str,
    sequence: &'a Sequence,
    /// The steps that read each step.
    pub(super) readers: Vec<Vec<usize>>,
    pub bindings: Bindings,
    /// The reference's outputs under those bindings.
    pub(super) expected: Trace,
    pub(super) tried: BTreeSet<TrialId>,
    pub(super) replays_left: usize,
}

impl<'a> Search<'a> {
    pub fn new(
        mut evidence: Evidence<'a>,
        reference: &'a mut dyn Reference,
        name: &'a str,
        sequence: &'a Sequence,
    ) -> Result<Self> {
        let mut readers = vec![Vec::new(); evidence.steps.len()];
        for (index, step) in evidence.steps.iter().enumerate() {
            step.inputs.iter().for_each(|&input| readers[input].push(index));
        }
        let values = sequence.len() * evidence.steps.iter().map(|it| it.width).sum::<usize>();
        let replays_left = (MOST_VALUES / values.max(1)).clamp(FEWEST_REPLAYS, MOST_REPLAYS);
        let expected =
            reference.replay(&Trace::new(name, sequence.clone(), [], BTreeMap::new()))?;
        let (bindings, tried) = Default::default();
        evidence.observe(&expected, &bindings);
        Ok(Self {
            evidence,
            reference,
            name,
            sequence,
            readers,
            bindings,
            expected,
            tried,
            replays_left,
        })
    }

    /// Returns whether there was anything new to test.
    pub(super) fn follow_likeness(&mut self) -> Result<bool> {
        self.settle()?;
        let had_guesses = self.test_guesses()?;
        self.adopt(self.evidence.assign(false))?;
        Ok(had_guesses)
    }

    pub fn tables(&self, bindings: &Bindings, metadata: BTreeMap<String, String>) -> Trace {
        let Evidence { steps, readings, .. } = &self.evidence;
        let tables = bindings
            .iter()
            .map(|(&step, it)| (steps[step].name.clone(), readings.table(&it.reading).clone()));
        Trace::new(self.name, self.sequence.clone(), tables, metadata)
    }

    pub(super) fn replay(&mut self, bindings: &Bindings) -> Result<Trace> {
        self.replays_left = self.replays_left.saturating_sub(1);
        self.reference.replay(&self.tables(bindings, BTreeMap::new()))
    }

    fn settle(&mut self) -> Result<()> {
        for _ in 0..MOST_REPLAYS_TO_SETTLE {
            if !self.adopt(self.evidence.assign(true))? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether they differ from the present ones, and so took a replay.
    fn adopt(&mut self, bindings: Bindings) -> Result<bool> {
        let readings = |all: &Bindings| {
            all.iter().map(|(&step, it)| (step, Arc::as_ptr(&it.reading))).collect_vec()
        };
        let differs = readings(&bindings) != readings(&self.bindings);
        if differs {
            self.expected = self.replay(&bindings)?;
            self.evidence.observe(&self.expected, &bindings);
        }
        self.bindings = bindings;
        Ok(differs)
    }

    /// The steps that a step's value reaches first: those without an array, and those with one.
    pub fn downstream(&self, step: usize) -> (BTreeSet<usize>, BTreeSet<usize>) {
        self.downstream_of([step], |it| self.bindings.contains_key(&it))
    }

    pub(super) fn downstream_of(
        &self,
        steps: impl IntoIterator<Item = usize>,
        is_bound: impl Fn(usize) -> bool,
    ) -> (BTreeSet<usize>, BTreeSet<usize>) {
        let (mut hidden, mut witnesses) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = steps.into_iter().flat_map(|it| &self.readers[it]).collect_vec();
        while let Some(&next) = pending.pop() {
            if is_bound(next) {
                witnesses.insert(next);
            } else if hidden.insert(next) {
                pending.extend(&self.readers[next]);
            }
        }
        (hidden, witnesses)
    }

    /// At a step that has an array.
    pub(super) fn error(&self, step: usize, expected: &Trace) -> f64 {
        let found = self.evidence.readings.table(&self.bindings[&step].reading);
        let Some(expected) = expected.table(&self.evidence.steps[step].name) else { return 1.0 };
        error_of(expected, found)
    }

    /// How many times smaller the witnesses' errors are in one replay than in another.
    pub(super) fn gain(&self, witnesses: &BTreeSet<usize>, with: &Trace, without: &Trace) -> f64 {
        witnesses.iter().map(|&it| self.error(it, without) / self.error(it, with)).product()
    }

    /// Leaves out each array that was taken on likeness, to see whether later ones need it.
    /// Returns whether there were any.
    fn test_guesses(&mut self) -> Result<bool> {
        let guesses = self.bindings.iter().filter(|(step, it)| {
            let key = (**step, it.reading.array);
            it.basis == Basis::Likeness && !self.evidence.confirmed.contains_key(&key)
        });
        let mut untested = guesses.map(|(&step, _)| (step, self.downstream(step).1)).collect_vec();
        let has_any = !untested.is_empty();
        for _ in 0..MOST_REPLAYS_TO_TEST {
            // Guesses share a replay if their effects cannot meet.
            let mut touched = BTreeSet::new();
            let is_apart = |(step, witnesses): &mut (usize, BTreeSet<usize>)| {
                let is_apart = !touched.contains(step) && touched.is_disjoint(witnesses);
                touched.extend(witnesses.iter().copied().filter(|_| is_apart));
                is_apart
            };
            let batch = untested.extract_if(.., is_apart).collect_vec();
            if batch.is_empty() {
                break;
            }
            let mut others = self.bindings.clone();
            others.retain(|step, _| batch.iter().all(|(tested, _)| tested != step));
            let without = self.replay(&others)?;
            for (step, witnesses) in batch {
                let gain = self.gain(&witnesses, &self.expected, &without);
                let mut binding = self.bindings[&step].clone();
                let key = (step, binding.reading.array);
                // Where later arrays are wrong either way, there is a fault to be placed.
                let large = 2.0 * f64::from(self.evidence.rounding);
                let is_amid_faults = witnesses.iter().any(|&it| self.error(it, &without) > large);
                let is_plausible = self.evidence.is_logits(step)
                    || binding.typical < if is_amid_faults { RELATED } else { CLOSE };
                if gain > 1.15 || (gain > 0.9 && is_plausible && !self.evidence.is_explained(key.1))
                {
                    binding.basis = if gain > 1.15 { Basis::Effect } else { Basis::Likeness };
                    self.evidence.confirmed.insert(key, binding);
                } else {
                    self.evidence.refuted.insert(key, binding);
                }
            }
        }
        Ok(has_any)
    }
}
