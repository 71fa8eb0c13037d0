//! The rotary embedding.

use ndarray::{Array1, ArrayViewMut1};
use tokscope_engine::internal::Placement;
use tokscope_engine::{Rope, RopeScaling};
use tokscope_trace::Sequence;

use super::Rows;
use super::rounding::Rounding;
use super::tolerance::{F32_UNIT, Tolerance};

/// A pair with a lower frequency is not meant to turn.
pub const LEAST_FREQUENCY: f64 = 1e-12;

#[derive(Clone)]
pub struct Rotation {
    /// The model's settings, which the other fields follow unless a hypothesis changes them.
    pub declared: Rope,
    pub head_dim: usize,
    /// The first channel of a head that turns.
    pub first: usize,
    /// −1 undoes a rotation.
    pub direction: f64,
    /// One for each pair of channels that turns; the rest of the head is left alone.
    pub frequencies: Vec<f64>,
    /// Channel `2i` turns with `2i + 1`, not `i` with `i + pairs`.
    pub neighbours: bool,
    /// The channels are stored with neighbours as pairs, but are turned as if they were halves.
    pub halves_of_interleaved: bool,
    pub amplitude: f64,
    pub position_offset: f64,
    pub position_rounding: Rounding,
    pub angle_rounding: Rounding,
}

pub fn frequencies(base: f64, pairs: usize) -> Vec<f64> {
    (0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)).collect()
}

/// For a sequence that spans `reach` positions.
pub fn scaled_frequencies(rope: &Rope, reach: usize) -> Vec<f64> {
    let (base, pairs) = (f64::from(rope.base), rope.channels / 2);
    let factor = |pair: usize| match &rope.scaling {
        RopeScaling::Linear(factor) => f64::from(*factor).recip(),
        RopeScaling::LongRope { original_context, long, .. } if reach > *original_context => {
            f64::from(long[pair]).recip()
        }
        RopeScaling::Divided(each) | RopeScaling::LongRope { short: each, .. } => {
            f64::from(each[pair]).recip()
        }
        &RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, truncate } => {
            let turning = |turns: f32| {
                pairs as f64
                    * (original_context as f64 / std::f64::consts::TAU / f64::from(turns)).ln()
                    / base.ln()
            };
            let (mut first, mut last) =
                (turning(beta_fast).max(0.0), turning(beta_slow).min((2 * pairs - 1) as f64));
            if truncate {
                (first, last) = (first.floor(), last.ceil());
            }
            let slowed = ((pair as f64 - first) / if last == first { 1e-3 } else { last - first })
                .clamp(0.0, 1.0);
            1.0 - slowed + slowed / f64::from(factor)
        }
        _ => 1.0,
    };
    frequencies(base, pairs)
        .into_iter()
        .enumerate()
        .map(|(pair, frequency)| frequency * factor(pair))
        .collect()
}

impl Rotation {
    pub fn new(rope: &Rope, head_dim: usize, placement: Placement, sequence: &Sequence) -> Self {
        Self {
            declared: rope.clone(),
            head_dim,
            frequencies: scaled_frequencies(rope, sequence.reach()),
            amplitude: rope.amplitude.into(),
            first: placement.first,
            direction: if placement.is_inverse { -1.0 } else { 1.0 },
            neighbours: placement.pairs_neighbours,
            halves_of_interleaved: false,
            position_offset: 0.0,
            position_rounding: Rounding::None,
            angle_rounding: Rounding::None,
        }
    }

    /// The two channels of a pair in every head of a row. None if a hypothesis has more pairs than fit.
    pub fn channels(
        &self,
        pair: usize,
        width: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (first, second) = if self.neighbours {
            (2 * pair, 2 * pair + 1)
        } else if self.halves_of_interleaved {
            let pairs = self.frequencies.len();
            [pair, pair + pairs].map(|stored| stored / 2 + stored % 2 * pairs).into()
        } else {
            (pair, pair + self.frequencies.len())
        };
        let end = if self.first + first.max(second) < self.head_dim { width } else { 0 };
        (self.first..end).step_by(self.head_dim).map(move |head| (head + first, head + second))
    }

    pub fn apply(&self, mut rows: Rows, positions: &[f64]) -> Rows {
        for (row, &position) in rows.rows_mut().into_iter().zip(positions) {
            self.turn(row, position);
        }
        rows
    }

    pub fn turn(&self, mut row: ArrayViewMut1<'_, f64>, position: f64) {
        let position = self.position_rounding.value(position + self.position_offset);
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = self.angle_rounding.value(position * frequency).sin_cos();
            let (sin, cos) = (sin * self.direction * self.amplitude, cos * self.amplitude);
            for (x, y) in self.channels(pair, row.len()) {
                (row[x], row[y]) = (row[x] * cos - row[y] * sin, row[y] * cos + row[x] * sin);
            }
        }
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
        (tolerance.roundings(4.0, input) + Array1::from_iter(from_angles)) * self.amplitude.max(1.0)
    }
}
