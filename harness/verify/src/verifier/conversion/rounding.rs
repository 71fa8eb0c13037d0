//! Whether rounding to a tensor's type explains its distance from the original.
//!
//! A quantizer with an importance matrix serves the channels that matter at the cost of the others.
//! It clips a block's largest weights to get a finer step, and may fit a block's scale to one weight
//! alone. `docs/limits.md` says how each check allows for that.

use rayon::prelude::*;
use tokscope_engine::{DType, Tensor};
use tokscope_trace::Precision;

use crate::verdict::score::{Gap, RowScore};

/// The fewest weights that every quantized type gives a scale of their own.
const SUB_BLOCK: usize = 32;
/// One sub-block in so many of a row may have had its scale fitted to a few weights.
const SACRIFICED_ONE_IN: usize = 8;
/// Such a sub-block still resembles the original: zeros err by 1, and other weights by more.
const WORST_SACRIFICE: f64 = 0.9;
/// Weights below this share of their sub-block's largest are not clipped.
const UNCLIPPED: f32 = 0.7;

pub fn row_of(tensor: &Tensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; tensor.columns()];
    tensor.read_row(row, &mut values);
    values
}

/// Sums over pairs of an original and a converted weight.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: f64,
    original_squared: f64,
    product: f64,
    difference: f64,
    difference_squared: f64,
}

impl Sums {
    fn of(pairs: impl Iterator<Item = (f32, f32)>) -> Self {
        let one = |(original, converted): (f32, f32)| {
            let (original, converted) = (f64::from(original), f64::from(converted));
            Self {
                count: 1.0,
                original_squared: original * original,
                product: original * converted,
                difference: converted - original,
                difference_squared: (converted - original).powi(2),
            }
        };
        pairs.map(one).fold(Self::default(), Self::plus)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            original_squared: self.original_squared + other.original_squared,
            product: self.product + other.product,
            difference: self.difference + other.difference,
            difference_squared: self.difference_squared + other.difference_squared,
        }
    }

    fn slope(self) -> f64 {
        self.product / self.original_squared
    }
}

pub struct Comparison {
    worst_row: RowScore,
    all: Sums,
    unclipped: Sums,
    /// The squares of the distances that the rows are allowed.
    allowed_squared: f64,
    is_quantized: bool,
}

impl Comparison {
    /// Over the rows that both tensors have.
    pub fn new(
        ours: &Tensor,
        original: &Tensor,
        expected_row: impl Fn(usize) -> Vec<f32> + Sync,
    ) -> Self {
        (0..ours.rows().min(original.rows()))
            .into_par_iter()
            .map(|row| {
                Self::of_row(
                    &expected_row(row),
                    &row_of(ours, row),
                    [original.dtype(), ours.dtype()],
                )
            })
            .reduce_with(Self::joined)
            .expect("tensors have rows")
    }

    fn of_row(expected: &[f32], found: &[f32], [from, to]: [DType; 2]) -> Self {
        let is_quantized = !to.is_float();
        let allowed = rounding_bound(to, expected)
            + rounding_bound(from, expected).min(rounding_bound(DType::F16, expected));
        let (mut all, mut unclipped, mut excusable) =
            (Sums::default(), Sums::default(), Vec::new());
        for (expected, found) in expected.chunks(SUB_BLOCK).zip(found.chunks(SUB_BLOCK)) {
            let pairs = expected.iter().copied().zip(found.iter().copied());
            let (sums, cutoff) = (Sums::of(pairs.clone()), UNCLIPPED * peak(expected));
            all = all.plus(sums);
            if is_quantized {
                unclipped = unclipped.plus(Sums::of(pairs.filter(|(it, _)| it.abs() < cutoff)));
                if sums.difference_squared < WORST_SACRIFICE.powi(2) * sums.original_squared {
                    excusable.push(sums.difference_squared);
                }
            }
        }
        excusable.sort_by(|a, b| b.total_cmp(a));
        let excused: f64 =
            excusable.iter().take(expected.len().div_ceil(SUB_BLOCK * SACRIFICED_ONE_IN)).sum();
        let worst_row =
            RowScore::new(Gap::between(expected, found), (allowed.powi(2) + excused).sqrt());
        Self { worst_row, all, unclipped, allowed_squared: allowed.powi(2), is_quantized }
    }

