//! Reads the JSON files of a Hugging Face folder.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokscope_base::bytes::Bytes;
use tokscope_base::{Error, Result};

use super::sniff::describe;

/// The largest real `tokenizer.json` files are about 35 MB.
pub(crate) const TOKENIZER_BYTES: usize = 128 << 20;
/// An index of tensors, or a tokenizer's settings with thousands of added tokens.
pub(crate) const LIST_BYTES: usize = 16 << 20;
/// Parsed, a file can take forty times its size.
pub(crate) const SETTINGS_BYTES: usize = 1 << 20;

/// serde_json limits nesting to 128.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, most_bytes: usize) -> Result<T> {
    read_with(path, most_bytes, |text| serde_json::from_slice(&with_tagged_floats(text)))
}

/// The same for a file that need not exist.
pub(crate) fn read_optional<T: DeserializeOwned + Default>(
    path: &Path,
    most_bytes: usize,
) -> Result<T> {
    if path.exists() { read(path, most_bytes) } else { Ok(T::default()) }
}

/// Python writes `NaN` and `Infinity` bare, which is not JSON. They become the objects that
/// transformers 5 writes for them, and so are an error only where a number is needed.
fn with_tagged_floats(text: &[u8]) -> Vec<u8> {
    let mut tagged = Vec::with_capacity(text.len());
    let (mut at, mut is_in_string) = (0, false);
    while let Some(&byte) = text.get(at) {
        let is_here = |word: &&str| !is_in_string && text[at..].starts_with(word.as_bytes());
        if let Some(word) = ["NaN", "Infinity", "-Infinity"].into_iter().find(is_here) {
            tagged.extend(format!(r#"{{"__float__":"{word}"}}"#).as_bytes());
            at += word.len();
            continue;
        }
        is_in_string ^= byte == b'"';
        let end = text.len().min(at + if byte == b'\\' { 2 } else { 1 });
        tagged.extend(&text[at..end]);
        at = end;
    }
    tagged
}

pub(crate) fn read_with<T, E: std::fmt::Display>(
    path: &Path,
    most_bytes: usize,
    parse: impl FnOnce(&[u8]) -> std::result::Result<T, E>,
) -> Result<T> {
    let bytes = Bytes::map(path)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err(Error::file(path, "found UTF-16 text, expected UTF-8; save it as UTF-8"));
    }
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::file(path, describe(text, "a JSON object")));
    }
    if text.len() > most_bytes {
        let problem = format!(
            "found {} bytes of JSON, expected at most {most_bytes}; is it the right file?",
            text.len()
        );
        return Err(Error::file(path, problem));
    }
    parse(text).map_err(|cause| {
        Error::file(path, format!("{cause}; correct the file or download it again"))
    })
}

/// The fields of a JSON object. `null` counts as missing, as it does in transformers.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Fields(pub Map<String, Value>);

type Found<T> = std::result::Result<Option<T>, String>;

impl Fields {
    /// The fields of a file that need not exist.
    pub fn read_optional(path: &Path) -> Result<Self> {
        read_optional(path, SETTINGS_BYTES)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Found<T> {
        let wrong =
            |value: &Value| format!("`{key}` is {:.60}, expected {expected}", value.to_string());
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn count(&self, key: &str) -> Found<usize> {
        self.typed(key, "a whole number", |value| {
            value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0).map(|n| n as usize)
        })
    }

    pub fn number(&self, key: &str) -> Found<f64> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn numbers(&self, key: &str) -> Found<Vec<f32>> {
        self.typed(key, "a list of numbers", |value| {
            value.as_array()?.iter().map(|item| Some(item.as_f64()? as f32)).collect()
        })
    }

    /// Calls one of the getters, for a key that must be there.
    pub fn need<'a, T>(
        &'a self,
        key: &str,
        get: impl Fn(&'a Self, &str) -> Found<T>,
    ) -> std::result::Result<T, String> {
        get(self, key)?
            .ok_or_else(|| format!("`{key}` is missing; expected a transformers configuration"))
    }

    pub fn flag(&self, key: &str) -> Found<bool> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Found<&str> {
        self.typed(key, "text", Value::as_str)
    }

    pub fn object(&self, key: &str) -> Found<Self> {
        self.typed(key, "an object", |value| value.as_object().cloned().map(Self))
    }

    /// One token id or a list of them. Some configurations say "none" with −1.
    pub fn token_ids(&self, key: &str) -> std::result::Result<Vec<u32>, String> {
        let ids = self.typed(key, "a token id or a list of them", |value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(Value::as_i64).collect::<Option<Vec<_>>>()
        })?;
        Ok(ids.into_iter().flatten().filter_map(|id| u32::try_from(id).ok()).collect())
    }
}
