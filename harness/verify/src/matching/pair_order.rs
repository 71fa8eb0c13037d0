//! Queries and keys may be in either order of RoPE's pairs, but must be in the same one.

use itertools::Itertools;
use tokscope_trace::view::{Change, Pairs, View};

use super::search::Search;
use crate::verdict::names::Basis;

fn order_of(view: &View) -> Option<Pairs> {
    view.changes().iter().find_map(|change| match change {
        Change::Reorder(pairs) => Some(*pairs),
        _ => None,
    })
}

/// Where attention is wrong or unchecked and a projection is in another order than the engine
/// rotates in, the order is the fault and no layout. Returns a note if that cannot be told.
pub fn make_consistent(search: &mut Search<'_>) -> Option<String> {
    let (evidence, bindings) = (&search.evidence, &search.bindings);
    let operands = bindings.keys().copied().filter(|&it| evidence.steps[it].operand.is_some());
    let operands = operands.collect_vec();
    let order = |step: usize| order_of(&bindings[&step].reading.layout.view);
    let is_equal = |step: &usize| bindings[step].basis == Basis::Values;
    let proven = operands.iter().filter(|it| evidence.is_last_operand(**it) && is_equal(it));
    let orders = proven.map(|&it| order(it)).collect_vec();
    let count = |wanted| orders.iter().filter(|it| **it == wanted).count();
    let Some(usual) = orders.iter().copied().max_by_key(|&it| (count(it), it.is_none())) else {
        let first = operands.iter().find(|it| order(**it).is_some() && is_equal(it))?;
        let fails = search.downstream(*first).1.iter().any(|it| !is_equal(it));
        return fails.then(|| {
            format!(
                "{:.120?} has RoPE's pairs in another order than the reference, which was taken to be meant; if it is not, that is the fault",
                evidence.name(bindings[first].reading.array)
            )
        });
    };

    let mut changed = Vec::new();
    for (_, in_layer) in &operands.iter().copied().chunk_by(|&it| evidence.layer(it)) {
        let in_layer = in_layer.collect_vec();
        let is_sound = |&step: &usize| search.downstream(step).1.iter().all(is_equal);
        if in_layer.iter().all(is_sound) {
            continue;
        }
        for &step in in_layer.iter().filter(|&&step| order(step) != usual) {
            let mut binding = bindings[&step].clone();
            let others = |view: &View| {
                let changes = view.changes().iter().filter(|it| !matches!(it, Change::Reorder(_)));
                changes
                    .filter(|it| !matches!(it, Change::Select(all) if all.len() == 1))
                    .cloned()
                    .collect_vec()
            };
            let mut readings = evidence.readings.of_array(step, binding.reading.array).iter();
            let reordered = readings.find(|it| {
                order_of(&it.layout.view) == usual
                    && others(&it.layout.view) == others(&binding.reading.layout.view)
            });
            // An engine may change the order as it rotates, if it does so for both operands.
            let operand = evidence.steps[step].operand;
            let mut later =
                in_layer.iter().filter(|&&it| it > step && evidence.steps[it].operand == operand);
            if let (Some(reading), false) =
                (reordered, later.any(|it| is_equal(it) && order(*it) == usual))
            {
                (binding.reading, binding.basis) = (reading.clone(), Basis::Likeness);
                changed.push((step, binding));
            }
        }
    }
    search.bindings.extend(changed);
    None
}
