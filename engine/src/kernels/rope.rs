//! The rotary embedding's table of angles, and the rotation by it.

use crate::graph::{Placement, Rope};

/// The cosines and then the sines of each row of a batch, shared by the layers that use one [`Rope`].
#[derive(Default)]
pub struct Rotations {
    /// For short sequences and for long ones.
    frequencies: [Vec<f32>; 2],
    table: Vec<f32>,
}

impl Rotations {
    /// Each row has a position, and whether its sequence is a long one.
    pub fn prepare(&mut self, rope: &Rope, rows: impl Iterator<Item = (u32, bool)>) {
        if self.frequencies[0].is_empty() {
            let all = |is_long| {
                (0..rope.channels / 2).map(|pair| rope.frequency(pair, is_long)).collect()
            };
            self.frequencies = [false, true].map(all);
        }
        self.table.clear();
        for (position, is_long) in rows {
            let frequencies = self.frequencies[usize::from(is_long)].iter();
            let angles = frequencies.map(|frequency| f64::from(position as f32 * frequency));
            self.table.extend(angles.clone().map(|angle| angle.cos() as f32 * rope.amplitude));
            self.table.extend(angles.map(|angle| angle.sin() as f32 * rope.amplitude));
        }
    }

    /// Those of all rows, one after another.
    pub fn table(&self) -> &[f32] {
        &self.table
    }

    /// Rotates every head in row `row` of the batch.
    pub fn apply(&self, row: usize, heads: &mut [f32], head_dim: usize, placement: Placement) {
        let pairs = self.frequencies[0].len();
        let (cosines, sines) = self.table[2 * row * pairs..][..2 * pairs].split_at(pairs);
        let direction = if placement.is_inverse { -1.0 } else { 1.0 };
        let turn = |((x, y), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
            let sin = direction * sin;
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        };
        for head in heads.chunks_exact_mut(head_dim) {
            let (head, angles) = (&mut head[placement.first..], cosines.iter().zip(sines));
            if placement.pairs_neighbours {
                head.as_chunks_mut().0.iter_mut().map(|[x, y]| (x, y)).zip(angles).for_each(turn);
            } else {
                let (first, second) = head.split_at_mut(pairs);
                first.iter_mut().zip(second).zip(angles).for_each(turn);
            }
        }
    }
}
