//! Follows a schema's `$ref` within its document.

use serde_json::Value;

/// Follows references that stand for a whole schema.
pub(crate) fn resolved<'a>(document: &'a Value, mut schema: &'a Value) -> &'a Value {
    for _ in 0..8 {
        match schema["$ref"].as_str().and_then(|reference| target(document, reference)) {
            Some(next) => schema = next,
            None => break,
        }
    }
    schema
}

/// What a reference within the document points at.
pub(super) fn target<'a>(document: &'a Value, reference: &str) -> Option<&'a Value> {
    let pointer = percent_encoding::percent_decode_str(reference.strip_prefix('#')?);
    document.pointer(&pointer.decode_utf8().ok()?)
}
