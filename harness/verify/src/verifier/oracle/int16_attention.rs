//! What tokscope's int16 attention rounds, beyond its compressed cache.

use ndarray::{Array1, ArrayView1, ArrayView2, s};
use tokscope_engine::KvType;
use tokscope_engine::internal::CodedSpace;

use super::Rows;
use super::rounding::peak;

const LARGEST_CODE: f32 = 32767.0;
/// Slots whose weights share a scale.
const PAGE: usize = 64;

fn space(cache: KvType, dim: usize) -> CodedSpace {
    CodedSpace::new(cache, dim).expect("only a compressed cache has codes")
}

fn change_heads(rows: &Rows, dim: usize, change: impl FnMut(&mut [f32])) -> Rows {
    let mut heads = rows.mapv(|value| value as f32);
    heads.as_slice_mut().expect("rows are contiguous").chunks_mut(dim).for_each(change);
    heads.mapv(f64::from)
}

/// Heads are rounded where the keys' codes lie, and after `scale`.
pub fn rounded_queries(rows: &Rows, cache: KvType, dim: usize, scale: f32) -> Rows {
    let space = space(cache, dim);
    change_heads(rows, dim, |head| {
        let scaled: Vec<_> = space.rotate(head).iter().map(|it| f64::from(it * scale)).collect();
        let amax = peak(&scaled).max(1e-30);
        let (factor, step) = (LARGEST_CODE / amax, amax / LARGEST_CODE / scale);
        let rounded = scaled.iter().map(|&it| (it as f32 * factor).round_ties_even() * step);
        space.unrotate(&rounded.collect::<Vec<_>>(), head);
    })
}

/// Keys or values as their codes stand for them, with the codebook rounded to int8; and the scales
/// of their stretches of channels.
pub fn cached(rows: &Rows, cache: KvType, dim: usize) -> (Rows, Rows) {
    let space = space(cache, dim);
    let unit = space.largest_level() / 127.0;
    let mut scales = Vec::new();
    let decoded = change_heads(rows, dim, |head| {
        let mut coded = Vec::new();
        for (scale, levels) in space.encode(head) {
            coded.extend(levels.iter().map(|level| (level / unit).round() * unit * scale));
            scales.push(f64::from(scale));
        }
        space.unrotate(&coded, head);
    });
    let shape = (rows.nrows(), scales.len() / rows.nrows());
    (decoded, Rows::from_shape_vec(shape, scales).expect("all heads have as many"))
}

/// One head's values, and their scales: one for each 32 channels, or one for all.
#[derive(Clone, Copy)]
pub struct CodedValues<'a> {
    pub values: ArrayView2<'a, f64>,
    pub scales: ArrayView2<'a, f64>,
}

impl CodedValues<'_> {
    fn stretches(&self) -> impl Iterator<Item = (ArrayView2<'_, f64>, ArrayView1<'_, f64>)> {
        let width = if self.scales.ncols() == 1 { self.values.ncols() } else { 32 };
        self.values.axis_chunks_iter(ndarray::Axis(1), width).zip(self.scales.columns())
    }

    /// `weights × values`, with the weights rounded.
    pub fn weighted(&self, weights: &Rows) -> Rows {
        let mut out = Rows::zeros((weights.nrows(), self.values.ncols()));
        let mut first = 0;
        for (values, scales) in self.stretches() {
            let mut rounded = weights.clone();
            for mut row in rounded.rows_mut() {
                let steps = steps(row.view(), scales);
                row.zip_mut_with(&steps, |weight, &step| {
                    if step.is_normal() {
                        *weight = (*weight / step).round_ties_even() * step;
                    }
                });
            }
            out.slice_mut(s![.., first..first + values.ncols()]).assign(&rounded.dot(&values));
            first += values.ncols();
        }
        out
    }

    /// How far a query's output moves if every weight that lies within its relative `doubts` of a
    /// tie is rounded the other way. Such moves add as a random walk.
    pub fn tipping(&self, weights: ArrayView1<'_, f64>, doubts: &[f64]) -> f64 {
        let mut squares = 0.0;
        for (values, scales) in self.stretches() {
            for (slot, &step) in steps(weights, scales).iter().enumerate() {
                let code = weights[slot] / step;
                if (code.fract() - 0.5).abs() <= code * doubts[slot] {
                    squares += step * step * values.row(slot).dot(&values.row(slot));
                }
            }
        }
        squares.sqrt()
    }
}

/// What each slot's weight becomes a multiple of.
fn steps(weights: ArrayView1<'_, f64>, scales: ArrayView1<'_, f64>) -> Array1<f64> {
    let scaled = (&weights * &scales).to_vec();
    let page_steps = scaled.chunks(PAGE).flat_map(|page| {
        let largest = page.iter().copied().fold(0.0, f64::max);
        std::iter::repeat_n(largest / f64::from(LARGEST_CODE), page.len())
    });
    Array1::from_iter(page_steps) / scales
}
