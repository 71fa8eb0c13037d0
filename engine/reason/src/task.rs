//! A question with its right answer, and its line of JSON.

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokscope_engine::Message;

use crate::extract::Extractor;
use crate::question::{Matching, Question, letters};
use crate::wording::{mentions, spelling, tidy, without_reasoning};
use crate::{number, pattern, steps};

const EXAMPLE: &str = r#"expected a line such as {"prompt": "What is 2 + 3?", "answer": "5"}"#;

const CHOICES: [&str; 2] = ["choices", "options"];

/// A question, and what counts as its right answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Task {
    /// Its `matching` is set.
    pub question: Question,
    /// As it was given. It is null if there was none, and then no text is right.
    pub answer: Value,
    /// Any of these is right. Each is in the spelling that an extractor gives, or is a pattern.
    accepted: Vec<String>,
}

type Found<T> = Result<T, String>;

impl Task {
    /// From a line with `prompt` or `messages`, `answer`, and any `context`, `choices` and `match`.
    /// `matching` is for a line without `match`; without either, the answer's form decides.
    pub fn from_json(mut fields: Map<String, Value>, matching: Option<Matching>) -> Found<Self> {
        let choices = CHOICES.iter().find_map(|name| fields.get(*name)?.as_array());
        let has_numbers = choices.is_some_and(|all| all.iter().any(Value::is_number));
        let mut question = take_question(&mut fields)?;
        let answer = take(&mut fields, &["answer", "completion"]).unwrap_or_default();
        let own = take(&mut fields, &["match"]).map(|name| {
            let name = name.as_str().map_or_else(|| name.to_string(), str::to_lowercase);
            name.parse().map_err(|cause| format!("in \"match\", {cause}"))
        });
        let answers = match &answer {
            Value::Null => &[],
            Value::Array(all) => &all[..],
            one => std::slice::from_ref(one),
        };
        let matching = own.transpose()?.or(matching).unwrap_or_else(|| match () {
            _ if !question.choices.is_empty() => Matching::Choice,
            _ if !answers.is_empty() && answers.iter().all(is_quantity) => Matching::Numeric,
            _ => Matching::Exact,
        });
        let accepted = answers.iter().map(|it| match matching {
            Matching::Choice => letter_of(it, &question.choices, has_numbers).map(String::from),
            _ => accepted(it, matching),
        });
        let accepted = accepted.collect::<Found<_>>()?;
        (question.matching, question.fields) = (Some(matching), fields);
        Ok(Self { question, answer, accepted })
    }

    /// An error for a task that nothing could answer rightly.
    pub fn check_has_answer(&self) -> Found<()> {
        match self.accepted.is_empty() {
            true => Err(format!("found no \"answer\"; {EXAMPLE}")),
            false => Ok(()),
        }
    }

    /// Whether what a model wrote has the right answer.
    pub fn is_right(&self, text: &str, extractor: &Extractor) -> bool {
        let (found, whole) = (extractor.answer(&self.question, text), without_reasoning(text));
        let is_accepted = |answer: String| self.accepted.contains(&answer);
        match self.question.matching {
            Some(Matching::Regex) => {
                let part = if extractor.is_auto() { Some(whole.trim()) } else { found.as_deref() };
                let mut patterns = self.accepted.iter().flat_map(|it| pattern::compile(it));
                part.is_some_and(|part| patterns.any(|it| it.is_match(part)))
            }
            Some(Matching::Exact) if extractor.is_auto() => {
                let as_json = serde_json::from_str(whole).ok().map(|mut it| spelling(&mut it));
                let is_marked = found.as_ref() != Some(&tidy(whole));
                let sentence = found
                    .as_ref()
                    .filter(|_| is_marked)
                    .map(|it| tidy(&it[steps::split(it).remove(0)]));
                found
                    .into_iter()
                    .chain([tidy(whole)])
                    .chain(as_json)
                    .chain(sentence)
                    .any(is_accepted)
            }
            Some(Matching::Contains) => found.is_some_and(|it| self.is_mentioned_in(&it)),
            _ => found.is_some_and(is_accepted),
        }
    }

    /// Whether a text has a right answer among its words.
    pub fn is_mentioned_in(&self, text: &str) -> bool {
        self.accepted.iter().any(|answer| mentions(text, answer))
    }

    /// A right answer as a model might write it. A pattern is none.
    pub(crate) fn right_text(&self) -> Option<&str> {
        self.accepted
            .first()
            .filter(|_| self.question.matching != Some(Matching::Regex))
            .map(|it| &**it)
    }
}

