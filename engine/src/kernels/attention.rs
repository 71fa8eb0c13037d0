//! Causal grouped-query attention over paged keys and values.
//!
//! The past is cut into fixed *segments*. A query's softmax is taken in each segment alone, and
//! the results are merged in order. So it does not matter to the last bit whether one thread
//! walks all segments, as in prefill, or several share them, as in decode.

use std::cell::RefCell;
use std::iter::repeat_n;
use std::ops::Range;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{Isa, Strided};
use super::kv::integers::IntegerGemms;
use super::kv::{PAGE_TOKENS, Pages};
use super::tile::Tile;

const SEGMENT: usize = 2 * PAGE_TOKENS;
/// Queries that share each load of a key, roughly.
const TILE_QUERIES: usize = 24;
/// Segments are shared out in rounds, whose partial results have about this many values.
/// Unit tests have few, so that they take several rounds.
const MOST_PARTIAL_VALUES: usize = if cfg!(test) { 1 } else { 1 << 22 };

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
    /// A token sees this many, itself included.
    pub window: usize,
    pub score_cap: Option<f32>,
    /// A query's first `value_dim` channels meet the values, and only the rest meet the keys.
    pub is_latent: bool,
}

impl Heads {
    /// The channels of a query that meet the values.
    fn latent_dim(&self) -> usize {
        if self.is_latent { self.value_dim } else { 0 }
    }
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
    integers: Option<IntegerGemms<'a>>,
    /// The tokens' whole rows.
    rows: &'a [f32],
}

