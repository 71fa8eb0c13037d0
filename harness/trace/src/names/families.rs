//! The presets' names in the families whose layers differ from one another, and from Llama's.

use std::collections::{BTreeMap, BTreeSet};

use super::{LAYER, Rule};
use crate::view::View;

pub const OF_LLAMA_CPP: &str = include_str!("presets/llama.cpp-families.json");
pub const OF_TRANSFORMERS: &str = include_str!("presets/transformers-families.json");

#[derive(serde::Deserialize)]
struct Changes {
    families: Vec<String>,
    /// The roles that each of its names may stand for. The first that a layer has counts.
    names: BTreeMap<String, Vec<String>>,
}

/// A rule for each of the `hooks` that a preset names. `None` if the `usual` rules will do.
pub fn rules(
    table: &str,
    family: &str,
    usual: &[Rule],
    hooks: &BTreeSet<String>,
) -> Option<Vec<Rule>> {
    let all: Vec<Changes> = serde_json::from_str(table).expect("it is part of the source");
    let own = all.into_iter().filter(|changes| changes.families.iter().any(|name| name == family));
    let changed: BTreeMap<_, _> = own.flat_map(|changes| changes.names).collect();
    if changed.is_empty() || hooks.is_empty() {
        return None;
    }
    let in_layer = |theirs: &str, role: &String| match theirs.contains(LAYER) {
        true => format!("layers.{LAYER}.{role}"),
        false => role.clone(),
    };
    let hooks_of = |theirs: &str| {
        Some(changed.get(theirs)?.iter().map(|role| in_layer(theirs, role)).collect())
    };
    // The first rule for a hook wins, so the usual ones keep their order.
    let added = changed.keys().filter(|theirs| usual.iter().all(|rule| rule.theirs != **theirs));
    let added = added.filter_map(|theirs| Some((theirs, hooks_of(theirs)?)));
    let usual = usual.iter().map(|rule| {
        (&rule.theirs, hooks_of(&rule.theirs).unwrap_or_else(|| vec![rule.ours.clone()]))
    });
    let layers: BTreeSet<_> = hooks.iter().filter_map(|hook| hook.split('.').nth(1)).collect();
    let mut rules = Vec::new();
    for (theirs, candidates) in added.chain(usual) {
        for layer in layers.iter().take(if theirs.contains(LAYER) { usize::MAX } else { 1 }) {
            let mut named = candidates.iter().map(|ours: &String| ours.replace(LAYER, layer));
            let ours = named.find(|ours| hooks.contains(ours) || !ours.contains('.'));
            rules.extend(ours.map(|ours| Rule {
                theirs: theirs.replace(LAYER, layer),
                ours,
                view: View::default(),
            }));
        }
    }
    Some(rules)
}
