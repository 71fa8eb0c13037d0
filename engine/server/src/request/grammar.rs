//! The fields that constrain an answer.

use serde_json::Value;
use tokscope_engine::Grammar;

use super::fields::{Fields, wrong};
use crate::refusal::{Refusal, Result};

/// A grammar, with the field that gave it.
type Found = Option<(&'static str, Grammar)>;

/// Of a completion or a chat.
pub fn of_completion(fields: &mut Fields) -> Result<Found> {
    let format = fields.object("response_format")?.map(format).transpose()?.flatten();
    or_extension(fields, format.map(|grammar| ("response_format", grammar)))
}

pub fn of_response(fields: &mut Fields) -> Result<Found> {
    let Some(mut text) = fields.object("text")? else { return or_extension(fields, None) };
    let format = text.object("format")?.map(format).transpose()?.flatten();
    text.finish(|name, _| name == "verbosity")?;
    or_extension(fields, format.map(|grammar| ("text.format", grammar)))
}

/// A chat has the schema inside `json_schema`. A response has it beside the type, as llama-server
/// allows in a chat too.
fn format(mut fields: Fields) -> Result<Option<Grammar>> {
    const TYPES: &str = "text, json_object or json_schema";
    let kind: String = fields.need("type", TYPES)?;
    let mut inner = fields.object("json_schema")?;
    let described = inner.as_mut().unwrap_or(&mut fields);
    let grammar = match kind.as_str() {
        "text" => None,
        "json_object" => Some(described.take("schema").map_or(Grammar::Json, Grammar::JsonSchema)),
        "json_schema" => {
            let schema = described
                .take("schema")
                .ok_or_else(|| described.missing("schema", "a JSON Schema"));
            Some(Grammar::JsonSchema(schema?))
        }
        other => return Err(wrong(&fields.path("type"), &other.into(), TYPES)),
    };
    // A schema is always enforced, and the model is never shown it.
    let is_harmless = |name: &str, _: &Value| ["name", "description", "strict"].contains(&name);
    inner.iter().chain([&fields]).try_for_each(|it| it.finish(is_harmless))?;
    Ok(grammar)
}

/// vLLM's `structured_outputs`, and the plain fields of llama-server and SGLang.
fn or_extension(fields: &mut Fields, standard: Found) -> Result<Found> {
    let mut all = Vec::from_iter(standard);
    all.extend(schema(fields, "json_schema")?.map(|it| ("json_schema", it)));
    all.extend(texts(fields)?);
    if let Some(mut kinds) = fields.object("structured_outputs")? {
        let mut given = Vec::from_iter(schema(&mut kinds, "json")?);
        given.extend(kinds.flag("json_object")?.then_some(Grammar::Json));
        given.extend(kinds.get("choice", "a list of texts")?.map(Grammar::Choice));
        given.extend(texts(&mut kinds)?.map(|(_, grammar)| grammar));
        kinds.finish(|_, _| false)?;
        all.extend(given.into_iter().map(|grammar| ("structured_outputs", grammar)));
    }
    match all.get(1) {
        Some((name, _)) => {
            Err(Refusal::invalid(name, "makes two constraints on one answer; give one"))
        }
        None => Ok(all.pop()),
    }
}

fn schema(fields: &mut Fields, name: &str) -> Result<Option<Grammar>> {
    let schema = fields.read(name, "a JSON Schema", |value| match value {
        Value::String(text) => serde_json::from_str(text).ok(),
        other => Some(other.clone()),
    });
    Ok(schema?.map(Grammar::JsonSchema))
}

fn texts(fields: &mut Fields) -> Result<impl Iterator<Item = (&'static str, Grammar)> + use<>> {
    let regex = fields.get("regex", "a regular expression")?.map(Grammar::Regex);
    let lark = fields.get("grammar", "a grammar in Lark")?.map(Grammar::Lark);
    Ok(regex.map(|it| ("regex", it)).into_iter().chain(lark.map(|it| ("grammar", it))))
}
