//! Turns a head into small codes, and back.
//!
//! Codes live in a *coded space*: the head itself, its rotation, or two rotations side by side.
//! Attention runs there, so only its queries and its outputs are ever rotated back and forth.

use std::ops::Range;

use half::f16;

use super::rotation::Rotation;
use crate::format::blocks::{GROUP, nearest};

/// The positive levels of the Lloyd-Max quantizers of a standard normal variable, at 1 to 4 bits.
const LLOYD_MAX: [&[f32]; 4] = [
    &[0.797_884_6],
    &[0.452_780_04, 1.510_417_6],
    &[0.245_094_18, 0.756_005_3, 1.343_909_3, 2.151_945_7],
    &[
        0.128_395_03,
        0.388_048_3,
        0.656_759_1,
        0.942_340_46,
        1.256_231_2,
        1.618_046_4,
        2.069_017_2,
        2.732_589_6,
    ],
];

/// Channels of the coded space that share a scale and a codebook.
pub(super) struct Part {
    pub channels: Range<usize>,
    pub bits: usize,
    /// In rising order, repeated. Bytes have none.
    pub levels: [f32; 16],
    /// Those in 127ths of the largest.
    pub byte_levels: [i8; 16],
}

pub(crate) struct Codec {
    pub(super) parts: Vec<Part>,
    /// None, or one for each part. A part codes what the one before it missed.
    rotations: Vec<Rotation>,
}

/// One head as it is stored.
pub(super) struct Coded {
    pub codes: Vec<u8>,
    /// One for each part.
    pub scales: Vec<f16>,
    residual: Vec<f32>,
}

impl Codec {
    pub(super) fn bytes(dim: usize) -> Self {
        let block = |start| Part {
            channels: start..dim.min(start + GROUP),
            bits: 8,
            levels: [0.0; 16],
            byte_levels: [0; 16],
        };
        Self { parts: (0..dim).step_by(GROUP).map(block).collect(), rotations: Vec::new() }
    }

    pub(super) fn turbo(dim: usize, bits: usize, is_unbiased: bool) -> Self {
        let nearest_bits = bits - usize::from(is_unbiased);
        let sign_level = [unbiased_level(dim)];
        let books = nearest_bits.checked_sub(1).map(|index| LLOYD_MAX[index]).into_iter();
        let part = |(index, positive): (usize, &[f32])| {
            let all: Vec<f32> =
                positive.iter().rev().map(|level| -level).chain(positive.iter().copied()).collect();
            let levels: [f32; 16] = std::array::from_fn(|code| all[code % all.len()]);
            Part {
                channels: index * dim..(index + 1) * dim,
                bits: all.len().ilog2() as usize,
                levels,
                byte_levels: levels.map(|level| (level / levels[15] * 127.0).round() as i8),
            }
        };
        let parts: Vec<_> =
            books.chain(is_unbiased.then_some(&sign_level[..])).enumerate().map(part).collect();
        // After one round, the signs still lean towards the codes before them, by 0.2% at 2 bits.
        let rounds = |seed| if is_unbiased && seed == parts.len() { 2 } else { 1 };
        let rotations = (1..=parts.len()).map(|seed| Rotation::new(dim, seed as u64, rounds(seed)));
        Self { rotations: rotations.collect(), parts }
    }

    /// Channels in the coded space.
    pub fn width(&self) -> usize {
        self.parts.last().map_or(0, |part| part.channels.end)
    }

    pub fn rotates(&self) -> bool {
        !self.rotations.is_empty()
    }

    pub(super) fn blank(&self) -> Coded {
        Coded {
            codes: vec![0; self.width()],
            scales: vec![f16::ZERO; self.parts.len()],
            residual: Vec::new(),
        }
    }

    /// A head that is not finite gets a scale that is not.
    pub(super) fn encode(&self, head: &[f32], Coded { codes, scales, residual }: &mut Coded) {
        head.clone_into(residual);
        for (index, (part, scale)) in self.parts.iter().zip(scales).enumerate() {
            let codes = &mut codes[part.channels.clone()];
            *scale = match self.rotations.get(index) {
                None => encode_bytes(&head[part.channels.clone()], codes),
                Some(rotation) => {
                    rotation.apply(residual);
                    part.encode(residual, codes)
                }
            };
            if self.rotations.len() > index + 1 {
                let scale = scale.to_f32();
                residual
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(value, code)| *value -= part.level(*code) * scale);
            }
        }
    }

    /// Gives a query the same inner products with codes as it has with the heads that they stand
    /// for.
    pub fn rotate(&self, head: &[f32], coded: &mut [f32]) {
        coded[..head.len()].copy_from_slice(head);
        for (index, rotation) in self.rotations.iter().enumerate() {
            coded.copy_within(..head.len(), index * head.len());
            rotation.apply(&mut coded[index * head.len()..][..head.len()]);
        }
    }

    /// The head that a point of the coded space stands for.
    pub fn unrotate(&self, coded: &[f32], head: &mut [f32]) {
        head.fill(0.0);
        for (index, part) in coded.chunks_exact(head.len()).enumerate().rev() {
            head.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
            self.rotations.get(index).inspect(|rotation| rotation.undo(head));
        }
    }

    pub(super) fn round_trip(&self, head: &mut [f32]) {
        let mut coded = self.blank();
        self.encode(head, &mut coded);
        let values = self.parts.iter().zip(&coded.scales).flat_map(|(part, scale)| {
            coded.codes[part.channels.clone()].iter().map(|&code| part.level(code) * scale.to_f32())
        });
        self.unrotate(&values.collect::<Vec<_>>(), head);
    }
}

impl Part {
    pub fn level(&self, code: u8) -> f32 {
        if self.bits == 8 { f32::from(code as i8) } else { self.levels[usize::from(code & 15)] }
    }

    /// The nearest level for each value, in units of their root mean square, which is returned.
    fn encode(&self, values: &[f32], codes: &mut [u8]) -> f16 {
        let size =
            (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        let edges: [f32; 16] = std::array::from_fn(|code| match code + 1 < 1 << self.bits {
            true => 0.5 * (self.levels[code] + self.levels[code + 1]) * size,
            false => f32::INFINITY,
        });
        for (code, value) in codes.iter_mut().zip(values) {
            *code = edges.iter().map(|edge| u32::from(value > edge)).sum::<u32>() as u8;
        }
        f16::from_f32(size)
    }
}

fn encode_bytes(values: &[f32], codes: &mut [u8]) -> f16 {
    // Compared as integers, NaN is the largest magnitude, so it is passed on.
    let amax = f32::from_bits(values.iter().fold(0, |amax, value| value.abs().to_bits().max(amax)));
    let inverse = if amax > 1e-36 { 127.0 / amax } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = nearest(value * inverse, -127.0, 127.0) as i8 as u8;
    }
    f16::from_f32(amax / 127.0)
}

/// What a sign must stand for if the signs of a randomly rotated vector are to average out to it:
/// `1 / (√dim × E|u|)`, where `u` is a coordinate of a random unit vector. It tends to `√(π / 2)`.
fn unbiased_level(dim: usize) -> f32 {
    // E|u| is 1 in one dimension, and the product of two successive ones is 2 / (π × dim).
    let mean =
        (1..dim).fold(1.0, |mean, lower| std::f64::consts::FRAC_2_PI / (lower as f64 * mean));
    (mean * (dim as f64).sqrt()).recip() as f32
}
