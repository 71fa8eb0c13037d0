//! DeepSeek-V4's attention: groups of tokens are pooled into entries, an indexer selects some, and
//! queries see those and a short window. All of it is kept in f32.

use std::cell::RefCell;
use std::ops::Range;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{Gemm, Isa, Strided, TILE_TOKENS};
use super::kv::Pages;
use super::moe::top_k;
use super::states::{recalled, remember};
use super::tile::Tile;
use crate::format::tensor::Rows;
use crate::graph::{Compression, Indexer, SparseAttention};

/// Entries that the indexer scores at a time.
const BLOCK: usize = 64;
/// Heads in a task of attention, so that one token is work for several threads.
const TASK_HEADS: usize = 16;

thread_local! {
    static KEYS_AND_SCORES: RefCell<(Buffer, Buffer)> = RefCell::default();
}

/// One node's entries in a sequence's pages. An entry is spread over the slots of its tokens.
pub(crate) struct Entries<'a> {
    pub pages: &'a mut Pages,
    pub layer: usize,
    pub rate: usize,
}

impl Entries<'_> {
    /// Keeps the rows of the tokens that end a group.
    fn store(&mut self, slots: Range<usize>, rows: &[f32]) {
        for (slot, row) in slots.clone().zip(rows.chunks_exact(rows.len() / slots.len())) {
            if (slot + 1).is_multiple_of(self.rate) {
                self.pages.store_entry(self.layer, slot + 1 - self.rate, row);
            }
        }
    }

    /// How many are complete with the token in `slot`.
    fn seen_from(&self, slot: usize) -> usize {
        (slot + 1) / self.rate
    }

    fn load(&self, entry: usize, out: &mut [f32]) {
        self.pages.load_entry(self.layer, entry * self.rate, out);
    }
}

/// `history` has each earlier token's row and then its gates.
pub(crate) fn compress(
    compute: Compute<'_>,
    Compression { rate, overlaps }: Compression,
    bias: &[f32],
    (slots, history): (Range<usize>, &mut [f32]),
    inputs: [&[f32]; 2],
    out: &mut [f32],
) {
    let (width, dim) = (bias.len() / rate, out.len() / slots.len());
    let span = if overlaps { 2 * rate } else { rate };
    let [rows, gates] = inputs.map(|all| all.chunks_exact(width));
    let joined: Vec<f32> = rows.zip(gates).flat_map(<[_; 2]>::from).flatten().copied().collect();
    let isa = compute.isa;
    compute.for_rows(out, dim, |token, out| {
        let end = slots.start + token + 1;
        if !end.is_multiple_of(rate) {
            return out.fill(0.0);
        }
        // The first group has none before it.
        let places = span.saturating_sub(end)..span;
        let mut weights = vec![0.0; places.len()];
        for (channel, out) in out.iter_mut().enumerate() {
            let column = |place: usize| channel + place / rate * dim;
            let row = |place: usize| recalled(history, &joined, (token + place) * 2 * width);
            for (weight, place) in weights.iter_mut().zip(places.clone()) {
                *weight =
                    row(place)[width + column(place)] + bias[place % rate * width + column(place)];
            }
            let (_, total) = isa.exponentiate(&mut weights);
            let terms = weights.iter().zip(places.clone());
            *out = terms.map(|(weight, place)| weight * row(place)[column(place)]).sum::<f32>()
                / total;
        }
    });
    remember(history, &joined);
}

/// `out[query][key] = keys[key] · queries[query]`.
fn score(isa: &dyn Isa, keys: &[f32], queries: &[f32], dim: usize, mut out: Tile<'_>) {
    for queries in queries.chunks(TILE_TOKENS * dim) {
        isa.matmul_f32(Rows::of(keys, dim), queries, out.take_rows(TILE_TOKENS));
    }
}

