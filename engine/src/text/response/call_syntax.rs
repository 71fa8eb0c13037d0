//! How a model writes tool calls, and the grammar that holds it to that and to the tools' schemas.

use itertools::Itertools;
use serde_json::Value;

use super::delimiter::Delimiter;
use crate::text::constraint::schema::NOTES;
use crate::text::constraint::{lark, references};
use crate::text::markers::{Markers, Segment};
use crate::text::tools::Tool;

/// In one answer. A small model may repeat its calls for ever.
const MOST_CALLS: usize = 16;

/// Calls are `open NAME after_name ARGUMENTS`, with `between` in place of `open` from the second
/// on, and then `close`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallSyntax {
    pub open: String,
    pub after_name: String,
    /// `None` if a turn has only one call.
    pub between: Option<String>,
    pub close: String,
    /// `None` if the arguments are one JSON object.
    pub pairs: Option<Pairs>,
}

/// Each argument is `before_key KEY`, then its value between two texts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pairs {
    pub before_key: String,
    pub separator: String,
    /// Around JSON.
    pub around_json: [String; 2],
    /// Around a string without quotes or escapes, if the model writes strings so.
    pub around_text: Option<[String; 2]>,
}

/// One argument of a tool whose model writes [`Pairs`].
pub(crate) struct Parameter<'a> {
    pub name: &'a str,
    schema: &'a Value,
    is_required: bool,
    /// Whether it is written as bare text. A string with a pattern or a length is written as JSON.
    pub is_text: bool,
    choices: Option<Vec<&'a str>>,
}

impl CallSyntax {
    /// The generic format, which Hermes, Qwen, Granite and SmolLM3 use too.
    pub fn generic() -> Self {
        let (open, close) = ("<tool_call>\n{\"name\": \"", "}\n</tool_call>");
        Self {
            open: open.into(),
            after_name: "\", \"arguments\": ".into(),
            between: Some(format!("{close}\n{open}")),
            close: close.into(),
            pairs: None,
        }
    }

    /// A list such as `[f(a=1, b="c"), g()]`.
    pub fn python(open: &str, close: &str) -> Self {
        Self {
            open: format!("{open}["),
            after_name: "(".into(),
            between: Some("), ".into()),
            close: format!(")]{close}"),
            pairs: Some(Pairs::bare("", "=", ", ")),
        }
    }

    /// Whether only newlines set it apart from the generic format.
    pub fn is_like_generic(&self) -> bool {
        let texts =
            |it: &Self| [&it.open, &it.after_name, &it.close].map(|it| it.replace('\n', ""));
        texts(self) == texts(&Self::generic())
    }

    /// What tells that calls have begun: the opening's first token or tag. An opening without one
    /// could be ordinary text, so it counts only with a tool's name.
    pub fn trigger(&self, tools: &[&Tool], markers: &Markers) -> Delimiter {
        let tag = self.open.starts_with('<').then(|| self.open.split_inclusive('>').next());
        let texts = match (markers.segments(&self.open).first(), tag.flatten()) {
            (Some(&Segment::Marker(_, first)), _) | (_, Some(first)) => vec![first.to_owned()],
            _ => {
                tools.iter().map(|it| [&self.open, &*it.name, &self.after_name].concat()).collect()
            }
        };
        Delimiter::literals(texts.iter().map(String::as_str), markers)
    }

    /// The grammar, in Lark.
    pub fn rules(
        &self,
        tools: &[&Tool],
        is_parallel: bool,
        markers: &Markers,
    ) -> Result<String, String> {
        let literal = |text: &str| lark::literal(text, markers);
        let [open, close] = [&self.open, &self.close].map(|text| literal(text));
        let mut rules = match self.between.as_deref().filter(|_| is_parallel) {
            Some(between) => {
                // The newline after a call must not commit the model to another.
                let after_close = between.strip_prefix(&self.close).unwrap_or_default();
                let gap =
                    literal(&after_close[..after_close.len() - after_close.trim_start().len()]);
                let more = format!("({} call){{0,{}}}", literal(between), MOST_CALLS - 1);
                format!("start: {open} call {more} {close} {gap}?\n")
            }
            None => format!("start: {open} call {close}\n"),
        };
        rules +=
            &format!("call: {}\n", (0..tools.len()).map(|it| format!("call_{it}")).join(" | "));
        for (index, tool) in tools.iter().enumerate() {
            let name = format!("arguments_{index}");
            let head = literal(&(tool.name.clone() + &self.after_name));
            rules += &format!("call_{index}: {head} {name}\n");
            let arguments = match &self.pairs {
                Some(pairs) => pairs.rules(&name, tool, markers),
                None => json_rule(&name, tool),
            };
            rules +=
                &arguments.map_err(|problem| format!("in the tool `{}`, {problem}", tool.name))?;
            lark::check_size(rules.len())?;
        }
        Ok(rules)
    }
}

fn json_rule(name: &str, tool: &Tool) -> Result<String, String> {
    let mut schema = tool.parameters.clone();
    let Some(keywords) = schema.as_object_mut() else {
        return Err("the parameters are not a schema; give an object".into());
    };
    if keywords.entry("type").or_insert("object".into()) != "object" {
        return Err("the parameters' `type` is not \"object\"; wrap them in one".into());
    }
    // A tool that lists no parameters has none.
    let lists_none = |(keyword, value): (&String, &Value)| match keyword.as_str() {
        "properties" => value.as_object().is_some_and(|it| it.is_empty()),
        "required" => value.as_array().is_some_and(Vec::is_empty),
        other => ["type", "title", "description", "$schema"].contains(&other),
    };
    if keywords.iter().all(lists_none) {
        keywords.insert("additionalProperties".into(), false.into());
    }
    Ok(format!("{name}: {}\n", lark::json(&schema, &schema)?))
}

