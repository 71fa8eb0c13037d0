//! Checks a JSON Schema, and rewrites it so that whatever llguidance then allows is valid under it.
//!
//! The rewritten schema may allow less than the original, but never more.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{formats, numbers, one_of, references};

/// Schemas inside each other, and the same with references followed.
const DEEPEST_NESTING: usize = 32;
const DEEPEST_CHAIN: usize = 200;
/// Schemas and listed values, with every reference expanded: llguidance may copy its target.
const HEAVIEST: usize = 100_000;
const MOST_PROPERTIES: usize = 1000;
/// The most that a minimum may ask for.
const LARGEST_COUNT: u64 = 10_000;
/// Between two JSON tokens. Without a limit, a small model may write white space for ever.
const WHITE_SPACE: &str = r"[ ]|\n[ \t]{0,24}";

const UNSUPPORTED: [&str; 15] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
pub(crate) const NOTES: [&str; 4] = ["title", "description", "default", "examples"];
/// They describe the inside of an object or an array.
const STRUCTURAL: [&str; 8] = [
    "properties",
    "patternProperties",
    "additionalProperties",
    "required",
    "minProperties",
    "items",
    "prefixItems",
    "additionalItems",
];

type Result<T> = std::result::Result<T, String>;

/// `schema` with the definitions that it needs from `document`.
pub(super) fn prepare(document: &Value, schema: &Value) -> Result<Value> {
    let mut rewriter =
        Rewriter { document, known: HashMap::new(), definitions: Map::new(), weight: 0, chain: 0 };
    let root = Place { path: "#".into(), nesting: 0, is_intersected: false };
    let mut prepared = match rewriter.schema(schema, &root)? {
        Value::Bool(false) => return Err("the schema `false` allows nothing".into()),
        Value::Bool(true) => json!({}),
        object => object,
    };
    // OpenAI's wrapper, or a sketch such as {"name": "string"}, would allow any JSON at all.
    let is_unknown = |name: &&String| !NOTES.contains(&name.as_str()) && !name.starts_with('$');
    let unknown = document.as_object().into_iter().flat_map(Map::keys).find(is_unknown);
    if let Some(name) = unknown.filter(|_| prepared == json!({}) && std::ptr::eq(document, schema))
    {
        return Err(format!(
            r#"found `{name:.40}` but no keyword that rules anything out; give the schema itself, such as {{"type": "object", "properties": ...}}"#
        ));
    }
    prepared["$defs"] = rewriter.definitions.into();
    prepared["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE});
    Ok(prepared)
}

/// Only its syntax, which is quick.
pub(super) fn check_regex(pattern: &str) -> Result<()> {
    let parsed = regex_syntax::ast::parse::Parser::new().parse(pattern);
    parsed
        .map(drop)
        .map_err(|it| format!("cannot use the regular expression `{pattern:.80}`: {}", it.kind()))
}

struct Rewriter<'a> {
    document: &'a Value,
    /// For each reference, and whether it is intersected: its new name and its weight.
    known: HashMap<(&'a str, bool), (String, usize)>,
    definitions: Map<String, Value>,
    weight: usize,
    chain: usize,
}

#[derive(Clone)]
struct Place {
    /// A JSON pointer, for messages.
    path: String,
    nesting: usize,
    /// Whether another schema describes the same value, and so may add properties to it.
    is_intersected: bool,
}

impl Place {
    fn at(&self, key: impl std::fmt::Display) -> Self {
        Self { path: format!("{}/{key:.40}", self.path), ..*self }
    }

    fn refusal(&self, keyword: &str, problem: impl std::fmt::Display) -> String {
        format!("`{keyword}` at {:.300} {problem}", self.path)
    }
}

impl<'a> Rewriter<'a> {
    fn add_weight(&mut self, weight: usize) -> Result<()> {
        self.weight += weight;
        if self.weight > HEAVIEST {
            return Err(format!(
                "the schema has over {HEAVIEST} parts once each `$ref` is expanded; shorten it"
            ));
        }
        Ok(())
    }

    fn schema(&mut self, schema: &'a Value, place: &Place) -> Result<Value> {
        self.add_weight(1)?;
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(keywords) => keywords,
            other => {
                let (found, path) = (other.to_string(), &place.path);
                return Err(format!("found {found:.40} at {path:.300}, expected a schema"));
            }
        };
        if place.nesting >= DEEPEST_NESTING || self.chain >= DEEPEST_CHAIN {
            return Err(format!(
                "the schema is over {DEEPEST_NESTING} levels deep, or {DEEPEST_CHAIN} through `$ref`; flatten it"
            ));
        }
        let is_intersected = place.is_intersected || self.intersects(schema);
        let inside = Place { nesting: place.nesting + 1, is_intersected, ..place.clone() };
        let mut rewritten = json!({});
        let mut repeated = Vec::new();
        self.chain += 1;
        for (keyword, value) in keywords {
            if let Some((keyword, value)) = self.keyword(schema, keyword, value, &inside)? {
                match rewritten.get(keyword) {
                    None => rewritten[keyword] = value,
                    // A keyword's stand-in may be there as itself too.
                    Some(_) => repeated.push(json!({keyword: value})),
                }
            }
        }
        self.chain -= 1;
        if !is_intersected && lists_its_properties(schema) {
            rewritten["additionalProperties"] = false.into();
        }
        // A multiple that is too long for a float is no multiple once it has been read.
        if schema.get("multipleOf").is_some() {
            for (keyword, bound) in [("minimum", -numbers::LARGEST), ("maximum", numbers::LARGEST)]
            {
                rewritten[keyword] = rewritten[keyword].as_f64().unwrap_or(bound).into();
            }
            // Both are multiples by now, but llguidance's floats may find none between them.
            if rewritten["minimum"] == rewritten["maximum"] {
                rewritten.as_object_mut().map(|it| it.shift_remove("multipleOf"));
            }
        }
        if repeated.is_empty() {
            return Ok(rewritten);
        }
        repeated.insert(0, rewritten);
        Ok(json!({"allOf": repeated}))
    }

    /// Whether several of its parts may describe the same object.
    fn intersects(&self, schema: &Value) -> bool {
        let has = |keyword: &&str| schema.get(keyword).is_some();
        let parts = usize::from(STRUCTURAL.iter().any(has))
            + ["$ref", "anyOf", "oneOf", "const", "enum"].into_iter().filter(has).count()
            + schema["allOf"].as_array().map_or(0, Vec::len);
        let is_exclusive = |branches: &Vec<Value>| one_of::tag(self.document, branches).is_none();
        parts > 1
            || has(&"patternProperties")
            || schema["oneOf"].as_array().is_some_and(is_exclusive)
    }

    /// What stands for one keyword of `schema`. `None` for one that rules nothing out.
    fn keyword(
        &mut self,
        schema: &'a Value,
        keyword: &'a str,
        value: &'a Value,
        place: &Place,
    ) -> Result<Option<(&'a str, Value)>> {
        let wrong = |expected: &str| {
            let found = value.to_string();
            place.refusal(keyword, format_args!("is {found:.80}, expected {expected}"))
        };
        let check_pattern = |pattern: &str| {
            check_regex(pattern).map_err(|it| place.refusal(keyword, format!("fails: {it}")))
        };
        let below = place.at(keyword);
        let rewritten = match (keyword, value) {
            ("$ref", Value::String(reference)) => self.reference(reference, place)?,
            ("items" | "prefixItems" | "allOf" | "anyOf" | "oneOf", Value::Array(schemas)) => {
                let each =
                    schemas.iter().enumerate().map(|(at, it)| self.schema(it, &below.at(at)));
                let each: Vec<_> = each.collect::<Result<_>>()?;
                let document = self.document;
                if let Some(tag) =
                    (keyword == "oneOf").then(|| one_of::tag(document, schemas)).flatten()
                {
                    let pairs = schemas.iter().zip(each);
                    let tagged =
                        pairs.map(|(branch, it)| one_of::with_tag(document, branch, tag, it));
                    return Ok(Some(("anyOf", tagged.collect())));
                }
                each.into()
            }
            ("additionalItems", _) if !schema["items"].is_array() => return Ok(None),
            ("items" | "additionalItems" | "additionalProperties", _) => {
                self.schema(value, &below)?
            }
            ("properties" | "patternProperties", Value::Object(schemas))
                if schemas.len() <= MOST_PROPERTIES =>
            {
                let mut each = Map::new();
                for (name, schema) in schemas {
                    if keyword == "patternProperties" {
                        check_pattern(name)?;
                    }
                    each.insert(name.clone(), self.schema(schema, &below.at(name))?);
                }
                each.into()
            }
            ("properties" | "patternProperties", _) => {
                return Err(wrong(&format!("an object of up to {MOST_PROPERTIES} schemas")));
            }
            ("required", Value::Array(names))
                if names.len() <= MOST_PROPERTIES && names.iter().all(Value::is_string) =>
            {
                self.add_weight(names.len()).map(|()| value.clone())?
            }
            ("required", _) => return Err(wrong(&format!("up to {MOST_PROPERTIES} names"))),
            ("const", _) | ("enum", Value::Array(_)) => {
                let weight = weight_of(value, DEEPEST_NESTING).ok_or_else(|| {
                    wrong(&format!("numbers below 2^53, at most {DEEPEST_NESTING} levels deep"))
                })?;
                self.add_weight(weight).map(|()| value.clone())?
            }
            ("type", _) if is_type(value) => value.clone(),
            ("type", _) => return Err(wrong("a JSON type, or a list of them")),
            ("pattern", Value::String(pattern)) => {
                let pattern = formats::without_implied_parts(pattern, &schema["format"]);
                check_pattern(&pattern)?;
                self.add_weight(pattern.len() / 8).map(|()| pattern.into())?
            }
            ("format", Value::String(format)) => match formats::schema_of(format) {
                Some(schema) => return Ok(Some(("allOf", json!([schema])))),
                // zod gives its own formats a pattern as well.
                None if schema.get("pattern").is_some() => return Ok(None),
                None if !may_be(schema, "string") => return Ok(None),
                None => return Err(wrong("a format that is supported; give a `pattern` for it")),
            },
            ("minItems" | "minLength" | "minProperties", _) => {
                // Nothing in a grammar keeps two added properties from having the same name.
                let named = schema["required"].as_array().map_or(0, Vec::len) as u64;
                let most = if keyword == "minProperties" { named + 1 } else { LARGEST_COUNT };
                let count = count(value).filter(|&count| count <= most);
                count.ok_or_else(|| wrong(&format!("a whole number up to {most}")))?.into()
            }
            ("maxItems" | "maxLength" | "maxProperties", _) => {
                let most = if keyword == "maxLength" { 100 * LARGEST_COUNT } else { LARGEST_COUNT };
                count(value).ok_or_else(|| wrong("a whole number"))?.min(most).into()
            }
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_)) => return Ok(None),
            ("minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum", _) => {
                let bound = numbers::bound(schema, keyword);
                let (keyword, bound) = bound.ok_or_else(|| wrong("a number below 2^53"))?;
                return Ok(Some((keyword, bound.into())));
            }
            ("multipleOf", _) => {
                // Two that describe one value are multiplied.
                let digits = if place.is_intersected { 4 } else { 8 };
                let short = numbers::is_short_multiple(value, digits).then(|| value.clone());
                short
                    .ok_or_else(|| wrong(&format!("a number above 0, of up to {digits} digits")))?
            }
            ("$ref" | "pattern" | "format", _) => return Err(wrong("a text")),
            ("prefixItems" | "allOf" | "anyOf" | "oneOf" | "enum", _) => {
                return Err(wrong("a list"));
            }
            ("uniqueItems", Value::Bool(false)) => return Ok(None),
            ("not", _) if *value == json!({}) => return Ok(Some(("allOf", json!([false])))),
            ("propertyNames", _) if *value == json!({"type": "string"}) => return Ok(None),
            ("propertyNames", _) => {
                let expected = "only an `enum` of texts or a `pattern`";
                let pattern = name_pattern(self.document, value).ok_or_else(|| wrong(expected))?;
                self.add_weight(pattern.len())?;
                check_pattern(&pattern)?;
                let names =
                    json!({"patternProperties": {pattern: true}, "additionalProperties": false});
                return Ok(Some(("allOf", json!([names]))));
            }
            ("$id", Value::String(id)) if place.path != "#" && !id.starts_with('#') => {
                return Err(place.refusal(keyword, "is supported only at the top; leave it out"));
            }
            _ if UNSUPPORTED.contains(&keyword) => {
                return Err(place.refusal(keyword, "is not supported; leave it out"));
            }
            _ => return Ok(None),
        };
        Ok(Some((keyword, rewritten)))
    }

    fn reference(&mut self, reference: &'a str, place: &Place) -> Result<Value> {
        let key = (reference, place.is_intersected);
        if let Some((name, weight)) = self.known.get(&key).cloned() {
            return self.add_weight(weight).map(|()| format!("#/$defs/{name}").into());
        }
        let target = references::target(self.document, reference).ok_or_else(|| {
            let problem = format!("is `{reference:.80}`, expected a pointer within the schema");
            place.refusal("$ref", problem + ", such as #/$defs/Name")
        })?;
        let (name, before) = (format!("d{}", self.known.len()), self.weight);
        // A reference to itself weighs nothing more.
        self.known.insert(key, (name.clone(), 0));
        let there = Place { path: format!("{reference:.80}"), nesting: 0, ..*place };
        let definition = self.schema(target, &there)?;
        self.definitions.insert(name.clone(), definition);
        self.known.insert(key, (name.clone(), self.weight - before));
        Ok(format!("#/$defs/{name}").into())
    }
}

