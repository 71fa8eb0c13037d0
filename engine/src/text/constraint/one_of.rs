//! Recognises a tagged union, as pydantic and zod write it. There `oneOf` means `anyOf`.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::references::resolved;

/// A property whose values tell the branches apart, if all of them are objects.
pub(super) fn tag<'a>(document: &'a Value, branches: &'a [Value]) -> Option<&'a str> {
    let branches: Vec<_> = branches.iter().map(|branch| resolved(document, branch)).collect();
    let tells_apart = |name: &&str| {
        let mut seen = HashSet::new();
        branches.iter().all(|branch| {
            tags(document, branch, name).is_some_and(|tags| {
                // 1 and 1.0 are the same value.
                let spelt =
                    |tag: &Value| tag.as_f64().map_or(tag.to_string(), |it| (it + 0.0).to_string());
                tags.iter()
                    .all(|tag| !tag.is_object() && !tag.is_array() && seen.insert(spelt(tag)))
            })
        })
    };
    let names = branches.first()?["properties"].as_object()?.keys();
    names.map(String::as_str).take(64).find(tells_apart)
}

/// The values that an object's property may have, if they are listed.
fn tags<'a>(document: &'a Value, branch: &'a Value, name: &str) -> Option<&'a [Value]> {
    listed(document, &branch["properties"][name]).filter(|_| branch["type"] == "object")
}

/// The values of a `const` or an `enum`.
pub(super) fn listed<'a>(document: &'a Value, schema: &'a Value) -> Option<&'a [Value]> {
    let schema = resolved(document, schema);
    let values = schema.get("const").map(std::slice::from_ref);
    values.or(schema["enum"].as_array().map(Vec::as_slice)).filter(|values| !values.is_empty())
}

/// `rewritten`, which stands for `branch`, made to have its tag. pydantic's tags often have defaults.
pub(super) fn with_tag(document: &Value, branch: &Value, tag: &str, rewritten: Value) -> Value {
    let required = resolved(document, branch)["required"].as_array();
    match required.is_some_and(|names| names.iter().any(|name| name == tag)) {
        true => rewritten,
        false => json!({"allOf": [rewritten, {"required": [tag]}]}),
    }
}
