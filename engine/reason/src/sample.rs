//! What a model wrote, with the logprob of each token.

use serde::Serialize;
use tokscope_engine::Finish;

/// One generated token.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SampledToken {
    /// Its index in the vocabulary.
    pub id: u32,
    /// The text that it completes.
    pub text: String,
    /// The model's own, before any temperature or filter.
    pub logprob: f32,
}

/// One continuation of a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// With any end token.
    pub tokens: Vec<SampledToken>,
    /// The tokens' texts, joined.
    pub text: String,
    /// Why it stopped.
    pub finish: Finish,
}

impl Sample {
    /// Its tokens' ids.
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|it| it.id).collect()
    }

    /// The mean of its tokens' logprobs.
    pub fn logprob(&self) -> f64 {
        mean_logprob(&self.tokens)
    }
}

pub fn mean_logprob(tokens: &[SampledToken]) -> f64 {
    tokens.iter().map(|it| f64::from(it.logprob)).sum::<f64>() / tokens.len().max(1) as f64
}
