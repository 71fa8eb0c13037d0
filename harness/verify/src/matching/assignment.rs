//! Gives each step at most one array, from the evidence so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;
use tokscope_trace::Trace;

use super::patterns::Patterns;
use super::probe::{Likeness, error_of};
use super::readings::{Reading, Readings};
use crate::reference::Step;
use crate::verdict::names::Basis;

/// Arrays at a larger distance are unrelated.
const ALIKE: f32 = 0.88;
const OPTIONS_FOR_A_STEP: usize = 6;

#[derive(Clone, Debug)]
pub struct Binding {
    pub reading: Arc<Reading>,
    pub basis: Basis,
    /// As in [`Likeness`].
    pub distance: f32,
    pub typical: f32,
}

impl Binding {
    /// For a reason other than its values.
    pub fn unproven(reading: Arc<Reading>, basis: Basis) -> Self {
        Self { reading, basis, distance: 1.0, typical: 1.0 }
    }
}

pub type Bindings = BTreeMap<usize, Binding>;

/// What the replays so far have shown.
pub struct Evidence<'a> {
    pub steps: Vec<Step>,
    pub readings: Readings<'a>,
    pub patterns: Patterns,
    /// The steps that differ only in their layer, with their layers.
    peers: Vec<Arc<Vec<(usize, usize)>>>,
    /// The largest error of a row that still counts as equal.
    pub rounding: f32,
    /// By step and array. A later replay cannot undo a match.
    pub equal: BTreeMap<(usize, usize), Binding>,
    /// In the latest replay.
    pub alike: BTreeMap<(usize, usize), Binding>,
    pub confirmed: BTreeMap<(usize, usize), Binding>,
    pub refuted: BTreeMap<(usize, usize), Binding>,
    /// Equal or confirmed, but a trial found a better use for the step or the array.
    pub displaced: BTreeSet<(usize, usize)>,
}

impl<'a> Evidence<'a> {
    pub fn new(steps: &[Step], readings: Readings<'a>, rounding: f32) -> Self {
        let roles = steps.iter().map(Step::role).collect_vec();
        let layers = roles.iter().filter_map(|(_, layer)| *layer).max().map_or(0, |it| it + 1);
        let in_layers = roles
            .iter()
            .enumerate()
            .filter_map(|(step, (role, layer))| Some((role, (step, (*layer)?))));
        let by_role = in_layers.into_group_map().into_iter().map(|(role, it)| (role, Arc::new(it)));
        let by_role: BTreeMap<_, _> = by_role.collect();
        let peers = roles.iter().map(|(role, _)| by_role.get(role).cloned().unwrap_or_default());
        Self {
            steps: steps.to_vec(),
            patterns: Patterns::new(readings.arrays.iter().map(|it| it.name.as_str()), layers),
            readings,
            peers: peers.collect(),
            rounding,
            equal: BTreeMap::new(),
            alike: BTreeMap::new(),
            confirmed: BTreeMap::new(),
            refuted: BTreeMap::new(),
            displaced: BTreeSet::new(),
        }
    }

    pub fn name(&self, array: usize) -> &str {
        &self.readings.arrays[array].name
    }

    pub fn layer(&self, step: usize) -> Option<usize> {
        self.peers[step].iter().find(|(peer, _)| *peer == step).map(|(_, layer)| *layer)
    }

    /// Whether an array's name has the number of the step's layer.
    pub fn names_layer_of(&self, array: usize, step: usize) -> bool {
        self.layer(step).is_some_and(|layer| self.patterns.mentions(array, layer))
    }

    /// The same step in the other layers.
    pub fn peers(&self, step: usize) -> impl Iterator<Item = usize> {
        self.peers[step].iter().map(|(peer, _)| *peer).filter(move |&peer| peer != step)
    }

    pub fn is_logits(&self, step: usize) -> bool {
        self.steps[step].name == "logits"
    }

    /// The readings nearest to a step's expected output.
    pub fn nearest(&self, step: usize, expected: &Trace) -> Vec<Binding> {
        let Some(table) = expected.table(&self.steps[step].name) else { return Vec::new() };
        let probe = self.readings.grid(step).probe(table);
        let by_array = self.readings.of_step(step).chunk_by(|a, b| a.array == b.array);
        let best = by_array.filter_map(|readings| {
            let all = readings.iter().map(|it| (it, probe.likeness(&it.probe)));
            let cost = |(reading, it): &(&Arc<Reading>, Likeness)| self.cost(it.distance, reading);
            let alike = all.filter(|(_, it)| it.distance < ALIKE);
            let (reading, found) = alike.min_by(|a, b| cost(a).total_cmp(&cost(b)))?;
            let basis = if found.worst <= self.rounding { Basis::Values } else { Basis::Likeness };
            Some(Binding {
                reading: reading.clone(),
                basis,
                distance: found.distance,
                typical: found.typical,
            })
        });
        // Any column resembles a single value for each token.
        let best = best.filter(|it| it.basis == Basis::Values || self.steps[step].width > 1);
        let best =
            best.filter(|it| !self.is_logits(step) || !self.readings.is_normalised(&it.reading));
        let best =
            best.sorted_by(|a, b| a.distance.total_cmp(&b.distance)).take(OPTIONS_FOR_A_STEP);
        // A probe can miss what tells two steps apart, such as a few clamped values.
        let measured = |mut it: Binding| {
            if it.basis == Basis::Values {
                it.distance = error_of(table, self.readings.table(&it.reading)) as f32;
            }
            it
        };
        best.map(measured).collect()
    }

