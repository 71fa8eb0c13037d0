//! The rotary embedding.

use ndarray::Array1;
use tokscope_engine::Config;

use super::Rows;
use super::rounding::Rounding;
use super::tolerance::{F32_UNIT, Tolerance};

#[derive(Clone)]
pub struct Rotation {
    pub head_dim: usize,
    /// One for each pair of channels that turns; the rest of the head is left alone.
    pub frequencies: Vec<f64>,
    /// Channel `2i` turns with `2i + 1`, not `i` with `i + pairs`.
    pub neighbours: bool,
    pub position_offset: f64,
    pub position_rounding: Rounding,
    pub angle_rounding: Rounding,
}

pub fn frequencies(base: f64, pairs: usize) -> Vec<f64> {
    (0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)).collect()
}

impl Rotation {
    pub fn new(config: &Config) -> Self {
        Self {
            head_dim: config.head_dim,
            frequencies: frequencies(config.rope_base.into(), config.head_dim / 2),
            neighbours: false,
            position_offset: 0.0,
            position_rounding: Rounding::None,
            angle_rounding: Rounding::None,
        }
    }

    /// The two channels of a pair in every head of a row.
    pub fn channels(
        &self,
        pair: usize,
        width: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (first, second) = if self.neighbours {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + self.frequencies.len())
        };
        (0..width).step_by(self.head_dim).map(move |head| (head + first, head + second))
    }

    pub fn apply(&self, mut rows: Rows, positions: &[f64]) -> Rows {
        for (mut row, position) in rows.rows_mut().into_iter().zip(positions) {
            let position = self.position_rounding.value(position + self.position_offset);
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (sin, cos) = self.angle_rounding.value(position * frequency).sin_cos();
                for (x, y) in self.channels(pair, row.len()) {
                    (row[x], row[y]) = (row[x] * cos - row[y] * sin, row[y] * cos + row[x] * sin);
                }
            }
        }
        rows
    }

    /// An f32 angle is off by a share of its size, so the floor rises with the position.
    pub fn allowance(&self, tolerance: Tolerance, input: &Rows, positions: &[f64]) -> Array1<f64> {
        let from_angles = input.rows().into_iter().zip(positions).map(|(row, position)| {
            let squares = self.frequencies.iter().enumerate().map(|(pair, frequency)| {
                // Some engines reach a frequency by one multiplication for each pair before it.
                let roundings = 4.0 + 2.0 * pair as f64 + frequency.abs().max(1e-30).ln().abs();
                let magnitude: f64 = self
                    .channels(pair, row.len())
                    .map(|(x, y)| row[x].powi(2) + row[y].powi(2))
                    .sum();
                (position * frequency * roundings * F32_UNIT).powi(2) * magnitude
            });
            squares.sum::<f64>().sqrt()
        });
        tolerance.roundings(4.0, input) + Array1::from_iter(from_angles)
    }
}
