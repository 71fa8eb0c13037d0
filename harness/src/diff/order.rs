//! Puts tensors whose names are not hooks into the order of the pass, as far as names tell it.

use std::collections::BTreeMap;

use tokscope_engine::{Hook, Point};

/// Words in the names of tensors outside the layers.
const BEFORE_LAYERS: [&str; 5] = ["emb", "wte", "wpe", "inp", "pos"];
const LAST: [&str; 3] = ["logit", "head", "output"];

/// Sorts as the pass runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    BeforeLayers,
    /// A layer's known hooks come first, but for its output, which follows all else in it.
    InLayer {
        layer: u64,
        is_output: bool,
    },
    AfterLayers,
    Last,
}

pub fn place_of_hook(hook: Hook) -> Place {
    match (hook.layer(), hook.point()) {
        (Some(layer), point) => {
            Place::InLayer { layer: layer as u64, is_output: point == Point::ResidPost }
        }
        (None, Point::Embed) => Place::BeforeLayers,
        (None, Point::Logits) => Place::Last,
        (None, _) => Place::AfterLayers,
    }
}

/// The place of each name. Its layer is the first number that differs among names of its pattern,
/// so that `gpt2.h.10.ln_1` is in layer 10.
pub fn places_of(names: &[&str]) -> Vec<Place> {
    let mut alike: BTreeMap<String, Vec<Vec<u64>>> = BTreeMap::new();
    for name in names {
        alike.entry(pattern(name)).or_default().push(numbers(name));
    }
    let first_differing = |all: Vec<Vec<u64>>| {
        (0..all[0].len()).find(|&index| all.iter().any(|it| it.get(index) != all[0].get(index)))
    };
    let layer_index: BTreeMap<_, _> =
        alike.into_iter().map(|(pattern, all)| (pattern, first_differing(all))).collect();
    let place = |name: &&str| {
        let differing =
            layer_index[&pattern(name)].and_then(|index| numbers(name).get(index).copied());
        let standing_alone =
            || name.split(|c: char| !c.is_alphanumeric()).find_map(|it| it.parse().ok());
        let has_any = |words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
        match differing.or_else(standing_alone) {
            Some(layer) => {
                // A module's output is named like the start of its parts' names.
                let is_output = name.ends_with(&format!(".{layer}"));
                Place::InLayer { layer, is_output }
            }
            None if has_any(&LAST) => Place::Last,
            None if has_any(&BEFORE_LAYERS) && !has_any(&["norm", "ln"]) => Place::BeforeLayers,
            None => Place::AfterLayers,
        }
    };
    names.iter().map(place).collect()
}

/// For names in one place: numbers by their values, so that `step9` precedes `step10`.
pub fn numbers(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn pattern(name: &str) -> String {
    name.split(|c: char| c.is_ascii_digit())
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join("#")
}
