//! The Jinja environment that transformers gives a chat template.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State};
use serde_json::Map;

use super::limits;

const MOST_MESSAGES: usize = 1 << 16;
const LONGEST_DATE_FORMAT: usize = 1 << 10;

pub(super) fn render(
    source: &str,
    messages: &[serde_json::Value],
    variables: &Map<String, serde_json::Value>,
) -> Result<String, String> {
    if messages.len() > MOST_MESSAGES {
        let count = messages.len();
        return Err(format!(
            "found {count} messages, expected at most {MOST_MESSAGES}; send fewer"
        ));
    }
    let render = || {
        let source = without_generation_tags(source);
        limits::render(environment()?, &source, context(messages, variables), messages.len())
    };
    // The caller's stack may be of any size.
    let rendered = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(limits::STACK_BYTES);
        thread.spawn_scoped(scope, render).map(|thread| thread.join())
    });
    let rendered = rendered.map_err(|cause| format!("cannot start a thread to render: {cause}"))?;
    match rendered.unwrap_or_else(|_| Err(invalid("the Jinja library panicked".into()))) {
        Ok(prompt) => Ok(prompt),
        Err(cause) if matches!(cause.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => {
            Err("the chat template does not end within its limit of steps and output; give another template".into())
        }
        Err(cause) => Err(format!(
            "the chat template failed: {:.1000}; change the messages, or give another template",
            cause.to_string()
        )),
    }
}

fn context(messages: &[serde_json::Value], variables: &Map<String, serde_json::Value>) -> Value {
    let usual =
        [("tools", ().into()), ("documents", ().into()), ("add_generation_prompt", true.into())];
    let given = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
    let messages = messages.iter().map(|turn| Value::from(Serde(turn)));
    Value::from_pairs(usual.into_iter().chain(given).chain([("messages", messages.collect())]))
}

fn environment<'a>() -> Result<Environment<'a>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_debug(false);
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // For Jinja it is anything with a length and items.
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::*;
        matches!(value.kind(), Undefined | String | Seq | Iterable | Map)
    });
    environment.add_function("raise_exception", |reason: String| Err::<(), _>(invalid(reason)));
    environment.add_function("strftime_now", |format: &str| {
        if format.len() > LONGEST_DATE_FORMAT {
            return Err(invalid(format!("a date format has over {LONGEST_DATE_FORMAT} bytes")));
        }
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(format));
        written.map(|()| text).map_err(|_| invalid(format!("{format:?} is not a date format")))
    });
    Ok(environment)
}

fn invalid(reason: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason)
}

/// Adds the string methods that the library's layer for Python lacks.
fn python_method(
    state: &mut State<'_, '_>,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    let triple = |parts: [&str; 3]| Value::from_iter(parts);
    Ok(match (value.as_str(), method) {
        (Some(text), "removeprefix") => text.strip_prefix(part()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(part()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let part = part()?;
            triple(
                text.split_once(part)
                    .map_or([text, "", ""], |(before, after)| [before, part, after]),
            )
        }
        (Some(text), "rpartition") => {
            let part = part()?;
            triple(
                text.rsplit_once(part)
                    .map_or(["", "", text], |(before, after)| [before, part, after]),
            )
        }
        (Some(text), "rsplit") => {
            let (part, most): (&str, Option<i64>) = from_args(arguments)?;
            let count = most
                .and_then(|most| usize::try_from(most).ok())
                .map_or(usize::MAX, |most| most + 1);
            text.rsplitn(count, part).collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)?,
    })
}

/// `{% generation %}` marks the assistant's words for training, and renders what it encloses.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        plain += "{%";
        plain += &match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.into(),
        };
    }
    plain
}
