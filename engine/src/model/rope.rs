//! The rotary position embedding, which turns channel `i` of a head with channel `i + dim / 2`.

use super::config::Config;

/// The cosines and then the sines of each row of a batch, shared by all layers.
#[derive(Default)]
pub(super) struct Rotations {
    head_dim: usize,
    table: Vec<f32>,
}

impl Rotations {
    pub fn prepare(&mut self, config: &Config, positions: impl Iterator<Item = usize>) {
        let dim = config.head_dim;
        // Frequencies and angles are rounded to f32 at the same steps as in transformers: models
        // were trained on those angles, and at far positions the difference shows.
        let frequencies: Vec<f32> = (0..dim / 2)
            .map(|pair| f64::from((2 * pair) as f32 / dim as f32))
            .map(|exponent| (f64::from(config.rope_base).powf(exponent) as f32).recip())
            .collect();
        self.head_dim = dim;
        self.table.clear();
        for position in positions {
            let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            self.table.extend(angles.clone().map(|angle| angle.cos() as f32));
            self.table.extend(angles.map(|angle| angle.sin() as f32));
        }
    }

    /// Rotates every head in row `row` of the batch.
    pub fn apply(&self, row: usize, heads: &mut [f32]) {
        let dim = self.head_dim;
        let (cosines, sines) = self.table[row * dim..][..dim].split_at(dim / 2);
        for head in heads.chunks_exact_mut(dim) {
            let (first, second) = head.split_at_mut(dim / 2);
            for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines))
            {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}
