//! Puts tensors into the order of the pass, as far as their names tell it.

use std::collections::BTreeMap;

use tokscope_base::{Hook, Point};

/// Words in the names of tensors outside the layers.
const BEFORE_LAYERS: [&str; 5] = ["emb", "wte", "wpe", "inp", "pos"];
const LAST: [&str; 3] = ["logit", "head", "output"];

/// Sorts as the pass runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// The two terms of `embed`, in a model with learned positions.
    TokenEmbedding,
    PositionEmbedding,
    BeforeLayers,
    /// A layer's known hooks come first, but for its output, which follows all else in it.
    InLayer {
        layer: u64,
        is_output: bool,
    },
    AfterLayers,
    Last,
}

/// The names, sorted, each with its place.
pub fn in_pass_order<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<(&'a str, Place)> {
    let mut hooks = BTreeMap::new();
    let mut others = Vec::new();
    for name in names {
        match name.parse::<Hook>() {
            Ok(hook) => drop(hooks.insert(hook, name)),
            Err(_) => others.push(name),
        }
    }
    others.sort_by_cached_key(|name| (numbers(name), *name));
    let hooks = hooks.into_iter().map(|(hook, name)| (name, place_of_hook(hook)));
    let mut all: Vec<_> = hooks.chain(others.iter().copied().zip(places_of(&others))).collect();
    all.sort_by_key(|(_, place)| *place);
    all
}

/// The place of a name that has the form of tokscope's own, though it is no [`Hook`].
fn place_of_own_name(name: &str) -> Option<Place> {
    match name {
        "token_embed" => Some(Place::TokenEmbedding),
        "position_embed" => Some(Place::PositionEmbedding),
        _ => Some(Place::InLayer { layer: layer_of(name)? as u64, is_output: false }),
    }
}

/// Whether a name has the form of one of tokscope's hooks.
pub fn is_own_name(name: &str) -> bool {
    name.parse::<Hook>().is_ok() || place_of_own_name(name).is_some()
}

/// The layer in a name such as `layers.3.attn`.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("layers.")?.split_once('.')?.0.parse().ok()
}

fn place_of_hook(hook: Hook) -> Place {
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
fn places_of(names: &[&str]) -> Vec<Place> {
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
    names.iter().map(|name| place_of_own_name(name).unwrap_or_else(|| place(name))).collect()
}

/// For names in one place: numbers by their values, so that `step9` precedes `step10`.
fn numbers(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn pattern(name: &str) -> String {
    name.split(|c: char| c.is_ascii_digit())
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join("#")
}
