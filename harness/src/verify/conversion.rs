//! Compares a converted file's tensors with those of the checkpoint that it was made from.
//!
//! Giving PyTorch the converted weights hides a fault of conversion, since both sides then read
//! the same wrong matrix. Only the original shows it.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tokscope_engine::{DType, Hook, Model, Tensor};

use super::causes::layouts;
use super::preflight::Blame;
use crate::trace::Precision;
use crate::verdict::score::{Gap, RowScore};
use crate::verdict::{Failure, TensorLoss};

pub fn compare(model: &Model, base: &Model) -> Result<(Vec<TensorLoss>, Vec<Blame>)> {
    let fix = "name the model that this file was made from";
    let layers = [base, model].map(|model| model.config().layers);
    ensure!(
        layers[0] == layers[1],
        "the base has {} layers but the model has {}; {fix}",
        layers[0],
        layers[1]
    );
    let (mut losses, mut failures) = (Vec::new(), Vec::new());
    for hook in model.config().hooks() {
        let blame = |error, limit, cause| (hook, Failure::evident(hook, error, limit, cause));
        let mut originals = base.weights(hook);
        let mut pairs: Vec<_> =
            model.weights(hook).map(|ours| (Some(ours), originals.next())).collect();
        pairs.extend([(None, originals.next()), (model.bias(hook), base.bias(hook))]);
        let mut loss = None;
        for pair in pairs {
            let (ours, original) = match pair {
                (Some(ours), Some(original)) => (ours, original),
                (Some(extra), None) => {
                    failures.push(blame(
                        1.0,
                        0.0,
                        format!(
                            "the conversion added {}, which the base does not have",
                            extra.name()
                        ),
                    ));
                    continue;
                }
                (None, Some(lost)) => {
                    failures.push(blame(
                        1.0,
                        0.0,
                        format!("the conversion dropped the base's {}", lost.name()),
                    ));
                    continue;
                }
                (None, None) => continue,
            };
            let shapes = [original, ours].map(|tensor| [tensor.rows(), tensor.columns()]);
            ensure!(
                shapes[0] == shapes[1],
                "{} has shape {:?} in the base but {:?} in the model; {fix}",
                ours.name(),
                shapes[0],
                shapes[1]
            );
            let comparison = Comparison::new(ours, original, |row| original_row(original, row));
            if let Some(RowScore { error, limit }) = comparison.excess() {
                let how = explain(model, hook, ours, original, &comparison);
                failures.push(blame(
                    error,
                    limit,
                    format!("the conversion is wrong: {} {how}", ours.name()),
                ));
            }
            // Of a layer's experts, the worst stands for all.
            if ours.rows() > 1
                && loss.as_ref().is_none_or(|it: &TensorLoss| it.error < comparison.error())
            {
                loss = Some(TensorLoss {
                    hook: hook.to_string(),
                    tensor: ours.name().into(),
                    dtype: ours.dtype().to_string(),
                    error: comparison.error(),
                });
            }
        }
        losses.extend(loss);
    }
    Ok((losses, failures))
}

fn original_row(tensor: &Tensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; tensor.columns()];
    tensor.read_row(row, &mut values);
    values
}

struct Comparison {
    worst_row: RowScore,
    /// Sums of original², original × converted, their difference² and their difference.
    sums: [f64; 4],
    count: f64,
    is_quantized: bool,
}

impl Comparison {
    fn new(
        ours: &Tensor,
        original: &Tensor,
        expected_row: impl Fn(usize) -> Vec<f32> + Sync,
    ) -> Self {
        let compare_row = |row| {
            let (expected, found) = (expected_row(row), original_row(ours, row));
            let allowed = rounding_bound(ours.dtype(), &expected)
                + rounding_bound(original.dtype(), &expected)
                    .min(rounding_bound(DType::F16, &expected));
            let mut sums = [0.0; 4];
            for (&expected, &found) in expected.iter().zip(&found) {
                let (expected, found) = (f64::from(expected), f64::from(found));
                sums = add(
                    sums,
                    [
                        expected * expected,
                        expected * found,
                        (found - expected).powi(2),
                        found - expected,
                    ],
                );
            }
            (RowScore::new(Gap::between(&expected, &found), allowed), sums)
        };
        let merge = |a: (RowScore, _), b: (RowScore, _)| {
            (if a.0.load() >= b.0.load() { a.0 } else { b.0 }, add(a.1, b.1))
        };
        let (worst_row, sums) = (0..ours.rows())
            .into_par_iter()
            .map(compare_row)
            .reduce_with(merge)
            .expect("tensors have rows");
        Self {
            worst_row,
            sums,
            count: (ours.rows() * ours.columns()) as f64,
            is_quantized: ours.dtype().block_len() > 1,
        }
    }

