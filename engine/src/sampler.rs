//! Picks the next token from logits.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::error::{Error, Result};

/// How tokens are picked. Start from the default, or from [`Sampling::greedy`], and set fields.
///
/// As in transformers, the temperature applies first, then `top_k`, then `top_p`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always picks the likeliest token. The default is 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. The default is 40.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities reach this sum. The default is 0.95.
    pub top_p: f32,
    /// The same seed gives the same picks from the same logits. The default is 0.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, seed: 0 }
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
}

impl Sampler {
    /// Checks the settings and seeds the generator.
    pub fn new(settings: &Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, seed, .. } = *settings;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Argument(format!(
                "the temperature is {temperature}, expected 0 or more"
            )));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::Argument(format!("top-p is {top_p}, expected 0 to 1")));
        }
        Ok(Self {
            settings: settings.clone(),
            random: Pcg64::seed_from_u64(seed),
            candidates: Vec::new(),
        })
    }

    /// Picks a token. A logit of −∞ bans its token; NaN and +∞ are errors.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.settings;
        let broken = logits
            .iter()
            .fold(false, |any, &logit| any | logit.is_nan() | (logit == f32::INFINITY));
        self.keep_best(logits, if temperature == 0.0 { 1 } else { top_k });
        if broken || self.candidates.is_empty() {
            let problem =
                "the model's logits are not finite; `tokscope verify` finds where that starts";
            return Err(Error::Argument(problem.into()));
        }
        if self.candidates.len() == 1 {
            return Ok(self.candidates[0].1);
        }
        let peak = self.candidates.iter().fold(f32::MIN, |peak, (logit, _)| peak.max(*logit));
        for (value, _) in &mut self.candidates {
            *value = ((*value - peak) / temperature).exp();
        }
        if top_p < 1.0 {
            self.keep_nucleus(top_p);
        }
        let mut left = self.random.random::<f64>() * self.total();
        let picked = self.candidates.iter().find(|(weight, _)| {
            left -= f64::from(*weight);
            left < 0.0
        });
        Ok(picked.unwrap_or(&self.candidates[0]).1)
    }

    /// One pass over the logits, which rarely finds one above the worst kept so far.
    fn keep_best(&mut self, logits: &[f32], count: usize) {
        let count = if count == 0 { logits.len() } else { count.min(logits.len()) };
        let mut floor = f32::NEG_INFINITY;
        self.candidates.clear();
        for (&logit, token) in logits.iter().zip(0..) {
            if logit > floor {
                self.candidates.push((logit, token));
                if self.candidates.len() == 2 * count {
                    floor = self.candidates.select_nth_unstable_by(count - 1, likeliest_first).1.0;
                    self.candidates.truncate(count);
                }
            }
        }
        if count < logits.len() {
            self.candidates.sort_unstable_by(likeliest_first);
            self.candidates.truncate(count);
        }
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

/// Ties go to the lower id, as with PyTorch's `argmax`.
fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    const CHANCES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn frequencies(temperature: f32, top_k: usize, top_p: f32) -> [f32; 5] {
        let mut sampler = Sampler::new(&Sampling { temperature, top_k, top_p, seed: 7 }).unwrap();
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
        for ((temperature, top_k, top_p), weights) in cases {
            let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
            let found = frequencies(temperature, top_k, top_p);
            // Four standard errors.
            assert_abs_diff_eq!(found[..], expected[..], epsilon = 0.01);
            assert_eq!(found.map(|share| share == 0.0), expected.map(|share| share == 0.0));
        }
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
