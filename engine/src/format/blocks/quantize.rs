//! Chooses a block's scales and codes.

use super::fit::{self, Line, extreme, nearest, reciprocal};
use super::{Scales, Scheme, Unpacked, half_value, to_half};

pub(super) fn block(scheme: Scheme, values: &[f32]) -> Unpacked {
    let mut block = Unpacked::default();
    match scheme.scales {
        Scales::Flat if !scheme.has_codebook => round_to_range(scheme, values, &mut block),
        _ => search(scheme, values, &mut block),
    }
    block
}

/// The older formats define their own rounding, which other quantizers match to the bit.
fn round_to_range(scheme: Scheme, values: &[f32], block: &mut Unpacked) {
    let zero = f32::from(scheme.zero);
    let top = u8::MAX >> (8 - scheme.bits);
    let low = if scheme.has_min { values.iter().copied().fold(f32::MAX, f32::min) } else { 0.0 };
    let scale = match scheme.bits {
        8 => extreme(values).abs() / 127.0,
        _ if scheme.has_min => (values.iter().copied().fold(low, f32::max) - low) / f32::from(top),
        // The weight of largest magnitude gets code 0, the end of the range that reaches furthest.
        _ => extreme(values) / -zero,
    };
    (block.scale, block.min_scale) = (to_half(scale), to_half(-low));
    let inverse = reciprocal(scale);
    for (code, value) in block.codes.iter_mut().zip(values) {
        *code = match scheme.bits {
            8 => (value * inverse).round() as i8 as u8,
            _ => (((value - low) * inverse + (zero + 0.5)) as u8).min(top),
        };
    }
}

/// Fits each sub-block, rounds the sub-blocks' scales, and then rounds the weights on the grids
/// that are left.
fn search(scheme: Scheme, values: &[f32], block: &mut Unpacked) {
    let sub_blocks = values.chunks_exact(scheme.sub_block_len());
    let fit = |sub_block| match scheme.has_min {
        true => fit::with_min(sub_block, f32::from(u8::MAX >> (8 - scheme.bits))),
        false => Line { step: fit::symmetric(sub_block, scheme), min: 0.0 },
    };
    let (steps, mins): (Vec<_>, Vec<_>) =
        sub_blocks.clone().map(fit).map(|it| (it.step, it.min)).unzip();
    let (low, high) = scheme.sub_scale_range();
    let [unit, min_unit] =
        [&steps, &mins].map(|it| extreme(it) / if low < 0.0 { low } else { high });
    (block.scale, block.min_scale) = (to_half(unit), to_half(min_unit));
    for (sub_block, (values, codes)) in
        sub_blocks.zip(block.codes.chunks_mut(scheme.sub_block_len())).enumerate()
    {
        block.sub_scales[sub_block] = nearest(steps[sub_block] * reciprocal(unit), low, high) as i8;
        block.sub_mins[sub_block] =
            nearest(mins[sub_block] * reciprocal(min_unit), 0.0, high) as u8;
        let inverse = reciprocal(half_value(block.scale) * f32::from(block.sub_scales[sub_block]));
        let min = half_value(block.min_scale) * f32::from(block.sub_mins[sub_block]);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = fit::nearest_code((value + min) * inverse, scheme);
        }
    }
}
