//! Tools and the choice among them. A chat puts a function's fields inside `function`, and a
//! response puts them beside its type; either form is read on both routes.

use serde_json::{Value, json};
use tokscope_engine::{Chat, Tool, ToolChoice};

use super::fields::{Fields, wrong};
use crate::refusal::{Refusal, Result};

const CHOICES: &str = "none, auto, required, or an object that names a function";

pub fn read(fields: &mut Fields, chat: &mut Chat) -> Result<()> {
    chat.tools = fields.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?;
    chat.parallel_tool_calls = fields.get("parallel_tool_calls", "true or false")?;
    chat.check().map_err(|cause| Refusal::invalid("tools", format!("was refused: {cause}")))?;
    chat.tool_choice = match fields.take("tool_choice") {
        None => ToolChoice::Auto,
        Some(Value::Object(object)) => narrowed(Fields::new("tool_choice.".into(), object), chat)?,
        Some(other) => mode(&other).ok_or_else(|| wrong("tool_choice", &other, CHOICES))?,
    };
    chat.check().map_err(|cause| Refusal::invalid("tool_choice", format!("was refused: {cause}")))
}

fn mode(value: &Value) -> Option<ToolChoice> {
    match value.as_str()? {
        "none" => Some(ToolChoice::None),
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        _ => None,
    }
}

/// The fields of a function, in either form.
pub fn function(mut fields: Fields) -> Result<Fields> {
    let expected = r#""function", since other kinds of tool are not implemented"#;
    fields.read("type", expected, |kind| (kind == "function").then_some(()))?;
    let Some(inner) = fields.object("function")? else { return Ok(fields) };
    fields.finish(|name, _| ["cache_control", "strict", "index"].contains(&name))?;
    Ok(inner)
}

fn tool(fields: Fields) -> Result<Tool> {
    let mut fields = function(fields)?;
    let name: String = fields.need("name", "a function's name")?;
    let parameters = fields.read("parameters", "a JSON Schema of an object", |schema| {
        schema.is_object().then(|| schema.clone())
    })?;
    let mut tool =
        Tool::new(name, parameters.unwrap_or(json!({"type": "object", "properties": {}})));
    tool.description = fields.get("description", "a text")?;
    // Arguments always follow the schema.
    fields.finish(|name, _| {
        ["strict", "output_schema", "defer_loading", "cache_control"].contains(&name)
    })?;
    Ok(tool)
}

/// A named function, or `allowed_tools`, which drops the others.
fn narrowed(mut fields: Fields, chat: &mut Chat) -> Result<ToolChoice> {
    let name_in = |fields| function(fields)?.need::<String>("name", "a function's name");
    if fields.peek("type").is_none_or(|kind| kind != "allowed_tools") {
        return name_in(fields).map(ToolChoice::Named);
    }
    let mut allowed = fields.object("allowed_tools")?.unwrap_or(fields);
    let names = allowed.objects("tools")?.into_iter().map(name_in).collect::<Result<Vec<_>>>()?;
    if let Some(unknown) = names.iter().find(|name| chat.tools.iter().all(|it| it.name != **name)) {
        return Err(wrong(&allowed.path("tools"), &json!(unknown), "one of `tools`"));
    }
    chat.tools.retain(|tool| names.contains(&tool.name));
    Ok(allowed.read("mode", "auto or required", mode)?.unwrap_or_default())
}
