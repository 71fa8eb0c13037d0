//! FP8 in its e4m3 form, and the ways in which values are scaled to fit it.

use ndarray::{ArrayViewMut1, Zip};

use super::Rows;
use super::rounding::{Rounding, peak};
use super::tolerance::F32_UNIT;

const LARGEST: f64 = 448.0;

/// Scaling takes a few operations in f32, in an order that differs between engines.
const DOUBT: f64 = 4.0 * F32_UNIT;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8Scale {
    /// The largest magnitude of each so many values becomes the format's largest.
    Blocks(usize),
    /// The same for a whole row, with the scale and the scaled values in bf16.
    RowInBf16,
    /// This magnitude does.
    Tensor(f32),
}

impl Fp8Scale {
    pub const NONE: Self = Self::Tensor(LARGEST as f32);

    /// For a tensor of this width and largest magnitude.
    pub fn all(width: usize, largest: f32) -> Vec<Self> {
        let blocks = (width > 128).then_some(Self::Blocks(128));
        let whole = [Self::Blocks(usize::MAX), Self::RowInBf16, Self::Tensor(largest), Self::NONE];
        whole.into_iter().chain(blocks).collect()
    }

    pub fn round(self, row: ArrayViewMut1<f64>) {
        self.map(row, |it| ((it / step(it)).round_ties_even() * step(it)).clamp(-LARGEST, LARGEST));
    }

    /// Replaces each value by a whole step if it lies on a tie, and otherwise by zero.
    pub fn replace_by_doubts(self, row: ArrayViewMut1<f64>) {
        self.map(row, |scaled| {
            let steps = (scaled / step(scaled)).abs();
            let is_tie = self != Self::RowInBf16 && (steps.fract() - 0.5).abs() <= DOUBT * steps;
            if is_tie { step(scaled) } else { 0.0 }
        });
    }

    /// Scales each value, changes it, and scales it back.
    fn map(self, mut row: ArrayViewMut1<f64>, change: impl Fn(f64) -> f64) {
        let block = if let Self::Blocks(block) = self { block } else { usize::MAX };
        let narrow = if self == Self::RowInBf16 { Rounding::BF16 } else { Rounding::None };
        for block in row.as_slice_mut().expect("rows are contiguous").chunks_mut(block) {
            let largest = if let Self::Tensor(largest) = self { largest } else { peak(&*block) };
            let scale = narrow.value(f64::from(largest.max(1e-30)) / LARGEST);
            block.iter_mut().for_each(|it| *it = change(narrow.value(*it / scale)) * scale);
        }
    }
}

/// The distance between the format's numbers around this one: 3 bits after the point, from 2⁻⁶ up.
fn step(value: f64) -> f64 {
    (value.abs().log2().floor().max(-6.0) - 3.0).exp2()
}

/// A matmul's input may be recorded after its quantization. Where a `found` row holds only FP8
/// numbers, each `expected` value moves towards it by up to half a step, as rounding would move it.
///
/// `largest` is the tensor's largest magnitude, and `unit` the rounding of its recorded values.
pub fn accept_quantized(expected: &mut Rows, found: &Rows, largest: f32, unit: f64) {
    let scales = Fp8Scale::all(found.ncols(), largest);
    for (expected, found) in expected.rows_mut().into_iter().zip(found.rows()) {
        let is_used = |scale: &&Fp8Scale| {
            let mut rounded = found.to_owned();
            scale.round(rounded.view_mut());
            Zip::from(&rounded).and(found).all(|a, b| (a - b).abs() <= 3.0 * unit * b.abs())
        };
        if let Some(scale) = scales.iter().find(is_used) {
            let mut halves = found.to_owned();
            scale.map(halves.view_mut(), |scaled| step(scaled) / 2.0);
            Zip::from(expected).and(found).and(&halves).for_each(|expected, found, half| {
                *expected += (found - *expected).max(-half).min(*half);
            });
        }
    }
}
