//! Attention, for some of a sequence's tokens.

use ndarray::{Array1, ArrayView1, ArrayView2, Axis, Slice};
use rayon::prelude::*;
use tokscope_engine::{KvType, internal};

use super::int16_attention::{self, CodedValues};
use super::rounding::Rounding;
use super::tolerance::{Tolerance, lengths, summation};
use super::{Rows, Site};

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// Of a head of the queries and keys.
    pub dim: usize,
    pub value_dim: usize,
    pub scale: f64,
    /// Query head `h` reads key-value head `h % kv_heads`, not `h / group`.
    pub tiled: bool,
    /// A token sees this many, itself included.
    pub window: usize,
    /// How far past itself a token sees; −1 hides itself.
    pub lookahead: isize,
    pub score_cap: Option<f64>,
    /// The cache holds the start of a key only as its value.
    pub is_latent: bool,
    /// One of the engine's types, and after it a rounding that only hypotheses have.
    pub cache: KvType,
    pub cache_rounding: Rounding,
    /// Whether a compressed cache's codes meet int16 queries and weights.
    pub is_int16: bool,
    /// Applied to `q · k` before scaling.
    pub score_rounding: Rounding,
}

/// One head's operands, and its softmax.
struct Head<'a> {
    queries: ArrayView2<'a, f64>,
    keys: ArrayView2<'a, f64>,
    values: ArrayView2<'a, f64>,
    coded: Option<CodedValues<'a>>,
    /// Minus infinity where the mask hides the slot.
    scores: Rows,
    weights: Rows,
    output: Rows,
}

impl Attention {
    pub fn new(settings: &internal::Attention) -> Self {
        Self {
            heads: settings.heads,
            kv_heads: settings.kv_heads,
            dim: settings.key_dim,
            value_dim: settings.value_dim,
            scale: settings.scale.into(),
            tiled: false,
            window: settings.window.unwrap_or(usize::MAX),
            lookahead: 0,
            score_cap: settings.score_cap.map(f64::from),
            is_latent: settings.is_latent,
            cache: KvType::F32,
            cache_rounding: Rounding::None,
            is_int16: false,
            score_rounding: Rounding::None,
        }
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        let heads = self.each_head(site, tokens, |head| head.output);
        Rows::from_shape_fn((tokens.len(), self.heads * self.value_dim), |(row, at)| {
            heads[at / self.value_dim][(row, at % self.value_dim)]
        })
    }

