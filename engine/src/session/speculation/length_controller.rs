//! Chooses how many tokens to draft, from the clock.
//!
//! Costs are in *steps*, the time of decoding one token plainly. Drafting is paid from a budget,
//! which gets what drafting saves and a small allowance for each token. A draft is never longer
//! than the budget could pay for if all of it were wrong, so losses stay within the allowance.

/// What each generated token adds to the budget, in steps.
const ALLOWANCE: f64 = 0.03;
/// A request gets the allowance for up to this many tokens in advance.
const ADVANCE_TOKENS: usize = 64;
/// Older savings are not gambled.
const MAX_BUDGET: f64 = 12.0;
/// What verifying is assumed to cost at first, and again after a long pause.
const PRIOR_COSTS: Costs = Costs { fixed: 0.15, per_token: 0.12 };
/// At this length, a surprise in a draft's time is put down to the two [`Costs`] equally.
const BALANCED_LENGTH: f64 = 3.0;
const PLAIN_STEPS_KEPT: usize = 5;
/// The time of a step drifts, so it is measured again at least this often.
const MAX_DRAFTS_IN_A_ROW: usize = 24;

/// What a draft adds to a step.
struct Costs {
    /// For any draft at all.
    fixed: f64,
    /// For drafting and verifying each token.
    per_token: f64,
}

pub(super) struct LengthController {
    /// The durations of the latest plain steps, the newest last.
    plain_seconds: Vec<f64>,
    /// What one token from a draft model costs.
    drafting_cost: f64,
    costs: Costs,
    budget: f64,
    /// Tokens whose allowance has been paid already.
    advanced: usize,
    drafts_in_a_row: usize,
}

fn prior_costs(drafting_cost: f64) -> Costs {
    Costs { per_token: PRIOR_COSTS.per_token + drafting_cost, ..PRIOR_COSTS }
}

impl LengthController {
    pub fn new(drafting_cost: f64) -> Self {
        Self {
            plain_seconds: Vec::new(),
            drafting_cost,
            costs: prior_costs(drafting_cost),
            budget: 0.0,
            advanced: 0,
            drafts_in_a_row: 0,
        }
    }

    pub fn begin_request(&mut self, most_tokens: usize) {
        self.advanced = most_tokens.min(ADVANCE_TOKENS);
        self.budget = ALLOWANCE * self.advanced as f64;
        self.drafts_in_a_row = 0;
        self.plain_seconds.clear();
    }

    /// The lower median of the latest few, since too long a step would make drafting look better
    /// than it is.
    fn step_seconds(&self) -> Option<f64> {
        let mut sorted = self.plain_seconds.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted.len() > 1).then(|| sorted[(sorted.len() - 1) / 2])
    }

    fn cost(&self, length: usize) -> f64 {
        self.costs.fixed + self.costs.per_token * length as f64
    }

    fn reading_cost(&self, tokens: usize) -> f64 {
        tokens as f64 * self.drafting_cost * PRIOR_COSTS.per_token
    }

    /// `acceptances` has each token's probability of being accepted if those before it are. Any
    /// draft first has a draft model read `backlog` tokens.
    pub fn length(&self, acceptances: &[f64], backlog: usize) -> usize {
        if self.step_seconds().is_none() || self.drafts_in_a_row >= MAX_DRAFTS_IN_A_ROW {
            return 0;
        }
        let (mut best_length, mut best_speedup) = (0, 1.0);
        let mut all_accepted = 1.0;
        let mut tokens = 1.0;
        for (length, acceptance) in (1..).zip(acceptances) {
            let cost = self.cost(length);
            if cost + self.reading_cost(backlog) > self.budget {
                break;
            }
            all_accepted *= acceptance;
            tokens += all_accepted;
            let speedup = tokens / (1.0 + cost);
            if speedup > best_speedup {
                (best_length, best_speedup) = (length, speedup);
            }
        }
        best_length
    }

    /// A step fed `extra` tokens beyond one, and picked `picked`. Its time includes the catching
    /// up.
    pub fn record(&mut self, extra: usize, picked: usize, seconds: f64, caught_up: usize) {
        let prepaid = picked.min(self.advanced);
        self.advanced -= prepaid;
        self.budget += ALLOWANCE * (picked - prepaid) as f64;
        if extra == 0 {
            self.plain_seconds
                .drain(..self.plain_seconds.len().saturating_sub(PLAIN_STEPS_KEPT - 1));
            self.plain_seconds.push(seconds);
            let prior = prior_costs(self.drafting_cost);
            self.costs.fixed += 0.02 * (prior.fixed - self.costs.fixed).min(0.0);
            self.costs.per_token += 0.02 * (prior.per_token - self.costs.per_token).min(0.0);
            self.drafts_in_a_row = 0;
        } else if let Some(step) = self.step_seconds() {
            let expected = self.cost(extra);
            let length = extra as f64;
            let found = seconds / step - self.reading_cost(caught_up) - 1.0;
            let change = 0.3 * (found.min(2.0 * expected) - expected);
            let fixed_share = (1.0 + (length / BALANCED_LENGTH).powi(2)).recip();
            self.costs.fixed = (self.costs.fixed + change * fixed_share).max(0.0);
            self.costs.per_token =
                (self.costs.per_token + change * (1.0 - fixed_share) / length).max(0.02);
            self.budget += picked as f64 - seconds / step;
            self.drafts_in_a_row += 1;
        }
        self.budget = self.budget.min(MAX_BUDGET);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Tokens for each step's time, on a made-up clock.
    fn speed(tokens: usize, cost: f64, believed: f64, real: f64) -> f64 {
        let mut controller = LengthController::new(0.0);
        let mut random = rand_pcg::Pcg64::seed_from_u64(1);
        let mut done = 0;
        let mut time = 0.0;
        controller.begin_request(tokens);
        while done < tokens {
            let length = controller.length(&[believed; 15], 0);
            let picked = 1 + (0..length).take_while(|_| random.random_bool(real)).count();
            let seconds = 1.0 + cost * length as f64;
            controller.record(length, picked, seconds, 0);
            (done, time) = (done + picked, time + seconds);
        }
        done as f64 / time
    }

    #[test]
    fn confident_wrong_drafts_lose_under_five_percent() {
        for (tokens, cost) in [(32, 0.1), (64, 0.2), (256, 0.5), (1000, 1.0), (1000, 0.05)] {
            assert!(speed(tokens, cost, 0.95, 0.0) > 0.95, "{tokens} {cost}");
        }
    }

    #[test]
    fn good_drafts_grow_long() {
        assert!(speed(500, 0.1, 0.9, 0.9) > 2.8);
        assert!(speed(500, 0.9, 0.5, 0.5) > 0.96);
    }
}
