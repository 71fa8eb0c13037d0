//! What the rounds so far say about one kernel.
//!
//! A process can be slow for its whole life, by where its code and data happen to lie. So the unit
//! of evidence is a round of fresh processes, not a sample.

use super::outcome::{Interval, Measured, Verdict};
use crate::statistics::{median, trimmed_mean_interval};

/// The chance that any interval of a run misses its true ratio.
pub const RISK: f64 = 0.05;
/// The numbers of rounds at which a kernel is judged. The time limit may bring one forward.
const LOOKS: [usize; 10] = [8, 12, 18, 27, 40, 60, 90, 135, 200, 300];
pub const FEWEST_ROUNDS: usize = LOOKS[0];

/// Medians over one round's turns.
#[derive(Clone, Copy)]
pub struct Round {
    pub ratio: f64,
    /// The base's second process over its first.
    pub control: f64,
    pub base_nanoseconds: f64,
}

pub struct Evidence {
    /// As ratios: above the first a kernel is slower, and above the second it fails.
    threshold: f64,
    limit: f64,
    /// The chance that one interval misses its true ratio.
    risk: f64,
    rounds: Vec<Round>,
    /// The rounds that raised a suspicion, which cannot also confirm it.
    suspicious: Option<Vec<Round>>,
    settled: Option<Verdict>,
}

impl Evidence {
    pub fn new(threshold: f64, limit: f64, kernels: usize) -> Self {
        let risk = RISK / (kernels * LOOKS.len()) as f64;
        Self { threshold, limit, risk, rounds: Vec::new(), suspicious: None, settled: None }
    }

    pub fn is_open(&self) -> bool {
        self.settled.is_none()
    }

    pub fn add(&mut self, round: Round) {
        self.rounds.push(round);
        if !LOOKS.contains(&self.rounds.len()) {
            return;
        }
        self.settled = match self.judge(self.rounds.len() == LOOKS[LOOKS.len() - 1]) {
            Some(Verdict::Fail) if self.suspicious.is_none() => {
                self.suspicious = Some(std::mem::take(&mut self.rounds));
                None
            }
            verdict => verdict,
        };
    }

    /// `None` asks for more rounds.
    fn judge(&self, is_last: bool) -> Option<Verdict> {
        let [found, control] = self.intervals(&self.rounds);
        let margin = self.threshold.sqrt();
        let is_steady = control.low <= margin && control.high >= margin.recip();
        let spread = (found.high / found.low).sqrt();
        match (is_steady, is_last) {
            (true, _) if found.high <= self.limit => Some(Verdict::Pass),
            (true, _) if found.low > self.limit => Some(Verdict::Fail),
            // The kernel lies at its limit, and the machine is not to blame.
            (true, true) if spread <= margin => Some(Verdict::Pass),
            (_, true) => Some(Verdict::Inconclusive),
            (_, false) => None,
        }
    }

    fn intervals(&self, rounds: &[Round]) -> [Interval; 2] {
        let of = |pick: fn(&Round) -> f64| {
            let logarithms: Vec<_> = rounds.iter().map(|round| pick(round).ln()).collect();
            let (centre, reach) = trimmed_mean_interval(&logarithms, self.risk);
            // Past a hundredfold the width says nothing more, and JSON has no infinity.
            let reach = reach.min(100f64.ln());
            let [ratio, low, high] = [centre, centre - reach, centre + reach].map(f64::exp);
            Interval { ratio, low, high }
        };
        [of(|round| round.ratio), of(|round| round.control)]
    }

    pub fn conclude(self) -> Measured {
        let is_judged = self.rounds.len() >= FEWEST_ROUNDS;
        let verdict = match self.settled.or_else(|| self.judge(true).filter(|_| is_judged)) {
            Some(Verdict::Fail) if self.suspicious.is_none() => Verdict::Inconclusive,
            verdict => verdict.unwrap_or(Verdict::Inconclusive),
        };
        let earlier = self.suspicious.as_deref().unwrap_or_default();
        let rounds = if is_judged || earlier.is_empty() { &self.rounds } else { earlier };
        let [change, control] = self.intervals(rounds);
        let times: Vec<_> = rounds.iter().map(|round| round.base_nanoseconds).collect();
        let base = median(&times).unwrap_or_default();
        Measured { change, control, verdict, base, rounds: self.rounds.len() + earlier.len() }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    fn verdict(most_rounds: usize, mut round: impl FnMut(usize) -> [f64; 2]) -> Verdict {
        let mut evidence = Evidence::new(1.05, 1.05, 100);
        for index in 0..most_rounds {
            if evidence.is_open() {
                let [ratio, control] = round(index);
                evidence.add(Round { ratio, control, base_nanoseconds: 1.0 });
            }
        }
        evidence.conclude().verdict
    }

    /// Of 200 kernels, those that pass, fail and stay open. One round in ten is ten times noisier.
    fn tally(truth: f64, noise: f64, most_rounds: usize) -> [usize; 3] {
        let mut random = Pcg64::seed_from_u64(7);
        let mut error = || {
            let bell: f64 = (0..3).map(|_| random.random_range(-1.0..1.0)).sum();
            (bell * noise * if random.random_bool(0.1) { 10.0 } else { 1.0 }).exp()
        };
        let verdicts: Vec<_> =
            (0..200).map(|_| verdict(most_rounds, |_| [truth * error(), error()])).collect();
        [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive]
            .map(|wanted| verdicts.iter().filter(|&&found| found == wanted).count())
    }

    #[test]
    fn a_quiet_machine_tells_slower_from_unchanged() {
        assert_eq!(tally(1.0, 0.01, 100), [200, 0, 0]);
        assert_eq!(tally(1.10, 0.01, 100), [0, 200, 0]);
        assert_eq!(tally(1.05, 0.01, 100), [200, 0, 0]);
    }

    #[test]
    fn a_noisy_machine_fails_nothing_and_passes_no_slowdown() {
        let [_, failed, open] = tally(1.0, 0.2, 30);
        assert!(failed == 0 && open > 190);
        assert_eq!(tally(1.10, 0.2, 30)[0], 0);
    }

    #[test]
    fn a_suspect_fails_only_on_new_rounds() {
        let slow_at_first = |index| [if index < FEWEST_ROUNDS { 1.2 } else { 1.0 }, 1.0];
        assert_eq!(verdict(100, slow_at_first), Verdict::Pass);
        assert_eq!(verdict(2 * FEWEST_ROUNDS - 1, |_| [1.2, 1.0]), Verdict::Inconclusive);
        assert_eq!(verdict(2 * FEWEST_ROUNDS, |_| [1.2, 1.0]), Verdict::Fail);
    }

    #[test]
    fn a_base_that_differs_from_itself_decides_nothing() {
        for round in [[1.2, 1.2], [1.0, 0.9]] {
            assert_eq!(verdict(1000, |_| round), Verdict::Inconclusive);
        }
    }
}