/// What a schema of names allows, if it says no more than a pattern can.
fn name_pattern(document: &Value, schema: &Value) -> Option<String> {
    let target = references::resolved(document, schema);
    let rules = |schema: &Value| {
        let keywords = schema.as_object().into_iter().flatten();
        let says_nothing = |name: &str, value: &Value| {
            NOTES.contains(&name) || (name == "type" && value == "string")
        };
        keywords.filter(|(name, value)| !says_nothing(name, value)).count()
    };
    if rules(schema) != 1 || rules(target) != 1 {
        return None;
    }
    let Some(names) = one_of::listed(document, target) else {
        return target["pattern"].as_str().map(String::from);
    };
    let names: Option<Vec<_>> =
        names.iter().map(|name| name.as_str().map(regex_syntax::escape)).collect();
    Some(format!("^(?:{})$", names?.join("|")))
}

/// Whether it names every property that it needs, and is silent about others. A small model would
/// invent those without end.
fn lists_its_properties(schema: &Value) -> bool {
    let Some(properties) = schema["properties"].as_object() else { return false };
    let mut required = schema["required"].as_array().into_iter().flatten();
    required.all(|name| name.as_str().is_some_and(|name| properties.contains_key(name)))
        && ["additionalProperties", "minProperties"].iter().all(|it| schema.get(it).is_none())
        && !properties.is_empty()
}