impl Question {
    /// From a line as [`Task::from_json`] takes it. Any answer is left out.
    pub fn from_json(mut fields: Map<String, Value>) -> Found<Self> {
        let is_typed =
            ["answer", "match"].iter().chain(&CHOICES).any(|name| fields.contains_key(*name));
        match is_typed {
            true => Task::from_json(fields, None).map(|task| task.question),
            false => take_question(&mut fields).map(|question| Self { fields, ..question }),
        }
    }
}

/// The first of these names that has a value. A table that is saved as JSON has null in its empty cells.
fn take(fields: &mut Map<String, Value>, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|name| fields.shift_remove(*name).filter(|it| !it.is_null()))
}

pub fn take_question(fields: &mut Map<String, Value>) -> Found<Question> {
    #[derive(Deserialize)]
    struct Turn {
        role: String,
        content: String,
    }
    let mut question = match take(fields, &["prompt", "messages", "question"]) {
        Some(Value::String(text)) if text.trim().is_empty() => {
            return Err(format!("the prompt is empty; {EXAMPLE}"));
        }
        Some(Value::String(text)) => Question::new(text),
        Some(other) => {
            let turns: Vec<Turn> = serde_json::from_value(other).map_err(|_| {
                r#"expected the prompt to be a text, or a list such as [{"role": "user", "content": "Hello"}]"#
            })?;
            Question::of_messages(
                turns.into_iter().map(|it| Message::new(it.role, it.content)).collect(),
            )?
        }
        None => {
            let names = fields.keys().take(8).map(|name| format!("{name:.40?}")).join(", ");
            return Err(format!("found no \"prompt\" among [{names}]; {EXAMPLE}"));
        }
    };
    if take(fields, &["messages"]).is_some() {
        return Err("found both \"prompt\" and \"messages\"; keep one".into());
    }
    question.document = match take(fields, &["context"]) {
        Some(Value::String(text)) => (!text.is_empty()).then(|| text.into()),
        Some(_) => return Err("expected one text in \"context\"".into()),
        None => None,
    };
    question.choices = match take(fields, &CHOICES) {
        Some(Value::Array(all)) if (2..=letters().count()).contains(&all.len()) => {
            all.iter().map(text_of).collect()
        }
        Some(_) => return Err("expected a list of 2 to 26 texts in \"choices\"".into()),
        None => Vec::new(),
    };
    Ok(question)
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => spelling(&mut other.clone()),
    }
}

/// A worked solution, as in GSM8K, ends with `####` and the answer.
fn stated(answer: &Value) -> String {
    tidy(text_of(answer).rsplit("\n#### ").next().unwrap_or_default())
}

/// Not a code such as 007, nor a date such as 5/12.
fn is_quantity(answer: &Value) -> bool {
    let text = stated(answer);
    let is_code = text.starts_with('0') && text[1..].starts_with(|c: char| c.is_ascii_digit());
    quantity(&text).is_some() && !is_code && !text.contains(['/', 'e', 'E'])
}

fn quantity(text: &str) -> Option<String> {
    number::whole(number::without_latex(text).trim_end_matches(['%', ' ']))
}

fn accepted(answer: &Value, matching: Matching) -> Found<String> {
    let text = stated(answer);
    match matching {
        _ if text_of(answer).trim().is_empty() => {
            Err("the answer is empty; give one, or remove the line".into())
        }
        Matching::Exact | Matching::Contains | Matching::Choice => Ok(text),
        Matching::Regex => pattern::compile(&text_of(answer)).map(|it| it.as_str().into()),
        Matching::Numeric => quantity(&text).ok_or(format!(
            "found the answer {text:.60?}, expected a number; or give the line \"match\": \"exact\""
        )),
    }
}

/// From a letter, a choice's text, or a JSON number that counts the choices from 0. Among choices
/// that are JSON numbers themselves, that could be either.
fn letter_of(answer: &Value, choices: &[String], has_numbers: bool) -> Found<char> {
    let text = stated(answer);
    let offered = || letters().take(if choices.is_empty() { usize::MAX } else { choices.len() });
    let by_letter =
        offered().find(|it| text.trim_matches(['(', ')']).eq_ignore_ascii_case(&it.to_string()));
    let by_text =
        letters().zip(choices).find(|(_, choice)| tidy(choice) == text).map(|(letter, _)| letter);
    let by_index = answer.as_u64().and_then(|index| offered().nth(index as usize));
    let by_text = by_text.filter(|_| by_index.is_none() || has_numbers);
    match [by_letter, by_text, by_index].into_iter().flatten().unique().collect_vec()[..] {
        [letter] => Ok(letter),
        [first, second, ..] => Err(format!(
            "the answer {text:.60} could mean choice {first} or {second}; give {}",
            if has_numbers { "its letter" } else { "its index from 0" }
        )),
        [] => Err(format!(
            "found the answer {text:.60?}, expected a choice's letter, its text, or its index from 0"
        )),
    }
}
