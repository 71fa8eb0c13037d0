//! Every kernel set that this CPU can run, against plain f64 arithmetic.

use approx::assert_relative_eq;
use half::f16;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::attention::{Heads, Sequence, attend};
use super::kv::{Census, KvShape, KvStore, Pages, with_pages};
use super::matmul::{RoundedInput, multiply, rounds_input};
use super::team::Team;
use super::tensor::Tensor;
use super::{Compute, Kernels};
use crate::blocks::DType::{self, *};

fn random_values(len: usize, seed: u64) -> Vec<f32> {
    let mut random = Pcg64::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(-1.5f32..1.5).powi(3)).collect()
}

/// Blocks of any bytes that decode to moderate values, so that every bit field is exercised.
fn matrix_of(dtype: DType, rows: usize, columns: usize, mut byte: impl FnMut() -> u8) -> Tensor {
    let mut data = Vec::new();
    if dtype.is_float() {
        dtype.encode(&random_values(rows * columns, 1), &mut data);
    }
    let mut values = vec![0.0; dtype.block_len()];
    while data.len() < rows * dtype.bytes_for(columns) {
        let block: Vec<u8> = (0..dtype.block_bytes()).map(|_| byte()).collect();
        dtype.decode(&block, &mut values);
        if values.iter().all(|value| value.abs() < 1e4) {
            data.extend(block);
        }
    }
    Tensor::new("test", dtype, rows, columns, data.into())
}

fn random_matrix(dtype: DType, rows: usize, columns: usize) -> Tensor {
    let mut random = Pcg64::seed_from_u64(2);
    matrix_of(dtype, rows, columns, || random.random())
}

fn attach_panels(matrix: &Tensor) {
    if matrix.panel_bytes() > 0 {
        let mut panels = vec![0; matrix.panel_count() * matrix.panel_bytes()];
        matrix.pack_panels(0, &mut panels);
        matrix.attach_panels(panels.into());
    }
}

fn product(
    kernels: Kernels,
    threads: usize,
    exact: bool,
    matrix: &Tensor,
    input: &[f32],
) -> Vec<f32> {
    let mut out = vec![f32::NAN; input.len() / matrix.columns() * matrix.rows()];
    Team::new(threads).unwrap().work(|crew| {
        let compute = Compute { isa: kernels.0, crew, exact };
        multiply(compute, input, &mut RoundedInput::default(), [(matrix, &mut out)]);
    });
    out
}

fn rounded_to_int8(input: &[f32]) -> Vec<f32> {
    let groups = input.chunks(32).flat_map(|group| {
        let peak = group.iter().fold(0.0f32, |peak, value| peak.max(value.abs()));
        group.iter().map(move |value| (value * (127.0 / peak)).round_ties_even() * (peak / 127.0))
    });
    groups.map(|value| if value.is_nan() { 0.0 } else { value }).collect()
}

