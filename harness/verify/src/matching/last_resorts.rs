//! Places arrays for which replays give no evidence, where leaving them out would hide a fault.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::assignment::Binding;
use super::search::Search;
use crate::verdict::names::Basis;

impl Search<'_> {
    /// An array that equals the logits before their last scaling or cap is taken for the logits of
    /// an engine that leaves that out, unless it is named like the step before.
    pub(super) fn claim_last_array_as_logits(&mut self) {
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
    pub(super) fn restore_by_role(&mut self) {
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

    /// The last of transformers' hidden states is named like a layer's output, but has had the final
    /// norm. After a fault, only a replay without it can show that.
    pub(super) fn move_last_named_array(&mut self) -> Result<()> {
        let last = self.bindings.iter().rfind(|(step, _)| self.evidence.layer(**step).is_some());
        let Some((&step, named)) = last.filter(|(_, it)| it.basis == Basis::Name) else {
            return Ok(());
        };
        let array = named.reading.array;
        let mut others = self.bindings.clone();
        others.remove(&step);
        let without = self.replay(&others)?;
        let free = self.evidence.after_the_layers(step).filter(|it| !others.contains_key(it));
        let is_equal = |it: &Binding| it.basis == Basis::Values && it.reading.array == array;
        let equal_at = |later| {
            Some((later, self.evidence.nearest(later, &without).into_iter().find(is_equal)?))
        };
        if let Some((later, binding)) = free.filter_map(equal_at).last() {
            others.insert(later, binding);
            self.bindings = others;
        }
        Ok(())
    }

    /// NaN resembles nothing and spreads to all after it, so where the placed arrays end, one that
    /// holds it is taken for the first step that it fits.
    pub(super) fn claim_array_with_nan(&mut self) {
        let (evidence, readings) = (&self.evidence, &self.evidence.readings);
        let has_nan = |array: &usize| {
            let values = readings.arrays[*array].flat().expect("it holds floats");
            (0..values.rows()).any(|index| values.at(index).is_nan())
        };
        let placed: BTreeSet<_> = self.bindings.values().map(|it| it.reading.array).collect();
        let spare = (0..readings.arrays.len()).filter(|it| !placed.contains(it));
        let broken: BTreeSet<_> = spare.filter(has_nan).collect();
        if broken.is_empty() || placed.iter().any(has_nan) {
            return;
        }
        let after_last = self.bindings.keys().next_back().map_or(0, |step| step + 1);
        let found = (after_last..evidence.steps.len()).find_map(|step| {
            let fitting = readings.of_step(step).iter();
            let fitting =
                fitting.filter(|it| it.layout.assumptions == 0 && broken.contains(&it.array));
            Some((step, fitting.min_by_key(|it| !evidence.names_layer_of(it.array, step))?.clone()))
        });
        self.bindings.extend(found.map(|(step, it)| (step, Binding::unproven(it, Basis::Shape))));
    }
}
