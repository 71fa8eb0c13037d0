//! Replays the reference until every array that can be placed is placed.
//!
//! A faulty array equals no step's output. It is known by its effect: put in the right place, it
//! makes the arrays after it equal to theirs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use tokscope_trace::{Sequence, Trace};

use super::assignment::{Binding, Bindings, Evidence};
use super::readings::Reading;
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
/// How far into a run of unplaced steps an array is tried, and how far on its effect is sought.
const REACH: usize = 12;
/// An array this near to a step is taken for it unless its effect says otherwise.
pub const CLOSE: f32 = 0.3;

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
    expected: Trace,
    tried: BTreeSet<(usize, usize, String)>,
    replays_left: usize,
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
        self.evidence.observe(&self.expected);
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
            if !(self.try_spare_arrays()? || had_guesses) || self.replays_left == 0 {
                break;
            }
        }
        self.bindings = self.evidence.assign(false);
        self.restore_by_role();
        Ok(())
    }

    pub fn tables(&self, bindings: &Bindings, metadata: BTreeMap<String, String>) -> Trace {
        let Evidence { steps, readings, .. } = &self.evidence;
        let tables = bindings
            .iter()
            .map(|(&step, it)| (steps[step].name.clone(), readings.table(&it.reading).clone()));
        Trace::new(self.name, self.sequence.clone(), tables, metadata)
    }

    fn replay(&mut self, bindings: &Bindings) -> Result<Trace> {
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
            self.evidence.observe(&self.expected);
        }
        self.bindings = bindings;
        Ok(differs)
    }

    /// The steps that a step's value reaches first: those without an array, and those with one.
    pub fn downstream(&self, step: usize) -> (BTreeSet<usize>, BTreeSet<usize>) {
        let (mut hidden, mut witnesses) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = self.readers[step].clone();
        while let Some(next) = pending.pop() {
            if self.bindings.contains_key(&next) {
                witnesses.insert(next);
            } else if hidden.insert(next) {
                pending.extend(&self.readers[next]);
            }
        }
        (hidden, witnesses)
    }

    /// The root mean square of the rows' relative errors at a step that has an array.
    fn error(&self, step: usize, expected: &Trace) -> f64 {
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
    fn gain(&self, witnesses: &BTreeSet<usize>, with: &Trace, without: &Trace) -> f64 {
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
                let is_close = binding.distance < CLOSE && !self.evidence.is_explained(key.1);
                let is_last = self.evidence.is_logits(step) && !self.evidence.is_explained(key.1);
                if gain > 1.15 || (gain > 0.9 && (is_close || is_last)) {
                    binding.basis = if gain > 1.15 { Basis::Effect } else { Basis::Likeness };
                    self.evidence.confirmed.insert(key, binding);
                } else {
                    self.evidence.refuted.insert(key, binding);
                }
            }
        }
        Ok(has_any)
    }

    /// Tries arrays that resemble nothing at the steps before an unexplained error. Returns
    /// whether one of them explained it.
    fn try_spare_arrays(&mut self) -> Result<bool> {
        let mut queues = self.trials();
        while self.replays_left > 0 {
            // Trials share a replay if their effects cannot meet.
            let mut touched = BTreeSet::new();
            let mut is_apart = |step: usize| {
                let (hidden, witnesses) = self.downstream(step);
                let reach = &(&hidden | &witnesses) | &[step].into();
                let is_apart = touched.is_disjoint(&reach);
                touched.extend(reach.into_iter().filter(|_| is_apart));
                is_apart
            };
            let next =
                queues.iter_mut().filter_map(|it| it.pop_front_if(|(step, _)| is_apart(*step)));
            let batch = next.collect_vec();
            if batch.is_empty() {
                break;
            }
            let mut bindings = self.bindings.clone();
            let placed = |reading: &Arc<Reading>| Binding {
                reading: reading.clone(),
                basis: Basis::Effect,
                distance: 1.0,
            };
            bindings.extend(batch.iter().map(|(step, reading)| (*step, placed(reading))));
            let with = self.replay(&bindings)?;
            let mut has_found = false;
            for (step, reading) in batch {
                self.tried.insert((step, reading.array, reading.layout.view.to_string()));
                if self.has_effect(step, &reading, &with) {
                    self.evidence.confirmed.insert((step, reading.array), placed(&reading));
                    has_found = true;
                }
            }
            if has_found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_effect(&self, step: usize, reading: &Reading, with: &Trace) -> bool {
        let (mut hidden, witnesses) = self.downstream(step);
        hidden.retain(|&it| !self.evidence.steps[it].is_part);
        let is_news = |it: &Binding| {
            it.basis == Basis::Values
                && !it.reading.overlaps(reading)
                && !self.evidence.is_explained(it.reading.array)
        };
        let is_mended =
            |it: &usize| self.error(*it, with) < 4.0 * f64::from(self.evidence.rounding);
        (self.gain(&witnesses, with, &self.expected) > 3.0 && witnesses.iter().any(is_mended))
            || hidden
                .iter()
                .take(REACH)
                .any(|&it| self.evidence.nearest(it, with).iter().any(is_news))
    }

    /// For each unexplained error, the steps and readings to try, the likeliest first.
    fn trials(&self) -> Vec<VecDeque<(usize, Arc<Reading>)>> {
        let Evidence { steps, readings, patterns, .. } = &self.evidence;
        let taken =
            self.bindings.values().map(|it| (it.reading.array, &it.reading)).into_group_map();
        let explained: BTreeSet<_> = self.evidence.equal.keys().map(|(_, array)| *array).collect();
        let is_spare = |reading: &Reading| match taken.get(&reading.array) {
            Some(parts) => !parts.iter().any(|part| part.overlaps(reading)),
            None => !explained.contains(&reading.array),
        };
        let large = (5.0 * f64::from(self.evidence.rounding)).min(0.1);
        let errors: BTreeMap<_, _> =
            self.bindings.keys().map(|&step| (step, self.error(step, &self.expected))).collect();
        let open = (0..steps.len())
            .filter(|step| !self.bindings.contains_key(step) && !steps[*step].needs_a_name)
            .filter_map(|step| {
                let witnesses = self.downstream(step).1;
                let is_open = witnesses.iter().all(|it| errors[it] > large);
                is_open.then(|| (witnesses.first().copied().unwrap_or(usize::MAX), step))
            });
        let queue = |hidden: Vec<usize>| {
            let mut ranked = Vec::new();
            for step in hidden.into_iter().take(REACH) {
                let Some(table) = self.expected.table(&steps[step].name) else { continue };
                let size = readings.grid(step).probe(table).size();
                let peers = self.evidence.peers(step).filter_map(|it| self.bindings.get(&it));
                let usual = peers.map(|it| &it.reading.layout).collect_vec();
                for reading in readings.of_step(step).iter().filter(|it| is_spare(it)) {
                    let layer = self.evidence.layer(step);
                    let is_usual = usual.iter().any(|it| Arc::ptr_eq(it, &reading.layout));
                    let is_named = layer.is_some_and(|it| patterns.mentions(reading.array, it));
                    let assumptions = if is_usual { 0 } else { 1 + reading.layout.assumptions };
                    // A wrong order keeps the values' size.
                    let unlike = (reading.probe.size() / size).ln().abs().min(2.0);
                    let cost = assumptions as f32 + unlike + if is_named { 0.0 } else { 2.5 };
                    let key = (step, reading.array, reading.layout.view.to_string());
                    if assumptions <= 3 && !self.tried.contains(&key) {
                        ranked.push((cost, step, reading.clone()));
                    }
                }
            }
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            ranked.into_iter().map(|(_, step, reading)| (step, reading)).collect()
        };
        let by_error = open.into_group_map().into_iter().sorted();
        by_error.map(|(_, hidden)| queue(hidden)).collect()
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