    /// An error in a score moves the output towards that slot's value, by the weight that it gains.
    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
    ) -> Array1<f64> {
        let unit = tolerance.attention_unit;
        let dot_unit = summation(self.dim, tolerance.matmul_sum_unit);
        let heads = self.each_head(site, tokens, |head| {
            let mut terms = head.queries.pow2().dot(&head.keys.pow2().t());
            if self.cache.is_compressed() {
                // Rotated, every channel of a query meets every channel of a key.
                let [queries, keys] =
                    [head.queries, head.keys].map(|rows| rows.pow2().sum_axis(Axis(1)));
                terms += &(queries.insert_axis(Axis(1)) / self.dim as f64 * keys);
            }
            let overlaps = head.output.dot(&head.values.t());
            let (value_squares, results) =
                (head.values.pow2().sum_axis(Axis(1)), lengths(&head.output));
            let allowed = tokens.iter().enumerate().map(|(row, &token)| {
                let (mut from_scores, mut from_values, result) = (0.0, 0.0, results[row]);
                let (scores, weights) = (head.scores.row(row), head.weights.row(row));
                let log_sum = largest(scores) - largest(weights).ln();
                let mut doubts = vec![0.0; scores.len()];
                for slot in (0..scores.len()).filter(|&slot| scores[slot] > f64::NEG_INFINITY) {
                    let (terms, score) =
                        (terms[(row, slot)].sqrt() * self.scale, scores[slot].abs());
                    let score_error =
                        unit * (2.5 * terms + 2.0 * score + 1.0) + dot_unit * (terms + score);
                    doubts[slot] = score_error;
                    // The gain is linear only in a small error. A large one can give all the
                    // weight to a slot that had almost none.
                    let (weight, raised) =
                        (weights[slot], (scores[slot] - log_sum + score_error).exp().min(1.0));
                    let gain = (1.5 * weight * score_error).max(raised - weight);
                    let pull = (value_squares[slot] - 2.0 * overlaps[(row, slot)]
                        + result * result)
                        .max(0.0);
                    from_scores += gain * gain * pull;
                    from_values += weight * weight * value_squares[slot];
                }
                let (terms, sum_unit) =
                    (from_values.sqrt(), summation(token + 1, tolerance.attention_sum_unit));
                from_scores.sqrt()
                    + head.coded.map_or(0.0, |coded| coded.tipping(weights, &doubts))
                    + unit * (2.5 * terms + 1.25 * result)
                    + sum_unit * (terms + result)
            });
            Array1::from_iter(allowed).pow2()
        });
        heads.into_iter().fold(Array1::zeros(tokens.len()), |sum, head| sum + head).sqrt()
    }

    /// The keys and the values of these tokens, as the cache holds them.
    pub fn cached(&self, site: &Site<'_>, tokens: &[usize]) -> [Rows; 2] {
        [(1, self.dim), (2, self.value_dim)].map(|(index, dim)| {
            let mut rows = site.input(index, tokens);
            if self.is_int16 {
                (rows, _) = int16_attention::cached(&rows, self.cache, dim);
            } else if self.cache != KvType::F32 {
                let mut stored = rows.mapv(|value| value as f32);
                let heads = stored.as_slice_mut().expect("rows are contiguous");
                if self.is_latent && index == 1 {
                    let parts = heads
                        .chunks_mut(dim)
                        .flat_map(|key| <[_; 2]>::from(key.split_at_mut(self.value_dim)));
                    parts.for_each(|part| self.cache.round(part, part.len()));
                } else {
                    self.cache.round(heads, dim);
                }
                rows = stored.mapv(f64::from);
            }
            rows.mapv_into(|value| self.cache_rounding.value(value))
        })
    }

    /// For each token and head, the logarithm of the sum of the scores' exponentials.
    pub fn log_sums(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        let heads = self.each_head(site, tokens, |head| {
            head.scores.map_axis(Axis(1), largest) - head.weights.map_axis(Axis(1), largest).ln()
        });
        Rows::from_shape_fn((tokens.len(), self.heads), |(row, head)| heads[head][row])
    }

    fn each_head<T: Send>(
        &self,
        site: &Site<'_>,
        tokens: &[usize],
        finish: impl Fn(Head<'_>) -> T + Sync,
    ) -> Vec<T> {
        let last =
            tokens.iter().max().map_or(0, |last| last.saturating_add_signed(self.lookahead.max(0)));
        let slots: Vec<usize> = (0..site.values.sequence().len()).take(last + 1).collect();
        let mut queries = site.input(0, tokens);
        let mut value_scales = None;
        if self.is_int16 {
            queries =
                int16_attention::rounded_queries(&queries, self.cache, self.dim, self.scale as f32);
            let (_, scales) =
                int16_attention::cached(&site.input(2, &slots), self.cache, self.value_dim);
            value_scales = Some(scales);
        }
        let [keys, values] = self.cached(site, &slots);
        let run = |head: usize| {
            let source =
                if self.tiled { head % self.kv_heads } else { head / (self.heads / self.kv_heads) };
            let columns = |head: usize, dim: usize| Slice::from(head * dim..(head + 1) * dim);
            let (queries, keys, values) = (
                queries.slice_axis(Axis(1), columns(head, self.dim)),
                keys.slice_axis(Axis(1), columns(source, self.dim)),
                values.slice_axis(Axis(1), columns(source, self.value_dim)),
            );
            let mut scores = queries.dot(&keys.t()).mapv_into(|product| {
                let score = self.score_rounding.value(product) * self.scale;
                self.score_cap.map_or(score, |cap| cap * (score / cap).tanh())
            });
            self.mask(&mut scores, tokens);
            let weights = softmax(scores.clone());
            let coded = value_scales.as_ref().map(|all| {
                let own = columns(source, all.ncols() / self.kv_heads);
                CodedValues { values, scales: all.slice_axis(Axis(1), own) }
            });
            let output = coded.map_or_else(|| weights.dot(&values), |it| it.weighted(&weights));
            finish(Head { output, queries, keys, values, coded, scores, weights })
        };
        (0..self.heads).into_par_iter().map(run).collect()
    }

    fn mask(&self, scores: &mut Rows, tokens: &[usize]) {
        for (mut row, &token) in scores.rows_mut().into_iter().zip(tokens) {
            let seen = (token + 1).saturating_sub(self.window)
                ..=token.saturating_add_signed(self.lookahead);
            for slot in (0..row.len()).filter(|slot| !seen.contains(slot)) {
                row[slot] = f64::NEG_INFINITY;
            }
        }
    }
}

fn softmax(mut scores: Rows) -> Rows {
    for mut row in scores.rows_mut() {
        let peak = largest(row.view());
        row.mapv_inplace(|score| (score - peak).exp());
        row /= row.sum();
    }
    scores
}

fn largest(row: ArrayView1<'_, f64>) -> f64 {
    row.iter().copied().fold(f64::MIN, f64::max)
}
