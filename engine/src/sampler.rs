//! Picks the next token from logits.

use std::collections::HashMap;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::error::{Error, Result};

/// The likeliest tokens that are weighed when nothing is filtered.
const HEAD: usize = 128;

/// How tokens are picked. Start from the default, or from [`Sampling::greedy`], and set fields.
///
/// As in transformers, the penalties apply first, then the temperature, `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always picks the likeliest token. The default is 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. The default is 40.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities reach this sum. The default is 0.95.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest. The default is 0.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens that are in the
    /// prompt or have been picked. The default is 1.
    pub repetition_penalty: f32,
    /// Only this many of the latest tokens count for it. The default is all.
    pub repetition_window: usize,
    /// Taken once off the logit of each token that has been picked. The default is 0.
    pub presence_penalty: f32,
    /// Taken off once for each time that it was picked. The default is 0.
    pub frequency_penalty: f32,
    /// The same seed gives the same picks from the same logits. The default is 0.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: usize::MAX,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }
}

/// A [`Sampling`] with its random state.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    random: Pcg64,
    /// A logit, later a weight, and its token.
    candidates: Vec<(f32, u32)>,
    /// The prompt, then the picks.
    history: Vec<u32>,
    prompt_len: usize,
}

impl Sampler {
    /// Checks the settings and seeds the generator.
    pub fn new(settings: &Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, min_p, repetition_penalty, seed, .. } = *settings;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Argument(format!(
                "the temperature is {temperature}, expected 0 or more"
            )));
        }
        for (name, value, range) in [
            ("top-p", top_p, 0.0..=1.0),
            ("min-p", min_p, 0.0..=1.0),
            ("the repetition penalty", repetition_penalty, 0.001..=1000.0),
            ("the presence penalty", settings.presence_penalty, -1000.0..=1000.0),
            ("the frequency penalty", settings.frequency_penalty, -1000.0..=1000.0),
        ] {
            if !range.contains(&value) {
                let (low, high) = range.into_inner();
                return Err(Error::Argument(format!(
                    "{name} is {value}, expected {low} to {high}"
                )));
            }
        }
        Ok(Self {
            settings: settings.clone(),
            random: Pcg64::seed_from_u64(seed),
            candidates: Vec::new(),
            history: Vec::new(),
            prompt_len: 0,
        })
    }

    /// Starts a sequence, for the penalties.
    pub fn note_prompt(&mut self, tokens: &[u32]) {
        (self.history, self.prompt_len) = (tokens.to_vec(), tokens.len());
    }

    /// Picks a token. A logit of −∞ bans its token; NaN and +∞ are errors.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let token = self.pick(self.penalised(logits).as_deref().unwrap_or(logits))?;
        self.history.push(token);
        Ok(token)
    }

    /// `None` if there are no penalties.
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

    fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let broken = logits
            .iter()
            .fold(false, |any, &logit| any | logit.is_nan() | (logit == f32::INFINITY));
        let is_unfiltered = (top_k, top_p, min_p) == (0, 1.0, 0.0) && logits.len() > HEAD;
        let count = if is_unfiltered { HEAD } else { top_k };
        keep_best(&mut self.candidates, logits, if temperature == 0.0 { 1 } else { count });
        if broken || self.candidates.is_empty() {
            let problem =
                "the model's logits are not finite; `tokscope verify` finds where that starts";
            return Err(Error::Argument(problem.into()));
        }
        if self.candidates.len() == 1 {
            return Ok(self.candidates[0].1);
        }
        let peak = self.candidates.iter().fold(f32::MIN, |peak, (logit, _)| peak.max(*logit));
        let (last, weight) = (self.candidates[self.candidates.len() - 1], |logit: f32| {
            ((logit - peak) / temperature).exp()
        });
        self.candidates.iter_mut().for_each(|(value, _)| *value = weight(*value));
        if is_unfiltered && let Some(token) = self.draw_from_tail(logits, last, weight) {
            return Ok(token);
        }
        if top_p < 1.0 {
            self.keep_nucleus(top_p);
        }
        // The likeliest has a weight of 1.
        self.candidates.retain(|(weight, _)| *weight >= min_p);
        let mut left = self.random.random::<f64>() * self.total();
        let picked = self.candidates.iter().find(|(weight, _)| {
            left -= f64::from(*weight);
            left < 0.0
        });
        Ok(picked.unwrap_or(&self.candidates[0]).1)
    }

    /// Rejection sampling, which spares weighing the whole vocabulary: every token after the `last`
    /// candidate is offered at that one's weight, and kept in proportion to its own. `None` if the
    /// draw falls among the candidates.
    fn draw_from_tail(
        &mut self,
        logits: &[f32],
        last: (f32, u32),
        weight: impl Fn(f32) -> f32,
    ) -> Option<u32> {
        let (head, bound) = (self.total(), f64::from(weight(last.0)));
        while self.random.random::<f64>() * (head + bound * logits.len() as f64) >= head {
            let token = self.random.random_range(0..logits.len() as u32);
            let logit = logits[token as usize];
            if likeliest_first(&(logit, token), &last).is_gt()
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
        self.candidates.retain(|(weight, _)| f64::from(*weight) >= floor);
        self.candidates.sort_unstable_by(likeliest_first);
        let mut left = total * f64::from(top_p);
        let last = self.candidates.iter().position(|(weight, _)| {
            left -= f64::from(*weight);
            left <= 0.0
        });
        self.candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
    }

    fn total(&self) -> f64 {
        self.candidates.iter().map(|(weight, _)| f64::from(*weight)).sum()
    }
}

