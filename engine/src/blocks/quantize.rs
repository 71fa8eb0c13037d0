//! Chooses a block's scales and codes.

use super::fit::{self, Line, extreme, nearest, reciprocal};
use super::{Scales, Scheme, Unpacked, half_value, to_half};

pub(super) fn block(scheme: Scheme, values: &[f32]) -> Unpacked {
    let mut block = Unpacked::default();
    match scheme.scales {
        Scales::Flat if !scheme.is_curved => round_to_range(scheme, values, &mut block),
        _ => search(scheme, values, &mut block),
    }
    block
}

/// The older formats define their own rounding, which other quantizers match to the bit.
fn round_to_range(scheme: Scheme, values: &[f32], block: &mut Unpacked) {
    let (zero, top) = (f32::from(scheme.zero), u8::MAX >> (8 - scheme.bits));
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

/// Fits each run, rounds the runs' scales, and then rounds the weights on the grids that are left.
fn search(scheme: Scheme, values: &[f32], block: &mut Unpacked) {
    let runs = values.chunks_exact(scheme.run_len());
    let fit = |run| match scheme.has_min {
        true => fit::with_min(run, f32::from(u8::MAX >> (8 - scheme.bits))),
        false => Line { step: fit::symmetric(run, scheme), min: 0.0 },
    };
    let (steps, mins): (Vec<_>, Vec<_>) = runs.clone().map(fit).map(|it| (it.step, it.min)).unzip();
    // The range of a run's scale.
    let (low, high) = match (scheme.has_min, scheme.bits) {
        _ if scheme.scales == Scales::Flat => (0.0, 1.0),
        (true, 2) => (0.0, 15.0),
        (true, _) => (0.0, 63.0),
        (false, 6) => (-128.0, 127.0),
        (false, _) => (-32.0, 31.0),
    };
    let [unit, min_unit] =
        [&steps, &mins].map(|it| extreme(it) / if low < 0.0 { low } else { high });
    (block.scale, block.min_scale) = (to_half(unit), to_half(min_unit));
    for (run, (values, codes)) in runs.zip(block.codes.chunks_mut(scheme.run_len())).enumerate() {
        block.run_scales[run] = nearest(steps[run] * reciprocal(unit), low, high) as i8;
        block.run_mins[run] = nearest(mins[run] * reciprocal(min_unit), 0.0, high) as u8;
        let inverse = reciprocal(half_value(block.scale) * f32::from(block.run_scales[run]));
        let min = half_value(block.min_scale) * f32::from(block.run_mins[run]);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = fit::nearest_code((value + min) * inverse, scheme);
        }
    }
}
