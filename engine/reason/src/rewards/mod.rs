//! Scores for answers, in a weighted mix: to choose among samples, and to train on.

mod gain;
mod rules;
mod spec;

use itertools::Itertools;
use serde_json::{Map, Value, json};
use tokscope_base::{Error, Result};

use crate::question::Question;
use crate::sample::Sample;
use crate::task::Task;
pub use spec::{Resources, RewardSpec};

/// An answer to be scored.
#[derive(Clone, Copy, Debug)]
pub struct Attempt<'a> {
    /// What was asked.
    pub question: &'a Question,
    /// The same with its right answer. Only training has it.
    pub task: Option<&'a Task>,
    /// What the model wrote.
    pub sample: &'a Sample,
}

impl Attempt<'_> {
    /// The arguments of a reward function in TRL's form: `prompts`, `completions`, `completion_ids`
    /// and each other field of the tasks, as lists with an item for each attempt.
    pub fn keywords(attempts: &[Self]) -> Map<String, Value> {
        let mut all = Map::new();
        let mut add = |name: &str, of: &dyn Fn(&Self) -> Value| {
            all.insert(name.into(), attempts.iter().map(of).collect());
        };
        for name in attempts.iter().flat_map(|it| it.question.fields.keys()).unique() {
            add(name, &|it| json!(it.question.fields.get(name)));
        }
        if attempts.iter().any(|it| it.task.is_some()) {
            add("answer", &|it| json!(it.task.map(|task| &task.answer)));
        }
        add("prompts", &|it| json!(it.question.text()));
        add("completions", &|it| json!(it.sample.text));
        add("completion_ids", &|it| json!(it.sample.ids()));
        all
    }
}

/// Gives a score to each attempt. More is better. A closure of this form is one too.
pub trait Reward {
    /// Attempts at one question lie together.
    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>>;

    /// Changes with whatever its scores depend on besides its name, so that training does not
    /// resume across such a change.
    fn version(&self) -> String {
        String::new()
    }
}

/// A reward, with a version of its own.
struct Versioned<R>(R, String);

impl<R: Reward> Reward for Versioned<R> {
    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>> {
        self.0.score(attempts)
    }

    fn version(&self) -> String {
        self.1.clone()
    }
}

impl<F: FnMut(&[Attempt<'_>]) -> Result<Vec<f64>>> Reward for F {
    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>> {
        self(attempts)
    }
}

/// A weighted sum of rewards. The default has none.
#[derive(Default)]
pub struct Rewards<'a>(Vec<(String, f64, Box<dyn Reward + 'a>)>);

/// One attempt's scores.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The weighted sum.
    pub total: f64,
    /// Each reward's own, without its weight.
    pub each: Vec<f64>,
}

impl<'a> Rewards<'a> {
    /// Adds one. Its name is for messages, and tells runs of training apart.
    pub fn add(&mut self, name: impl Into<String>, weight: f64, reward: impl Reward + 'a) {
        self.0.push((name.into(), weight, Box::new(reward)));
    }

    /// Each one's name, weight and [version](Reward::version).
    pub fn described(&self) -> Vec<(&str, f64, String)> {
        self.0.iter().map(|(name, weight, reward)| (&**name, *weight, reward.version())).collect()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A score that is missing or not finite is an error.
    pub fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<Scores>> {
        let mut all = vec![Scores::default(); attempts.len()];
        for (name, weight, reward) in &mut self.0 {
            let found = reward.score(attempts)?;
            let refuse = |gave: String| {
                Err(Error::Argument(format!(
                    "{name} gave {gave}; expected one finite number for each"
                )))
            };
            if found.len() != attempts.len() {
                return refuse(format!(
                    "{} scores for {} completions",
                    found.len(),
                    attempts.len()
                ));
            }
            for (scores, score) in all.iter_mut().zip(found) {
                scores.total += *weight * score;
                scores.each.push(score);
                if !scores.total.is_finite() {
                    return refuse(format!("{score} for a completion"));
                }
            }
        }
        Ok(all)
    }
}

impl std::fmt::Debug for Rewards<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.described()).finish()
    }
}

/// A reward that looks at one attempt at a time.
fn each(mut score: impl FnMut(&Attempt<'_>) -> Result<f64>) -> impl Reward {
    move |attempts: &[Attempt<'_>]| attempts.iter().map(&mut score).collect()
}

fn task_of<'a>(attempt: &Attempt<'a>) -> Result<&'a Task> {
    attempt.task.ok_or(Error::Argument(
        "this reward needs the right answer, so it is only for training".into(),
    ))
}
