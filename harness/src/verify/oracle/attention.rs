//! Attention, for some of a sequence's tokens.

use std::ops::Range;

use ndarray::{Array1, ArrayView2, Axis, Slice};
use rayon::prelude::*;
use tokscope_engine::{Config, KvType};

use super::rounding::Rounding;
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, Site};

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub scale: f64,
    /// Query head `h` reads key-value head `h % kv_heads`, not `h / group`.
    pub tiled: bool,
    /// A token sees this many, itself included.
    pub window: usize,
    /// How far past itself a token sees; −1 hides itself.
    pub lookahead: isize,
    /// From the token `.0` on, the slots `.1` are gone.
    pub lost: (usize, Range<usize>),
    pub score_cap: Option<f64>,
    /// One of the engine's types, and after it a rounding that only hypotheses have.
    pub cache: KvType,
    pub cache_rounding: Rounding,
    /// Applied to `q · k` before scaling.
    pub score_rounding: Rounding,
}

/// One head's operands, and its softmax.
struct Head<'a> {
    queries: ArrayView2<'a, f64>,
    keys: ArrayView2<'a, f64>,
    values: ArrayView2<'a, f64>,
    scores: Rows,
    weights: Rows,
    output: Rows,
}

impl Attention {
    pub fn new(config: &Config, layer: usize) -> Self {
        Self {
            heads: config.heads,
            kv_heads: config.kv_heads,
            dim: config.head_dim,
            scale: config.attention_scale.into(),
            tiled: false,
            window: config.window_at(layer).map_or(usize::MAX, |window| window.tokens),
            lookahead: 0,
            lost: (0, 0..0),
            score_cap: config.score_cap.map(f64::from),
            cache: KvType::F32,
            cache_rounding: Rounding::None,
            score_rounding: Rounding::None,
        }
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        let heads = self.each_head(site, tokens, |head| head.output);
        Rows::from_shape_fn((tokens.len(), self.heads * self.dim), |(row, at)| {
            heads[at / self.dim][(row, at % self.dim)]
        })
    }

    /// An error in a score moves the output towards that slot's value, in proportion to its weight.
    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
    ) -> Array1<f64> {
        let unit = tolerance.attention_unit;
        let dot_unit = summation(self.dim, F32_UNIT);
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
                for (slot, weight) in
                    head.weights.row(row).iter().enumerate().filter(|(_, weight)| **weight > 0.0)
                {
                    let (terms, score) =
                        (terms[(row, slot)].sqrt() * self.scale, head.scores[(row, slot)].abs());
                    let score_error =
                        unit * (2.5 * terms + 2.0 * score + 1.0) + dot_unit * (terms + score);
                    let pull = (value_squares[slot] - 2.0 * overlaps[(row, slot)]
                        + result * result)
                        .max(0.0);
                    from_scores += (weight * score_error).powi(2) * pull;
                    from_values += weight * weight * value_squares[slot];
                }
                let (terms, sum_unit) =
                    (from_values.sqrt(), summation(token + 1, tolerance.attention_sum_unit));
                1.5 * from_scores.sqrt()
                    + unit * (2.5 * terms + 1.25 * result)
                    + sum_unit * (terms + result)
            });
            Array1::from_iter(allowed).pow2()
        });
        heads.into_iter().fold(Array1::zeros(tokens.len()), |sum, head| sum + head).sqrt()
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
        let queries = site.input(0, tokens);
        let [keys, values] = [1, 2].map(|index| {
            let mut rows = site.input(index, &slots).mapv(|value| value as f32);
            self.cache.round(rows.as_slice_mut().expect("rows are contiguous"), self.dim);
            rows.mapv(|value| self.cache_rounding.value(value.into()))
        });
        let run = |head: usize| {
            let source =
                if self.tiled { head % self.kv_heads } else { head / (self.heads / self.kv_heads) };
            let columns = |head: usize| Slice::from(head * self.dim..(head + 1) * self.dim);
            let (queries, keys, values) = (
                queries.slice_axis(Axis(1), columns(head)),
                keys.slice_axis(Axis(1), columns(source)),
                values.slice_axis(Axis(1), columns(source)),
            );
            let scores = queries.dot(&keys.t()).mapv_into(|product| {
                let score = self.score_rounding.value(product) * self.scale;
                self.score_cap.map_or(score, |cap| cap * (score / cap).tanh())
            });
            let weights = self.softmax(scores.clone(), tokens);
            finish(Head { output: weights.dot(&values), queries, keys, values, scores, weights })
        };
        (0..self.heads).into_par_iter().map(run).collect()
    }

    fn softmax(&self, mut scores: Rows, tokens: &[usize]) -> Rows {
        for (mut row, &token) in scores.rows_mut().into_iter().zip(tokens) {
            let seen = (token + 1).saturating_sub(self.window)
                ..=token.saturating_add_signed(self.lookahead);
            let sees = |slot: &usize| {
                seen.contains(slot) && !(token >= self.lost.0 && self.lost.1.contains(slot))
            };
            let peak = (0..row.len()).filter(sees).map(|slot| row[slot]).fold(f64::MIN, f64::max);
            for (slot, score) in row.iter_mut().enumerate() {
                *score = if sees(&slot) { (*score - peak).exp() } else { 0.0 };
            }
            row /= row.sum();
        }
        scores
    }
}
