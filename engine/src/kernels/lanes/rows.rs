//! Operations on one token's row: normalisation and the exponentials.

use super::Lanes;
use crate::graph::Function;
use crate::kernels::rowwise::{GELU, TAIL, TAIL_END, TAIL_STRETCH, inverse_rms};

const FLOOR: f32 = -64.0;

/// Implements `Rowwise` for a kernel set, as [`with_features`](super::with_features) does.
macro_rules! rowwise_kernels {
    ($set:ty, $features:literal, $proof:ty) => {
        impl $crate::kernels::rowwise::Rowwise for $set {
            $crate::kernels::lanes::with_features! { $features, lanes: $proof;
                fn rms_norm(input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
                    $crate::kernels::lanes::rows::rms_norm(input, weight, epsilon, out);
                }

                fn layer_norm(input: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
                    $crate::kernels::lanes::rows::layer_norm(input, weight, bias, epsilon, out);
                }

                fn activation(function: $crate::graph::Function, input: &[f32], out: &mut [f32]) {
                    $crate::kernels::lanes::rows::activation(lanes, function, input, out);
                }

                fn swiglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
                    $crate::kernels::lanes::rows::gated::<_, false>(lanes, gate, up, out);
                }

                fn geglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
                    $crate::kernels::lanes::rows::gated::<_, true>(lanes, gate, up, out);
                }

                fn soft_cap(values: &mut [f32], cap: f32) {
                    $crate::kernels::lanes::rows::soft_cap(lanes, values, cap);
                }

                fn scale(values: &mut [f32], factor: f32) {
                    $crate::kernels::rowwise::plain::scale(values, factor);
                }

                fn multiply(values: &mut [f32], factors: &[f32]) {
                    $crate::kernels::rowwise::plain::multiply(values, factors);
                }

                fn add_products(sums: &mut [f32], values: &[f32], factors: &[f32]) {
                    $crate::kernels::rowwise::plain::add_products(sums, values, factors);
                }

                fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
                    $crate::kernels::rowwise::plain::add_scaled(sums, values, factor);
                }
            }
        }
    };
}
pub(in crate::kernels) use rowwise_kernels;

/// The compiler vectorises this one.
#[inline(always)]
pub fn rms_norm(input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let (whole, rest) = input.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for values in whole {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum = f64::from(value).mul_add(f64::from(value), *sum);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[half + lane];
        }
    }
    let squares = sums[0] + rest.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let factor = inverse_rms(squares, input.len(), epsilon);
    for ((out, value), weight) in out.iter_mut().zip(input).zip(weight) {
        *out = value * factor * weight;
    }
}

/// The compiler vectorises this one too.
#[inline(always)]
pub fn layer_norm(input: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
    let mean = sum_of(input, |value| value) / input.len() as f64;
    let squares = sum_of(input, |value| (value - mean) * (value - mean));
    let factor = inverse_rms(squares, input.len(), epsilon);
    for (((out, &value), weight), bias) in out.iter_mut().zip(input).zip(weight).zip(bias) {
        *out = ((f64::from(value) - mean) as f32 * factor).mul_add(*weight, *bias);
    }
}

/// In sixteen partial sums, whatever the width of the vectors.
#[inline(always)]
fn sum_of(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let (whole, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for values in whole {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += term(value.into());
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value.into()))).sum()
}

#[inline(always)]
pub fn activation<L: Lanes>(lanes: L, function: Function, input: &[f32], out: &mut [f32]) {
    for (input, out) in input.chunks(L::COUNT).zip(out.chunks_mut(L::COUNT)) {
        let x =
            if input.len() == L::COUNT { lanes.load(input) } else { lanes.load_padded(input, 0.0) };
        let activated = match function {
            Function::Silu => activate::<L, false>(lanes, x),
            Function::GeluTanh => activate::<L, true>(lanes, x),
            Function::GeluErf => gelu_erf(lanes, x),
            Function::Sigmoid => {
                let negative = lanes.min(lanes.splat(88.0), lanes.mul(x, lanes.splat(-1.0)));
                lanes.div(lanes.splat(1.0), lanes.add(lanes.splat(1.0), exp(lanes, negative)))
            }
            Function::ReluSquared => {
                let positive = lanes.max(lanes.zero(), x);
                lanes.mul(positive, positive)
            }
            Function::Identity => x,
        };
        lanes.store(activated, out);
    }
}

