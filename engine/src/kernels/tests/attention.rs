use approx::assert_relative_eq;
use half::f16;

use super::random_values;
use crate::kernels::attention::{Heads, Sequence, attend};
use crate::kernels::kv::coded_space::CodedSpace;
use crate::kernels::kv::{KvShape, KvType, Layout, Pages};
use crate::kernels::page_counter::PageCounter;
use crate::kernels::thread_pool::ThreadPool;
use crate::kernels::{Compute, Kernels};

#[derive(Clone)]
struct AttentionCase {
    heads: Heads,
    tokens: usize,
    /// Whether the int16 kernels are left out.
    exact: bool,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl AttentionCase {
    /// Keys and values are exact in f16, so both kinds of cache hold the same numbers.
    fn new(query: usize, key_value: usize, dim: usize, tokens: usize) -> Self {
        let halves = |seed| {
            let values = random_values(tokens * key_value * dim, seed);
            values.into_iter().map(|value| f16::from_f32(value).to_f32()).collect()
        };
        let heads = Heads {
            query,
            key_value,
            key_dim: dim,
            value_dim: dim,
            scale: 0.3,
            window: usize::MAX,
            score_cap: None,
            is_latent: false,
        };
        Self {
            heads,
            tokens,
            exact: false,
            queries: random_values(tokens * query * dim, 8),
            keys: halves(9),
            values: halves(10),
        }
    }

    fn run(&self, kernels: Kernels, threads: usize, chunk: usize, kv_type: KvType) -> Vec<f32> {
        let shape = KvShape {
            heads: self.heads.key_value,
            key_dim: self.heads.key_dim,
            value_dim: self.heads.value_dim,
        };
        let other = KvShape { heads: 3, key_dim: 6, value_dim: 4 };
        let mut pages = Pages::new(Layout::new([other, shape], kv_type), &PageCounter::default());
        pages.fit(self.tokens);
        // What a slot held before must leave no trace.
        pages.store(1, 0, &self.values, &self.keys);
        pages.store(1, 0, &self.keys, &self.values);
        let width = self.heads.query * self.heads.key_dim;
        let mut out = vec![f32::NAN; self.queries.len()];
        ThreadPool::new(threads).unwrap().scope(|workers| {
            let steps = self.queries.chunks(chunk * width).zip(out.chunks_mut(chunk * width));
            for (step, (queries, out)) in steps.enumerate() {
                let sequence = Sequence {
                    pages: &pages,
                    slots: step * chunk..step * chunk + out.len() / width,
                };
                attend(
                    Compute::new(kernels, workers, self.exact),
                    self.heads,
                    1,
                    &[sequence],
                    queries,
                    out,
                );
            }
        });
        out
    }

    fn assert_right(&self, all: &[f32], epsilon: f64) {
        let Heads { query, value_dim: dim, .. } = self.heads;
        for (index, found) in all.chunks(dim).enumerate() {
            for (&found, expected) in found.iter().zip(self.expected(index / query, index % query))
            {
                assert_relative_eq!(f64::from(found), expected, epsilon = epsilon);
            }
        }
    }

    fn expected(&self, token: usize, head: usize) -> Vec<f64> {
        let Heads { query, key_value, key_dim: dim, scale, window, score_cap, .. } = self.heads;
        let at = |slot: usize| (slot * key_value + head / (query / key_value)) * dim;
        let weight = |slot: usize| {
            let pairs = self.queries[(token * query + head) * dim..][..dim]
                .iter()
                .zip(&self.keys[at(slot)..]);
            let score =
                pairs.map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>() * f64::from(scale);
            let score = score_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            if token - slot < window { score.exp() } else { 0.0 }
        };
        let weights: Vec<_> = (0..=token).map(weight).collect();
        let weighted_sum = |i| {
            (0..=token)
                .map(|slot| weights[slot] * f64::from(self.values[at(slot) + i]))
                .sum::<f64>()
        };
        (0..dim).map(|i| weighted_sum(i) / weights.iter().sum::<f64>()).collect()
    }
}

#[test]
fn attention_matches_its_formula_however_it_is_divided() {
    for (query, key_value, dim, tokens, window, score_cap) in [
        (6, 2, 64, 270, usize::MAX, None),
        (2, 2, 80, 140, usize::MAX, Some(2.0)),
        (5, 1, 10, 135, usize::MAX, None),
        (8, 2, 24, 70, 1, None),
        (2, 2, 16, 290, 5, None),
        (4, 2, 24, 400, 131, Some(50.0)),
        (3, 1, 10, 300, 64, None),
    ] {
        let mut case = AttentionCase::new(query, key_value, dim, tokens);
        (case.heads.window, case.heads.score_cap) = (window, score_cap);
        for kernels in Kernels::available() {
            let whole = case.run(kernels, 1, tokens, KvType::F16);
            case.assert_right(&whole, 2e-5);
            for (threads, chunk, kv_type) in [
                (1, 1, KvType::F16),
                (3, 1, KvType::F32),
                (2, 7, KvType::F16),
                (3, 100, KvType::F32),
            ] {
                assert!(
                    whole == case.run(kernels, threads, chunk, kv_type),
                    "{kernels:?}, chunks of {chunk}"
                );
            }
        }
    }
}

#[test]
fn a_later_nan_does_not_reach_earlier_tokens() {
    let mut case = AttentionCase::new(2, 1, 16, 9);
    (case.keys[5 * 16], case.values[5 * 16]) = (f32::NAN, f32::NAN);
    for kernels in Kernels::available() {
        for kv_type in KvType::all() {
            let out = case.run(kernels, 1, 9, kv_type);
            assert_eq!(out.iter().position(|value| value.is_nan()), Some(5 * 32), "{kv_type}");
        }
    }
}

#[test]
fn compressed_pages_give_exact_attention_on_what_they_decode_to() {
    for (dim, tokens, window) in
        [(64, 135, usize::MAX), (80, 70, 9), (10, 70, usize::MAX), (2, 9, 9)]
    {
        let mut case = AttentionCase::new(2, 1, dim, tokens);
        case.heads.window = window;
        case.exact = true;
        for kv_type in KvType::all().filter(|it| it.is_compressed()) {
            let mut decoded = case.clone();
            kv_type.round(&mut decoded.keys, dim);
            kv_type.round(&mut decoded.values, dim);
            for kernels in Kernels::available() {
                let whole = case.run(kernels, 1, tokens, kv_type);
                decoded.assert_right(&whole, 2e-5);
                assert!(whole == case.run(kernels, 2, 1, kv_type), "{kernels:?} {kv_type}");
            }
        }
    }
}

/// The verifier emulates the rounding of queries and weights too, and so judges more closely.
#[test]
fn int16_attention_is_near_that_on_its_codes_however_it_is_divided() {
    for (query, dim, tokens, window, score_cap) in [
        (6, 64, 200, usize::MAX, None),
        (2, 80, 140, 70, Some(2.0)),
        (4, 16, 150, 3, None),
        (2, 256, 66, usize::MAX, None),
    ] {
        let mut case = AttentionCase::new(query, 2, dim, tokens);
        (case.heads.window, case.heads.score_cap) = (window, score_cap);
        for kv_type in [KvType::Q8_0, KvType::Tq4] {
            let space = CodedSpace::new(kv_type, dim).unwrap();
            let unit = space.largest_level() / 127.0;
            let mut decoded = case.clone();
            for head in decoded.keys.chunks_mut(dim).chain(decoded.values.chunks_mut(dim)) {
                let coded = space.encode(head).into_iter().flat_map(|(scale, levels)| {
                    levels.into_iter().map(move |level| (level / unit).round() * unit * scale)
                });
                space.unrotate(&coded.collect::<Vec<_>>(), head);
            }
            for kernels in Kernels::available().into_iter().filter(|it| it.0.int16().is_some()) {
                let whole = case.run(kernels, 1, tokens, kv_type);
                decoded.assert_right(&whole, 2e-3);
                for (threads, chunk) in [(1, 1), (3, 1), (2, 7)] {
                    let apart = case.run(kernels, threads, chunk, kv_type);
                    assert!(whole == apart, "{kernels:?} {kv_type}, chunks of {chunk}");
                }
            }
        }
    }
}
