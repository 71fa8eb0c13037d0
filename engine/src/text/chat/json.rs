//! The `tojson` filter, spaced as Python's `json.dumps` spaces it. Jinja's own would escape HTML.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    is_ascii: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(value)
        .map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let separators =
        options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let [between_items, after_key] =
        separators.unwrap_or([if indent.is_some() { "," } else { ", " }.into(), ": ".into()]);
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    Ok(Style { indent, between_items, after_key, is_ascii }.text(&json, 0))
}

/// As `json.dumps` writes it by default, which is what models have seen most.
pub(crate) fn spaced(json: &Json) -> String {
    let style =
        Style { indent: None, between_items: ", ".into(), after_key: ": ".into(), is_ascii: false };
    style.text(json, 0)
}

impl Style {
    fn text(&self, json: &Json, depth: usize) -> String {
        let entry = |(key, value): (&String, _)| {
            self.text(&key.as_str().into(), 0) + &self.after_key + &self.text(value, depth + 1)
        };
        let ([open, close], items): (_, Vec<_>) = match json {
            Json::Array(items) if !items.is_empty() => {
                (["[", "]"], items.iter().map(|item| self.text(item, depth + 1)).collect())
            }
            Json::Object(entries) if !entries.is_empty() => {
                (["{", "}"], entries.iter().map(entry).collect())
            }
            _ if self.is_ascii => return json.to_string().encode_utf16().map(escaped).collect(),
            _ => return json.to_string(),
        };
        let line = |depth: usize| {
            self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)))
        };
        let items = items.join(&(self.between_items.clone() + &line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

fn escaped(unit: u16) -> String {
    if unit < 127 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
}
