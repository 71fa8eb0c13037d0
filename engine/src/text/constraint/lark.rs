//! Writes each kind of grammar in Lark, the one syntax that llguidance is given.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Grammar, schema, terminals};
use crate::text::markers::{Markers, Segment};

/// OpenAI's largest schemas have half as much.
const LONGEST_SOURCE: usize = 256 << 10;
const MOST_CLASSES: usize = 2000;

pub(crate) fn check_size(bytes: usize) -> Result<(), String> {
    if bytes > LONGEST_SOURCE {
        return Err(format!(
            "it is over {LONGEST_SOURCE} bytes without its descriptions; shorten it"
        ));
    }
    Ok(())
}

/// Each stands for hundreds of ranges, and takes a tenth of a millisecond to compile.
pub(super) fn check_classes(source: &str) -> Result<(), String> {
    let count: usize =
        [r"\w", r"\W", r"\p", r"\P"].iter().map(|it| source.matches(it).count()).sum();
    if count > MOST_CLASSES {
        return Err(format!(
            r"found {count} classes such as \w or \p, expected at most {MOST_CLASSES}"
        ));
    }
    Ok(())
}

pub(super) fn source(grammar: &Grammar) -> Result<String, String> {
    let rule = match grammar {
        Grammar::Lark(source) => return with_checked_schemas(source),
        Grammar::Json => json(&Value::Null, &json!({"type": "object"}))?,
        Grammar::JsonSchema(schema) => json(schema, schema)?,
        Grammar::Regex(pattern) => regex(pattern)?,
        Grammar::Choice(texts) if texts.is_empty() => {
            return Err("found no choices; give some".into());
        }
        // As one regular expression, since a parser's row holds few alternatives.
        Grammar::Choice(texts) => {
            regex(&texts.iter().map(|it| regex_syntax::escape(it)).join("|"))?
        }
    };
    Ok(format!("start: {rule}\n"))
}

fn regex(pattern: &str) -> Result<String, String> {
    check_size(pattern.len())?;
    schema::check_regex(pattern)?;
    Ok(if pattern.is_empty() {
        quoted("")
    } else {
        format!("/{}/", llguidance::regex_to_lark(pattern, ""))
    })
}

/// JSON under `schema`, whose references point into `document`.
pub(crate) fn json(document: &Value, schema: &Value) -> Result<String, String> {
    Ok(format!("%json {}", schema::prepare(document, schema)?))
}

/// A text in which the names of control tokens stand for those tokens.
pub(crate) fn literal(text: &str, markers: &Markers) -> String {
    let segments = markers.segments(text).into_iter().map(|segment| match segment {
        Segment::Text(text) => quoted(text),
        Segment::Marker(id, _) => format!("<[{id}]>"),
    });
    if text.is_empty() { quoted("") } else { segments.collect::<Vec<_>>().join(" ") }
}

pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// A schema inside a grammar has the same limits and guarantees as one by itself.
fn with_checked_schemas(source: &str) -> Result<String, String> {
    check_size(source.len())?;
    if source.lines().any(|line| line.split_whitespace().take(2).eq(["root", "::="])) {
        return Err(
            "found a grammar in GBNF, expected Lark, whose first rule is `start: ...`".into()
        );
    }
    terminals::check(source)?;
    let mut checked = String::new();
    let mut rest = source;
    while let Some((before, after)) = rest.split_once("%json") {
        let mut values = serde_json::Deserializer::from_str(after).into_iter::<Value>();
        checked += before;
        rest = after;
        match values.next() {
            Some(Ok(schema)) if schema.is_object() => {
                checked += &json(&schema, &schema)?;
                // Errors further down keep their line numbers.
                checked += &"\n".repeat(after[..values.byte_offset()].matches('\n').count());
                rest = &after[values.byte_offset()..];
            }
            _ => checked += "%json",
        }
        check_size(checked.len())?;
    }
    Ok(checked + rest)
}
