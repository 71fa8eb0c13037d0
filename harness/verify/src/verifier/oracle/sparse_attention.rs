//! DeepSeek-V4's entries, their selection, and attention over them.

use ndarray::{Array1, Axis, s};
use tokscope_engine::Node;
use tokscope_engine::internal::{self, Indexer};

use super::experts::{Choice, ranked};
use super::tolerance::{F32_UNIT, Tolerance, lengths, summation};
use super::{Rows, Site, parameter};

fn stacked(rows: impl Iterator<Item = Array1<f64>>, width: usize) -> Rows {
    let mut all = Rows::zeros((0, width));
    rows.for_each(|row| all.push_row(row.view()).expect("rows have one width"));
    all
}

fn heads_of(site: &Site<'_>, token: usize, dim: usize) -> Rows {
    let row = site.input(0, &[token]);
    Rows::from_shape_fn((row.len() / dim, dim), |(head, at)| row[(0, head * dim + at)])
}

/// The tokens in whose rows the entries lie.
fn ends(entries: impl IntoIterator<Item = usize>, rate: usize) -> Vec<usize> {
    entries.into_iter().map(|entry| (entry + 1) * rate - 1).collect()
}

#[derive(Clone)]
pub struct Compression {
    pub rate: usize,
    pub overlaps: bool,
    /// Whether the group before takes part, if they overlap.
    pub sees_earlier: bool,
    pub swaps_halves: bool,
    pub bias: Array1<f64>,
    /// Multiplies the gates.
    pub sharpness: f64,
}

impl Compression {
    pub fn new(
        node: &Node,
        internal::Compression { rate, overlaps }: internal::Compression,
    ) -> Self {
        let bias = parameter(node, "bias").unwrap_or_default();
        Self { rate, overlaps, sees_earlier: overlaps, swaps_halves: false, bias, sharpness: 1.0 }
    }

    /// `combine` gets the values, their weights and their scores, with a row for each pooled token.
    fn pool(
        &self,
        site: &Site<'_>,
        tokens: &[usize],
        combine: impl Fn([Rows; 3]) -> Array1<f64>,
    ) -> Rows {
        let (dim, width) = (site.node.width, site.inputs[0].width);
        let entry = |&token: &usize| {
            let end = token + 1;
            if !end.is_multiple_of(self.rate) {
                return Array1::zeros(dim);
            }
            let span = self.rate * (1 + usize::from(self.sees_earlier));
            let pooled: Vec<_> = (end.saturating_sub(span)..end).collect();
            let column = |row: usize, at: usize| {
                let is_own = pooled[row] + self.rate >= end;
                at + if self.overlaps && is_own != self.swaps_halves { dim } else { 0 }
            };
            let [values, gates] = [0, 1].map(|input| site.input(input, &pooled));
            let values = Rows::from_shape_fn((pooled.len(), dim), |(row, at)| {
                values[(row, column(row, at))]
            });
            let scores = Rows::from_shape_fn(values.dim(), |(row, at)| {
                let at = column(row, at);
                (gates[(row, at)] + self.bias[pooled[row] % self.rate * width + at])
                    * self.sharpness
            });
            let powers =
                (&scores - scores.fold_axis(Axis(0), f64::MIN, |peak, it| it.max(*peak))).exp();
            combine([values, &powers / powers.sum_axis(Axis(0)), scores])
        };
        stacked(tokens.iter().map(entry), dim)
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        self.pool(site, tokens, |[values, weights, _]| (values * weights).sum_axis(Axis(0)))
    }

    /// An absolute error in a score is a relative one in its term.
    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
    ) -> Array1<f64> {
        let sum_unit = summation(2 * self.rate, F32_UNIT);
        lengths(&self.pool(site, tokens, |[values, weights, scores]| {
            let errors = (scores.abs() * 2.0 + 4.0) * tolerance.unit + sum_unit;
            (values * weights * errors).pow2().sum_axis(Axis(0)).sqrt()
        }))
    }
}

#[derive(Clone, Copy)]
pub struct Selection {
    pub indexer: Indexer,
    /// Of a head's weight, and of its query times the entry.
    pub term: fn(f64, f64) -> f64,
}

impl Selection {
    pub fn new(indexer: Indexer) -> Self {
        Self { indexer, term: |weight, product| weight * product.max(0.0) }
    }

    /// The score of each entry that a token may see, and the size of the terms in the largest.
    fn scores(self, site: &Site<'_>, token: usize) -> (Array1<f64>, f64) {
        let Indexer { dim, rate, .. } = self.indexer;
        let (queries, weights) =
            (heads_of(site, token, dim), site.input(2, &[token]).remove_axis(Axis(0)));
        let entries = site.input(1, &ends(0..(token + 1) / rate, rate));
        let score = |products: ndarray::ArrayView1<f64>| {
            weights.iter().zip(products).map(|(&weight, &it)| (self.term)(weight, it)).sum()
        };
        let sizes = entries.pow2().dot(&queries.pow2().t()).dot(&weights.pow2()).sqrt();
        (
            entries.dot(&queries.t()).map_axis(Axis(1), score),
            sizes.fold(0.0, |peak, it| it.max(peak)),
        )
    }

