//! Chooses the scale of a sub-block of weights.
//!
//! Each search rounds the sub-block on several trial grids, refits the grid to those codes by
//! weighted least squares, and keeps the best. Large weights count for more, as they do in
//! llama.cpp, because they matter more to the model's output.

use super::{CODEBOOK, Scheme};

/// The grid `step × code − min`.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub step: f32,
    pub min: f32,
}

/// The first value of largest magnitude, with its sign.
pub(super) fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best, &value| if value.abs() > best.abs() { value } else { best })
}

pub(super) fn reciprocal(value: f32) -> f32 {
    let inverse = 1.0 / value;
    if inverse.is_finite() { inverse } else { 0.0 }
}

/// The nearest integer in a small range, with ties to even.
#[inline]
pub(crate) fn nearest(value: f32, low: f32, high: f32) -> f32 {
    // Adding 1.5 × 2²³ pushes the fraction out; baseline x86-64 has no rounding instruction.
    const SHIFT: f32 = 12_582_912.0;
    value.clamp(low, high) + SHIFT - SHIFT
}

/// How far each trial grid stretches past the sub-block's range, in steps.
fn stretches() -> impl Iterator<Item = f32> {
    (-10..=10).map(|tenths| tenths as f32 / 10.0)
}

#[inline]
pub(super) fn nearest_code(level: f32, scheme: Scheme) -> u8 {
    if scheme.has_codebook {
        let is_passed = |pair: &&[i8]| 2.0 * level > f32::from(pair[0]) + f32::from(pair[1]);
        return CODEBOOK.windows(2).filter(is_passed).count() as u8;
    }
    let zero = f32::from(scheme.zero);
    let top = f32::from(u8::MAX >> (8 - scheme.bits));
    (nearest(level, -zero, top - zero) + zero) as u8
}

/// The step for a scheme without a minimum.
pub(super) fn symmetric(values: &[f32], scheme: Scheme) -> f32 {
    let reach = -f32::from(scheme.level(0));
    // The codebook's outer steps are about this long.
    let stride = if scheme.has_codebook { 20.0 } else { 1.0 };
    let inverse_peak = reciprocal(extreme(values));
    let (mut best_step, mut best_gain) = (0.0, 0.0);
    for stretch in stretches() {
        let inverse = -(reach + stride * stretch) * inverse_peak;
        let (mut cross, mut square) = (0.0, 0.0);
        for &value in values {
            let code = match scheme.has_codebook {
                true => f32::from(scheme.level(nearest_code(value * inverse, scheme))),
                false => nearest(value * inverse, -reach, reach - 1.0),
            };
            let importance = (value * inverse_peak).powi(2);
            cross += importance * code * value;
            square += importance * code * code;
        }
        let step = cross * reciprocal(square);
        // The squared error is a constant minus this.
        let gain = step * cross;
        if gain > best_gain {
            (best_step, best_gain) = (step, gain);
        }
    }
    best_step
}

/// The grid for codes from 0 to `top`. Its `min` is never negative: the formats cannot store that.
pub(super) fn with_min(values: &[f32], top: f32) -> Line {
    match values.try_into() {
        Ok(long) => line_through::<32>(long, top),
        Err(_) => {
            line_through::<16>(values.try_into().expect("sub-blocks have 16 or 32 weights"), top)
        }
    }
}

fn line_through<const N: usize>(values: &[f32; N], top: f32) -> Line {
    let low = values.iter().copied().fold(0.0, f32::min);
    let high = values.iter().copied().fold(low, f32::max);
    let rms = (values.iter().map(|value| value * value).sum::<f32>() / N as f32).sqrt();
    let importance = values.map(|value| rms + value.abs());
    let mut best = Line { step: (high - low) / top, min: -low };
    let mut least_error = f32::INFINITY;
    for stretch in stretches() {
        let inverse = (top + stretch) * reciprocal(high - low);
        let codes = values.map(|value| nearest((value - low) * inverse, 0.0, top));
        let line = regress(values, &codes, &importance);
        let miss = |i: usize| line.step * codes[i] - line.min - values[i];
        let error: f32 = (0..N).map(|i| importance[i] * miss(i).powi(2)).sum();
        if error < least_error && line.step >= 0.0 {
            best = line;
            least_error = error;
        }
    }
    best
}

fn regress<const N: usize>(values: &[f32; N], codes: &[f32; N], importance: &[f32; N]) -> Line {
    let [mut total, mut code_sum, mut code_square, mut value_sum, mut cross] = [0.0f32; 5];
    for ((value, code), weight) in values.iter().zip(codes).zip(importance) {
        total += weight;
        code_sum += weight * code;
        code_square += weight * code * code;
        value_sum += weight * value;
        cross += weight * code * value;
    }
    let spread = total * code_square - code_sum * code_sum;
    let step = (total * cross - code_sum * value_sum) * reciprocal(spread);
    let min = (step * code_sum - value_sum) * reciprocal(total);
    if min >= 0.0 {
        Line { step, min }
    } else {
        Line { step: cross * reciprocal(code_square), min: 0.0 }
    }
}
