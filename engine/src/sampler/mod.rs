//! Picks the next token from logits.

pub(crate) mod ranking;
mod settings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashMap;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_base::{Error, Result};

use ranking::{Candidate, keep_best, likeliest_first};
pub use settings::Sampling;

/// The likeliest tokens that are weighed when nothing is filtered.
const HEAD: usize = 128;

/// A [`Sampling`] with its random state.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    random: Pcg64,
    candidates: Vec<Candidate>,
    /// The prompt, then the picks.
    history: Vec<u32>,
    prompt_len: usize,
}

impl Sampler {
    /// Checks the settings and seeds the generator.
    pub fn new(settings: &Sampling) -> Result<Self> {
        settings.check()?;
        Ok(Self {
            settings: settings.clone(),
            random: Pcg64::seed_from_u64(settings.seed),
            candidates: Vec::new(),
            history: Vec::new(),
            prompt_len: 0,
        })
    }

    /// Starts a sequence, for the penalties.
    pub fn note_prompt(&mut self, tokens: &[u32]) {
        self.history = tokens.to_vec();
        self.prompt_len = tokens.len();
    }

    /// Picks a token. A logit of −∞ bans its token; NaN and +∞ are errors.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let token = self.pick(&self.adjusted(logits))?;
        self.note(token);
        Ok(token)
    }

    /// Counts a token as picked, for the penalties.
    pub(crate) fn note(&mut self, token: u32) {
        self.history.push(token);
    }

    /// The logits after the penalties and the bias.
    pub(crate) fn adjusted<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut logits = self.penalised(logits).map_or(Cow::Borrowed(logits), Cow::Owned);
        for &(token, bias) in &self.settings.logit_bias {
            logits.to_mut().get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        logits
    }

    /// The logits after the penalties, or `None` if there are no penalties.
    fn penalised(&self, logits: &[f32]) -> Option<Vec<f32>> {
        let Sampling {
            repetition_penalty,
            repetition_window,
            presence_penalty,
            frequency_penalty,
            ..
        } = self.settings;
        if (repetition_penalty, presence_penalty, frequency_penalty) == (1.0, 0.0, 0.0) {
            return None;
        }
        let counts = |tokens: &[u32]| {
            let mut counts = HashMap::<usize, f32>::new();
            for &token in tokens.iter().filter(|&&token| (token as usize) < logits.len()) {
                *counts.entry(token as usize).or_default() += 1.0;
            }
            counts
        };
        let mut logits = logits.to_vec();
        for token in counts(&self.history[self.history.len().saturating_sub(repetition_window)..])
            .into_keys()
        {
            let logit = &mut logits[token];
            *logit = if *logit > 0.0 {
                *logit / repetition_penalty
            } else {
                *logit * repetition_penalty
            };
        }
        for (token, count) in counts(&self.history[self.prompt_len..]) {
            logits[token] -= presence_penalty + count * frequency_penalty;
        }
        Some(logits)
    }

    /// Draws from [adjusted](Self::adjusted) logits.
    pub(crate) fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let broken = logits
            .iter()
            .fold(false, |any, &logit| any | logit.is_nan() | (logit == f32::INFINITY));
        let is_unfiltered = (top_k, top_p, min_p) == (0, 1.0, 0.0) && logits.len() > HEAD;
        let count = if is_unfiltered { HEAD } else { top_k };
        keep_best(&mut self.candidates, logits, if temperature == 0.0 { 1 } else { count });
        if broken || self.candidates.is_empty() {
            let problem = "the model's logits are not finite; the verifier finds where that starts";
            return Err(Error::Argument(problem.into()));
        }
        if self.candidates.len() == 1 {
            return Ok(self.candidates[0].token);
        }
        let max = self.candidates.iter().fold(f32::MIN, |max, it| max.max(it.score));
        let last = self.candidates[self.candidates.len() - 1];
        let weight = |logit: f32| ((logit - max) / temperature).exp();
        self.candidates.iter_mut().for_each(|it| it.score = weight(it.score));
        let has_tail = is_unfiltered && self.candidates.len() == HEAD;
        if has_tail && let Some(token) = self.draw_from_tail(logits, last, weight) {
            return Ok(token);
        }
        if top_p < 1.0 {
            self.keep_nucleus(top_p);
        }
        // The likeliest has a weight of 1.
        self.candidates.retain(|it| it.score >= min_p);
        let mut left = self.random.random::<f64>() * self.total();
        let picked = self.candidates.iter().find(|it| {
            left -= f64::from(it.score);
            left < 0.0
        });
        Ok(picked.unwrap_or(&self.candidates[0]).token)
    }

    /// Rejection sampling, which spares weighing the whole vocabulary: every token after the `last`
    /// candidate is offered at that one's weight, and kept in proportion to its own. `None` if the
    /// draw falls among the candidates.
    fn draw_from_tail(
        &mut self,
        logits: &[f32],
        last: Candidate,
        weight: impl Fn(f32) -> f32,
    ) -> Option<u32> {
        let head = self.total();
        let bound = f64::from(weight(last.score));
        while self.random.random::<f64>() * (head + bound * logits.len() as f64) >= head {
            let token = self.random.random_range(0..logits.len() as u32);
            let logit = logits[token as usize];
            if likeliest_first(&Candidate { score: logit, token }, &last).is_gt()
                && self.random.random::<f64>() * bound < f64::from(weight(logit))
            {
                return Some(token);
            }
        }
        None
    }

    fn keep_nucleus(&mut self, top_p: f32) {
        let total = self.total();
        // Tokens this unlikely cannot add up to the excluded share, so they need no sorting.
        let floor = 0.5 * total * f64::from(1.0 - top_p) / self.candidates.len() as f64;
        self.candidates.retain(|it| f64::from(it.score) >= floor);
        self.candidates.sort_unstable_by(likeliest_first);
        let mut left = total * f64::from(top_p);
        let last = self.candidates.iter().position(|it| {
            left -= f64::from(it.score);
            left <= 0.0
        });
        self.candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
    }

    fn total(&self) -> f64 {
        self.candidates.iter().map(|it| f64::from(it.score)).sum()
    }
}