/// `max(x, 0) − |x| × tail(|x|)`.
#[inline(always)]
fn gelu_erf<L: Lanes>(lanes: L, x: L::Vector) -> L::Vector {
    let size = lanes.max(lanes.mul(x, lanes.splat(-1.0)), x);
    let size = lanes.min(lanes.splat(TAIL_END), size);
    let one = lanes.splat(1.0);
    let t = lanes.div(one, lanes.mul_add(size, lanes.splat(TAIL_STRETCH), one));
    let mut series = lanes.zero();
    for coefficient in TAIL {
        series = lanes.mul_add(series, t, lanes.splat(-coefficient));
    }
    let density = exp(lanes, lanes.mul(lanes.mul(size, size), lanes.splat(-0.5)));
    let negative_tail = lanes.mul(lanes.mul(series, t), density);
    lanes.mul_add(size, negative_tail, lanes.max(lanes.zero(), x))
}

#[inline(always)]
pub fn gated<L: Lanes, const IS_GELU: bool>(lanes: L, gate: &[f32], up: &[f32], out: &mut [f32]) {
    let whole = out.len() - out.len() % L::COUNT;
    let inputs = gate.chunks_exact(L::COUNT).zip(up.chunks_exact(L::COUNT));
    for (out, (gate, up)) in out.chunks_exact_mut(L::COUNT).zip(inputs) {
        lanes
            .store(lanes.mul(activate::<L, IS_GELU>(lanes, lanes.load(gate)), lanes.load(up)), out);
    }
    if whole < out.len() {
        let gate = activate::<L, IS_GELU>(lanes, lanes.load_padded(&gate[whole..], 0.0));
        lanes.store(lanes.mul(gate, lanes.load_padded(&up[whole..], 0.0)), &mut out[whole..]);
    }
}

#[inline(always)]
pub fn activate<L: Lanes, const IS_GELU: bool>(lanes: L, x: L::Vector) -> L::Vector {
    let slope = match IS_GELU {
        true => lanes.mul_add(lanes.mul(x, x), lanes.splat(-GELU[1]), lanes.splat(-GELU[0])),
        false => lanes.splat(-1.0),
    };
    let decay = exp(lanes, lanes.min(lanes.splat(88.0), lanes.mul(x, slope)));
    lanes.div(x, lanes.add(lanes.splat(1.0), decay))
}

#[inline(always)]
pub fn soft_cap<L: Lanes>(lanes: L, values: &mut [f32], cap: f32) {
    let (whole, rest) = values.split_at_mut(values.len() - values.len() % L::COUNT);
    for values in whole.chunks_exact_mut(L::COUNT) {
        lanes.store(capped(lanes, lanes.load(values), cap), values);
    }
    if !rest.is_empty() {
        lanes.store(capped(lanes, lanes.load_padded(rest, 0.0), cap), rest);
    }
}

/// `tanh(y)` is `m / (m + 2)` for `m = e^2y − 1`, which is found without cancellation.
#[inline(always)]
fn capped<L: Lanes>(lanes: L, x: L::Vector, cap: f32) -> L::Vector {
    let doubled = lanes.min(lanes.splat(40.0), lanes.mul(x, lanes.splat(2.0 / cap)));
    let ([power], [rest], [series]) = exp_parts(lanes, [doubled]);
    let m = lanes.mul_add(power, lanes.mul(series, rest), lanes.add(power, lanes.splat(-1.0)));
    lanes.mul(lanes.splat(cap), lanes.div(m, lanes.add(m, lanes.splat(2.0))))
}

