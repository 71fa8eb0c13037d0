//! Arrays of a dump, and rules of its name map, that matched nothing.
//!
//! Most are harmless, such as an attention mask. One that was meant for a hook which the trace
//! then lacks leaves that hook untested without the user's knowing.

use crate::names::{LAYER, NameMap, rewrite};
use crate::table::RawTensor;

/// A dump of a hundred layers has a few thousand arrays. Further ones are only counted.
const MOST_EXAMINED: usize = 10_000;
/// Only so much of a name is compared, since the cost is the product of two lengths.
const LONGEST_NAME: usize = 120;
/// A name this near to a hook's may be a slip of the keyboard.
const TYPO: usize = 2;
const MOST_IN_A_LAYER: usize = 100;
const MOST_SHOWN: usize = 3;

/// An array that is compared with nothing.
#[derive(Clone, Debug)]
pub struct Ignored {
    pub name: String,
    /// How many values it has, if they are floats.
    pub floats: Option<usize>,
}

impl Ignored {
    pub(crate) fn of(tensor: &RawTensor) -> Self {
        Self { name: tensor.name.clone(), floats: tensor.float_count() }
    }
}

/// A tensor that could have been compared, had the trace held it.
pub struct Missing {
    pub name: String,
    pub floats: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Unmatched {
    pub arrays: Vec<Ignored>,
    /// Their name and ours.
    rules: Vec<(String, String)>,
    names: NameMap,
}

/// Sentences about what matched nothing.
#[derive(Default)]
pub struct Remarks {
    /// What seems meant for a missing hook.
    pub mistakes: Vec<String>,
    pub harmless: Vec<String>,
}

impl Unmatched {
    pub(crate) fn new(names: &NameMap, found: &[&str]) -> Self {
        Self { arrays: Vec::new(), rules: names.idle_rules(found), names: names.clone() }
    }

    /// A clause for an error message, with a name that was found.
    pub(crate) fn example(&self) -> String {
        match (self.rules.first(), self.arrays.first()) {
            (Some((rule, _)), Some(_)) => {
                format!(", nor fits the rule {}", self.describe_rule(rule))
            }
            (None, Some(array)) => {
                format!(", such as layers.0.q; found {:?}", clipped(&array.name))
            }
            (_, None) => String::new(),
        }
    }

    /// `owner` names the trace in the sentences.
    pub fn remarks(&self, owner: &str, missing: &[Missing]) -> Remarks {
        let spelt: Vec<_> = missing
            .iter()
            .flat_map(|hook| self.names.spellings(&hook.name).into_iter().map(move |it| (it, hook)))
            .map(|(name, hook)| Spelling { number: first_number(&name), name, hook })
            .take(MOST_EXAMINED)
            .collect();
        let (mut misnamed, mut extra) = (Vec::new(), Vec::new());
        for (index, array) in self.arrays.iter().enumerate() {
            let name = clipped(&array.name);
            match self.likely_name(array, if index < MOST_EXAMINED { &spelt } else { &[] }) {
                Some(likely) => misnamed.push(format!("{name:?} (nearest: {likely})")),
                None => extra.push(format!("{name:?}")),
            }
        }
        let is_needed = |(_, ours): &&(String, String)| {
            missing.iter().any(|hook| rewrite(&hook.name, ours, "").is_some())
        };
        let (needed, spare): (Vec<_>, Vec<_>) = self.rules.iter().partition(is_needed);
        let arrays = |names: Vec<String>| {
            let (count, some) = (names.len(), some_of(names.len(), names.into_iter()));
            let subject = if count == 1 { "array matches" } else { "arrays match" };
            (count > 0).then(|| {
                format!("{count} {subject} no hook in {owner} and went uncompared: {some}")
            })
        };
        let rules = |rules: Vec<&(String, String)>| {
            let described = rules.iter().map(|(theirs, _)| self.describe_rule(theirs));
            let (count, some) = (rules.len(), some_of(rules.len(), described));
            let subject =
                if count == 1 { "rule of the name map fits" } else { "rules of the name map fit" };
            (count > 0).then(|| format!("{count} {subject} no array in {owner}: {some}"))
        };
        Remarks {
            mistakes: arrays(misnamed).into_iter().chain(rules(needed)).collect(),
            harmless: arrays(extra).into_iter().chain(rules(spare)).collect(),
        }
    }

    /// The name of a missing hook that the array was probably meant to have.
    fn likely_name<'a>(&self, array: &Ignored, missing: &'a [Spelling<'_>]) -> Option<&'a str> {
        let (name, number) = (clipped(&array.name), first_number(&array.name));
        let same_layer = |it: &&Spelling<'_>| it.number.is_none_or(|it| it == number.unwrap_or(0));
        let candidates = missing.iter().filter(same_layer).take(MOST_IN_A_LAYER).filter_map(|it| {
            let distance = strsim::levenshtein(&name, &clipped(&it.name));
            let is_near = distance <= TYPO.min(it.name.len() / 4);
            let fits = array.floats == Some(it.hook.floats);
            // A preset's program has many more tensors than there are hooks. They share sizes, and
            // their names are as near as qkv_proj is to q_proj, so one sign alone means nothing.
            let is_likely = if self.names.is_preset() { is_near && fits } else { is_near || fits };
            is_likely.then_some((distance, &it.name))
        });
        candidates.min_by_key(|(distance, _)| *distance).map(|(_, name)| name.as_str())
    }

    fn describe_rule(&self, rule: &str) -> String {
        let distance = |array: &&Ignored| {
            let layer = first_number(&array.name).unwrap_or(0).to_string();
            strsim::levenshtein(&clipped(&rule.replace(LAYER, &layer)), &clipped(&array.name))
        };
        match self.arrays.iter().take(MOST_EXAMINED).min_by_key(distance) {
            Some(array) => format!("{:?} (nearest: {:?})", clipped(rule), clipped(&array.name)),
            None => format!("{:?}", clipped(rule)),
        }
    }
}

struct Spelling<'a> {
    name: String,
    number: Option<u32>,
    hook: &'a Missing,
}

fn first_number(name: &str) -> Option<u32> {
    name.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}

fn clipped(name: &str) -> String {
    name.chars().take(LONGEST_NAME).collect()
}

/// The first few of `count` items.
fn some_of(count: usize, items: impl Iterator<Item = String>) -> String {
    let shown = items.take(MOST_SHOWN).collect::<Vec<_>>().join(", ");
    if count > MOST_SHOWN { format!("{shown} and {} more", count - MOST_SHOWN) } else { shown }
}