    /// Distances within rounding are all alike, so that the simplest reading wins.
    fn cost(&self, distance: f32, reading: &Reading) -> f32 {
        distance.max(self.rounding / 4.0) * 1.1f32.powi(reading.layout.assumptions as i32)
    }

    /// `expected` is the replay with `bindings` in place.
    pub fn observe(&mut self, expected: &Trace, bindings: &Bindings) {
        let is_settled = |step: usize| {
            let mut found = self.equal.range((step, 0)..(step + 1, 0));
            self.steps[step].needs_a_name || found.any(|(_, it)| it.distance < self.rounding / 4.0)
        };
        let open = (0..self.steps.len()).filter(|&step| !is_settled(step)).collect_vec();
        let found: Vec<_> = open.par_iter().map(|&it| (it, self.nearest(it, expected))).collect();
        self.alike.clear();
        for (step, binding) in
            found.into_iter().flat_map(|(step, all)| all.into_iter().map(move |it| (step, it)))
        {
            let key = (step, binding.reading.array);
            // An array that was put in place says nothing by resembling what is made from it.
            let mut earlier = bindings.range(..step).map(|(_, it)| &it.reading);
            if earlier.any(|it| it.overlaps(&binding.reading)) {
                continue;
            }
            if binding.basis != Basis::Values {
                self.alike.insert(key, binding);
            } else if self.equal.get(&key).is_none_or(|old| binding.distance < old.distance) {
                self.equal.insert(key, binding);
            }
        }
        let known = self.equal.keys().filter_map(|&(step, array)| Some((array, self.layer(step)?)));
        self.patterns.learn_first_layer(&known.collect_vec());
    }

    /// Whether the array is equal to some step's output.
    pub fn is_explained(&self, array: usize) -> bool {
        self.equal.keys().any(|&(_, other)| other == array)
    }

    /// The steps after this one that are in no layer.
    pub fn after_the_layers(&self, step: usize) -> impl Iterator<Item = usize> {
        (step + 1..self.steps.len()).rev().take_while(|&it| self.layer(it).is_none())
    }

    /// Whether the array equals such a step, as the last of transformers' hidden states does.
    fn follows_the_layers(&self, step: usize, array: usize) -> bool {
        self.after_the_layers(step).any(|later| self.equal.contains_key(&(later, array)))
    }

    /// With `guesses`, arrays are also taken on likeness or shape alone.
    pub fn assign(&self, guesses: bool) -> Bindings {
        // A whole array comes before its parts.
        let proven = || {
            let all = self.by_cost(&self.equal).chain(self.by_cost(&self.confirmed));
            all.sorted_by_key(|(step, _)| self.steps[*step].is_part)
        };
        let examples = take_in_order(proven());
        let alike = self
            .by_cost(&self.alike)
            .filter(|(step, it)| guesses && !self.refuted.contains_key(&(*step, it.reading.array)));
        let mut bindings =
            take_in_order(self.by_names(&examples).into_iter().chain(proven()).chain(alike));
        bindings.extend(self.logits_by_shape(&bindings));
        bindings
    }

