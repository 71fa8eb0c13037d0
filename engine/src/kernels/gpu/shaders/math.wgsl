// WGSL's own exp, log, tanh and sin may be off by as much as 2^-11, and drivers differ in that.
// These are good to a few units of f32 everywhere.

const LOWEST = -3.0e38;

fn power_of_two(exponent: i32) -> f32 {
    return bitcast<f32>(u32(exponent + 127) << 23u);
}

fn exponential(argument: f32) -> f32 {
    // Unlike `clamp`, this keeps a NaN.
    let x = select(select(argument, -105.0, argument < -105.0), 89.0, argument > 89.0);
    let halvings = round(x * 1.442695);
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = fma(halvings, 2.1219444e-4, fma(halvings, -0.693359375, x));
    var series = fma(rest, 1.0 / 5040.0, 1.0 / 720.0);
    series = fma(series, rest, 1.0 / 120.0);
    series = fma(series, rest, 1.0 / 24.0);
    series = fma(series, rest, 1.0 / 6.0);
    series = fma(series, rest, 0.5);
    series = fma(series, rest, 1.0);
    series = fma(series, rest, 1.0);
    let exponent = i32(halvings);
    return series * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

fn sigmoid(x: f32) -> f32 {
    let small = exponential(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

// max(x, 0) + ln(1 + u) for u = e^-|x|. The logarithm is 2 atanh(u / (2 + u)).
fn softplus(x: f32) -> f32 {
    let small = exponential(-abs(x));
    let ratio = small / (small + 2.0);
    var series = 2.0 / 15.0;
    for (var odd = 13.0; odd > 0.0; odd -= 2.0) {
        series = fma(series, ratio * ratio, 2.0 / odd);
    }
    return fma(series, ratio, max(x, 0.0));
}

// Below 1, where the exponential would cancel, it is Lambert's continued fraction.
fn hyperbolic_tangent(x: f32) -> f32 {
    let square = x * x;
    let above = fma(fma(21.0, square, 1260.0), square, 10395.0);
    let below = fma(fma(square + 210.0, square, 4725.0), square, 10395.0);
    let small = exponential(-2.0 * abs(x));
    return select(sign(x) * (1.0 - small) / (1.0 + small), x * above / below, abs(x) < 1.0);
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    if cap == 0.0 {
        return x;
    }
    return cap * hyperbolic_tangent(x / max(cap, 1e-30));
}

// For an angle of at most half a turn.
fn cosine_and_sine(angle: f32) -> vec2<f32> {
    let quarters = round(angle * 0.63661977);
    let x = fma(quarters, -4.8382679e-4, fma(quarters, -1.5703125, angle));
    var series = vec2(1.0);
    for (var n = 10.0; n > 0.0; n -= 2.0) {
        series = 1.0 - series * x * x / vec2((n - 1.0) * n, n * (n + 1.0));
    }
    let near = series * vec2(1.0, x);
    let turned = select(near, vec2(-near.y, near.x), (i32(quarters) & 1) == 1);
    return select(turned, -turned, (i32(quarters) & 2) == 2);
}

// The same fit of the normal distribution's tail as on the CPU.
fn gelu_erf(x: f32) -> f32 {
    let size = min(abs(x), TAIL_END);
    let t = 1.0 / fma(TAIL_STRETCH, size, 1.0);
    var series = 0.0;
    for (var term = 0; term < 10; term++) {
        series = fma(series, t, TAIL[term]);
    }
    return select(x, 0.0, x < 0.0) - size * exponential(-0.5 * size * size) * t * series;
}

fn activate(kind: u32, x: f32) -> f32 {
    switch kind {
        case SILU: { return x * sigmoid(x); }
        case GELU_TANH: { return x * sigmoid(x * fma(GELU[1], x * x, GELU[0])); }
        case GELU_ERF: { return gelu_erf(x); }
        case SIGMOID: { return sigmoid(x); }
        case RELU_SQUARED: { return select(x * x, 0.0, x < 0.0); }
        default: { return x; }
    }
}

// The nearest f16, with ties to even. `pack2x16float` may round towards zero.
fn half_bits(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    var rounded = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    if size < 0x38800000u {
        rounded = u32(round(abs(value) * 16777216.0));
    } else if size > 0x7f800000u {
        rounded = 0x7e00u;
    }
    return rounded | ((bits >> 16u) & 0x8000u);
}
