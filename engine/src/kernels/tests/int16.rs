//! Float weights, on the sets that round them to int16.

use super::{random_values, run_matmul};
use crate::format::blocks::DType::{self, BF16, F16};
use crate::format::tensor::{RowOrder, Tensor};
use crate::kernels::Kernels;

const COLUMNS: usize = 640;

fn sets() -> impl Iterator<Item = Kernels> {
    Kernels::available().into_iter().filter(|kernels| kernels.0.int16().is_some())
}

fn matrix(dtype: DType, values: &[f32]) -> Tensor {
    let mut data = Vec::new();
    dtype.encode(values, &mut data);
    Tensor::new("test", dtype, values.len() / COLUMNS, COLUMNS, data.into())
}

/// As `Rounding::Int16` describes it.
fn rounded(values: &[f32], is_weights: bool) -> Vec<f64> {
    let blocks = values.chunks(64).flat_map(|block| {
        let block: Vec<_> = block.iter().copied().map(f64::from).collect();
        let length = block.iter().map(|it| it * it).sum::<f64>().sqrt().max(1e-20);
        let (factor, step) = if is_weights {
            let fits = |step: &f64| {
                length <= 65000.0 * step && block.iter().all(|it| it.abs() <= 32767.0 * step)
            };
            let step = (-60..).map(|power| 2f64.powi(power)).find(fits).unwrap();
            (1.0 / step, step)
        } else {
            (f64::from(32767.0 / length as f32), f64::from(length as f32 / 32767.0))
        };
        block.into_iter().map(move |it| (it * factor).round_ties_even() * step)
    });
    blocks.collect()
}

fn assert_right(matrix: &Tensor, input: &[f32]) {
    let weights = rounded(&matrix.to_vec(), true);
    for kernels in sets() {
        let together = run_matmul(kernels, 2, false, matrix, input);
        for (input, found) in
            rounded(input, false).chunks(COLUMNS).zip(together.chunks(matrix.rows()))
        {
            for (weights, &found) in weights.chunks(COLUMNS).zip(found) {
                let terms = weights.iter().zip(input).map(|(w, x)| w * x);
                let error = (f64::from(found) - terms.clone().sum::<f64>()).abs();
                let allowed = 4.0 * f64::from(f32::EPSILON) * terms.map(f64::abs).sum::<f64>();
                assert!(error <= allowed, "{kernels:?} {}: {error} > {allowed}", matrix.dtype());
            }
        }
        for (threads, tokens) in [(1, 1), (3, 2), (1, 3), (2, 4), (1, 5), (3, 17), (2, 40)] {
            let parts = input.chunks(tokens * COLUMNS);
            let apart = parts.flat_map(|part| run_matmul(kernels, threads, false, matrix, part));
            assert!(apart.eq(together.iter().copied()), "{kernels:?}, {tokens} at a time");
        }
    }
}

#[test]
fn matmuls_equal_exact_arithmetic_on_the_rounded_operands_in_any_batch() {
    let input = random_values(67 * COLUMNS, 3);
    for dtype in [F16, BF16] {
        let whole = matrix(dtype, &random_values(75 * COLUMNS, 1));
        assert_right(&whole, &input);
        for order in [RowOrder::InterleavedHalves(10), RowOrder::Spaced { run: 10, period: 30 }] {
            assert_right(&whole.part("part", 10, 20, order), &input);
        }
    }
}

#[test]
fn parallel_blocks_and_outliers_do_not_overflow() {
    // Equal vectors have the largest product for their lengths.
    let flat = [1.98, -1.98, 1.0, 6e4, 1e-7, 0.0].map(|value| vec![value; COLUMNS]);
    let spiky = [1, 4].map(|count| {
        Vec::from_iter((0..COLUMNS).map(|at| if at % 64 < count { -1.98 } else { 1e-3 }))
    });
    let values = [flat.concat(), spiky.concat()].concat();
    for dtype in [F16, BF16] {
        assert_right(&matrix(dtype, &values), &values);
    }
}

#[test]
fn what_is_not_finite_reaches_only_its_own_row_and_token() {
    for poison in [f32::NAN, f32::INFINITY] {
        let mut values = random_values(6 * COLUMNS, 5);
        values[COLUMNS + 9] = poison;
        for (kernels, tokens) in sets().flat_map(|kernels| [(kernels, 2), (kernels, 6)]) {
            let out =
                run_matmul(kernels, 1, false, &matrix(F16, &values), &values[..tokens * COLUMNS]);
            for (at, value) in out.iter().enumerate() {
                assert_eq!(value.is_finite(), at / 6 != 1 && at % 6 != 1, "{kernels:?} at {at}");
            }
        }
    }
}
