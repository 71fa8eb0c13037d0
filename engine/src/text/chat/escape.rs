//! Keeps the names of control tokens in a conversation's own text from becoming those tokens.

use serde_json::Value;
use tokscope_base::Result;

use crate::text::markers::{Markers, Segment};
use crate::text::tokenizer::Tokenizer;

/// A noncharacter, which Unicode keeps for such uses. It goes after a name's first character.
const BREAK: char = '\u{fdd0}';

pub(crate) fn escape(value: &mut Value, markers: &Markers) {
    match value {
        Value::String(text) => *text = escaped(text, markers),
        Value::Array(items) => items.iter_mut().for_each(|item| escape(item, markers)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| escape(field, markers));
            let entries = std::mem::take(fields).into_iter();
            *fields = entries.map(|(key, field)| (escaped(&key, markers), field)).collect();
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn escaped(text: &str, markers: &Markers) -> String {
    let mut escaped = String::new();
    for segment in markers.segments(text) {
        match segment {
            Segment::Text(text) => escaped += text,
            Segment::Marker(_, name) => {
                let (first, rest) = name.split_at(name.ceil_char_boundary(1));
                // One name may hold another.
                escaped += &format!("{first}{BREAK}{}", self::escaped(rest, markers));
            }
        }
    }
    escaped
}

/// The tokens of a rendered conversation, or more than `limit` of them. None spans a break.
pub(super) fn encode(text: &str, tokenizer: &Tokenizer, limit: usize) -> Result<Vec<u32>> {
    // A tokenizer may put a space before every text, so later parts follow a newline that is dropped.
    let newline = tokenizer.encode_plain("\n")?;
    let mut parts = text.split(BREAK);
    let mut tokens = tokenizer.encode_until(parts.next().unwrap_or_default(), false, limit)?;
    for part in parts {
        if tokens.len() > limit {
            break;
        }
        let more = tokenizer.encode_until(
            &format!("\n{part}"),
            false,
            limit.saturating_add(newline.len()),
        )?;
        match more.strip_prefix(&newline[..]) {
            Some(more) => tokens.extend(more),
            None => tokens.extend(tokenizer.encode_until(part, false, limit)?),
        }
    }
    Ok(tokens)
}
