//! The examples that a scorer is trained on: labelled by rules, or read from a line of JSON.

use serde_json::{Map, Value};

use super::Unit;
use crate::arithmetic;
use crate::extract::Extractor;
use crate::question::Question;
use crate::task::{Task, take_question};

/// What a scorer learns from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Labelled {
    /// What was asked.
    pub question: Question,
    /// Each step, or the whole answer, and whether it is right.
    pub parts: Vec<(String, bool)>,
}

impl Labelled {
    /// Labels what a model wrote by rules. A step is wrong if its arithmetic is, and the last step
    /// also if the answer is.
    pub fn by_rules(task: &Task, text: &str, extractor: &Extractor, unit: Unit) -> Self {
        let label = |part: &str| {
            (part.to_owned(), unit == Unit::Answer || arithmetic::check(part) != Some(false))
        };
        let mut parts: Vec<_> = unit.parts(text).into_iter().map(label).collect();
        parts.last_mut().expect("a text has a step").1 &= task.is_right(text, extractor);
        Self { question: task.question.clone(), parts }
    }

    /// From a line with `completions` and `labels`, with `completion` and `label`, or with `chosen`
    /// and `rejected`. It is empty for a line with none of those.
    pub fn from_json(mut fields: Map<String, Value>, unit: Unit) -> Result<Vec<Self>, String> {
        let has = |name| fields.get(name).is_some_and(|it| !it.is_null());
        if !["labels", "label", "rejected"].into_iter().any(has) {
            return Ok(Vec::new());
        }
        let question = take_question(&mut fields)?;
        let answers = labelled_parts(&Value::Object(fields)).ok_or(
            r#"expected "completions" with as many "labels", "completion" with a "label", or "chosen" and "rejected"; texts are strings, and labels true or false"#,
        )?;
        let example = |parts: Vec<(String, bool)>| {
            let whole = || parts.iter().map(|(text, _)| &**text).collect::<Vec<_>>().join("\n");
            let parts = match unit {
                Unit::Answer => vec![(whole(), parts.iter().all(|(_, is_right)| *is_right))],
                Unit::Step => parts,
            };
            Self { question: question.clone(), parts }
        };
        Ok(answers.into_iter().map(example).collect())
    }
}

fn labelled_parts(line: &Value) -> Option<Vec<Vec<(String, bool)>>> {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let label = |value: &Value| {
        value.as_bool().or(value.as_f64().filter(|it| [0.0, 1.0].contains(it)).map(|it| it == 1.0))
    };
    if let Some(labels) = line["labels"].as_array() {
        let steps = line["completions"]
            .as_array()
            .filter(|it| it.len() == labels.len() && !it.is_empty())?;
        let parts =
            steps.iter().zip(labels).map(|(step, is_right)| text(step).zip(label(is_right)));
        return Some(vec![parts.collect::<Option<_>>()?]);
    }
    match text(&line["rejected"]) {
        Some(rejected) => Some(vec![vec![(text(&line["chosen"])?, true)], vec![(rejected, false)]]),
        None => Some(vec![vec![(text(&line["completion"])?, label(&line["label"])?)]]),
    }
}