/// [`Queries`] as the kernels take them: scaled, and quantized if they meet integers. The latent
/// channels of all come first.
#[derive(Clone, Copy)]
struct Operand<'a> {
    isa: &'a dyn Isa,
    values: &'a [f32],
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
    let Some([keys, values]) = sequences[0].pages.layout.rotating_codecs(layer) else {
        return attend_as_stored(compute, heads, layer, sequences, rows, out);
    };
    let Heads { key_dim, value_dim, .. } = heads;
    let mut coded = Heads { key_dim: keys.width(), value_dim: values.width(), ..heads };
    coded.key_dim += coded.latent_dim();
    CODED.with_borrow_mut(|(queries, sums)| {
        let queries = queries.sized(rows.len() / key_dim * coded.key_dim);
        compute.for_rows(queries, coded.key_dim, |head, out| {
            let (latent, rest) = rows[head * key_dim..][..key_dim].split_at(heads.latent_dim());
            if heads.is_latent {
                values.rotate(latent, &mut out[..coded.value_dim]);
            }
            keys.rotate(rest, &mut out[coded.latent_dim()..]);
        });
        let sums = sums.sized(out.len() / value_dim * coded.value_dim);
        attend_as_stored(compute, coded, layer, sequences, queries, sums);
        compute.for_rows(out, value_dim, |head, out| {
            values.unrotate(&sums[head * coded.value_dim..][..coded.value_dim], out)
        });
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
    let isa = compute.isa;
    let width = heads.query * heads.key_dim;
    let out_width = heads.query * heads.value_dim;
    let tile_tokens = (TILE_QUERIES * heads.key_value).div_ceil(heads.query);
    let mut out = Tile::new(out, out_width);
    let mut tasks = Vec::new();
    for Sequence { pages, slots } in sequences {
        let int16 = compute.int16.filter(|_| !heads.is_latent);
        let integers = int16.and_then(|it| pages.layout.integer_gemms(it, layer));
        for first in slots.clone().step_by(tile_tokens) {
            let slots = first..slots.end.min(first + tile_tokens);
            let tile_rows =
                rows.split_off(..slots.len() * width).expect("the batch has these rows");
            let mut band = out.take_rows(slots.len());
            for head in 0..heads.key_value {
                let slots = slots.clone();
                let queries =
                    Queries { pages, layer, head, heads, slots, integers, rows: tile_rows };
                tasks.push((queries, band.take_columns(out_width / heads.key_value)));
            }
        }
    }
    let threads = compute.workers.threads();
    if threads > 1 && tasks.len() < 4 * threads {
        return attend_by_segments(compute, tasks);
    }
    // Later tokens have more to read; starting with them evens out the finish.
    compute.workers.for_each(tasks.into_iter().rev(), |(queries, out)| {
        PARTIALS.with_borrow_mut(|(merged, partial)| {
            let merged = merged.sized(queries.partial_len());
            queries.with_operand(isa, |operand| {
                queries.attend_segment(operand, queries.segments().start, merged);
                for segment in queries.segments().skip(1) {
                    queries.attend_segment(operand, segment, partial.sized(merged.len()));
                    queries.merge(segment, merged, partial);
                }
            });
            queries.finish(merged, out);
        });
    });
}

/// With few queries, a task is a chunk of segments, so that every thread has work.
fn attend_by_segments(compute: Compute<'_>, tasks: Vec<(Queries<'_>, Tile<'_>)>) {
    let (isa, threads) = (compute.isa, compute.workers.threads());
    let all = || tasks.iter().map(|(queries, _)| queries);
    let per_round = (MOST_PARTIAL_VALUES / all().map(Queries::partial_len).sum::<usize>().max(1))
        .max(threads.div_ceil(tasks.len().max(1)));
    // The first partial of each takes in the others.
    let mut partials: Vec<Vec<f32>> = all()
        .map(|it| vec![0.0; it.segments().len().min(per_round + 1) * it.partial_len()])
        .collect();
    let longest = all().map(|it| it.segments().len()).max().unwrap_or(0);
    for done in (0..longest).step_by(per_round) {
        let round = |queries: &Queries<'_>| {
            let Range { start, end } = queries.segments();
            end.min(start + done)..end.min(start + done + per_round)
        };
        let mut left: usize = all().map(|it| round(it).len()).sum();
        let mut chunks = Vec::new();
        for (queries, partials) in all().zip(&mut partials) {
            let Range { start: mut first, end } = round(queries);
            let mut rest = &mut partials[done.min(1) * queries.partial_len()..];
            while first < end {
                // Each segment prefetches the next, so chunks start long, and shorten to even out
                // the finish.
                let count = left.div_ceil(threads).min(end - first);
                let chunk;
                (chunk, rest) = rest.split_at_mut(count * queries.partial_len());
                chunks.push((queries, first, chunk));
                first += count;
                left -= count;
            }
        }
        compute.workers.for_each(chunks.into_iter(), |(queries, first, chunk)| {
            queries.with_operand(isa, |operand| {
                for (segment, partial) in
                    (first..).zip(chunk.chunks_exact_mut(queries.partial_len()))
                {
                    queries.attend_segment(operand, segment, partial);
                }
            });
        });
        for (queries, partials) in all().zip(&mut partials) {
            let (merged, rest) = partials.split_at_mut(queries.partial_len());
            let later = round(queries).skip(usize::from(done == 0));
            for (segment, partial) in later.zip(rest.chunks_exact(merged.len())) {
                queries.merge(segment, merged, partial);
            }
        }
    }
    for ((queries, out), partials) in tasks.into_iter().zip(&partials) {
        queries.finish(&partials[..queries.partial_len()], out);
    }
}

thread_local! {
    static CODED: RefCell<(Buffer, Buffer)> = RefCell::default();
    static PARTIALS: RefCell<(Buffer, Buffer)> = RefCell::default();
    static SCALED_AND_QUANTIZED: RefCell<(Buffer, Buffer)> = RefCell::default();
    static SCORES: RefCell<Buffer> = RefCell::default();
}

