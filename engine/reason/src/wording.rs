//! Brings texts into one spelling, so that answers can be compared.

use itertools::Itertools;
use serde_json::Value;

/// Reasoning that was cut off leaves nothing.
pub fn without_reasoning(text: &str) -> &str {
    text.rsplit("</think>").next().filter(|rest| !rest.contains("<think>")).unwrap_or_default()
}

/// With single spaces, and without the quotes, stars and full stop around it.
pub fn tidy(text: &str) -> String {
    let text = text.split_whitespace().join(" ");
    let bare = |text: &str| text.trim_matches([' ', '"', '*', '`', '“', '”']).to_owned();
    let text = bare(&text);
    bare(text.strip_suffix('.').unwrap_or(&text))
}

/// Objects have their keys in order.
pub fn spelling(value: &mut Value) -> String {
    value.sort_all_objects();
    value.to_string()
}

/// Whether `text` has `part` as whole words, in any case.
pub fn mentions(text: &str, part: &str) -> bool {
    let (text, part) = (tidy(text).to_lowercase(), part.to_lowercase());
    // Scripts without case have no spaces between words either.
    let is_in_word = |c: char| c.is_lowercase() || c.is_numeric();
    !part.is_empty()
        && text.match_indices(&part).any(|(start, _)| {
            !text[..start].ends_with(is_in_word)
                && !text[start + part.len()..].starts_with(is_in_word)
        })
}