pub(crate) fn select(
    compute: Compute<'_>,
    Indexer { heads, dim, .. }: Indexer,
    slots: Range<usize>,
    mut entries: Entries<'_>,
    [queries, new_entries, weights]: [&[f32]; 3],
    out: &mut [f32],
) {
    entries.store(slots.clone(), new_entries);
    let (isa, wanted) = (compute.isa, out.len() / slots.len());
    let rate = |token: usize, start: usize, merits: &mut [f32]| {
        let queries = &queries[token * heads * dim..][..heads * dim];
        KEYS_AND_SCORES.with_borrow_mut(|(keys, scores)| {
            for (first, merits) in (start..).step_by(BLOCK).zip(merits.chunks_mut(BLOCK)) {
                let keys = keys.sized(merits.len() * dim);
                (first..)
                    .zip(keys.chunks_exact_mut(dim))
                    .for_each(|(at, key)| entries.load(at, key));
                let scores = scores.sized(heads * merits.len());
                score(isa, keys, queries, dim, Tile::new(scores, merits.len()));
                scores.iter_mut().for_each(|score| *score = score.max(0.0));
                for (scores, &weight) in
                    scores.chunks_exact(merits.len()).zip(&weights[token * heads..])
                {
                    isa.rowwise().add_scaled(merits, scores, weight);
                }
            }
        });
    };
    let choose = |token: usize, out: &mut [f32], rate_all: &dyn Fn(&mut [f32])| {
        let seen = entries.seen_from(slots.start + token);
        if seen <= wanted {
            out.fill(-1.0);
            return out.iter_mut().zip(0..seen).for_each(|(out, entry)| *out = entry as f32);
        }
        let mut merits = vec![0.0; seen];
        rate_all(&mut merits);
        top_k(&merits, out);
    };
    let (tokens, workers) = (out.chunks_exact_mut(wanted).enumerate(), compute.workers);
    if slots.len() >= workers.threads() {
        return workers
            .for_each(tokens, |(token, out)| choose(token, out, &|all| rate(token, 0, all)));
    }
    for (token, out) in tokens {
        choose(token, out, &|all| {
            let blocks = all.chunks_mut(BLOCK).enumerate();
            workers.for_each(blocks, |(block, merits)| rate(token, block * BLOCK, merits));
        });
    }
}

/// `inputs` are the node's, and `history` has the rows of the window before them.
pub(crate) fn attend(
    compute: Compute<'_>,
    SparseAttention { heads, dim, scale, window, .. }: SparseAttention,
    sinks: &[f32],
    (slots, history): (Range<usize>, &mut [f32]),
    mut entries: Option<Entries<'_>>,
    inputs: &[&[f32]],
    out: &mut [f32],
) {
    if let Some(entries) = &mut entries {
        entries.store(slots.clone(), inputs[2]);
    }
    let (isa, queries, rows) = (compute.isa, inputs[0], inputs[1]);
    let tasks = out.chunks_exact_mut(heads * dim).enumerate().flat_map(|(token, row)| {
        (0..).step_by(TASK_HEADS).zip(row.chunks_mut(TASK_HEADS * dim)).map(move |it| (token, it))
    });
    compute.workers.for_each(tasks, |(token, (first_head, out))| {
        let slot = slots.start + token;
        let seen = entries.as_ref().map_or(0, |entries| entries.seen_from(slot));
        let chosen: Vec<usize> = match inputs.get(3) {
            Some(all) => {
                let own = &all[token * (all.len() / slots.len())..][..all.len() / slots.len()];
                let exists = |entry: &&f32| (0.0..seen as f32).contains(*entry);
                own.iter().filter(exists).map(|&entry| entry as usize).collect()
            }
            None => (0..seen).collect(),
        };
        let places = window.saturating_sub(slot + 1)..window;
        let count = places.len() + chosen.len();
        KEYS_AND_SCORES.with_borrow_mut(|(keys, scores)| {
            let keys = keys.sized(count * dim);
            let mut free = keys.chunks_exact_mut(dim);
            for (place, key) in places.zip(&mut free) {
                key.copy_from_slice(&recalled(history, rows, (token + place) * dim)[..dim]);
            }
            for (&entry, key) in chosen.iter().zip(free) {
                entries.as_ref().expect("some were seen").load(entry, key);
            }
            // Each head's last score is its sink's.
            let stride = count + 1;
            let scores = scores.sized(out.len() / dim * stride);
            let queries = &queries[(token * heads + first_head) * dim..][..out.len()];
            score(isa, keys, queries, dim, Tile::new(scores, stride).take_columns(count));
            for (scores, &sink) in scores.chunks_exact_mut(stride).zip(&sinks[first_head..]) {
                isa.rowwise().scale(&mut scores[..count], scale);
                scores[count] = sink;
                let (_, total) = isa.exponentiate(scores);
                isa.rowwise().scale(scores, total.recip());
            }
            out.fill(0.0);
            isa.gemm_f32(Gemm {
                left: Strided { values: scores, stride },
                right: Strided { values: keys, stride: dim },
                depth: count,
                upcoming: keys,
                out: Tile::new(out, dim),
            });
        });
    });
    remember(history, rows);
}
