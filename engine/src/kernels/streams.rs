//! Hyper-connections: several residual streams, which each block reads, mixes and writes to.

use super::rowwise::{Rowwise, sigmoid};
use crate::graph::Sinkhorn;

/// One token's weights: for reading, and unless that is all, for writing and for mixing.
pub(crate) fn weights(
    settings: Sinkhorn,
    input: &[f32],
    base: &[f32],
    scales: &[f32],
    out: &mut [f32],
) {
    let Sinkhorn { streams, iterations, epsilon } = settings;
    for (index, out) in out.iter_mut().enumerate() {
        let part = (index / streams).min(2);
        let value = input[index] * scales[part] + base[index];
        *out = match part {
            0 => sigmoid(value) + epsilon,
            1 => 2.0 * sigmoid(value),
            _ => value,
        };
    }
    let Some(matrix) = out.get_mut(2 * streams..) else { return };
    for row in matrix.chunks_exact_mut(streams) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|value| *value = (*value - largest).exp());
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value = *value / sum + epsilon);
    }
    // Columns and rows take turns. The softmax was the rows' first.
    for turn in 1..2 * iterations.max(1) {
        let (along, across) = if turn % 2 == 1 { (streams, 1) } else { (1, streams) };
        for line in 0..streams {
            let places = (0..streams).map(|index| line * across + index * along);
            let sum = places.clone().map(|at| matrix[at]).sum::<f32>() + epsilon;
            places.for_each(|at| matrix[at] /= sum);
        }
    }
}

/// The sum of the streams, or of the experts' outputs, each times its weight.
pub(crate) fn weighted_sum(isa: &dyn Rowwise, [parts, weights]: [&[f32]; 2], out: &mut [f32]) {
    out.fill(0.0);
    for (part, &weight) in parts.chunks_exact(out.len()).zip(weights) {
        isa.add_scaled(out, part, weight);
    }
}

/// Row `i` of the mixing matrix says where stream `i` goes.
pub(crate) fn write(isa: &dyn Rowwise, [streams, weights, block]: [&[f32]; 3], out: &mut [f32]) {
    let count = streams.len() / block.len();
    out.fill(0.0);
    for (to, out) in out.chunks_exact_mut(block.len()).enumerate() {
        for (from, stream) in streams.chunks_exact(block.len()).enumerate() {
            isa.add_scaled(out, stream, weights[(2 + from) * count + to]);
        }
        isa.add_scaled(out, block, weights[count + to]);
    }
}