    fn error(&self) -> f64 {
        if self.sums[2] == 0.0 { 0.0 } else { (self.sums[2] / self.sums[0]).sqrt().min(f64::MAX) }
    }

    fn slope(&self) -> f64 {
        self.sums[1] / self.sums[0]
    }

    /// Rounding scatters weights but does not lean one way, so a scale hidden in it still shows.
    /// A least-squares grid shrinks them by the square of its error.
    fn excess(&self) -> Option<RowScore> {
        let limit = self.error() * (6.0 / self.count.sqrt()).max(0.2).max(1.5 * self.error())
            + Precision::F16.unit();
        let lean = RowScore { error: (self.slope() - 1.0).abs(), limit };
        [Some(self.worst_row), self.is_quantized.then_some(lean)]
            .into_iter()
            .flatten()
            .find(|score| score.fails())
    }
}

fn add(a: [f64; 4], b: [f64; 4]) -> [f64; 4] {
    std::array::from_fn(|i| a[i] + b[i])
}

/// The distance that storing `row` as `dtype` may move it. For blocks, twice the usual error.
fn rounding_bound(dtype: DType, row: &[f32]) -> f64 {
    let (share, floor) = match dtype {
        DType::F32 => (Precision::F32.unit(), 0.0),
        DType::F16 => (Precision::F16.unit(), 2f64.powi(-25)),
        DType::BF16 => (Precision::BF16.unit(), 0.0),
        _ => {
            let levels = 2f64.powi(dtype.bits() as i32 - 1);
            // A block's scale is an f16, which loses precision near zero.
            (
                0.6 / levels + Precision::F16.unit(),
                2f64.powi(-25) * levels * (dtype.block_len() / 32).pow(2) as f64,
            )
        }
    };
    let block_error = |block: &[f32]| {
        share * f64::from(block.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()))) + floor
    };
    row.chunks(dtype.block_len())
        .map(|block| block_error(block).powi(2) * block.len() as f64)
        .sum::<f64>()
        .sqrt()
}

fn explain(
    model: &Model,
    hook: Hook,
    ours: &Tensor,
    original: &Tensor,
    comparison: &Comparison,
) -> String {
    let matches = |expected_row: &(dyn Fn(usize) -> Vec<f32> + Sync)| {
        Comparison::new(ours, original, expected_row).excess().is_none()
    };
    let mapped = |change: &(dyn Fn(f32) -> f32 + Sync)| {
        matches(&|row| original_row(original, row).into_iter().map(change).collect())
    };
    for (text, order) in layouts::wrong_orders(model.config(), hook) {
        let reordered = |row: usize| match ours.rows() {
            1 => {
                let values = original.to_vec();
                order.iter().map(|&from| values[from]).collect()
            }
            _ => original_row(original, order[row]),
        };
        if matches(&reordered) {
            return format!("matches the base when {text}");
        }
    }
    let (slope, offset) =
        (comparison.slope() as f32, (comparison.sums[3] / comparison.count) as f32);
    if hook == Hook::LOGITS
        && model.weight(Hook::EMBED).is_some_and(|embedding| embedding.name() == ours.name())
    {
        "is used for the output, but the base has an output matrix of its own".into()
    } else if mapped(&|value| value + offset) {
        format!("is the base's with {offset:.4} added to every value")
    } else if mapped(&|value| value * slope) {
        format!("is the base's times {slope:.4}")
    } else {
        format!("differs from the base's by more than rounding to {} explains", ours.dtype())
    }
}
