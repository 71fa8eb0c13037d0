//! Formats of 32 weights and one scale.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::fit::{extreme, reciprocal};
use super::{Block, GROUP, Half, Scales, Scheme, Unpacked, to_half};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4_0 {
    scale: Half,
    /// Weight `i` is in the low nibble of byte `i`, and weight `i + 16` in the high one.
    nibbles: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q5_0 {
    scale: Half,
    /// Bit `i` is the top bit of weight `i`.
    top_bits: [u8; 4],
    nibbles: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8_0 {
    scale: Half,
    codes: [u8; GROUP],
}

const _: () =
    assert!(size_of::<Q4_0>() == 18 && size_of::<Q5_0>() == 22 && size_of::<Q8_0>() == 34);

impl Block for Q4_0 {
    const SCHEME: Scheme = Scheme { bits: 4, zero: 8, scales: Scales::Flat };

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        into.scale = self.scale;
        split_nibbles(&self.nibbles, into);
    }

    fn quantize(values: &[f32]) -> Self {
        let (scale, codes) = round_to_extreme(values, Self::SCHEME);
        Self { scale, nibbles: join_nibbles(&codes) }
    }
}

impl Block for Q5_0 {
    const SCHEME: Scheme = Scheme { bits: 5, zero: 16, scales: Scales::Flat };

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        into.scale = self.scale;
        split_nibbles(&self.nibbles, into);
        for (codes, bits) in into.codes.as_chunks_mut::<8>().0.iter_mut().zip(self.top_bits) {
            let top = FIFTH_BITS[usize::from(bits)];
            *codes = (u64::from_le_bytes(*codes) | top).to_le_bytes();
        }
    }

    fn quantize(values: &[f32]) -> Self {
        let (scale, codes) = round_to_extreme(values, Self::SCHEME);
        let top_bits = (0..GROUP).fold(0, |bits, i| bits | u32::from(codes[i] >> 4) << i);
        Self { scale, top_bits: top_bits.to_le_bytes(), nibbles: join_nibbles(&codes) }
    }
}

impl Block for Q8_0 {
    const SCHEME: Scheme = Scheme { bits: 8, zero: 0, scales: Scales::Flat };

    #[inline]
    fn unpack(&self, into: &mut Unpacked) {
        into.scale = self.scale;
        into.codes[..GROUP].copy_from_slice(&self.codes);
    }

    fn quantize(values: &[f32]) -> Self {
        let scale = extreme(values).abs() / 127.0;
        let inverse = reciprocal(scale);
        Self {
            scale: to_half(scale),
            codes: from_fn(|i| (values[i] * inverse).round() as i8 as u8),
        }
    }
}

/// For each byte, its bit `i` moved to bit 4 of byte `i`.
static FIFTH_BITS: [u64; 256] = {
    let mut table = [0; 256];
    let mut n = 0;
    while n < 256 * 8 {
        let (byte, bit) = (n / 8, n % 8);
        table[byte] |= (byte as u64 >> bit & 1) << (8 * bit + 4);
        n += 1;
    }
    table
};

#[inline]
fn split_nibbles(nibbles: &[u8; 16], into: &mut Unpacked) {
    into.codes[..16].copy_from_slice(&nibbles.map(|byte| byte & 15));
    into.codes[16..GROUP].copy_from_slice(&nibbles.map(|byte| byte >> 4));
}

fn join_nibbles(codes: &[u8; GROUP]) -> [u8; 16] {
    from_fn(|i| codes[i] & 15 | codes[i + 16] << 4)
}

/// Gives the weight of largest magnitude code 0, the end of the range that reaches furthest.
fn round_to_extreme(values: &[f32], scheme: Scheme) -> (Half, [u8; GROUP]) {
    let zero = f32::from(scheme.zero);
    let scale = extreme(values) / -zero;
    let inverse = reciprocal(scale);
    let top = (1 << scheme.bits) - 1;
    (to_half(scale), from_fn(|i| ((values[i] * inverse + (zero + 0.5)) as u8).min(top)))
}
