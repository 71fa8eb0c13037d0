//! Recognises a tagged union, as pydantic and zod write it. There `oneOf` means `anyOf`.

use itertools::Itertools;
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

/// Whether the branches are objects with a required property whose values tell them apart.
pub(super) fn is_tagged(document: &Value, branches: &[Value]) -> bool {
    let branches: Vec<_> = branches.iter().map(|branch| resolved(document, branch)).collect();
    let tags = |branch: &Value, name: &Value| {
        let is_required = branch["required"].as_array()?.contains(name);
        let property = resolved(document, &branch["properties"][name.as_str()?]);
        let values = property.get("const").map(std::slice::from_ref);
        let values = values.or(property["enum"].as_array().map(Vec::as_slice))?;
        // 1 and 1.0 are the same value.
        let spelt = |value: &Value| value.as_f64().map_or(value.to_string(), |it| it.to_string());
        let is_tag = is_required
            && branch["type"] == "object"
            && values.iter().all(|value| !value.is_object() && !value.is_array());
        is_tag.then(|| values.iter().map(spelt).collect::<Vec<_>>())
    };
    let names = branches.first().and_then(|first| first["required"].as_array());
    names.into_iter().flatten().take(64).any(|name| {
        let all: Option<Vec<_>> = branches.iter().map(|branch| tags(branch, name)).collect();
        all.is_some_and(|all| all.iter().flatten().all_unique())
    })
}
