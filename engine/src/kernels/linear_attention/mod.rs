//! Linear attention in chunks: the gated delta rule, and the scans of Mamba-2 and Mamba-3.
//!
//! A head's matrix changes once for each [`CHUNK`] tokens. Until then their keys and values wait
//! beside it, and a query reads the matrix and attends to those. That makes all the work GEMMs.
//! Chunks are counted from the start of the sequence, so prefill and decode give the same bits, and
//! decode reads the matrix without writing it.

mod rules;

use std::cell::RefCell;

use super::Compute;
use super::buffer::Buffer;
use super::isa::{Gemm, Isa, Strided};
use super::states::Memory;
use super::tile::Tile;
use crate::graph::Matrices;
#[cfg(feature = "gpu")]
pub(crate) use rules::LENGTH_EPSILON;
pub(crate) use rules::Recurrence;
use rules::{Step, Token};

const CHUNK: usize = 16;
/// Keeps the parts of a state on whole vectors.
const PADDING: usize = 16;
/// Weights below this are dropped, before their products become subnormal and slow.
const NEGLIGIBLE: f32 = 1e-18;

/// The heads of one task, which share their keys and queries. Few enough to keep four cores busy.
fn bundled_heads(sizes: Matrices) -> usize {
    let sharing = sizes.heads / sizes.key_heads;
    (1..=4).rfind(|&heads| sharing.is_multiple_of(heads)).unwrap_or(1)
}

/// The lengths of a bundle's count of waiting tokens, its angles and its keys.
fn shared_lens(sizes: Matrices) -> [usize; 3] {
    [PADDING, sizes.angles.next_multiple_of(PADDING), sizes.key_dim * CHUNK * sizes.rank]
}

/// The lengths of the fields of [`Head`].
fn head_lens(Matrices { key_dim, value_dim, rank, .. }: Matrices) -> [usize; 4] {
    [PADDING, CHUNK * rank, CHUNK * rank * value_dim, key_dim * value_dim]
}

fn bundle_len(sizes: Matrices) -> usize {
    shared_lens(sizes).iter().sum::<usize>()
        + bundled_heads(sizes) * head_lens(sizes).iter().sum::<usize>()
}

/// Values in one sequence's state. All are zero at its start.
pub(super) fn state_len(sizes: Matrices) -> usize {
    sizes.heads / bundled_heads(sizes) * bundle_len(sizes)
}

fn split<'a, const N: usize>(all: &mut &'a mut [f32], lens: [usize; N]) -> [&'a mut [f32]; N] {
    lens.map(|len| all.split_off_mut(..len).expect("the lengths add up"))
}

/// One head's part of a state.
struct Head<'a> {
    /// How far the matrix has decayed since it last changed.
    decay: &'a mut f32,
    /// What each waiting key and value counts for by now.
    weights: &'a mut [f32],
    values: &'a mut [f32],
    /// `[key channel][value channel]`.
    matrix: &'a mut [f32],
}

/// Some heads of one sequence, for all its tokens in a step.
struct Task<'a> {
    first_row: usize,
    first_head: usize,
    state: &'a mut [f32],
    out: Tile<'a>,
}

thread_local! {
    static SCRATCH: RefCell<Buffer> = RefCell::default();
}

