use approx::assert_relative_eq;

use super::random_values;
use crate::format::blocks::DType;
use crate::format::tensor::Tensor;
use crate::graph::State;
use crate::kernels::buffer::Buffer;
use crate::kernels::page_counter::PageCounter;
use crate::kernels::recurrence::{Decay, Selection};
use crate::kernels::states::States;
use crate::kernels::thread_pool::ThreadPool;
use crate::kernels::{Compute, Kernels};

#[test]
fn the_scan_matches_its_formula_in_any_chunks() {
    let channels = 533;
    let size = 5;
    let tokens = 9;
    let rates: Vec<f32> =
        random_values(channels * size, 1).iter().map(|rate| -3.0 * rate.abs()).collect();
    let [skip, input, gate, b, c] =
        [2, 3, 4, 5, 6].map(|seed| random_values(tokens * channels, seed));
    let steps: Vec<f32> = random_values(input.len(), 7).iter().map(|step| 5.0 * step).collect();
    let matrix =
        Tensor::new("A", DType::F32, channels, size, bytemuck::cast_slice(&rates).to_vec().into());
    let decay = Decay::new(&matrix, skip[..channels].to_vec());
    let run = |kernels: Kernels, threads, chunk: usize| {
        let state = State::Recurrent { channels, size };
        let mut states = States::new([state], 0, &PageCounter::default());
        let mut out = Buffer::default();
        let mut all = Vec::new();
        ThreadPool::new(threads).unwrap().scope(|workers| {
            for first in (0..tokens).step_by(chunk) {
                let [input, steps, gate] =
                    [&input, &steps, &gate].map(|all| &all[first * channels..]);
                let rows =
                    Selection { input, steps, gate, b: &b[first * size..], c: &c[first * size..] };
                let compute = Compute::new(kernels, workers, false);
                decay.scan(
                    compute,
                    &mut [states.memory(0, chunk)],
                    rows,
                    out.sized(chunk * channels),
                );
                all.extend_from_slice(&out);
            }
        });
        all
    };
    for kernels in Kernels::available() {
        let whole = run(kernels, 1, tokens);
        let mut state = vec![0.0; channels * size];
        for (at, &found) in whole.iter().enumerate() {
            let token = at / channels;
            let channel = at % channels;
            let [x, step, z] = [input[at], steps[at], gate[at]].map(f64::from);
            let step = step.exp().ln_1p();
            let mut sum = f64::from(skip[channel]) * x;
            for index in 0..size {
                let [rate, b, c] = [
                    rates[channel * size + index],
                    b[token * size + index],
                    c[token * size + index],
                ]
                .map(f64::from);
                let state = &mut state[channel * size + index];
                *state = (step * rate).exp() * *state + step * x * b;
                sum += *state * c;
            }
            assert_relative_eq!(
                f64::from(found),
                sum * z / (1.0 + (-z).exp()),
                epsilon = 2e-5,
                max_relative = 2e-6
            );
        }
        assert!(whole == run(kernels, 2, 1) && whole == run(kernels, 3, 3), "{kernels:?}");
    }
}