/// A *partial* result is every query's weighted sum of values, then every query's largest score
/// and sum of weights.
impl Queries<'_> {
    fn per_token(&self) -> usize {
        self.heads.query / self.heads.key_value
    }

    fn count(&self) -> usize {
        self.slots.len() * self.per_token()
    }

    fn partial_len(&self) -> usize {
        self.count() * (self.heads.value_dim + 2)
    }

    fn segments(&self) -> Range<usize> {
        (self.slots.start + 1).saturating_sub(self.heads.window) / SEGMENT
            ..self.slots.end.div_ceil(SEGMENT)
    }

    /// The slots of a segment that a token sees.
    fn visible(&self, token: usize, segment: usize) -> Range<usize> {
        let end = (self.slots.start + token + 1).saturating_sub(segment * SEGMENT);
        end.saturating_sub(self.heads.window).min(SEGMENT)..end.min(SEGMENT)
    }

    /// The same for each query.
    fn each_visible(&self, segment: usize) -> impl Iterator<Item = Range<usize>> {
        let per_token = self.per_token();
        (0..self.slots.len())
            .flat_map(move |token| repeat_n(self.visible(token, segment), per_token))
    }

    fn with_operand(&self, isa: &dyn Isa, run: impl FnOnce(Operand<'_>)) {
        SCALED_AND_QUANTIZED.with_borrow_mut(|(scaled, quantized)| {
            let dim = self.heads.key_dim;
            let group = self.per_token() * dim;
            let scaled = scaled.sized(self.count() * dim);
            let rows = self.rows.chunks_exact(self.heads.query * dim);
            let queries = rows.flat_map(|row| row[self.head * group..][..group].chunks_exact(dim));
            let mut free = &mut scaled[..];
            for channels in [0..self.heads.latent_dim(), self.heads.latent_dim()..dim] {
                for query in queries.clone().take_while(|_| !channels.is_empty()) {
                    let part = free.split_off_mut(..channels.len()).expect("it was sized");
                    for (scaled, value) in part.iter_mut().zip(&query[channels.clone()]) {
                        *scaled = value * self.heads.scale;
                    }
                }
            }
            self.integers.inspect(|it| it.quantize_queries(scaled, quantized));
            run(Operand { isa, values: if self.integers.is_some() { quantized } else { scaled } });
        });
    }

    fn attend_segment(&self, operand: Operand<'_>, segment: usize, partial: &mut [f32]) {
        let isa = operand.isa;
        SCORES.with_borrow_mut(|scores| {
            let scores = scores.zeroed(self.count() * SEGMENT);
            self.score(operand, segment, scores);

            let (sums, statistics) = partial.split_at_mut(self.count() * self.heads.value_dim);
            let queries = scores.chunks_exact_mut(SEGMENT).zip(statistics.as_chunks_mut().0);
            for ((scores, statistics), visible) in queries.zip(self.each_visible(segment)) {
                let scores = &mut scores[visible];
                if let Some(cap) = self.heads.score_cap {
                    isa.rowwise().soft_cap(scores, cap);
                }
                *statistics = <[f32; 2]>::from(isa.exponentiate(scores));
            }
            sums.fill(0.0);
            match self.integers {
                Some(integers) => self.sum_codes(integers, segment, scores, sums),
                None => self.sum_values(isa, segment, scores, sums),
            }
        });
    }

    /// Scores every query against the segment; those for slots that it cannot see go unread.
    fn score(&self, operand: Operand<'_>, segment: usize, scores: &mut [f32]) {
        let visible = self.visible(self.slots.len() - 1, segment).end;
        let mut scores = Tile::new(scores, SEGMENT).take_columns(visible.next_multiple_of(32));
        for page in (segment * SEGMENT / PAGE_TOKENS..).take(visible.div_ceil(PAGE_TOKENS)) {
            let [keys, values] = self.pages.head(page, self.layer, self.head);
            let mut out = scores.take_columns(PAGE_TOKENS);
            if let Some(integers) = self.integers {
                let [later, _] = self.upcoming(page * PAGE_TOKENS);
                integers.add_scores(operand.values, [keys, later], out);
            } else {
                let stride = self.heads.latent_dim();
                let (latent, rest) = operand.values.split_at(self.count() * stride);
                if self.heads.is_latent {
                    let latent = Strided { values: latent, stride };
                    let layout = &self.pages.layout;
                    layout.score_values(operand.isa, self.layer, latent, values, out.borrowed());
                }
                let left = Strided { values: rest, stride: self.heads.key_dim - stride };
                self.pages.layout.gemm_keys(operand.isa, self.layer, left, keys, values, out);
            }
        }
    }

    /// The keys and values that the next segment has in the place of this slot's.
    fn upcoming(&self, slot: usize) -> [&[u32]; 2] {
        let page = (slot + SEGMENT).min(self.slots.end - 1) / PAGE_TOKENS;
        self.pages.head(page, self.layer, self.head)
    }

    /// Sums whole pages for all queries, with the slots that each cannot see marked as hidden.
    fn sum_codes(
        &self,
        integers: IntegerGemms<'_>,
        segment: usize,
        weights: &mut [f32],
        sums: &mut [f32],
    ) {
        for (weights, visible) in weights.chunks_exact_mut(SEGMENT).zip(self.each_visible(segment))
        {
            weights[..visible.start].fill(-1.0);
            weights[visible.end..].fill(-1.0);
        }
        let end = self.visible(self.slots.len() - 1, segment).end;
        for first in (0..end).step_by(PAGE_TOKENS) {
            let slot = segment * SEGMENT + first;
            let [_, values] = self.pages.head(slot / PAGE_TOKENS, self.layer, self.head);
            let [_, later] = self.upcoming(slot);
            let weights = Strided { values: &weights[first..], stride: SEGMENT };
            let out = Tile::new(sums, self.heads.value_dim);
            integers.add_values(weights, (end - first).min(PAGE_TOKENS), [values, later], out);
        }
    }

    /// Sums the values that all tokens see together, and each token's own few before and after
    /// them. A weight of zero would not hide another token's NaN.
    fn sum_values(&self, isa: &dyn Isa, segment: usize, weights: &[f32], sums: &mut [f32]) {
        let dim = self.heads.value_dim;
        let per_token = self.per_token();
        let mut add = |queries: Range<usize>, mut slots: Range<usize>| {
            while !slots.is_empty() {
                let slot = segment * SEGMENT + slots.start;
                let in_page = slots.start % PAGE_TOKENS;
                let depth = slots.len().min(PAGE_TOKENS - in_page);
                let [_, values] = self.pages.head(slot / PAGE_TOKENS, self.layer, self.head);
                let [upcoming, _] = self.upcoming(slot);
                let weights = &weights[queries.start * SEGMENT + slots.start..];
                let left = Strided { values: weights, stride: SEGMENT };
                let out = Tile::new(&mut sums[queries.start * dim..queries.end * dim], dim);
                self.pages.layout.gemm_values(
                    isa,
                    self.layer,
                    left,
                    (values, in_page..in_page + depth),
                    upcoming,
                    out,
                );
                slots.start += depth;
            }
        };
        let tokens = self.slots.len();
        let own = |token| token * per_token..(token + 1) * per_token;
        let common = self.visible(tokens - 1, segment).start..self.visible(0, segment).end;
        for token in 0..tokens {
            let visible = self.visible(token, segment);
            add(own(token), if common.is_empty() { visible } else { visible.start..common.start });
        }
        if !common.is_empty() {
            add(0..self.count(), common.clone());
            (1..tokens)
                .for_each(|token| add(own(token), common.end..self.visible(token, segment).end));
        }
    }

    fn merge(&self, segment: usize, merged: &mut [f32], partial: &[f32]) {
        let dim = self.heads.value_dim;
        let (sums, statistics) = merged.split_at_mut(self.count() * dim);
        let (new_sums, new_statistics) = partial.split_at(self.count() * dim);
        let old = sums.chunks_exact_mut(dim).zip(statistics.as_chunks_mut().0);
        let new = new_sums.chunks_exact(dim).zip(new_statistics.as_chunks().0);
        for (((sums, [max, total]), (new_sums, [new_max, new_total])), visible) in
            old.zip(new).zip(self.each_visible(segment))
        {
            if visible.is_empty() {
                continue;
            }
            let shrink = (-(*max - new_max).abs()).exp();
            let (keep, add) = if *max >= *new_max { (1.0, shrink) } else { (shrink, 1.0) };
            *max = max.max(*new_max);
            *total = *total * keep + new_total * add;
            for (sum, new) in sums.iter_mut().zip(new_sums) {
                *sum = *sum * keep + new * add;
            }
        }
    }

    fn finish(&self, merged: &[f32], mut out: Tile<'_>) {
        let dim = self.heads.value_dim;
        let per_token = self.per_token();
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
