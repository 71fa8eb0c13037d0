//! Shows what each tensor costs, and the types that were chosen for a size.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};
use tokscope_quantize::TensorCost;

use crate::console;
use crate::table::Table;

pub const MIB: f64 = (1 << 20) as f64;

pub fn total(costs: &[TensorCost]) -> f64 {
    costs.iter().fold(0.0, |sum, it| sum + it.kl)
}

pub fn to_json(costs: &[TensorCost]) -> Value {
    let entry = |it: &TensorCost| json!({ "name": it.name, "type": it.dtype.to_string(), "bytes": it.bytes, "kl": it.kl });
    costs.iter().map(entry).collect()
}

/// The costliest first.
pub fn ranking(mut costs: Vec<TensorCost>) -> Table {
    costs.sort_by(|a, b| b.kl.total_cmp(&a.kl));
    let total = total(&costs).max(f64::MIN_POSITIVE);
    let mut table = Table::new(["tensor", "type", "size", "KL divergence", "share of the sum"]);
    for TensorCost { name, dtype, bytes, kl, .. } in costs {
        let share = format!("{:.1}%", 100.0 * kl / total);
        table.push([name, dtype.to_string(), console::size(bytes), format!("{kl:.6}"), share]);
    }
    table
}

/// A row of types for each layer, and then a line for each other matrix.
pub fn choice(costs: &[TensorCost]) -> String {
    let mut layers = BTreeMap::<usize, Vec<_>>::new();
    let mut lines = Vec::new();
    for TensorCost { name, dtype, .. } in costs {
        let name = name.trim_end_matches(".weight");
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        match in_layer.and_then(|(layer, kind)| Some((layer.parse().ok()?, kind))) {
            Some((layer, kind)) => layers.entry(layer).or_default().push((kind, dtype)),
            None => lines.push(format!("{name}: {dtype}")),
        }
    }
    let kinds: Vec<_> = layers.values().flatten().map(|(kind, _)| *kind).unique().collect();
    let mut table = Table::new(["layer"].iter().chain(&kinds).copied());
    for (layer, types) in layers {
        let type_of = |kind| types.iter().find(|it| it.0 == kind).map(|it| it.1.to_string());
        let cells = kinds.iter().map(|&kind| type_of(kind).unwrap_or_default());
        table.push([layer.to_string()].into_iter().chain(cells));
    }
    let table = (!table.is_empty()).then(|| table.to_terminal());
    table.into_iter().chain(lines).join("\n")
}
