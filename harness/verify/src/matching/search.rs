//! Replays the reference until every array that can be placed is placed.
//!
//! A faulty array equals no step's output. It is known by its effect: put in the right place, it
//! makes the arrays after it equal to theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use tokscope_trace::{Sequence, Trace};

use super::assignment::{Binding, Bindings, Evidence};
use super::trials::TrialId;
use crate::reference::Reference;
use crate::verdict::names::Basis;
use crate::verdict::score::{Gap, NOT_FINITE};

const MOST_ROUNDS: usize = 8;
const MOST_REPLAYS_TO_SETTLE: usize = 4;
const MOST_REPLAYS_TO_TEST: usize = 10;
/// The search ends once its replays have computed so many values, or are so many.
const MOST_VALUES: usize = 1 << 30;
const FEWEST_REPLAYS: usize = 24;
const MOST_REPLAYS: usize = 600;
/// An array this near to a step is taken for it unless its effect says otherwise.
pub const CLOSE: f32 = 0.3;
const RELATED: f32 = 0.7;

/// Any larger error of a row says the same: that it is wrong.
const UNRELATED: f64 = 0.7;

pub struct Search<'a> {
    pub evidence: Evidence<'a>,
    reference: &'a mut dyn Reference,
    name: &'a str,
    sequence: &'a Sequence,
    /// The steps that read each step.
    readers: Vec<Vec<usize>>,
    pub bindings: Bindings,
    /// The reference's outputs under those bindings.
    pub(super) expected: Trace,
    pub(super) tried: BTreeSet<TrialId>,
    pub(super) replays_left: usize,
}

impl<'a> Search<'a> {
    pub fn new(
        evidence: Evidence<'a>,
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

    pub fn run(&mut self) -> Result<()> {
        self.evidence.observe(&self.expected, &Bindings::new());
        if !self.reference.can_replace() {
            self.bindings = self.evidence.assign(true);
            let evidence = &self.evidence;
            self.bindings.retain(|_, it| {
                it.basis != Basis::Likeness || !evidence.is_explained(it.reading.array)
            });
            return Ok(());
        }
        for _ in 0..MOST_ROUNDS {
            self.settle()?;
            let had_guesses = self.test_guesses()?;
            self.adopt(self.evidence.assign(false))?;
            if !(self.run_trials()? || had_guesses) || self.replays_left == 0 {
                break;
            }
        }
        self.bindings = self.evidence.assign(false);
        self.restore_by_role();
        self.claim_last_array_as_logits();
        Ok(())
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

    /// The root mean square of the rows' relative errors at a step that has an array.
    pub(super) fn error(&self, step: usize, expected: &Trace) -> f64 {
        let found = self.evidence.readings.table(&self.bindings[&step].reading);
        let Some(expected) = expected.table(&self.evidence.steps[step].name) else { return 1.0 };
        let first = self.sequence.len() - found.rows();
        let squares = (0..found.rows()).map(|row| {
            let (expected, found) = (expected.row(first + row), found.row(row));
            let is_broken = |row: &[f32]| row.iter().any(|value| !value.is_finite());
            match Gap::between(&expected, &found).error() {
                NOT_FINITE if is_broken(&expected) && is_broken(&found) => 0.0,
                error => error.min(UNRELATED).powi(2),
            }
        });
        (squares.sum::<f64>() / found.rows() as f64).sqrt().max(1e-7)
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

    /// An array that equals the logits before their last scaling or cap is taken for the logits of
    /// an engine that leaves that out, unless it is named like the step before.
    fn claim_last_array_as_logits(&mut self) {
        let evidence = &self.evidence;
        let logits = (0..evidence.steps.len()).rfind(|&it| evidence.is_logits(it));
        let Some(step) = logits.filter(|it| !self.bindings.contains_key(it)) else { return };
        let Some(reading) = self.as_if_skipped(step) else { return };
        if !evidence.name(reading.array).contains("head") {
            self.bindings.retain(|_, it| !it.reading.overlaps(&reading));
            self.bindings.insert(step, Binding::unproven(reading, Basis::Shape));
        }
    }

    /// An array that was changed after later ones were computed has no effect. It is still the
    /// step's, if the dump has that step in the other layers and no other array for it here.
    fn restore_by_role(&mut self) {
        for (&(step, array), binding) in &self.evidence.refuted {
            let is_like = |peer: &usize| {
                self.bindings.get(peer).is_some_and(|it| {
                    it.basis == Basis::Values
                        && Arc::ptr_eq(&it.reading.layout, &binding.reading.layout)
                })
            };
            let peers = self.evidence.peers(step).collect_vec();
            let is_usual = 2 * peers.iter().filter(|it| is_like(it)).count() > peers.len();
            let is_free = !self.bindings.contains_key(&step)
                && !self.bindings.values().any(|it| it.reading.overlaps(&binding.reading));
            if is_usual && is_free && !self.evidence.is_explained(array) {
                self.bindings.insert(step, binding.clone());
            }
        }
    }
}
