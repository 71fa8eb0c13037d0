//! Reads the TOML files that users write. An error has its line and its fix.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::DeTable;

use crate::storage;

const LARGEST_FILE: usize = 1 << 20;

/// A key that a file may have at its top besides its type's fields, and what checks each item of
/// its list.
pub type ListKey = (&'static str, fn(&str) -> Result<String>);
pub type Lists = HashMap<&'static str, Vec<String>>;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_with_lists(path, &[]).map(|(settings, _)| settings)
}

/// `#[serde(flatten)]` would lose the lines of errors, and let misspelt keys through.
pub fn read_with_lists<T: DeserializeOwned>(path: &Path, keys: &[ListKey]) -> Result<(T, Lists)> {
    let text = storage::read_text(path, LARGEST_FILE)?;
    let error_at = |span: Option<Range<usize>>, message: &str| {
        let before = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = 1 + before.matches('\n').count();
        let table = before.lines().rev().map(str::trim).find(|line| line.starts_with("[["));
        let table = table.and_then(|line| line.split_inclusive("]]").next());
        anyhow!("{}, line {line}: {}", path.display(), explain::<T>(message, table, keys))
    };
    let explained = |error: toml::de::Error| error_at(error.span(), error.message());
    let mut document = DeTable::parse(&text).map_err(explained)?;
    let mut lists = Lists::new();
    for &(key, parse) in keys {
        let Some(list) = document.get_mut().remove(key) else { continue };
        let items = Vec::<Spanned<toml::Value>>::deserialize(list.into_deserializer());
        for item in items.map_err(explained)? {
            let parsed = match item.get_ref() {
                toml::Value::String(word) => parse(word),
                other => parse(&other.to_string()),
            };
            let value =
                parsed.map_err(|cause| error_at(Some(item.span()), &format!("{cause:#}")))?;
            lists.entry(key).or_default().push(value);
        }
    }
    Ok((T::deserialize(document.into_deserializer()).map_err(explained)?, lists))
}

/// Adds the fix to the parser's message. `table` is the heading that the fault lies under.
fn explain<T: DeserializeOwned>(message: &str, table: Option<&str>, lists: &[ListKey]) -> String {
    let Some((key, known)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected"))
    else {
        let wants_list = message.ends_with("expected a sequence");
        return message
            .replace("a sequence", if wants_list { "a list; put it in [ ]" } else { "a list" })
            .replace("expected f64", "expected a number");
    };
    let list_keys = lists.iter().map(|(key, _)| *key);
    let mut known: Vec<_> = known.split('`').skip(1).step_by(2).collect();
    known.extend(list_keys.clone().filter(|_| table.is_none()));
    let belongs_above = list_keys.clone().any(|it| it == key)
        || toml::from_str::<T>(&format!("{key} = {{}}"))
            .is_err_and(|error| error.message().starts_with("invalid type"));
    if let Some(table) = table.filter(|_| belongs_above) {
        return format!("`{key}` is not a key of {table}; move it above the first {table}");
    }
    let likeness = |other: &&&str| (1e6 * strsim::jaro_winkler(&key.to_lowercase(), other)) as u64;
    let nearest = known.iter().max_by_key(likeness).unwrap_or(&"");
    format!("unknown key `{key}`; did you mean `{nearest}`? The keys here are {}", known.join(", "))
}

/// A number from `LOW` to `HIGH`.
#[derive(Clone, Copy, Debug)]
pub struct Within<const LOW: usize, const HIGH: usize>(pub usize);

impl<const LOW: usize, const HIGH: usize> std::str::FromStr for Within<LOW, HIGH> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|number| (LOW..=HIGH).contains(number));
        number
            .map(Self)
            .ok_or_else(|| format!("found {text}, expected a whole number from {LOW} to {HIGH}"))
    }
}

impl<'de, const LOW: usize, const HIGH: usize> Deserialize<'de> for Within<LOW, HIGH> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_i64(Self(LOW))
    }
}

/// Only an error raised in here is given the number's own line.
impl<const LOW: usize, const HIGH: usize> serde::de::Visitor<'_> for Within<LOW, HIGH> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a whole number from {LOW} to {HIGH}")
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<Self, E> {
        number.to_string().parse().map_err(E::custom)
    }
}
