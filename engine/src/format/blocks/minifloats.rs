//! Floats of eight and four bits, and GGUF's MXFP4, which is made of them.

use super::{GROUP, half_value};

/// Twice what each FP4 code stands for, which is a whole number.
pub(crate) const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// An exponent, and then nibbles in Q4_0's order.
pub(super) const MXFP4_BYTES: usize = 1 + GROUP / 2;

/// It has no infinity, and one NaN of each sign.
pub(super) static E4M3: [f32; 256] = {
    let mut table = [f32::NAN; 256];
    let mut code = 0;
    while code < 127 {
        let (exponent, fraction) = (code / 8, code % 8);
        let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        table[code] = steps as f32 / 512.0;
        table[code + 128] = -table[code];
        code += 1;
    }
    table
};

/// The top half of an f16.
pub(super) fn e5m2(code: u8) -> f32 {
    half_value([0, code])
}

pub(super) fn e2m1(code: u8) -> f32 {
    let magnitude = f32::from(DOUBLED_E2M1[usize::from(code & 7)]) / 2.0;
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// `2^(code − 127)`.
pub(crate) fn e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

/// A block's step and levels.
pub(super) fn read_mxfp4(block: &[u8; MXFP4_BYTES]) -> (f32, [i8; GROUP]) {
    let [exponent, nibbles @ ..] = block;
    // In GGUF, 255 is an exponent like any other.
    let step = exponent.checked_sub(1).map_or(e8m0(0) / 2.0, e8m0);
    let code = |at: usize| nibbles[at % 16] >> (at / 16 * 4) & 15;
    (step, std::array::from_fn(|at| DOUBLED_E2M1[usize::from(code(at))]))
}

pub(super) fn decode_mxfp4(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        let (step, levels) = read_mxfp4(block);
        *values = levels.map(|level| step * f32::from(level));
    }
}
