//! llama.cpp's names in the families whose layers differ from one another, and from Llama's.

use std::collections::{BTreeMap, BTreeSet};

use crate::names::{LAYER, Rule};
use crate::view::View;

#[derive(serde::Deserialize)]
struct Changes {
    families: Vec<String>,
    /// The roles that each of its names may stand for. The first that a layer has counts.
    names: BTreeMap<String, Vec<String>>,
}

/// A rule for each of the `hooks` that llama.cpp names. `None` if the `usual` rules will do.
pub fn rules(family: &str, usual: &[Rule], hooks: &BTreeSet<String>) -> Option<Vec<Rule>> {
    let all: Vec<Changes> = serde_json::from_str(include_str!("presets/llama.cpp-families.json"))
        .expect("it is part of the source");
    let own = all.into_iter().filter(|changes| changes.families.iter().any(|name| name == family));
    let changed: BTreeMap<_, _> = own.flat_map(|changes| changes.names).collect();
    if changed.is_empty() || hooks.is_empty() {
        return None;
    }
    let in_layer = |theirs: &str, role: &String| match theirs.contains(LAYER) {
        true => format!("layers.{LAYER}.{role}"),
        false => role.clone(),
    };
    let changes = changed
        .iter()
        .map(|(theirs, roles)| (theirs, roles.iter().map(|role| in_layer(theirs, role)).collect()));
    let kept = usual.iter().filter(|rule| !changed.contains_key(&rule.theirs));
    let layers: BTreeSet<_> = hooks.iter().filter_map(|hook| hook.split('.').nth(1)).collect();
    let mut rules = Vec::new();
    for (theirs, candidates) in
        changes.chain(kept.map(|rule| (&rule.theirs, vec![rule.ours.clone()])))
    {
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