impl Recurrence {
    /// `inputs` are the node's.
    pub fn run(
        &self,
        compute: Compute<'_>,
        memories: &mut [Memory<'_>],
        inputs: &[&[f32]],
        out: &mut [f32],
    ) {
        let (sizes, heads) = (self.sizes, bundled_heads(self.sizes));
        let mut out = Tile::new(out, sizes.heads * sizes.value_dim);
        let mut first_row = 0;
        let mut tasks = Vec::new();
        for Memory { tokens, values } in memories {
            let mut band = out.take_rows(*tokens);
            for (bundle, state) in values.chunks_exact_mut(bundle_len(sizes)).enumerate() {
                let out = band.take_columns(heads * sizes.value_dim);
                tasks.push(Task { first_row, first_head: bundle * heads, state, out });
            }
            first_row += *tokens;
        }
        let isa = compute.isa;
        compute.workers.for_each(tasks.into_iter(), |task| {
            SCRATCH.with_borrow_mut(|scratch| self.run_task(isa, inputs, task, scratch));
        });
    }

    fn run_task(&self, isa: &dyn Isa, inputs: &[&[f32]], task: Task<'_>, scratch: &mut Buffer) {
        let Task { first_row, first_head, mut state, mut out } = task;
        let Matrices { key_dim, value_dim, rank, .. } = self.sizes;
        let room = CHUNK * rank;
        // The waiting keys are `[channel][key]`.
        let [count, angles, keys] = split(&mut state, shared_lens(self.sizes));
        let lens = [2 * room * key_dim, 2 * room * room, 2 * room * value_dim, room, 2 * value_dim];
        let [probes, scores, reads, factors, spare] =
            split(&mut scratch.sized(lens.iter().sum()), lens);
        let mut done = 0;
        while done < out.rows() {
            let is_full = count[0] as usize == CHUNK;
            let waiting = count[0] as usize % CHUNK;
            let tokens = (CHUNK - waiting).min(out.rows() - done);
            let token = |index, head| Token { inputs, row: first_row + done + index, head };
            if is_full {
                for (index, mut head) in self.heads(state).enumerate() {
                    head.carry(room - rank..room, self.step(token(0, first_head + index)).carried);
                    head.absorb(isa, keys);
                }
            }

            // The queries, and after them the keys.
            let new = tokens * rank;
            let (queries, new_keys) = probes[..2 * new * key_dim].split_at_mut(new * key_dim);
            let pairs = queries.chunks_mut(rank * key_dim).zip(new_keys.chunks_mut(rank * key_dim));
            for (index, (queries, keys)) in pairs.enumerate() {
                self.queries_and_keys(isa, token(index, first_head), angles, [queries, keys]);
            }
            for (at, key) in (waiting * rank..).zip(new_keys.chunks_exact(key_dim)) {
                keys.chunks_exact_mut(room).zip(key).for_each(|(row, value)| row[at] = *value);
            }
            // The delta rule also asks what the matrix holds for each key.
            let probes = &probes[..if self.corrects() { 2 } else { 1 } * new * key_dim];
            let scores = product(isa, probes, keys, key_dim, scores);

            for (index, mut head) in self.heads(state).enumerate() {
                let reads = product(isa, probes, head.matrix, key_dim, reads);
                let (answers, held) = reads.split_at_mut(new * value_dim);
                for (place, answers) in answers.chunks_exact_mut(rank * value_dim).enumerate() {
                    let (token, at) = (token(place, first_head + index), (waiting + place) * rank);
                    let Step { decay, weight, carried } = self.step(token);
                    head.carry(at.saturating_sub(rank)..at, carried);
                    head.age(at, decay);
                    let values = at * value_dim..(at + rank) * value_dim;
                    self.values(isa, token, &mut head.values[values.clone()]);
                    head.weights[at..at + rank].fill(weight);
                    if self.corrects() {
                        let held = &mut held[place * value_dim..][..value_dim];
                        head.attend(isa, &scores[(new + place) * room..][..at], factors, held);
                        isa.rowwise().add_scaled(&mut head.values[values.clone()], held, -1.0);
                    }
                    for (query, answer) in (place * rank..).zip(answers.chunks_exact_mut(value_dim))
                    {
                        head.attend(isa, &scores[query * room..][..at + rank], factors, answer);
                    }
                    let out = &mut out.row(done + place)[index * value_dim..][..value_dim];
                    self.finish(isa, token, &head.values[values], [answers, spare], out);
                }
            }
            count[0] = (waiting + tokens) as f32;
            done += tokens;
        }
    }

    fn heads<'a>(&self, state: &'a mut [f32]) -> impl Iterator<Item = Head<'a>> {
        let lens = head_lens(self.sizes);
        state.chunks_exact_mut(lens.iter().sum()).map(move |mut own| {
            let [decay, weights, values, matrix] = split(&mut own, lens);
            Head { decay: &mut decay[0], weights, values, matrix }
        })
    }
}

impl Head<'_> {
    fn carry(&mut self, keys: std::ops::Range<usize>, more: f32) {
        self.weights[keys].iter_mut().for_each(|weight| *weight += more);
    }

    /// Lets the matrix and the first `keys` waiting keys decay.
    fn age(&mut self, keys: usize, decay: f32) {
        let kept = |value: f32| if value < NEGLIGIBLE { 0.0 } else { value };
        let decay = kept(decay);
        *self.decay = kept(*self.decay * decay);
        self.weights[..keys].iter_mut().for_each(|weight| *weight = kept(*weight * decay));
    }

    /// `read` is a probe times the matrix, and `scores` are its products with some waiting keys.
    /// It becomes the probe times all that the head remembers.
    fn attend(&self, isa: &dyn Isa, scores: &[f32], factors: &mut [f32], read: &mut [f32]) {
        isa.rowwise().scale(read, *self.decay);
        for ((factor, score), weight) in factors.iter_mut().zip(scores).zip(&*self.weights) {
            *factor = score * weight;
        }
        add_product(isa, &factors[..scores.len()], self.values, scores.len(), read.len(), read);
    }

    /// Adds a whole chunk's keys times values to the matrix.
    fn absorb(&mut self, isa: &dyn Isa, keys: &[f32]) {
        let (depth, width) = (self.weights.len(), self.values.len() / self.weights.len());
        isa.rowwise().scale(self.matrix, *self.decay);
        for (values, &weight) in self.values.chunks_exact_mut(width).zip(&*self.weights) {
            isa.rowwise().scale(values, weight);
        }
        add_product(isa, keys, self.values, depth, width, self.matrix);
        *self.decay = 1.0;
    }
}

/// `left × right`, at the start of `room`.
fn product<'a>(
    isa: &dyn Isa,
    left: &[f32],
    right: &[f32],
    depth: usize,
    room: &'a mut [f32],
) -> &'a mut [f32] {
    let width = right.len() / depth;
    let out = &mut room[..left.len() / depth * width];
    out.fill(0.0);
    add_product(isa, left, right, depth, width, out);
    out
}

fn add_product(
    isa: &dyn Isa,
    left: &[f32],
    right: &[f32],
    depth: usize,
    width: usize,
    out: &mut [f32],
) {
    /// How many values ahead a matrix is prefetched.
    const AHEAD: usize = 1024;
    isa.gemm_f32(Gemm {
        left: Strided { values: left, stride: depth },
        right: Strided { values: right, stride: width },
        depth,
        upcoming: &right[AHEAD.min(right.len())..],
        out: Tile::new(out, width),
    });
}
