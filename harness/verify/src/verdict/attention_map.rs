//! The weight that each query of one head should give each key.

use tokscope_trace::table::Table;

const MOST_CELLS: usize = 64;

/// The settings of a causal attention.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    /// Multiplies `q · k`.
    pub scale: f64,
    /// A token sees this many, itself included.
    pub window: Option<usize>,
    pub score_cap: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct AttentionMap {
    pub head: usize,
    pub keys_per_column: usize,
    pub rows: Vec<Query>,
}

/// In a long sequence one query stands for each stretch: its first that fails, or else its first.
#[derive(Clone, Debug)]
pub struct Query {
    pub token: usize,
    pub fails: bool,
    /// The sum over each column's keys; `None` where the mask hides them all.
    pub weights: Vec<Option<f64>>,
}

impl AttentionMap {
    /// `fails` has one entry for each token. `None` if the tables' widths do not fit the heads.
    pub fn new(
        [queries, keys]: [&Table; 2],
        heads: Heads,
        head: usize,
        fails: &[bool],
    ) -> Option<Self> {
        let dim = queries.width.checked_div(heads.heads)?;
        let group = heads.heads.checked_div(heads.kv_heads)?;
        let fits = head < heads.heads
            && group * heads.kv_heads == heads.heads
            && [queries.width, keys.width] == [heads.heads * dim, heads.kv_heads * dim];
        if !fits {
            return None;
        }
        let of_head =
            |table: &Table, head: usize, token| table.row(token)[head * dim..][..dim].to_vec();
        let count = fails.len();
        let keys: Vec<_> = (0..count).map(|token| of_head(keys, head / group, token)).collect();
        Some(Self::of_rows(head, fails, |token| {
            let first_seen = (token + 1).saturating_sub(heads.window.unwrap_or(usize::MAX));
            let seen = heads.weights(&of_head(queries, head, token), &keys[first_seen..=token]);
            (first_seen..).zip(seen).collect()
        }))
    }

    /// `seen` gives the keys that a query sees, each with its weight.
    pub fn of_rows(head: usize, fails: &[bool], seen: impl Fn(usize) -> Vec<(usize, f64)>) -> Self {
        let count = fails.len();
        let step = count.div_ceil(MOST_CELLS).max(1);
        let row = |start: usize| {
            let token = (start..count).take(step).find(|&token| fails[token]).unwrap_or(start);
            let mut weights = vec![None; count.div_ceil(step)];
            for (key, weight) in seen(token) {
                *weights[key / step].get_or_insert(0.0) += weight;
            }
            Query { token, fails: fails[token], weights }
        };
        Self { head, keys_per_column: step, rows: (0..count).step_by(step).map(row).collect() }
    }
}

impl Heads {
    fn weights(self, query: &[f32], keys: &[Vec<f32>]) -> Vec<f64> {
        let score = |key: &Vec<f32>| {
            let terms = query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k));
            let score = terms.sum::<f64>() * self.scale;
            self.score_cap.map_or(score, |cap| cap * (score / cap).tanh())
        };
        let scores: Vec<_> = keys.iter().map(score).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let sum: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        scores.iter().map(|score| (score - peak).exp() / sum).collect()
    }
}