/// What is taken off every logit to give a log-probability.
pub(crate) fn log_sum(logits: &[f32]) -> f64 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(peak) + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
}

/// The greatest logits with their tokens, in order.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<(f32, u32)> {
    let mut best = Vec::new();
    keep_best(&mut best, logits, count.max(1));
    best.sort_unstable_by(likeliest_first);
    best.truncate(count);
    best
}

/// One pass over the logits, which rarely finds one above the worst kept so far.
fn keep_best(candidates: &mut Vec<(f32, u32)>, logits: &[f32], count: usize) {
    let count = if count == 0 { logits.len() } else { count.min(logits.len()) };
    let mut floor = f32::NEG_INFINITY;
    candidates.clear();
    for (&logit, token) in logits.iter().zip(0..) {
        if logit > floor {
            candidates.push((logit, token));
            if candidates.len() == 2 * count {
                floor = candidates.select_nth_unstable_by(count - 1, likeliest_first).1.0;
                candidates.truncate(count);
            }
        }
    }
    if count < logits.len() {
        candidates.sort_unstable_by(likeliest_first);
        candidates.truncate(count);
    }
}

/// Ties go to the lower id, as with PyTorch's `argmax`.
fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    const CHANCES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn frequencies(temperature: f32, top_k: usize, top_p: f32, min_p: f32) -> [f32; 5] {
        let mut sampler = Sampler::new(&Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            seed: 7,
            ..Sampling::default()
        })
        .unwrap();
        let mut seen = [0.0; 5];
        for _ in 0..40_000 {
            seen[sampler.sample(&CHANCES.map(f32::ln)).unwrap() as usize] += 1.0;
        }
        seen.map(|count| count / 40_000.0)
    }

    #[test]
    fn picks_follow_the_filtered_distribution() {
        let cases = [
            ((1.0, 0, 1.0), CHANCES),
            ((0.5, 0, 1.0), CHANCES.map(|chance| chance * chance)),
            ((1.0, 2, 1.0), [0.0, 0.4, 0.0, 0.3, 0.0]),
            ((1.0, 0, 0.8), [0.0, 0.4, 0.0, 0.3, 0.15]),
            ((1.0, 3, 0.8), [0.0, 0.4, 0.0, 0.3, 0.0]),
            ((1.0, 99, 0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
            ((0.0, 0, 1.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        let with_min_p = [
            ((1.0, 0, 1.0, 0.3), [0.0, 0.4, 0.0, 0.3, 0.15]),
            ((0.5, 0, 1.0, 0.3), [0.0, 0.16, 0.0, 0.09, 0.0]),
        ];
        let cases = cases.map(|((temperature, top_k, top_p), weights)| {
            ((temperature, top_k, top_p, 0.0), weights)
        });
        for ((temperature, top_k, top_p, min_p), weights) in cases.into_iter().chain(with_min_p) {
            let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
            let found = frequencies(temperature, top_k, top_p, min_p);
            // Four standard errors.
            assert_abs_diff_eq!(found[..], expected[..], epsilon = 0.01);
            assert_eq!(found.map(|share| share == 0.0), expected.map(|share| share == 0.0));
        }
    }

    #[test]
    fn unfiltered_picks_reach_the_unlikely_tokens_as_often_as_they_should() {
        // Four kinds of 100 tokens, so that the likeliest 128 end among equals.
        let shares = [0.1, 0.6, 0.0, 0.3f32];
        let logits: Vec<_> = (0..400).map(|token| shares[token % 4].ln()).collect();
        let settings = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, ..Sampling::default() };
        let (mut sampler, mut seen) = (Sampler::new(&settings).unwrap(), [0.0; 4]);
        for _ in 0..40_000 {
            seen[sampler.sample(&logits).unwrap() as usize % 4] += 1.0 / 40_000.0;
        }
        assert_abs_diff_eq!(seen[..], shares[..], epsilon = 0.01);
        assert_eq!(seen[2], 0.0);
    }

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let picks = |change: fn(&mut Sampling), logits: [f32; 3]| {
            let mut settings = Sampling::greedy();
            change(&mut settings);
            let mut sampler = Sampler::new(&settings).unwrap();
            sampler.note_prompt(&[0, 0, 99]);
            [(); 4].map(|()| sampler.sample(&logits).unwrap())
        };
        assert_eq!(picks(|it| it.repetition_penalty = 2.0, [4.0, 3.0, 1.0]), [1, 0, 0, 0]);
        assert_eq!(picks(|it| it.repetition_penalty = 2.0, [-2.0, -3.0, -9.0]), [1, 0, 0, 0]);
        assert_eq!(
            picks(|it| (it.repetition_penalty, it.repetition_window) = (2.0, 1), [4.0, 3.0, 1.0]),
            [0, 1, 0, 1]
        );
        assert_eq!(picks(|it| it.presence_penalty = 1.5, [4.0, 3.0, 1.0]), [0, 1, 0, 0]);
        assert_eq!(picks(|it| it.frequency_penalty = 0.6, [4.0, 3.0, 1.0]), [0, 0, 1, 0]);
    }

    #[test]
    fn the_seed_decides_the_picks() {
        let picks = |seed| {
            let mut sampler = Sampler::new(&Sampling { seed, ..Sampling::default() }).unwrap();
            [(); 30].map(|()| sampler.sample(&CHANCES).unwrap())
        };
        assert_eq!(picks(1), picks(1));
        assert_ne!(picks(1), picks(2));
    }

    #[test]
    fn greedy_breaks_ties_towards_the_lower_id() {
        let mut sampler = Sampler::new(&Sampling::greedy()).unwrap();
        assert_eq!(sampler.sample(&[f32::NEG_INFINITY, 2.0, 1.0, 2.0]).unwrap(), 1);
    }

    #[test]
    fn broken_logits_and_settings_are_errors() {
        let mut sampler = Sampler::new(&Sampling::greedy()).unwrap();
        for logits in [&[1.0, f32::NAN][..], &[f32::INFINITY], &[f32::NEG_INFINITY], &[]] {
            assert!(sampler.sample(logits).is_err());
        }
        assert!(Sampler::new(&Sampling { temperature: -1.0, ..Sampling::default() }).is_err());
        assert!(Sampler::new(&Sampling { top_p: f32::NAN, ..Sampling::default() }).is_err());
    }
}
