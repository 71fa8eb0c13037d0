//! Causal grouped-query attention over paged keys and values.
//!
//! The past is cut into fixed *segments*. A query's softmax is taken in each segment alone, and
//! the results are merged in order. So it does not matter to the last bit whether one thread
//! walks all segments, as in prefill, or several share them, as in decode.

use std::cell::RefCell;
use std::ops::Range;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{Isa, Strided};
use super::kv::{PAGE_TOKENS, Pages};
use super::tile::Tile;

const SEGMENT: usize = 2 * PAGE_TOKENS;
/// Queries that share each load of a key, roughly.
const TILE_QUERIES: usize = 24;

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub dim: usize,
    pub scale: f32,
    /// A token sees this many, itself included.
    pub window: usize,
    pub score_cap: Option<f32>,
}

/// Consecutive rows of the batch that belong to one sequence, and are already in its pages.
pub(crate) struct Sequence<'a> {
    pub pages: &'a Pages,
    pub slots: Range<usize>,
}

/// The queries of a few tokens that share one key-value head.
struct Queries<'a> {
    pages: &'a Pages,
    layer: usize,
    head: usize,
    heads: Heads,
    slots: Range<usize>,
    /// The tokens' whole rows.
    rows: &'a [f32],
}

/// All sequences' pages are of one type.
pub(crate) fn attend(
    compute: Compute<'_>,
    heads: Heads,
    layer: usize,
    sequences: &[Sequence<'_>],
    rows: &[f32],
    out: &mut [f32],
) {
    let Some(codec) = sequences[0].pages.layout.codec.as_ref().filter(|codec| codec.rotates())
    else {
        return attend_as_stored(compute, heads, layer, sequences, rows, out);
    };
    let (dim, width) = (heads.dim, codec.width());
    CODED.with_borrow_mut(|(queries, mixed)| {
        let [queries, mixed] =
            [queries, mixed].map(|buffer| buffer.sized(rows.len() / dim * width));
        compute.for_rows(queries, width, |head, out| codec.spread(&rows[head * dim..][..dim], out));
        attend_as_stored(compute, Heads { dim: width, ..heads }, layer, sequences, queries, mixed);
        compute.for_rows(out, dim, |head, out| codec.gather(&mixed[head * width..][..width], out));
    });
}

fn attend_as_stored(
    compute: Compute<'_>,
    heads: Heads,
    layer: usize,
    sequences: &[Sequence<'_>],
    mut rows: &[f32],
    out: &mut [f32],
) {
    let (isa, width) = (compute.isa, heads.query * heads.dim);
    let tile_tokens = (TILE_QUERIES * heads.key_value).div_ceil(heads.query);
    let mut out = Tile::new(out, width);
    let mut tasks = Vec::new();
    for Sequence { pages, slots } in sequences {
        for first in slots.clone().step_by(tile_tokens) {
            let slots = first..slots.end.min(first + tile_tokens);
            let (tile_rows, mut band);
            (tile_rows, rows) = rows.split_at(slots.len() * width);
            band = out.take_rows(slots.len());
            for head in 0..heads.key_value {
                let slots = slots.clone();
                let queries = Queries { pages, layer, head, heads, slots, rows: tile_rows };
                tasks.push((queries, band.take_columns(width / heads.key_value)));
            }
        }
    }
    let threads = compute.crew.threads();
    if threads > 1 && tasks.len() < 4 * threads {
        return attend_by_segments(compute, tasks);
    }
    // Later tokens have more to read; starting with them evens out the finish.
    compute.crew.for_each(tasks.into_iter().rev(), |(queries, out)| {
        PARTIALS.with_borrow_mut(|(merged, partial)| {
            let merged = merged.sized(queries.partial_len());
            queries.attend_segment(isa, queries.segments().start, merged);
            for segment in queries.segments().skip(1) {
                queries.attend_segment(isa, segment, partial.sized(merged.len()));
                queries.merge(segment, merged, partial);
            }
            queries.finish(merged, out);
        });
    });
}

/// With few queries, a task is a run of segments, so that every thread has work.
fn attend_by_segments(compute: Compute<'_>, tasks: Vec<(Queries<'_>, Tile<'_>)>) {
    let isa = compute.isa;
    let mut partials: Vec<Vec<f32>> = tasks
        .iter()
        .map(|(queries, _)| vec![0.0; queries.segments().len() * queries.partial_len()])
        .collect();
    let mut left: usize = tasks.iter().map(|(queries, _)| queries.segments().len()).sum();
    let mut runs = Vec::new();
    for ((queries, _), partials) in tasks.iter().zip(&mut partials) {
        let (mut first, mut rest) = (queries.segments().start, &mut partials[..]);
        while first < queries.segments().end {
            // Each segment fetches the next, so runs start long, and shorten to even out the finish.
            let count = left.div_ceil(compute.crew.threads()).min(queries.segments().end - first);
            let run;
            (run, rest) = rest.split_at_mut(count * queries.partial_len());
            runs.push((queries, first, run));
            (first, left) = (first + count, left - count);
        }
    }
    compute.crew.for_each(runs.into_iter(), |(queries, first, run)| {
        for (segment, partial) in (first..).zip(run.chunks_exact_mut(queries.partial_len())) {
            queries.attend_segment(isa, segment, partial);
        }
    });
    for ((queries, out), partials) in tasks.into_iter().zip(&mut partials) {
        let (merged, rest) = partials.split_at_mut(queries.partial_len());
        for (segment, partial) in queries.segments().skip(1).zip(rest.chunks_exact(merged.len())) {
            queries.merge(segment, merged, partial);
        }
        queries.finish(merged, out);
    }
}

thread_local! {
    static CODED: RefCell<(Buffer, Buffer)> = RefCell::default();
    static PARTIALS: RefCell<(Buffer, Buffer)> = RefCell::default();
    static SCALED_AND_SCORES: RefCell<(Buffer, Buffer)> = RefCell::default();
}

/// A *partial* result is every query's weighted sum of values, then every query's peak score
/// and sum of weights.
impl Queries<'_> {
    fn per_token(&self) -> usize {
        self.heads.query / self.heads.key_value
    }

    fn count(&self) -> usize {
        self.slots.len() * self.per_token()
    }

    fn partial_len(&self) -> usize {
        self.count() * (self.heads.dim + 2)
    }

    fn segments(&self) -> Range<usize> {
        (self.slots.start + 1).saturating_sub(self.heads.window) / SEGMENT
            ..self.slots.end.div_ceil(SEGMENT)
    }

    /// The slots of a segment that a token sees.
    fn seen(&self, token: usize, segment: usize) -> Range<usize> {
        let end = (self.slots.start + token + 1).saturating_sub(segment * SEGMENT);
        end.saturating_sub(self.heads.window).min(SEGMENT)..end.min(SEGMENT)
    }

    fn attend_segment(&self, isa: &dyn Isa, segment: usize, partial: &mut [f32]) {
        SCALED_AND_SCORES.with_borrow_mut(|(scaled, scores)| {
            let (dim, group) = (self.heads.dim, self.per_token() * self.heads.dim);
            let scaled = scaled.sized(self.count() * dim);
            let rows = self.rows.chunks_exact(self.heads.query * dim);
            for (scaled, row) in scaled.chunks_exact_mut(group).zip(rows) {
                for (scaled, value) in scaled.iter_mut().zip(&row[self.head * group..]) {
                    *scaled = value * self.heads.scale;
                }
            }
            let scores = scores.zeroed(self.count() * SEGMENT);
            self.score(isa, segment, scaled, scores);

            let (sums, statistics) = partial.split_at_mut(self.count() * dim);
            for (query, scores) in scores.chunks_exact_mut(SEGMENT).enumerate() {
                let scores = &mut scores[self.seen(query / self.per_token(), segment)];
                if let Some(cap) = self.heads.score_cap {
                    isa.soft_cap(scores, cap);
                }
                let (peak, total) = isa.exponentiate(scores);
                statistics[2 * query..][..2].copy_from_slice(&[peak, total]);
            }
            sums.fill(0.0);
            self.weigh(isa, segment, scores, sums);
        });
    }

    /// Scores every query against the segment; those for slots that it cannot see go unread.
    fn score(&self, isa: &dyn Isa, segment: usize, scaled: &[f32], scores: &mut [f32]) {
        let seen = self.seen(self.slots.len() - 1, segment).end;
        let mut scores = Tile::new(scores, SEGMENT).take_columns(seen.next_multiple_of(32));
        for page in (segment * SEGMENT / PAGE_TOKENS..).take(seen.div_ceil(PAGE_TOKENS)) {
            let [keys, upcoming] = self.pages.head(page, self.layer, self.head);
            let left = Strided { values: scaled, stride: self.heads.dim };
            self.pages.layout.mix_keys(isa, left, keys, upcoming, scores.take_columns(PAGE_TOKENS));
        }
    }

    /// Sums the values that all tokens see together, and each token's own few before and after
    /// them. A weight of zero would not hide another token's NaN.
    fn weigh(&self, isa: &dyn Isa, segment: usize, weights: &[f32], sums: &mut [f32]) {
        let (dim, per_token) = (self.heads.dim, self.per_token());
        let mut add = |queries: Range<usize>, mut slots: Range<usize>| {
            while !slots.is_empty() {
                let (slot, in_page) = (segment * SEGMENT + slots.start, slots.start % PAGE_TOKENS);
                let depth = slots.len().min(PAGE_TOKENS - in_page);
                let [_, values] = self.pages.head(slot / PAGE_TOKENS, self.layer, self.head);
                let later_page = (slot + SEGMENT).min(self.slots.end - 1) / PAGE_TOKENS;
                let [upcoming, _] = self.pages.head(later_page, self.layer, self.head);
                let weights = &weights[queries.start * SEGMENT + slots.start..];
                let left = Strided { values: weights, stride: SEGMENT };
                let out = Tile::new(&mut sums[queries.start * dim..queries.end * dim], dim);
                self.pages.layout.mix_values(
                    isa,
                    left,
                    (values, in_page..in_page + depth),
                    upcoming,
                    out,
                );
                slots.start += depth;
            }
        };
        let (tokens, own) = (self.slots.len(), |token| token * per_token..(token + 1) * per_token);
        let common = self.seen(tokens - 1, segment).start..self.seen(0, segment).end;
        for token in 0..tokens {
            let seen = self.seen(token, segment);
            add(own(token), if common.is_empty() { seen } else { seen.start..common.start });
        }
        if !common.is_empty() {
            add(0..self.count(), common.clone());
            (1..tokens)
                .for_each(|token| add(own(token), common.end..self.seen(token, segment).end));
        }
    }

    fn merge(&self, segment: usize, merged: &mut [f32], partial: &[f32]) {
        let dim = self.heads.dim;
        let (sums, statistics) = merged.split_at_mut(self.count() * dim);
        let (new_sums, new_statistics) = partial.split_at(self.count() * dim);
        let old = sums.chunks_exact_mut(dim).zip(statistics.as_chunks_mut().0);
        let new = new_sums.chunks_exact(dim).zip(new_statistics.as_chunks().0);
        for (query, ((sums, [peak, total]), (new_sums, [new_peak, new_total]))) in
            old.zip(new).enumerate()
        {
            if self.seen(query / self.per_token(), segment).is_empty() {
                continue;
            }
            let shrink = (-(*peak - new_peak).abs()).exp();
            let (keep, add) = if *peak >= *new_peak { (1.0, shrink) } else { (shrink, 1.0) };
            *peak = peak.max(*new_peak);
            *total = *total * keep + new_total * add;
            for (sum, new) in sums.iter_mut().zip(new_sums) {
                *sum = *sum * keep + new * add;
            }
        }
    }

    fn finish(&self, merged: &[f32], mut out: Tile<'_>) {
        let (dim, per_token) = (self.heads.dim, self.per_token());
        let (sums, statistics) = merged.split_at(self.count() * dim);
        for (query, sums) in sums.chunks_exact(dim).enumerate() {
            let inverse = statistics[2 * query + 1].recip();
            let out = &mut out.row(query / per_token)[query % per_token * dim..];
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = sum * inverse;
            }
        }
    }
}
