//! Tries arrays at the steps before an unexplained error, where likeness did not place them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use tokscope_trace::Trace;

use super::assignment::Binding;
use super::readings::Reading;
use super::search::{Search, TrialId};
use crate::reference::Operand;
use crate::verdict::names::Basis;

/// How far into a run of unplaced steps an array is tried, and how far on its effect is sought.
const REACH: usize = 12;
const FIRST_STEPS: usize = 4;
/// The likeliest arrays for queries, and for keys, that are also tried together.
const MOST_PAIRED: usize = 4;
/// For an error that is already narrowed down to a few steps.
const MOST_TRIALS: usize = 96;

type Placement = (usize, Arc<Reading>);
/// One array at one step; or queries and keys at once, since attention needs both to be right.
type Trial = Vec<Placement>;

fn id_of(trial: &Trial) -> TrialId {
    trial.iter().map(|(step, it)| (*step, it.array, it.layout.view.to_string())).collect()
}

fn placed(reading: &Arc<Reading>) -> Binding {
    Binding::unproven(reading.clone(), Basis::Effect)
}

impl Search<'_> {
    /// Returns whether a trial explained an error.
    pub(super) fn run_trials(&mut self) -> Result<bool> {
        let mut queues = self.queues();
        while self.replays_left > 0 {
            // Trials share a replay if their effects cannot meet.
            let mut touched = BTreeSet::new();
            let mut is_apart = |trial: &mut Trial| {
                let (hidden, witnesses) = self.reach_of(trial);
                let mut reach = &hidden | &witnesses;
                reach.extend(trial.iter().map(|(step, _)| *step).chain(self.displaced_by(trial)));
                let is_apart = touched.is_disjoint(&reach);
                touched.extend(reach.into_iter().filter(|_| is_apart));
                is_apart
            };
            let batch =
                queues.iter_mut().filter_map(|it| it.pop_front_if(&mut is_apart)).collect_vec();
            if batch.is_empty() {
                break;
            }
            let mut bindings = self.bindings.clone();
            for step in batch.iter().flat_map(|trial| self.displaced_by(trial)) {
                bindings.remove(&step);
            }
            bindings.extend(batch.iter().flatten().map(|(step, reading)| (*step, placed(reading))));
            let with = self.replay(&bindings)?;
            self.tried.extend(batch.iter().map(id_of));
            let successes = batch.into_iter().filter(|it| self.has_effect(it, &with)).collect_vec();
            for trial in &successes {
                for step in self.displaced_by(trial) {
                    self.evidence.displaced.insert((step, self.bindings[&step].reading.array));
                }
                for (step, reading) in trial {
                    self.evidence.displaced.remove(&(*step, reading.array));
                    self.evidence.confirmed.insert((*step, reading.array), placed(reading));
                }
            }
            if !successes.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The steps that would lose their arrays.
    fn displaced_by(&self, trial: &Trial) -> Vec<usize> {
        let clashes = |(step, it): &(&usize, &Binding)| {
            trial.iter().any(|(tried, reading)| tried == *step || reading.overlaps(&it.reading))
        };
        self.bindings.iter().filter(clashes).map(|(step, _)| *step).collect()
    }

    /// The steps that a trial affects: those left without an array, and those with one.
    fn reach_of(&self, trial: &Trial) -> (BTreeSet<usize>, BTreeSet<usize>) {
        let freed = self.displaced_by(trial);
        let is_bound = |step| self.bindings.contains_key(&step) && !freed.contains(&step);
        self.downstream_of(trial.iter().map(|(step, _)| *step), is_bound)
    }

    fn has_effect(&self, trial: &Trial, with: &Trace) -> bool {
        let (mut hidden, witnesses) = self.reach_of(trial);
        hidden.retain(|&it| !self.evidence.steps[it].is_part);
        let is_news = |it: &Binding| {
            it.basis == Basis::Values
                && !trial.iter().any(|(_, reading)| reading.overlaps(&it.reading))
                && !self.evidence.is_explained(it.reading.array)
        };
        let is_mended = |&it: &usize| {
            let error = self.error(it, with);
            error < 2.0 * f64::from(self.evidence.rounding)
                && 3.0 * error < self.error(it, &self.expected)
        };
        let mut nearest = hidden.iter().take(REACH).flat_map(|&it| self.evidence.nearest(it, with));
        (witnesses.iter().any(is_mended) && self.gain(&witnesses, with, &self.expected) > 3.0)
            || nearest.any(|it| is_news(&it))
    }

    /// For each unexplained error, what to try, the likeliest first.
    fn queues(&self) -> Vec<VecDeque<Trial>> {
        let steps = &self.evidence.steps;
        let large = 2.0 * f64::from(self.evidence.rounding);
        let is_wrong = |step: &usize| self.error(*step, &self.expected) > large;
        let wrong: BTreeSet<_> = self.bindings.keys().copied().filter(is_wrong).collect();
        let is_free = |step: &usize| !self.bindings.contains_key(step) || wrong.contains(step);
        let open = (0..steps.len()).filter(|it| is_free(it) && !steps[*it].needs_a_name);
        let open = open.filter_map(|step| {
            let witnesses = self.downstream(step).1;
            let first_wrong = witnesses.iter().copied().find(|it| wrong.contains(it));
            let is_beyond = witnesses.is_empty() && !self.bindings.contains_key(&step);
            first_wrong.or(is_beyond.then_some(usize::MAX)).map(|error| (error, step))
        });
        let placed: BTreeSet<_> = self.bindings.values().map(|it| it.reading.array).collect();
        let has_unplaced = self.spare_arrays(|_| false).keys().any(|it| !placed.contains(it));
        // If nothing is equal, either the embedding is wrong or the dump is of another model.
        let reach = if self.evidence.equal.is_empty() { FIRST_STEPS } else { REACH };
        let queue = |(error, before): (usize, Vec<usize>)| {
            let is_near = |step| step == error || before.contains(&step);
            // Moving an array shows only if another can take its place, or a later one is wrong.
            let could_show = |step| has_unplaced || !self.downstream(step).1.is_disjoint(&wrong);
            let spare = self
                .spare_arrays(|step| is_near(step) && wrong.contains(&step) && could_show(step));
            let most = if before.len() > REACH { usize::MAX } else { MOST_TRIALS };
            let singles = before.into_iter().take(reach).flat_map(|it| self.placements(it, &spare));
            let singles =
                singles.sorted_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, it)| it).collect_vec();
            let of = |operand| {
                let is_operand =
                    move |(step, _): &&Placement| steps[*step].operand == Some(operand);
                singles.iter().filter(is_operand).take(MOST_PAIRED)
            };
            let pairs = of(Operand::Queries).cartesian_product(of(Operand::Keys).collect_vec());
            let pairs =
                pairs.filter(|(q, k)| !q.1.overlaps(&k.1)).map(|(q, k)| vec![q.clone(), k.clone()]);
            let trials = singles.iter().map(|it| vec![it.clone()]).interleave(pairs).take(most);
            trials.filter(|trial| !self.tried.contains(&id_of(trial))).collect()
        };
        open.into_group_map().into_iter().sorted().map(queue).collect()
    }

    /// The arrays that may go elsewhere, each with the parts of it that may not.
    fn spare_arrays(&self, is_movable: impl Fn(usize) -> bool) -> BTreeMap<usize, Vec<&Reading>> {
        let mut spare: BTreeMap<_, _> =
            (0..self.evidence.readings.arrays.len()).map(|it| (it, Vec::new())).collect();
        let used: BTreeSet<_> = self.bindings.values().map(|it| it.reading.array).collect();
        for (_, array) in self.evidence.equal.keys().filter(|(_, array)| !used.contains(array)) {
            spare.remove(array);
        }
        for (_, it) in self.bindings.iter().filter(|(step, _)| !is_movable(**step)) {
            spare.entry(it.reading.array).or_default().push(&*it.reading);
        }
        spare
    }

    /// The readings to try at a step, each with a cost.
    fn placements(
        &self,
        step: usize,
        spare: &BTreeMap<usize, Vec<&Reading>>,
    ) -> Vec<(f32, Placement)> {
        let (evidence, present) = (&self.evidence, self.bindings.get(&step));
        let Some(table) = self.expected.table(&evidence.steps[step].name) else {
            return Vec::new();
        };
        let expected = evidence.readings.grid(step).probe(table);
        let peers = evidence.peers(step).filter_map(|it| self.bindings.get(&it));
        let usual = peers.map(|it| &it.reading.layout).collect_vec();
        let is_spare = |it: &&Arc<Reading>| {
            spare.get(&it.array).is_some_and(|taken| !taken.iter().any(|part| part.overlaps(it)))
                && present.is_none_or(|present| !Arc::ptr_eq(&present.reading, it))
        };
        let costed =
            evidence.readings.of_step(step).iter().filter(is_spare).filter_map(|reading| {
                let is_usual = usual.iter().any(|it| Arc::ptr_eq(it, &reading.layout));
                let assumptions = if is_usual { 0 } else { 1 + reading.layout.assumptions };
                let is_named = evidence.names_layer_of(reading.array, step);
                // A wrong order keeps the values' size.
                let other_size = (reading.probe.size() / expected.size()).ln().abs().min(2.0);
                let unlikeness = other_size + 4.0 * expected.likeness(&reading.probe).distance;
                let cost = assumptions as f32 + unlikeness + if is_named { 0.0 } else { 2.5 };
                let is_copy = evidence.steps[step].is_part;
                (assumptions <= 4).then(|| (cost + f32::from(is_copy), (step, reading.clone())))
            });
        let skipped = self.as_if_skipped(step).filter(|_| present.is_none());
        skipped.map(|reading| (2.0, (step, reading))).into_iter().chain(costed).collect()
    }

    /// The array of the step's only input. If an engine leaves the step out, that array is also its
    /// output, and is blamed as that.
    pub(super) fn as_if_skipped(&self, step: usize) -> Option<Arc<Reading>> {
        let steps = &self.evidence.steps;
        // A factor before a sum belongs to the sum, as engines see it.
        let is_sum = |it: &usize| steps[*it].inputs.len() > 1 && steps[*it].head_size.is_none();
        if self.readers[step].iter().exactly_one().is_ok_and(is_sum)
            && steps[step].operand.is_none()
        {
            return None;
        }
        let mut input = step;
        let source = loop {
            let inputs = steps[input].inputs.iter().filter(|it| !steps[**it].needs_a_name);
            let only = *inputs.exactly_one().ok().filter(|_| !steps[input].has_matrix)?;
            input = (steps[only].width == steps[step].width).then_some(only)?;
            if let Some(binding) = self.bindings.get(&input) {
                break &binding.reading;
            }
        };
        self.evidence.readings.with_view(step, source.array, &source.layout.view)
    }
}
