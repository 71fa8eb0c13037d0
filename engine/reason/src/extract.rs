//! Takes the answer out of what a model wrote.

use std::borrow::Cow;
use std::str::FromStr;

use itertools::Itertools;
use regex::Regex;
use serde_json::Value;

use crate::number;
use crate::pattern::{self, fixed};
use crate::question::{Matching, Question, letters};
use crate::wording::{mentions, spelling, tidy, without_reasoning};

/// JSON is looked for at so many opening brackets.
const MOST_STARTS: usize = 64;

/// Where the answer is. It is parsed from `auto`, `whole`, `number`, `marker:TEXT`,
/// `regex:PATTERN`, `json` or `json:FIELD`. Reasoning up to `</think>` is always left out.
#[derive(Clone, Debug, Default)]
pub struct Extractor(Place);

#[derive(Clone, Debug, Default)]
enum Place {
    #[default]
    Auto,
    Whole,
    Number,
    Marker(String),
    Regex(Regex),
    /// A JSON pointer.
    Json(String),
}

impl FromStr for Extractor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(match text.split_once(':').unwrap_or((text, "")) {
            ("auto", "") => Place::Auto,
            ("whole", "") => Place::Whole,
            ("number", "") => Place::Number,
            ("marker", marker) if !marker.is_empty() => Place::Marker(marker.into()),
            ("regex", source) if !source.is_empty() => Place::Regex(pattern::compile(source)?),
            ("json", path) if path.is_empty() || path.starts_with('/') => Place::Json(path.into()),
            ("json", field) => {
                Place::Json(format!("/{}", field.replace('~', "~0").replace('/', "~1")))
            }
            _ => {
                return Err(format!(
                    "found {text:.60?}, expected auto, whole, number, marker:TEXT, regex:PATTERN, json or json:FIELD"
                ));
            }
        }))
    }
}

impl std::fmt::Display for Extractor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Place::Auto => write!(f, "auto"),
            Place::Whole => write!(f, "whole"),
            Place::Number => write!(f, "number"),
            Place::Marker(marker) => write!(f, "marker:{marker}"),
            Place::Regex(regex) => write!(f, "regex:{regex}"),
            Place::Json(path) => write!(f, "json:{path}"),
        }
    }
}

impl Extractor {
    /// The answer in `text`, in one spelling for all that mean the same. `None` if it has none.
    pub fn answer(&self, question: &Question, text: &str) -> Option<String> {
        let mut text = Cow::from(without_reasoning(text));
        if matches!(
            (question.matching, &self.0),
            (Some(Matching::Numeric) | None, Place::Auto) | (_, Place::Number)
        ) {
            text = number::without_latex(&text).into();
        }
        let text = &*text;
        let part = match &self.0 {
            Place::Auto => return by_kind(question, text).filter(|it| !it.is_empty()),
            Place::Whole => text.into(),
            Place::Number => number::last(text)?,
            Place::Marker(marker) => first_line(text.rsplit_once(marker)?.1).into(),
            Place::Regex(regex) => {
                let groups = regex.captures_iter(text).last()?;
                groups.iter().skip(1).flatten().chain(groups.get(0)).next()?.as_str().into()
            }
            Place::Json(path) => match json_in(text)?.pointer_mut(path)? {
                Value::String(text) => text.clone(),
                other => spelling(other),
            },
        };
        let answer = match (question.matching, &self.0) {
            (Some(Matching::Numeric), Place::Whole) => number::whole(&tidy(&part)),
            (Some(Matching::Numeric), _) => result_in(&part),
            (Some(Matching::Choice), _) => choice_in(&part, &question.choices),
            _ => Some(tidy(&part)),
        };
        answer.filter(|it| !it.is_empty())
    }

    pub(crate) fn is_auto(&self) -> bool {
        matches!(self.0, Place::Auto)
    }
}

