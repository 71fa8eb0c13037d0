//! An answer, how it was reached, and what it cost.

use serde::Serialize;
use tokscope_engine::Finish;

use crate::confidence::Confidence;
use crate::sample::Sample;

/// What a [`Solver`](crate::Solver) found. The lists of other methods than its own are empty.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Solution {
    /// The text that was chosen.
    pub text: String,
    /// What the extractor finds in it.
    pub answer: Option<String>,
    /// The prompt that it continues. Recursive calls have none.
    pub prompt_tokens: Vec<u32>,
    /// Its tokens. The result of recursive calls has none.
    pub tokens: Vec<u32>,
    /// Why it stopped. Recursive calls that met a limit have [`Finish::MaxTokens`].
    pub finish: Finish,
    /// The seed that gives it again, as the first question.
    pub seed: u64,
    /// Prompt tokens that were computed for it, and not found in the cache.
    pub read_tokens: usize,
    /// All that were generated for it, in cancelled samples too.
    pub generated_tokens: usize,
    /// The samples that finished, in the order in which they were started.
    pub samples: Vec<Candidate>,
    /// The winner is first.
    pub votes: Vec<Vote>,
    /// Of refinement.
    pub rounds: Vec<Round>,
    /// The steps of recursive calls, in the order in which they ended.
    pub calls: Vec<Call>,
    /// With a [`Verification`](crate::Verification).
    #[serde(flatten)]
    pub confidence: Option<Confidence>,
    /// How often it was written again from a weak step.
    pub regenerations: usize,
    /// Whether its confidence is too low, under [`Action::Reject`](crate::Action::Reject).
    pub rejected: bool,
}

/// One of several samples.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// What the model wrote.
    pub text: String,
    /// What the extractor finds in it.
    pub answer: Option<String>,
    /// The mean of its tokens' logprobs.
    pub logprob: f64,
    /// In best of N, the weighted sum of its scores.
    pub score: Option<f64>,
}

/// An answer's share of the samples.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Vote {
    /// As the extractor spells it.
    pub answer: String,
    /// The samples that gave it.
    pub count: usize,
}

/// One round of refinement.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Round {
    /// The answer before it.
    pub draft: String,
    /// What the model found wrong with that.
    pub critique: String,
    /// The edit distance from the draft's tokens to the revision's, over the longer one's length.
    pub distance: f64,
}

/// One step of a recursive call.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Call {
    /// 0 in the outermost call.
    pub depth: usize,
    /// What the model wrote.
    pub step: String,
    /// What it was shown of the result.
    pub result: String,
}

impl Solution {
    pub(crate) fn of_text(text: String, finish: Finish) -> Self {
        Self {
            text,
            answer: None,
            prompt_tokens: Vec::new(),
            tokens: Vec::new(),
            finish,
            seed: 0,
            read_tokens: 0,
            generated_tokens: 0,
            samples: Vec::new(),
            votes: Vec::new(),
            rounds: Vec::new(),
            calls: Vec::new(),
            confidence: None,
            regenerations: 0,
            rejected: false,
        }
    }

    pub(crate) fn with_sample(self, sample: Sample) -> Self {
        Self {
            tokens: sample.ids(),
            prompt_tokens: sample.prompt,
            text: sample.text,
            finish: sample.finish,
            ..self
        }
    }
}