fn assert_product(kernels: Kernels, exact: bool, matrix: &Tensor, input: &[f32]) {
    let found = product(kernels, 2, exact, matrix, input);
    let input = if rounds_input(matrix, exact) { rounded_to_int8(input) } else { input.to_vec() };
    let (weights, columns) = (matrix.to_vec(), matrix.columns());
    for (input, found) in input.chunks(columns).zip(found.chunks(matrix.rows())) {
        for (weights, &found) in weights.chunks(columns).zip(found) {
            let terms = weights.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let (expected, magnitude) =
                (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
            assert!(
                (f64::from(found) - expected).abs() <= 8.0 * f64::from(f32::EPSILON) * magnitude,
                "{kernels:?} {} exact={exact}: {found} for {expected}",
                matrix.dtype()
            );
        }
    }
}

#[test]
fn products_equal_exact_arithmetic_on_the_rounded_input() {
    for dtype in DType::ALL {
        // Long float rows are multiplied in several blocks.
        let columns = if dtype.is_float() { 1421 } else { 3 * dtype.block_len() };
        let matrix = random_matrix(dtype, 37, columns);
        attach_panels(&matrix);
        for kernels in Kernels::available() {
            for (tokens, exact) in
                [(1, false), (2, false), (7, false), (9, false), (70, false), (5, true)]
            {
                assert_product(kernels, exact, &matrix, &random_values(tokens * columns, 3));
            }
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow_narrow_sums() {
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.scheme().is_some()) {
        for fill in [0x00, 0x7f, 0x80, 0xff] {
            let mut block = vec![fill; dtype.block_bytes()];
            let scales = match dtype {
                Q4_1 | Q5_1 | Q4_K | Q5_K => 0..4,
                Q2_K => 80..84,
                Q3_K => 108..110,
                Q6_K => 192..210,
                _ => 0..2,
            };
            // Unequal, or a scale and a minimum could cancel.
            block[scales].iter_mut().zip(0x2c..).for_each(|(byte, value)| *byte = value);
            let mut bytes = block.into_iter().cycle();
            let matrix = matrix_of(dtype, 3, 256, || bytes.next().unwrap());
            for kernels in Kernels::available() {
                assert_product(
                    kernels,
                    false,
                    &matrix,
                    &[[1.0; 256], [-1.0; 256], [0.0; 256]].concat(),
                );
            }
        }
    }
}

#[test]
fn a_product_does_not_depend_on_its_batch_its_threads_or_stored_panels() {
    for dtype in DType::ALL {
        for kernels in Kernels::available() {
            let (matrix, input) = (random_matrix(dtype, 150, 256), random_values(67 * 256, 4));
            let together = product(kernels, 1, false, &matrix, &input);
            attach_panels(&matrix);
            for (threads, tokens) in [(1, 1), (3, 2), (2, 5), (3, 67)] {
                let parts = input.chunks(tokens * 256);
                let apart: Vec<_> = parts
                    .flat_map(|part| product(kernels, threads, false, &matrix, part))
                    .collect();
                assert!(together == apart, "{kernels:?} {dtype}, {tokens} at a time");
            }
        }
    }
}

#[test]
fn rounding_passes_nan_and_infinity_on() {
    let matrix = random_matrix(Q4_0, 4, 64);
    for kernels in Kernels::available() {
        for poison in [f32::NAN, -f32::NAN, f32::INFINITY] {
            let mut input = random_values(128, 5);
            input[9] = poison;
            let out = product(kernels, 1, false, &matrix, &input);
            let finite: Vec<_> = out.iter().map(|value| value.is_finite()).collect();
            assert_eq!(finite, [[false; 4], [true; 4]].concat());
        }
    }
}

#[test]
fn panels_hold_the_same_weights_as_the_file() {
    for dtype in DType::ALL {
        let matrix = random_matrix(dtype, 19, 512);
        attach_panels(&matrix);
        let mut found = vec![0.0; 19 * 512];
        found.chunks_mut(512).enumerate().for_each(|(row, out)| matrix.read_resident_row(row, out));
        assert!(found == matrix.to_vec(), "{dtype}");
    }
}

#[test]
fn row_operations_match_their_formulas() {
    let close = |found: f32, expected: f64| {
        assert_relative_eq!(f64::from(found), expected, max_relative = 1e-6, epsilon = 1e-20);
    };
    for Kernels(isa) in Kernels::available() {
        for len in [1, 7, 8, 50, 576] {
            let input: Vec<_> = random_values(len, 6).iter().map(|value| value * 40.0).collect();
            let (other, mut out) = (random_values(len, 7), vec![0.0; len]);
            let wide = |i: usize| (f64::from(input[i]), f64::from(other[i]));

            isa.rms_norm(&input, &other, 0.5, &mut out);
            let mean_square = (0..len).map(|i| wide(i).0.powi(2)).sum::<f64>() / len as f64;
            (0..len)
                .for_each(|i| close(out[i], wide(i).0 * wide(i).1 / (mean_square + 0.5).sqrt()));

            isa.swiglu(&input, &other, &mut out);
            (0..len)
                .for_each(|i| close(out[i], wide(i).0 * wide(i).1 / (1.0 + (-wide(i).0).exp())));

            isa.geglu(&other, &input, &mut out);
            for (i, &found) in out.iter().enumerate() {
                let (up, x) = wide(i);
                let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
                close(found, 0.5 * x * (1.0 + inner.tanh()) * up);
            }

            out.clone_from(&input);
            isa.soft_cap(&mut out, 3.0);
            (0..len).for_each(|i| close(out[i], 3.0 * (wide(i).0 / 3.0).tanh()));

            out.clone_from(&input);
            let (peak, total) = isa.exponentiate(&mut out);
            assert_eq!(peak, input.iter().copied().fold(f32::MIN, f32::max));
            (0..len).for_each(|i| close(out[i], f64::from(input[i] - peak).exp()));
            close(total, out.iter().copied().map(f64::from).sum());
        }
    }
}

struct AttentionCase {
    heads: Heads,
    tokens: usize,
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
        let heads =
            Heads { query, key_value, dim, scale: 0.3, window: usize::MAX, score_cap: None };
        Self {
            heads,
            tokens,
            queries: random_values(tokens * query * dim, 8),
            keys: halves(9),
            values: halves(10),
        }
    }

    fn run(&self, kernels: Kernels, threads: usize, chunk: usize, narrow: bool) -> Vec<f32> {
        let shape = KvShape { layers: 2, heads: self.heads.key_value, head_dim: self.heads.dim };
        let mut store = if narrow {
            KvStore::F16(Pages::new(shape, &Census::default()))
        } else {
            KvStore::F32(Pages::new(shape, &Census::default()))
        };
        with_pages!(&mut store, pages => {
            pages.fit(self.tokens);
            pages.store(1, 0, &self.keys, &self.values);
        });
        let width = self.heads.query * self.heads.dim;
        let mut out = vec![f32::NAN; self.queries.len()];
        Team::new(threads).unwrap().work(|crew| {
            let steps = self.queries.chunks(chunk * width).zip(out.chunks_mut(chunk * width));
            for (step, (queries, out)) in steps.enumerate() {
                let sequence = Sequence {
                    store: &store,
                    slots: step * chunk..step * chunk + out.len() / width,
                };
                attend(
                    Compute { isa: kernels.0, crew, exact: false },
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

    fn expected(&self, token: usize, head: usize) -> Vec<f64> {
        let Heads { query, key_value, dim, scale, window, score_cap } = self.heads;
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
        let mixed = |i| {
            (0..=token)
                .map(|slot| weights[slot] * f64::from(self.values[at(slot) + i]))
                .sum::<f64>()
        };
        (0..dim).map(|i| mixed(i) / weights.iter().sum::<f64>()).collect()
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
            let whole = case.run(kernels, 1, tokens, true);
            for (index, found) in whole.chunks(dim).enumerate() {
                for (&found, expected) in
                    found.iter().zip(case.expected(index / query, index % query))
                {
                    assert_relative_eq!(f64::from(found), expected, epsilon = 2e-5);
                }
            }
            for (threads, chunk, narrow) in
                [(1, 1, true), (3, 1, false), (2, 7, true), (3, 100, false)]
            {
                assert!(
                    whole == case.run(kernels, threads, chunk, narrow),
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
        let out = case.run(kernels, 1, 9, true);
        assert_eq!(out.iter().position(|value| value.is_nan()), Some(5 * 32));
    }
}
