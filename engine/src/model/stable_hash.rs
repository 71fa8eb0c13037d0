//! Hashes settings in a form that no compiler or library version changes.

use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

/// The order of an object's fields does not count, nor do those that are null.
pub(super) fn update(hasher: &mut Xxh3, value: &Value) {
    let mut tagged = |tag: u8, number: u64| {
        hasher.update(&[tag]);
        hasher.update(&number.to_le_bytes());
    };
    match value {
        Value::Null => tagged(b'0', 0),
        Value::Bool(flag) => tagged(b'b', u64::from(*flag)),
        Value::Number(number) => tagged(b'n', number.as_f64().unwrap_or(f64::NAN).to_bits()),
        Value::String(text) => {
            tagged(b's', text.len() as u64);
            hasher.update(text.as_bytes());
        }
        Value::Array(items) => {
            tagged(b'a', items.len() as u64);
            items.iter().for_each(|item| update(hasher, item));
        }
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).collect();
            fields.sort_by_key(|(key, _)| *key);
            tagged(b'o', fields.len() as u64);
            for (key, value) in fields {
                update(hasher, &Value::from(key.as_str()));
                update(hasher, value);
            }
        }
    }
}