    fn by_cost(
        &self,
        options: &BTreeMap<(usize, usize), Binding>,
    ) -> impl Iterator<Item = (usize, Binding)> {
        let cost = |&(step, array): &(usize, usize), binding: &Binding| {
            let name = self.name(array);
            let is_rotated =
                |name: &str| ["rope", "rot"].iter().any(|it| name.to_lowercase().contains(it));
            let is_last_operand = self.is_last_operand(step);
            // Between copies of the same values, only their names can decide.
            let hints = [
                self.steps[step].is_called(name),
                self.names_layer_of(array, step),
                is_rotated(name) == is_last_operand,
            ];
            let agreeing = hints.into_iter().filter(|&it| it).count();
            // What is cut out of a recorded array, or an array out of which only a part is taken, is
            // seldom the one that is wrong.
            let doubts =
                i32::from(self.steps[step].is_part) + binding.reading.layout.assumptions as i32;
            let doubt = if binding.basis == Basis::Likeness { 1.5f32.powi(doubts) } else { 1.0 };
            self.cost(binding.distance, &binding.reading) * doubt * 0.97f32.powi(agreeing as i32)
        };
        let costed = options
            .iter()
            .filter(|(key, _)| !self.displaced.contains(key))
            .map(|(key, it)| (cost(key, it), key.0, it.clone()));
        costed.sorted_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, step, binding)| (step, binding))
    }

    /// Whether it is the queries or keys that attention reads.
    pub fn is_last_operand(&self, step: usize) -> bool {
        let operand = self.steps[step].operand;
        let mut later = self.steps[step + 1..].iter().take(32);
        operand.is_some() && !later.any(|it| it.operand == operand && it.inputs.contains(&step))
    }

    /// Each example votes for its counterparts in all layers. The most votes come first.
    fn by_names(&self, examples: &Bindings) -> Vec<(usize, Binding)> {
        let mut votes: BTreeMap<_, (usize, Arc<Reading>)> = BTreeMap::new();
        for (&step, Binding { reading, .. }) in examples {
            let Some(from) = self.layer(step) else { continue };
            for &(peer, to) in self.peers[step].iter() {
                for array in self.patterns.counterparts(reading.array, from, to) {
                    if let Some(found) = self.readings.with_view(peer, array, &reading.layout.view)
                    {
                        let key = (peer, array, found.layout.view.to_string());
                        votes.entry(key).or_insert((0, found)).0 += 1;
                    }
                }
            }
        }
        let mut named = Vec::new();
        votes.retain(|(step, array, _), _| !self.displaced.contains(&(*step, *array)));
        for ((step, array, _), (count, reading)) in votes {
            let proven = self.equal.get(&(step, array)).or(self.confirmed.get(&(step, array)));
            let proven = proven.filter(|it| Arc::ptr_eq(&it.reading.layout, &reading.layout));
            let binding = proven.cloned().unwrap_or(Binding::unproven(reading, Basis::Name));
            // One layer in which a dump's other array happens to be equal proves no pattern.
            let reached = self.peers(step).filter(|peer| examples.range(peer..).next().is_some());
            let is_usual = 2 * count >= reached.count() && !self.follows_the_layers(step, array);
            if binding.basis != Basis::Name || is_usual {
                named.push((count, step, binding));
            }
        }
        named.sort_by_key(|(count, step, binding)| {
            (self.steps[*step].is_part, std::cmp::Reverse(*count), binding.basis)
        });
        let called = self.by_own_names(examples).into_iter();
        named.into_iter().map(|(_, step, binding)| (step, binding)).chain(called).collect()
    }

    /// If a dump has mostly used the reference's own names rightly, the rest of them are trusted.
    fn by_own_names(&self, examples: &Bindings) -> Vec<(usize, Binding)> {
        let is_called = |step: usize, array| self.steps[step].is_called(self.name(array));
        let agreeing = examples.iter().filter(|(step, it)| is_called(**step, it.reading.array));
        if 2 * agreeing.count() <= examples.len() {
            return Vec::new();
        }
        let open = (0..self.steps.len()).filter(|step| !examples.contains_key(step));
        let named = open.filter_map(|step| {
            let mut readings = self.readings.of_step(step).iter();
            let reading =
                readings.find(|it| it.layout.assumptions == 0 && is_called(step, it.array))?;
            let binding = Binding::unproven(reading.clone(), Basis::Name);
            (!self.is_explained(reading.array)).then_some((step, binding))
        });
        named.collect()
    }

    /// Wrong logits must fail, however unlike the right ones they are.
    fn logits_by_shape(&self, bindings: &Bindings) -> Option<(usize, Binding)> {
        let step =
            (0..self.steps.len()).find(|&it| self.is_logits(it) && !bindings.contains_key(&it))?;
        let width = self.steps[step].width;
        let taken: BTreeSet<_> = bindings.values().map(|it| it.reading.array).collect();
        let fits = |it: &&Arc<Reading>| {
            let array = self.readings.arrays[it.array];
            let last = array.shape.last().copied().unwrap_or(0);
            let is_other_width = self.steps[..step].iter().any(|it| it.width == last);
            (width..2 * width).contains(&last)
                && (!is_other_width || array.name.contains("logit"))
                && array.float_count() == Some(it.layout.rows * last)
                && !taken.contains(&it.array)
                && !self.is_explained(it.array)
                && !self.readings.is_normalised(it)
        };
        let reading = self
            .readings
            .of_step(step)
            .iter()
            .filter(fits)
            .min_by_key(|it| it.layout.assumptions)?;
        Some((step, Binding::unproven(reading.clone(), Basis::Shape)))
    }
}

/// Takes each option whose step and values are still free.
fn take_in_order(options: impl Iterator<Item = (usize, Binding)>) -> Bindings {
    let mut bindings = Bindings::new();
    let mut by_array: BTreeMap<usize, Vec<Arc<Reading>>> = BTreeMap::new();
    for (step, binding) in options {
        let taken = by_array.entry(binding.reading.array).or_default();
        if !bindings.contains_key(&step) && !taken.iter().any(|it| it.overlaps(&binding.reading)) {
            taken.push(binding.reading.clone());
            bindings.insert(step, binding);
        }
    }
    bindings
}
