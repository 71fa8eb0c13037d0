//! Chooses how many tokens to guess, from the clock.
//!
//! Costs are in *steps*, the time of decoding one token plainly. Guessing is paid from a purse,
//! which gets what guessing saves and a small allowance for each token. A guess is never longer
//! than the purse could pay for if all of it were wrong, so losses stay within the allowance.

/// For each token, in steps.
const ALLOWANCE: f64 = 0.03;
/// A request gets the allowance for up to this many tokens in advance.
const ADVANCE_TOKENS: usize = 64;
/// Older savings are not gambled.
const FULL_PURSE: f64 = 12.0;
/// What checking is assumed to cost at first, and again after a long pause: for any guess at all,
/// and for each of its tokens.
const USUAL_COSTS: [f64; 2] = [0.15, 0.12];
/// At this length, a surprise in a guess's time is put down to those two equally.
const BALANCED_LENGTH: f64 = 3.0;
const PLAIN_STEPS_KEPT: usize = 5;
/// The time of a step drifts, so it is measured again at least this often.
const MOST_GUESSES_IN_A_ROW: usize = 24;

pub(super) struct Pacer {
    /// Those of the latest plain steps, the newest last.
    plain_seconds: Vec<f64>,
    /// Of one token from a draft model.
    drafting_cost: f64,
    /// Of any guess, and of guessing and checking each token.
    costs: [f64; 2],
    purse: f64,
    /// Tokens whose allowance has been paid already.
    advanced: usize,
    guesses_in_a_row: usize,
}

fn usual_costs(drafting_cost: f64) -> [f64; 2] {
    [USUAL_COSTS[0], USUAL_COSTS[1] + drafting_cost]
}

impl Pacer {
    pub fn new(drafting_cost: f64) -> Self {
        Self {
            plain_seconds: Vec::new(),
            drafting_cost,
            costs: usual_costs(drafting_cost),
            purse: 0.0,
            advanced: 0,
            guesses_in_a_row: 0,
        }
    }

    pub fn begin_request(&mut self, most_tokens: usize) {
        self.advanced = most_tokens.min(ADVANCE_TOKENS);
        (self.purse, self.guesses_in_a_row) = (ALLOWANCE * self.advanced as f64, 0);
        self.plain_seconds.clear();
    }

    /// The lower median of the latest few, since too long a step would make guessing look better
    /// than it is.
    fn step_seconds(&self) -> Option<f64> {
        let mut sorted = self.plain_seconds.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted.len() > 1).then(|| sorted[(sorted.len() - 1) / 2])
    }

    fn cost(&self, length: usize) -> f64 {
        self.costs[0] + self.costs[1] * length as f64
    }

    fn reading_cost(&self, tokens: usize) -> f64 {
        tokens as f64 * self.drafting_cost * USUAL_COSTS[1]
    }

    /// `chances` has each token's chance of being right if those before it are. Any guess first
    /// has a draft model read `backlog` tokens.
    pub fn length(&self, chances: &[f64], backlog: usize) -> usize {
        if self.step_seconds().is_none() || self.guesses_in_a_row >= MOST_GUESSES_IN_A_ROW {
            return 0;
        }
        let (mut best, mut all_right, mut tokens) = ((0, 1.0), 1.0, 1.0);
        for (length, chance) in (1..).zip(chances) {
            let cost = self.cost(length);
            if cost + self.reading_cost(backlog) > self.purse {
                break;
            }
            all_right *= chance;
            tokens += all_right;
            if tokens / (1.0 + cost) > best.1 {
                best = (length, tokens / (1.0 + cost));
            }
        }
        best.0
    }

    /// A step fed `extra` tokens beyond one, and picked `picked`. Its time includes the catching up.
    pub fn record(&mut self, extra: usize, picked: usize, seconds: f64, caught_up: usize) {
        let prepaid = picked.min(self.advanced);
        self.advanced -= prepaid;
        self.purse += ALLOWANCE * (picked - prepaid) as f64;
        if extra == 0 {
            self.plain_seconds
                .drain(..self.plain_seconds.len().saturating_sub(PLAIN_STEPS_KEPT - 1));
            self.plain_seconds.push(seconds);
            for (cost, usual) in self.costs.iter_mut().zip(usual_costs(self.drafting_cost)) {
                *cost += 0.02 * (usual - *cost).min(0.0);
            }
            self.guesses_in_a_row = 0;
        } else if let Some(step) = self.step_seconds() {
            let (expected, length) = (self.cost(extra), extra as f64);
            let found = seconds / step - self.reading_cost(caught_up) - 1.0;
            let change = 0.3 * (found.min(2.0 * expected) - expected);
            let fixed_share = (1.0 + (length / BALANCED_LENGTH).powi(2)).recip();
            self.costs[0] = (self.costs[0] + change * fixed_share).max(0.0);
            self.costs[1] = (self.costs[1] + change * (1.0 - fixed_share) / length).max(0.02);
            self.purse += picked as f64 - seconds / step;
            self.guesses_in_a_row += 1;
        }
        self.purse = self.purse.min(FULL_PURSE);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Tokens for each step's time, on a made-up clock.
    fn speed(tokens: usize, cost: f64, believed: f64, real: f64) -> f64 {
        let (mut pacer, mut random) = (Pacer::new(0.0), rand_pcg::Pcg64::seed_from_u64(1));
        let (mut done, mut time) = (0, 0.0);
        pacer.begin_request(tokens);
        while done < tokens {
            let length = pacer.length(&[believed; 15], 0);
            let picked = 1 + (0..length).take_while(|_| random.random_bool(real)).count();
            let seconds = 1.0 + cost * length as f64;
            pacer.record(length, picked, seconds, 0);
            (done, time) = (done + picked, time + seconds);
        }
        done as f64 / time
    }

    #[test]
    fn confident_wrong_guesses_lose_under_five_percent() {
        for (tokens, cost) in [(32, 0.1), (64, 0.2), (256, 0.5), (1000, 1.0), (1000, 0.05)] {
            assert!(speed(tokens, cost, 0.95, 0.0) > 0.95, "{tokens} {cost}");
        }
    }

    #[test]
    fn good_guesses_grow_long() {
        assert!(speed(500, 0.1, 0.9, 0.9) > 2.8);
        assert!(speed(500, 0.9, 0.5, 0.5) > 0.96);
    }
}