fn is_type(value: &Value) -> bool {
    let names = ["null", "boolean", "integer", "number", "string", "array", "object"];
    let is_name = |value: &Value| value.as_str().is_some_and(|name| names.contains(&name));
    let is_list = |list: &Vec<Value>| list.len() <= names.len() && list.iter().all(is_name);
    is_name(value) || value.as_array().is_some_and(is_list)
}

fn may_be(schema: &Value, name: &str) -> bool {
    match &schema["type"] {
        Value::String(only) => only == name,
        Value::Array(several) => several.iter().any(|it| it == name),
        _ => true,
    }
}

fn count(value: &Value) -> Option<u64> {
    value.as_f64().filter(|it| it.fract() == 0.0 && *it >= 0.0).map(|it| it as u64)
}

/// `None` if it is deeper than `levels`, or has a number that llguidance would round.
fn weight_of(value: &Value, levels: usize) -> Option<usize> {
    let of_part = |part| weight_of(part, levels.checked_sub(1)?);
    match value {
        Value::Array(items) => items.iter().map(of_part).sum(),
        Value::Object(fields) => fields.values().map(of_part).sum(),
        Value::Number(number) => (number.as_f64()?.abs() <= numbers::LARGEST).then_some(0),
        Value::String(text) => Some(text.len() / 8),
        Value::Null | Value::Bool(_) => Some(0),
    }
    .map(|parts| parts + 1)
}
