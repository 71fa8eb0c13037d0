//! Dense verification: how sure each token and each step of an answer is.

use serde::Serialize;
use tokscope_base::Result;

use crate::question::Question;
use crate::sample::{Sample, SampledToken, mean_logprob};
use crate::scorer::Scorer;
use crate::steps::Combine;
use crate::{arithmetic, steps};

/// A line or a sentence of an answer, or a step of a recursive call.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// What the model wrote.
    pub text: String,
    /// A token's confidence is the exponential of its logprob.
    pub tokens: Vec<SampledToken>,
    /// The geometric mean of its tokens' probabilities.
    pub probability: f64,
    /// A step scorer's chance that it is right.
    pub score: Option<f64>,
    /// Whether what could be computed in it came out right.
    pub computed: Option<bool>,
    /// 0 if it did not, and otherwise the geometric mean of `probability` and any `score`.
    pub confidence: f64,
}

/// How sure an answer is.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Confidence {
    /// Its steps' confidences, combined.
    pub confidence: f64,
    /// In order.
    pub steps: Vec<Step>,
}

impl Step {
    pub(crate) fn new(text: &str, tokens: &[SampledToken], computed: Option<bool>) -> Self {
        let probability = mean_logprob(tokens).exp();
        let confidence = if computed == Some(false) { 0.0 } else { probability };
        Self {
            text: text.into(),
            tokens: tokens.into(),
            probability,
            score: None,
            computed,
            confidence,
        }
    }

    /// A token belongs to the step in which its text starts.
    pub(crate) fn all_of(Sample { text, tokens, .. }: &Sample) -> Vec<Self> {
        let (mut left, mut start) = (&tokens[..], 0);
        let step = |range: std::ops::Range<usize>| {
            let mut count = 0;
            while count < left.len() && (start < range.end || range.end == text.len()) {
                start += left[count].text.len();
                count += 1;
            }
            let own = left.split_off(..count).expect("it was counted");
            Self::new(&text[range.clone()], own, arithmetic::check(&text[range]))
        };
        steps::split(text).into_iter().map(step).collect()
    }
}

impl Confidence {
    pub(crate) fn new(
        question: &Question,
        mut steps: Vec<Step>,
        scorer: Option<&mut Scorer>,
        combine: Combine,
    ) -> Result<Self> {
        if let Some(scorer) = scorer {
            let scores =
                scorer.score_parts(question, &Vec::from_iter(steps.iter().map(|it| &*it.text)))?;
            for (step, score) in steps.iter_mut().zip(scores) {
                (step.score, step.confidence) = (Some(score), (step.confidence * score).sqrt());
            }
        }
        let each: Vec<_> = steps.iter().map(|it| it.confidence).collect();
        Ok(Self { confidence: combine.of(&each).unwrap_or(0.0), steps })
    }

    /// The first step under the threshold. If only their combination is under it, the weakest.
    pub(crate) fn first_weak(&self, threshold: f64) -> usize {
        let each = || self.steps.iter().map(|it| it.confidence);
        let least = each().fold(f64::INFINITY, f64::min);
        each().position(|it| it < threshold || it == least).unwrap_or(0)
    }
}