impl Pairs {
    /// With every value in JSON.
    pub fn bare(before_key: &str, before_value: &str, separator: &str) -> Self {
        Self {
            before_key: before_key.into(),
            separator: separator.into(),
            around_json: [before_value.into(), String::new()],
            around_text: None,
        }
    }

    pub fn parameters<'a>(&self, tool: &'a Tool) -> Vec<Parameter<'a>> {
        let document = &tool.parameters;
        let required = document["required"].as_array().map_or(&[][..], Vec::as_slice);
        let listed = document["properties"].as_object().into_iter().flatten();
        let listed = listed.map(|(name, schema)| (name.as_str(), schema));
        let unlisted = required.iter().filter_map(Value::as_str);
        let all = listed.chain(unlisted.map(|name| (name, &Value::Bool(true))));
        let parameter = |(name, schema): (&'a str, &'a Value)| {
            let target = references::resolved(document, schema);
            let is_bare = |schema: &Value, allowed: &[&str]| {
                let mut keywords = schema.as_object().into_iter().flatten().map(|it| it.0.as_str());
                keywords.all(|it| NOTES.contains(&it) || allowed.contains(&it))
            };
            let choices: Option<Option<Vec<_>>> =
                target["enum"].as_array().map(|all| all.iter().map(Value::as_str).collect());
            let is_text = self.around_text.is_some()
                && target["type"] == "string"
                && is_bare(target, &["type", "enum"])
                && (schema == target || is_bare(schema, &["$ref"]))
                && choices != Some(None);
            let is_required = required.iter().any(|it| it == name);
            Parameter { name, schema, is_required, is_text, choices: choices.flatten() }
        };
        all.unique_by(|(name, _)| *name).map(parameter).collect()
    }

    pub fn around(&self, parameter: &Parameter<'_>) -> &[String; 2] {
        self.around_text.as_ref().filter(|_| parameter.is_text).unwrap_or(&self.around_json)
    }

    /// The arguments come in the schema's order.
    fn rules(&self, name: &str, tool: &Tool, markers: &Markers) -> Result<String, String> {
        // Checks the whole schema, so that errors give their place in it.
        json_rule(name, tool)?;
        let needs_json = ["$ref", "allOf", "anyOf", "oneOf", "const", "enum", "patternProperties"];
        let mut needs_json =
            needs_json.iter().chain(&["minProperties", "maxProperties", "propertyNames", "not"]);
        if let Some(keyword) = needs_json.find(|it| tool.parameters.get(it).is_some()) {
            return Err(format!(
                "`{keyword}` at # is not supported in this model's calls; list plain `properties`"
            ));
        }
        let literal = |text: &str| lark::literal(text, markers);
        let parameters = self.parameters(tool);
        let separator = literal(&self.separator);
        let mut rules = format!("{name}: {name}_first_0\n");
        for (index, parameter) in parameters.iter().enumerate() {
            let [before, after] = self.around(parameter);
            let (this, next) = (format!("{name}_{index}"), index + 1);
            let key = literal(&[&self.before_key, parameter.name, before].concat());
            rules += &format!("{this}: {key} {this}_value\n");
            rules += &match (parameter.is_text, &parameter.choices) {
                (true, None) => text_until(&format!("{this}_value"), after, markers),
                (true, Some(choices)) => {
                    let each = choices.iter().map(|choice| lark::quoted(choice)).join(" | ");
                    format!("{this}_value: ({each}) {}\n", literal(after))
                }
                (false, _) => {
                    let json = lark::json(&tool.parameters, parameter.schema)?;
                    format!("{this}_value: {this}_json {}\n{this}_json: {json}\n", literal(after))
                }
            };
            for (kind, lead) in [("first", ""), ("later", &separator)] {
                let skip = format!(" | {name}_{kind}_{next}");
                let skip = if parameter.is_required { "" } else { &skip };
                rules +=
                    &format!("{name}_{kind}_{index}: {lead} {this} {name}_later_{next}{skip}\n");
            }
            lark::check_size(rules.len())?;
        }
        let end = parameters.len();
        Ok(rules + &format!("{name}_first_{end}: \"\"\n{name}_later_{end}: \"\"\n"))
    }
}

/// Rules for any text up to the first `end`.
fn text_until(name: &str, end: &str, markers: &Markers) -> String {
    let first = match markers.segments(end).first() {
        Some(Segment::Text(first)) => first,
        _ => "",
    };
    let rest = lark::literal(&end[first.len()..], markers);
    let laziness = if first.len() == end.len() { "[lazy]" } else { "" };
    format!(
        "{name}: {name}_text {rest}\n{name}_text{laziness}: /(?s:.*)/ {}\n",
        lark::quoted(first)
    )
}

/// The index of the tool that a line of [`CallSyntax::rules`] is about.
pub(crate) fn tool_of(rule: &str) -> Option<usize> {
    rule.strip_prefix("arguments_")?.split([':', '_']).next()?.parse().ok()
}