#[inline(always)]
pub fn exponentiate<L: Lanes>(lanes: L, scores: &mut [f32]) -> (f32, f32) {
    let (whole, rest) = scores.split_at_mut(scores.len() - scores.len() % L::COUNT);
    let last = match rest.is_empty() {
        true => lanes.splat(f32::NEG_INFINITY),
        false => lanes.load_padded(rest, f32::NEG_INFINITY),
    };
    let mut maxes = [last; 4];
    let mut fours = whole.chunks_exact(4 * L::COUNT);
    for scores in &mut fours {
        for (vector, max) in maxes.iter_mut().enumerate() {
            *max = lanes.max(lanes.load(&scores[vector * L::COUNT..]), *max);
        }
    }
    for scores in fours.remainder().chunks_exact(L::COUNT) {
        maxes[0] = lanes.max(lanes.load(scores), maxes[0]);
    }
    let max =
        lanes.largest(lanes.max(lanes.max(maxes[0], maxes[1]), lanes.max(maxes[2], maxes[3])));
    let (shift, mut sums) = (lanes.splat(-max), lanes.zero());
    let mut fours = whole.chunks_exact_mut(4 * L::COUNT);
    for scores in &mut fours {
        let mut shifted = [shift; 4];
        for (vector, shifted) in shifted.iter_mut().enumerate() {
            *shifted = lanes.add(lanes.load(&scores[vector * L::COUNT..]), shift);
        }
        for (vector, weights) in exp_each(lanes, shifted).into_iter().enumerate() {
            sums = lanes.add(sums, weights);
            lanes.store(weights, &mut scores[vector * L::COUNT..]);
        }
    }
    for scores in fours.into_remainder().chunks_exact_mut(L::COUNT) {
        let weights = exp(lanes, lanes.add(lanes.load(scores), shift));
        sums = lanes.add(sums, weights);
        lanes.store(weights, scores);
    }
    if !rest.is_empty() {
        let weights = exp(lanes, lanes.add(last, shift));
        sums = lanes.add(sums, weights);
        lanes.store(weights, rest);
    }
    (max, lanes.sum_each([sums; 4])[0])
}

/// `e^x` to about one unit in the last place, for `x` up to 88.
///
/// It is zero below −64: such weights change no f32 sum, and products of smaller ones would be
/// subnormal, which some CPUs take a hundred times longer over.
#[inline(always)]
pub fn exp<L: Lanes>(lanes: L, x: L::Vector) -> L::Vector {
    exp_each(lanes, [x])[0]
}

/// Several at once, since each is one long chain of operations.
#[inline(always)]
fn exp_each<L: Lanes, const N: usize>(lanes: L, mut x: [L::Vector; N]) -> [L::Vector; N] {
    let (power, rest, series) = exp_parts(lanes, x);
    for (index, x) in x.iter_mut().enumerate() {
        let fraction = lanes.mul_add(series[index], rest[index], lanes.splat(1.0));
        *x = lanes.zero_below(lanes.mul(fraction, power[index]), *x, FLOOR);
    }
    x
}

type Vectors<L, const N: usize> = [<L as Lanes>::Vector; N];

/// `(power, rest, series)` such that `e^x = power × (1 + rest × series)`.
#[inline(always)]
fn exp_parts<L: Lanes, const N: usize>(
    lanes: L,
    x: Vectors<L, N>,
) -> (Vectors<L, N>, Vectors<L, N>, Vectors<L, N>) {
    // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, so that `x − n ln 2` loses nothing.
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 6] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    let (mut powers, mut rests) = (x, x);
    for (power, rest) in powers.iter_mut().zip(&mut rests) {
        let bounded = lanes.max(lanes.splat(FLOOR), *rest);
        let biased =
            lanes.mul_add(bounded, lanes.splat(std::f32::consts::LOG2_E), lanes.splat(ROUNDER));
        let n = lanes.add(biased, lanes.splat(-ROUNDER));
        *rest = lanes.mul_add(n, lanes.splat(-LN_2_HIGH), bounded);
        *rest = lanes.mul_add(n, lanes.splat(-LN_2_LOW), *rest);
        *power = lanes.low_bits_to_exponent(biased);
    }
    let mut series = [lanes.splat(1.0 / 5040.0); N];
    for coefficient in TAYLOR {
        for (series, rest) in series.iter_mut().zip(rests) {
            *series = lanes.mul_add(*series, rest, lanes.splat(coefficient));
        }
    }
    (powers, rests, series)
}
