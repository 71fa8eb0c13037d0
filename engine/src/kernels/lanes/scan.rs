//! The selective scan, with a channel in each lane.

use super::Lanes;
use super::rows::{activate, exp};
use crate::kernels::isa::{SCAN_LANES, Scan};

#[inline(always)]
pub fn scan<L: Lanes>(lanes: L, scan: Scan<'_>) {
    let Scan { rates, state, skip, input, steps, gate, b, c, mut out } = scan;
    let (size, columns) = (b.len() / out.rows(), out.columns());
    for (token, (b, c)) in b.chunks_exact(size).zip(c.chunks_exact(size)).enumerate() {
        for channel in (0..columns).step_by(L::COUNT) {
            let (at, len) = (token * input.stride + channel, L::COUNT.min(columns - channel));
            let value = load(lanes, &input.values[at..][..len]);
            let step = softplus(lanes, load(lanes, &steps.values[at..][..len]));
            let (written, mut sum) = (lanes.mul(step, value), lanes.zero());
            let (block, lane) =
                (Scan::place(channel - channel % SCAN_LANES, 0, size), channel % SCAN_LANES);
            let rates = rates[block..].as_chunks::<SCAN_LANES>().0;
            let states = state[block..].as_chunks_mut::<SCAN_LANES>().0;
            for ((rate, state), (&b, &c)) in rates.iter().zip(states).zip(b.iter().zip(c)) {
                let kept = exp(lanes, lanes.mul(step, lanes.load(&rate[lane..])));
                let new = lanes.mul_add(
                    kept,
                    lanes.load(&state[lane..]),
                    lanes.mul(written, lanes.splat(b)),
                );
                lanes.store(new, &mut state[lane..]);
                sum = lanes.mul_add(new, lanes.splat(c), sum);
            }
            let sum = lanes.mul_add(load(lanes, &skip[channel..][..len]), value, sum);
            let opening = activate::<L, false>(lanes, load(lanes, &gate.values[at..][..len]));
            lanes.store(lanes.mul(sum, opening), &mut out.row(token)[channel..]);
        }
    }
}

#[inline(always)]
fn load<L: Lanes>(lanes: L, values: &[f32]) -> L::Vector {
    if values.len() == L::COUNT { lanes.load(values) } else { lanes.load_padded(values, 0.0) }
}

/// `max(x, 0) + ln(1 + u)` for `u = e^−|x|`. The logarithm is `2 atanh(u / (2 + u))`, whose
/// argument is at most a third.
#[inline(always)]
fn softplus<L: Lanes>(lanes: L, x: L::Vector) -> L::Vector {
    let small = exp(lanes, lanes.min(lanes.mul(x, lanes.splat(-1.0)), x));
    let ratio = lanes.div(small, lanes.add(small, lanes.splat(2.0)));
    let (square, mut series) = (lanes.mul(ratio, ratio), lanes.splat(2.0 / 15.0));
    for odd in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = lanes.mul_add(series, square, lanes.splat(2.0 / odd));
    }
    lanes.mul_add(series, ratio, lanes.max(lanes.zero(), x))
}
