//! Finds which hook each array of a dump holds, by its values and whatever it is called.

mod assignment;
mod inputs;
mod last_resorts;
mod layouts;
mod map;
mod pair_order;
mod patterns;
mod probe;
mod readings;
mod search;
mod trials;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use itertools::Itertools;
use tokscope_trace::dump::Dump;
use tokscope_trace::names::Rule;
use tokscope_trace::{Precision, Trace};

use crate::reference::Reference;
use crate::verdict::Report;
use crate::verdict::names::{Basis, Match};
use crate::verdict::text::counted;
use assignment::{Binding, Bindings, Evidence};
pub use inputs::sequence_of;
use readings::{Reading, Readings};
use search::Search;

/// A dump of every operation in a hundred layers has about 10,000.
const MOST_ARRAYS: usize = 50_000;
const MOST_ROUNDS: usize = 8;
const MOST_NAMED: usize = 3;

/// A dump as a trace, whose tails are still to be filled, and how it was read.
pub struct Matched {
    pub trace: Trace,
    pub matches: Vec<Match>,
    notes: Vec<String>,
    unchecked: Vec<String>,
}

/// `inputs` is an empty trace with the dump's tokens.
pub fn match_names(
    dump: &Dump,
    inputs: &Trace,
    precision: Option<Precision>,
    reference: &mut dyn Reference,
) -> Result<Matched> {
    let (name, sequence) = (&dump.name, &inputs.sequence);
    let names = &dump.names().collect_vec();
    ensure!(
        names.len() <= MOST_ARRAYS,
        "{name}: found {} arrays, expected at most {MOST_ARRAYS}; save fewer, or give a name map",
        names.len()
    );
    let (precision, note) = inputs::precision_of(dump, names, inputs, precision)?;
    let storage = inputs::usual_storage(dump, names);
    let rounding = match precision.unit().max(storage.unit()) {
        // Rounded inputs of matmuls move their outputs by about a hundredth.
        _ if precision.rounds_to_int8() => 0.01,
        unit if matches!(precision, Precision::F16Cache | Precision::Int16) => {
            (3.0 * unit).max(1e-3)
        }
        unit => (3.0 * unit).max(5e-5),
    };
    let readings = Readings::new(dump, names, reference.steps(), sequence.len());
    let evidence = Evidence::new(reference.steps(), readings, rounding as f32);
    let can_replace = reference.can_replace();
    let mut search = Search::new(evidence, reference, name, sequence)?;
    place_arrays(&mut search, can_replace)?;
    let reordered = pair_order::make_consistent(&mut search);
    let Search { evidence, bindings, .. } = &search;
    ensure!(
        !bindings.is_empty(),
        "{name}: none of its {} equals or resembles anything that the model computes from its {}; check that the model and the token ids are those that it was made with",
        counted(evidence.readings.arrays.len(), "float array"),
        counted(sequence.len(), "token")
    );

    let matches = bindings.keys().map(|&step| match_at(step, evidence, bindings)).collect_vec();
    let mut trace = search.tables(bindings, dump.metadata().clone()).with_precision(precision);
    trace.origins = matches.iter().map(|it| (it.hook.clone(), it.tensor.clone())).collect();
    let (mut notes, unchecked) = leftovers(evidence, bindings);
    notes.extend(note.into_iter().chain(reordered));
    notes.extend(
        names.iter().filter_map(|it| dump.problem(it)).take(1).map(|it| format!("not read: {it}")),
    );
    Ok(Matched { trace, matches, notes, unchecked })
}

fn place_arrays(search: &mut Search<'_>, can_replace: bool) -> Result<()> {
    if can_replace {
        for _ in 0..MOST_ROUNDS {
            let had_guesses = search.follow_likeness()?;
            if !(search.run_trials()? || had_guesses) || search.replays_left == 0 {
                break;
            }
        }
        search.bindings = search.evidence.assign(false);
        search.restore_by_role();
        search.move_last_named_array()?;
        search.claim_last_array_as_logits();
    } else {
        let evidence = &search.evidence;
        search.bindings = evidence.assign(true);
        // A fault shows in all that follows it. Without a replay, that is all the evidence there is.
        let is_equal = |it: &Binding| it.basis == Basis::Values;
        let ends_wrong = search.bindings.values().next_back().is_some_and(|it| !is_equal(it));
        let fused: BTreeSet<_> =
            search.bindings.values().filter(|it| is_equal(it)).map(|it| it.reading.array).collect();
        search.bindings.retain(|_, it| {
            let Reading { array, layout, .. } = &*it.reading;
            let is_plausible =
                fused.contains(array) || (!layout.cuts_rows && !evidence.is_explained(*array));
            it.basis != Basis::Likeness || (ends_wrong && is_plausible)
        });
    }
    search.claim_array_with_nan();
    Ok(())
}

