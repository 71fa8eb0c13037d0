//! Settings arrive as JSON.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

/// Serde ends its messages with Rust's names of types.
const TYPES: [(&str, &str); 5] = [
    ("usize", "a whole number from 0"),
    ("u64", "a whole number from 0"),
    ("u32", "a token id"),
    ("i64", "a whole number"),
    ("f32", "a number"),
];

/// Reads an object, in which a null is the same as a missing field. An error names the field.
pub fn parse<T: DeserializeOwned>(what: &str, json: &str) -> Result<T> {
    let mut fields: serde_json::Map<String, Value> = serde_json::from_str(json)
        .map_err(|cause| Error::argument(format!("expected a JSON object as {what}: {cause}")))?;
    fields.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|cause| {
        let text = cause.to_string();
        let plain = TYPES
            .iter()
            .find_map(|(name, words)| Some(text.strip_suffix(name)?.to_owned() + words));
        Error::argument(format!("in {what}, {:.1000}", plain.unwrap_or(text)))
    })
}
