//! The matches as a name map.

use itertools::Itertools;
use tokscope_trace::dump::Dump;
use tokscope_trace::names::{LAYER, Rule, rewrite};

use super::patterns::runs;
use crate::verdict::kinds::role_of;
use crate::verdict::names::Match;

/// The name with `{N}` for the layer, in each place that could be the layer.
fn patterns_of(name: &str, layer: usize) -> Vec<String> {
    let runs = runs(name);
    let places = runs.iter().positions(|run| run.parse() == Ok(layer));
    places.map(|at| [&runs[..at], &[LAYER.into()], &runs[at + 1..]].concat().concat()).collect()
}

/// Rules that read the dump in the same way. Layers whose names follow a pattern share one.
pub fn rules(dump: &Dump, matches: &[Match]) -> Vec<Rule> {
    let by_tensor = matches.iter().into_group_map_by(|it| it.tensor.as_str());
    let holds = |tensor: &str, pattern: &str, own: &[&Match]| {
        let found = by_tensor.get(tensor).map_or(&[][..], Vec::as_slice);
        let expected =
            own.iter().map(|it| (rewrite(tensor, pattern, &role_of(&it.hook).0), &it.view));
        expected.eq(found.iter().map(|it| (Some(it.hook.clone()), &it.view)))
    };
    let mut rules: Vec<Rule> = Vec::new();
    for tensor in matches.iter().map(|it| it.tensor.as_str()).unique() {
        if rules
            .iter()
            .any(|it| it.theirs.contains(LAYER) && rewrite(tensor, &it.theirs, "").is_some())
        {
            continue;
        }
        let own = &by_tensor[tensor];
        let patterns = role_of(&own[0].hook).1.map(|layer| patterns_of(tensor, layer));
        let pattern = patterns.into_iter().flatten().find(|pattern| {
            let fitting =
                dump.names().filter(|it| rewrite(it, pattern, "").is_some()).collect_vec();
            fitting.len() > 1 && fitting.iter().all(|it| holds(it, pattern, own))
        });
        rules.extend(own.iter().map(|it| Rule {
            theirs: pattern.clone().unwrap_or_else(|| tensor.into()),
            ours: if pattern.is_some() { role_of(&it.hook).0 } else { it.hook.clone() },
            view: it.view.parse().expect("a view reads back"),
        }));
    }
    rules
}