fn by_kind(question: &Question, text: &str) -> Option<String> {
    let marked = marked(text);
    match question.matching {
        Some(Matching::Numeric) => marked.and_then(result_in).or_else(|| number::last(text)),
        Some(Matching::Choice) => {
            marked.into_iter().chain([text]).find_map(|part| choice_in(part, &question.choices))
        }
        Some(Matching::Exact | Matching::Contains | Matching::Regex) => {
            Some(tidy(marked.unwrap_or(text)))
        }
        None => {
            let part = tidy(marked.unwrap_or(text));
            let last =
                fixed!(r"(?:^|[\s=])\**([-$€£0-9.,/]*[0-9])\**(?: \pL+){0,3}$").captures(&part);
            Some(last.and_then(|it| number::whole(&it[1])).unwrap_or(part))
        }
    }
}

/// What follows the last of the usual markers.
fn marked(text: &str) -> Option<&str> {
    let boxed = fixed!(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|(?s:<answer>(.*?)</answer>)");
    if let Some(groups) = boxed.captures_iter(text).last() {
        return Some(groups.get(1).or(groups.get(2))?.as_str());
    }
    // Four hashes may also start a heading.
    let markers = fixed!(r"(?i)\banswer\**(?: is\b:?|:)\**|####");
    let answers = markers.find_iter(text).filter_map(|marker| {
        let (rest, line) = (&text[marker.end()..], first_line(&text[marker.end()..]));
        let is_own_line =
            marker.as_str() == "####" || rest.trim_start_matches([' ', '\r']).starts_with('\n');
        let is_last =
            line.trim().len() == rest.trim().len() && !fixed!(r"^[0-9]{1,2}[.)] ").is_match(line);
        (!is_own_line || is_last || !line.trim().contains(' ')).then_some(line)
    });
    answers.last()
}

fn first_line(text: &str) -> &str {
    text.trim_start().lines().next().unwrap_or_default()
}

/// Of "17 + 25 = 42, since …", 42.
fn result_in(part: &str) -> Option<String> {
    let part = number::without_latex(part);
    let mut clauses = fixed!(r"[,;.] | (?:since|because) | \([a-z]").split(&part);
    clauses.find_map(|clause| number::first(clause.rsplit('=').next()?))
}

/// The first object or list in a text, or else the whole text as a lone value.
fn json_in(text: &str) -> Option<Value> {
    let mut starts = text.match_indices(['{', '[']).take(MOST_STARTS);
    let first = |start| serde_json::Deserializer::from_str(&text[start..]).into_iter().next()?.ok();
    serde_json::from_str(text).ok().or_else(|| starts.find_map(|(start, _)| first(start)))
}

/// A choice's letter: from that letter, or else from the one choice whose text is there.
fn choice_in(part: &str, choices: &[String]) -> Option<String> {
    // A model that only lists the choices again has taken none.
    let is_list = fixed!(r"^\s*\(?A[.):] .*\s+\(?B[.):] ").is_match(part);
    let stated = fixed!(
        r"^\(?([A-Z])(?:[.):,*]|$| (?:is|because|since|-) )|^([a-z])$|\(([A-Z])\)|\b(?:is|[Oo]ption|[Cc]hoice|letter):? \**([A-Z])(?:[.):,*]|$| (?:because|since) )"
    );
    let count = if choices.is_empty() { usize::MAX } else { choices.len() };
    let letter = part.lines().map(tidy).find_map(|line| {
        let letter =
            stated.captures(&line)?.iter().skip(1).flatten().next()?.as_str().to_ascii_uppercase();
        letters().take(count).find(|&it| letter.starts_with(it))
    });
    let named = || letters().zip(choices.iter().map(|it| tidy(it)));
    let by_text = || {
        let whole = named().find(|(_, choice)| choice.to_lowercase() == tidy(part).to_lowercase());
        whole.or_else(|| named().filter(|(_, choice)| mentions(part, choice)).exactly_one().ok())
    };
    letter.or_else(|| Some(by_text()?.0)).filter(|_| !is_list).map(String::from)
}
