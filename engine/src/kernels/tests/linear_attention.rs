use approx::assert_relative_eq;

use super::random_values;
use crate::graph::{Matrices, Rule, State};
use crate::kernels::linear_attention::Recurrence;
use crate::kernels::page_counter::PageCounter;
use crate::kernels::states::States;
use crate::kernels::thread_pool::ThreadPool;
use crate::kernels::{Compute, Kernels};

const TOKENS: usize = 53;
const SIZES: Matrices =
    Matrices { heads: 6, key_heads: 2, key_dim: 19, value_dim: 37, rank: 1, angles: 0 };
const RATES: [f32; 6] = [-0.01, -0.1, -1.0, -0.03, -200.0, -0.5];
const WIDTHS: [usize; 5] = [38, 38, 222, 6, 6];

/// The delta rule as it is written, in f64.
fn expected(inputs: &[Vec<f32>; 5]) -> Vec<f64> {
    let Matrices { heads, key_dim, value_dim, .. } = SIZES;
    let mut matrices = vec![vec![vec![0.0; key_dim]; value_dim]; heads];
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut out = Vec::new();
    for token in 0..TOKENS {
        let value = |input: usize, at| f64::from(inputs[input][token * WIDTHS[input] + at]);
        for (head, matrix) in matrices.iter_mut().enumerate() {
            let [query, key] = [0, 1].map(|input| {
                let raw: Vec<_> =
                    (0..key_dim).map(|at| value(input, head / 3 * key_dim + at)).collect();
                Vec::from_iter(raw.iter().map(|it| it / (dot(&raw, &raw) + 1e-6).sqrt()))
            });
            let beta = 1.0 / (1.0 + (-value(3, head)).exp());
            let decay = (f64::from(RATES[head]) * value(4, head).exp().ln_1p()).exp();
            for (channel, column) in matrix.iter_mut().enumerate() {
                let change =
                    beta * (value(2, head * value_dim + channel) - decay * dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(it, key)| *it = decay * *it + key * change);
                out.push(dot(column, &query) / (key_dim as f64).sqrt());
            }
        }
    }
    out
}

#[test]
fn chunks_give_the_delta_rule_and_the_same_bits_in_any_steps() {
    let inputs = std::array::from_fn(|input| random_values(TOKENS * WIDTHS[input], input as u64));
    let parameter = |name: &str| match name {
        "a" => Some(RATES.to_vec()),
        "dt_bias" => Some(vec![0.0; 6]),
        _ => None,
    };
    let recurrence = Recurrence::new(SIZES, Rule::GatedDelta, parameter);
    for kernels in Kernels::available() {
        let run = |threads, step: usize| {
            let mut states = States::new([State::Matrices(SIZES)], 0, &PageCounter::default());
            let mut out = vec![0.0; TOKENS * WIDTHS[2]];
            ThreadPool::new(threads).unwrap().scope(|workers| {
                for (first, out) in (0..).step_by(step).zip(out.chunks_mut(step * WIDTHS[2])) {
                    let rows = Vec::from_iter(
                        inputs
                            .iter()
                            .zip(WIDTHS)
                            .map(|(all, width): (&Vec<_>, _)| &all[first * width..]),
                    );
                    let memories = &mut [states.memory(0, out.len() / WIDTHS[2])];
                    recurrence.run(Compute::new(kernels, workers, false), memories, &rows, out);
                }
            });
            out
        };
        let whole = run(1, TOKENS);
        assert!(whole == run(2, 1) && whole == run(3, 7), "{kernels:?}");
        for (found, expected) in whole.into_iter().zip(expected(&inputs)) {
            assert_relative_eq!(f64::from(found), expected, epsilon = 1e-6);
        }
    }
}
