//! The Jinja environment that transformers gives a chat template, with limits on its work.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, from_args};
use minijinja::{Environment, Error, ErrorKind, State};
use serde_json::{Map, json};

use super::Message;

/// Instructions. Real templates take a few hundred for each message.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;
const LONGEST_PROMPT: usize = 32 << 20;

pub(super) fn render(
    source: &str,
    messages: &[Message],
    variables: &Map<String, serde_json::Value>,
) -> Result<String, String> {
    let mut context = json!({"tools": null, "documents": null, "add_generation_prompt": true});
    variables.iter().for_each(|(name, value)| context[name] = value.clone());
    context["messages"] = json!(messages);
    let (source, mut prompt) = (without_generation_tags(source), Bounded(Vec::new()));
    let rendered = environment(messages.len()).and_then(|environment| {
        environment
            .template_from_named_str("the template", &source)?
            .render_captured_to(Serde(&context), &mut prompt)
            .map(drop)
    });
    match rendered {
        Ok(()) => Ok(String::from_utf8_lossy(&prompt.0).into_owned()),
        Err(cause) if matches!(cause.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => {
            Err("the chat template does not end within its limit of steps and output; give another with --template".into())
        }
        Err(cause) => Err(format!("the chat template failed: {cause}; change the messages, or give another with --template")),
    }
}

fn environment<'a>(messages: usize) -> Result<Environment<'a>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * messages as u64));
    environment.set_recursion_limit(200);
    environment.set_debug(false);
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |reason: String| Err::<(), _>(invalid(reason)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(format));
        written.map(|()| text).map_err(|_| invalid(format!("{format:?} is not a date format")))
    });
    Ok(environment)
}

pub(super) fn invalid(reason: String) -> Error {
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

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_PROMPT {
            return Err(std::io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