    fn joined(self, other: Self) -> Self {
        let is_worse = self.worst_row.load() >= other.worst_row.load();
        Self {
            worst_row: if is_worse { self.worst_row } else { other.worst_row },
            all: self.all.plus(other.all),
            unclipped: self.unclipped.plus(other.unclipped),
            allowed_squared: self.allowed_squared + other.allowed_squared,
            ..self
        }
    }

    /// The whole tensor's distance from the original, as a share of it.
    pub fn error(&self) -> f64 {
        let Sums { difference_squared, original_squared, .. } = self.all;
        if difference_squared == 0.0 {
            0.0
        } else {
            (difference_squared / original_squared).sqrt().min(f64::MAX)
        }
    }

    pub fn slope(&self) -> f64 {
        self.all.slope()
    }

    pub fn mean_offset(&self) -> f64 {
        self.all.difference / self.all.count
    }

    /// The first measure that is beyond rounding: the worst row, the whole tensor, or its scale.
    pub fn excess(&self) -> Option<RowScore> {
        let limit = (self.allowed_squared / self.all.original_squared).sqrt();
        let of_blocks = [Some(RowScore { error: self.error(), limit }), self.lean()];
        let of_blocks = of_blocks.into_iter().flatten().filter(|_| self.is_quantized);
        [self.worst_row].into_iter().chain(of_blocks).find(|score| score.fails())
    }

    /// Rounding scatters weights but does not lean one way, so a scale hidden in it still shows.
    /// A least-squares grid shrinks them by the square of its error. Clipping shrinks them too, but
    /// unlike a scale it leaves the smaller ones alone.
    fn lean(&self) -> Option<RowScore> {
        let limit = self.error() * (6.0 / self.all.count.sqrt()).max(0.2).max(1.5 * self.error())
            + Precision::F16.unit();
        let is_clipping = self.slope() < 1.0 && (self.unclipped.slope() - 1.0).abs() <= limit;
        (!is_clipping).then_some(RowScore { error: (self.slope() - 1.0).abs(), limit })
    }
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

/// The distance that storing `row` as `dtype` may move it. For blocks, twice the usual error.
fn rounding_bound(dtype: DType, row: &[f32]) -> f64 {
    let (share, floor) = match dtype {
        DType::F32 => (Precision::F32.unit(), 0.0),
        DType::F16 => (Precision::F16.unit(), 2f64.powi(-25)),
        DType::BF16 => (Precision::BF16.unit(), 0.0),
        DType::F8_E4M3 => (2f64.powi(-4), 0.0),
        DType::F8_E5M2 => (2f64.powi(-3), 0.0),
        _ => {
            let levels = 2f64.powi(dtype.bits() as i32 - 1);
            // A block's scale is an f16, which loses precision near zero.
            (
                0.6 / levels + Precision::F16.unit(),
                2f64.powi(-25) * levels * (dtype.block_len() / 32).pow(2) as f64,
            )
        }
    };
    let block_error = |block: &[f32]| share * f64::from(peak(block)) + floor;
    // These types do not say how long a group is, and it may be the whole row.
    let is_grouped =
        matches!(dtype, DType::INT2 | DType::INT3 | DType::INT4 | DType::INT8 | DType::F4_E2M1);
    row.chunks(if is_grouped { row.len() } else { dtype.block_len() })
        .map(|block| block_error(block).powi(2) * block.len() as f64)
        .sum::<f64>()
        .sqrt()
}