    pub fn apply(self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        let select = |&token: &usize| {
            let (scores, _) = self.scores(site, token);
            let used = scores.len().min(site.node.width);
            let mut row = Array1::from_elem(site.node.width, -1.0);
            row.slice_mut(s![..used])
                .assign(&Choice::new(used).apply(&scores.insert_axis(Axis(0))).row(0));
            row
        };
        stacked(tokens.iter().map(select), site.node.width)
    }

    /// By what share of their terms rounding can reorder two scores. The entries come from a cache.
    pub fn doubt(self, tolerance: Tolerance) -> f64 {
        2.0 * (4.0 * tolerance.attention_unit + summation(self.indexer.dim, F32_UNIT))
    }

    /// The selection if every near-tie went the other way, where there is one.
    pub fn tipped(self, doubt: f64, site: &Site<'_>, token: usize) -> Option<Vec<usize>> {
        let (scores, size) = self.scores(site, token);
        let ranking = ranked(&scores.to_vec(), 0..scores.len());
        let (taken, others) = ranking.split_at_checked(site.node.width)?;
        let pairs = taken.iter().rev().zip(others);
        let swaps = pairs.take_while(|(a, b)| scores[**a] - scores[**b] <= doubt * size).count();
        let mut tipped = [&taken[..taken.len() - swaps], &others[..swaps]].concat();
        tipped.sort_unstable();
        (swaps > 0).then_some(tipped)
    }

    /// Whether `found` differs from the right selection by no more than rounding can reorder.
    pub fn is_as_good(
        self,
        doubt: f64,
        site: &Site<'_>,
        token: usize,
        found: ndarray::ArrayView1<f64>,
    ) -> bool {
        let (scores, size) = self.scores(site, token);
        let used = scores.len().min(site.node.width);
        let doubt = doubt * size;
        found.iter().filter(|&&entry| entry != -1.0).count() == used
            && Choice::new(used).regret(scores.view(), found).is_some_and(|regret| regret <= doubt)
    }
}

#[derive(Clone)]
pub struct SparseAttention {
    pub settings: internal::SparseAttention,
    pub sinks: Array1<f64>,
    pub follows_selection: bool,
    /// An entry is seen this many tokens after its last.
    pub delay: usize,
}

impl SparseAttention {
    pub fn new(node: &Node, settings: internal::SparseAttention) -> Self {
        let sinks = parameter(node, "sink").unwrap_or_default();
        Self { settings, sinks, follows_selection: true, delay: 0 }
    }

    /// What a token sees, its queries, and their scores and weights.
    fn attend(&self, site: &Site<'_>, token: usize) -> [Rows; 4] {
        let internal::SparseAttention { dim, scale, window, rate, .. } = self.settings;
        let mut seen = site.input(1, &Vec::from_iter((token + 1).saturating_sub(window)..=token));
        if let Some(rate) = rate {
            let selected =
                (site.inputs.len() > 3 && self.follows_selection).then(|| site.input(3, &[token]));
            let is_selected = |entry: &usize| {
                selected.as_ref().is_none_or(|all| all.iter().any(|&it| it == *entry as f64))
            };
            let entries = (0..(token + 1).saturating_sub(self.delay) / rate).filter(is_selected);
            seen.append(Axis(0), site.input(2, &ends(entries, rate)).view())
                .expect("rows have one width");
        }
        let queries = heads_of(site, token, dim);
        let scores = queries.dot(&seen.t()) * f64::from(scale);
        let mut weights = scores.clone();
        for (mut row, &sink) in weights.rows_mut().into_iter().zip(&self.sinks) {
            let peak = row.fold(sink, |peak, it| it.max(peak));
            row.mapv_inplace(|score| (score - peak).exp());
            row /= row.sum() + (sink - peak).exp();
        }
        [seen, queries, scores, weights]
    }

    pub fn apply(&self, site: &Site<'_>, tokens: &[usize]) -> Rows {
        let output = |&token: &usize| {
            let [seen, .., weights] = self.attend(site, token);
            weights.dot(&seen).flatten().into_owned()
        };
        stacked(tokens.iter().map(output), site.node.width)
    }

    /// As for attention: an error in a score moves the output by the weight that its row gains.
    pub fn allowance(
        &self,
        tolerance: Tolerance,
        site: &Site<'_>,
        tokens: &[usize],
    ) -> Array1<f64> {
        let (unit, scale) = (tolerance.attention_unit, f64::from(self.settings.scale));
        let dot_unit = summation(self.settings.dim, tolerance.matmul_sum_unit);
        let allowed = |&token: &usize| {
            let [seen, queries, scores, weights] = self.attend(site, token);
            let terms = queries.pow2().dot(&seen.pow2().t()).sqrt() * scale;
            let errors = (&terms * 2.5 + scores.abs() * 2.0 + 1.0) * unit
                + (terms + scores.abs()) * dot_unit;
            let own = 2.5 * unit + summation(seen.nrows(), tolerance.attention_sum_unit);
            let results = lengths(&weights.dot(&seen)).insert_axis(Axis(1));
            let sizes = results + lengths(&seen);
            (weights * (errors * 1.5 + own) * sizes).pow2().sum().sqrt()
        };
        tokens.iter().map(allowed).collect()
    }
}