fn match_at(step: usize, evidence: &Evidence<'_>, bindings: &Bindings) -> Match {
    let reading = &bindings[&step].reading;
    let last_row = |it: &Reading| {
        let row = evidence.readings.table(it).row(it.layout.rows - 1);
        row.into_iter().map(f32::to_bits).collect_vec()
    };
    let copies = evidence.readings.of_step(step).iter().filter(|it| {
        it.array != reading.array && it.probe == reading.probe && last_row(it) == last_row(reading)
    });
    Match {
        hook: evidence.steps[step].name.clone(),
        tensor: evidence.name(reading.array).into(),
        view: reading.layout.view.to_string(),
        basis: bindings[&step].basis,
        copies: copies.map(|it| evidence.name(it.array).to_owned()).unique().collect(),
    }
}

/// Notes on the arrays that were not placed, and sentences for those that may hide a fault.
fn leftovers(evidence: &Evidence<'_>, bindings: &Bindings) -> (Vec<String>, Vec<String>) {
    let placed = bindings.values().map(|it| it.reading.array);
    let known: BTreeSet<_> = placed.chain(evidence.equal.keys().map(|(_, array)| *array)).collect();
    let spare = (0..evidence.readings.arrays.len()).filter(|it| !known.contains(it)).collect_vec();
    let some_of = |items: Vec<String>| match items.len().checked_sub(MOST_NAMED) {
        Some(more @ 1..) => format!("{} and {more} more", items[..MOST_NAMED].join(", ")),
        _ => items.join(", "),
    };
    let names = some_of(spare.iter().map(|&it| format!("{:.120?}", evidence.name(it))).collect());
    let unplaced = (!spare.is_empty())
        .then(|| format!("no hook was found for {}: {names}", counted(spare.len(), "array")));
    let near = evidence.refuted.iter().filter(|((step, array), it)| {
        !known.contains(array) && !bindings.contains_key(step) && it.typical < search::CLOSE
    });
    let near = near.unique_by(|((_, array), _)| *array).map(|(&(step, array), _)| {
        format!("{:.120?} (like {})", evidence.name(array), evidence.steps[step].name)
    });
    let near = Some(near.collect_vec()).filter(|it| !it.is_empty()).map(|near| {
        format!(
            "some arrays resemble a hook, but later arrays do not follow from them, so they were taken for something else: {}; if they are those hooks, name them in a map",
            some_of(near)
        )
    });
    (unplaced.into_iter().collect(), near.into_iter().collect())
}

impl Matched {
    /// Whether the values showed anything that the names did not.
    pub fn adds_to_names(&self) -> bool {
        self.matches.iter().any(|it| it.tensor != it.hook && it.basis != Basis::Shape)
    }

    /// A name map that reads the dump in the same way.
    pub fn rules(&self, dump: &Dump) -> Vec<Rule> {
        map::rules(dump, &self.matches).into_iter().chain(inputs::rules(dump)).collect()
    }

    /// Adds the map to a report on the trace, and says if what is blamed could be another array.
    pub fn add_to(&self, report: &mut Report) {
        report.notes.extend(self.notes.iter().cloned());
        report.leave_unchecked(self.unchecked.iter().cloned());
        let first = report.first_failure().map(|it| it.hook.as_str());
        let blamed = self.matches.iter().find(|it| Some(it.hook.as_str()) == first);
        report.notes.extend(blamed.and_then(|Match { hook, tensor, copies, basis, .. }| {
            let doubt = match (copies.first(), basis) {
                (Some(copy), Basis::Effect | Basis::Likeness | Basis::Values) => {
                    format!("{copy:.120?} holds the same values, and may be {hook} instead")
                }
                (_, Basis::Shape) => format!("only its shape suggests that it is {hook}"),
                _ => return None,
            };
            Some(format!("the match of {tensor:.120?} is ambiguous: {doubt}"))
        }));
        report.names.clone_from(&self.matches);
    }
}
