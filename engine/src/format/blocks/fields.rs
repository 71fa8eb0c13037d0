//! The ways in which the formats of 256 weights pack small numbers into bytes.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::Unpacked;

/// Fields of `WIDTH` bits. Each `ROW` bytes hold `ROW` numbers in their lowest fields, the next
/// `ROW` in the fields above, and so on.
pub(super) struct Fields<const WIDTH: usize, const ROW: usize>;

impl<const WIDTH: usize, const ROW: usize> Fields<WIDTH, ROW> {
    const MASK: u8 = (1 << WIDTH) - 1;
    const PER_BYTE: usize = 8 / WIDTH;

    /// Sets the numbers, or with a `shift` adds bits above those that they have.
    #[inline(always)]
    pub fn read(bytes: &[u8], shift: usize, numbers: &mut [u8]) {
        let rows = numbers.as_chunks_mut::<ROW>().0.chunks_mut(Self::PER_BYTE);
        for (rows, bytes) in rows.zip(bytes.as_chunks::<ROW>().0) {
            for (field, row) in rows.iter_mut().enumerate() {
                let bits = |i: usize| bytes[i] >> (field * WIDTH) & Self::MASK;
                *row = from_fn(|i| if shift == 0 { bits(i) } else { row[i] | bits(i) << shift });
            }
        }
    }

    /// The numbers' bits from `shift` up.
    pub fn of<const BYTES: usize>(numbers: &[u8], shift: usize) -> [u8; BYTES] {
        from_fn(|at| {
            let number = |field| numbers[(at / ROW * Self::PER_BYTE + field) * ROW + at % ROW];
            let bits = |field| (number(field) >> shift & Self::MASK) << (field * WIDTH);
            (0..Self::PER_BYTE).fold(0, |byte, field| byte | bits(field))
        })
    }
}

/// Eight scales and eight minimums of six bits. The first four of each fill the low bits of
/// `scales` and `mins`; the last four have a nibble in `rest` and their top bits above the first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SixBitPairs {
    scales: [u8; 4],
    mins: [u8; 4],
    rest: [u8; 4],
}

impl SixBitPairs {
    pub fn of(from: &Unpacked) -> Self {
        let (scales, mins) = (from.sub_scales.map(|scale| scale as u8), from.sub_mins);
        Self {
            scales: from_fn(|i| scales[i] | scales[i + 4] >> 4 << 6),
            mins: from_fn(|i| mins[i] | mins[i + 4] >> 4 << 6),
            rest: from_fn(|i| scales[i + 4] & 15 | mins[i + 4] << 4),
        }
    }

    #[inline]
    pub fn unpack(&self, into: &mut Unpacked) {
        for i in 0..4 {
            into.sub_scales[i] = (self.scales[i] & 63) as i8;
            into.sub_mins[i] = self.mins[i] & 63;
            into.sub_scales[i + 4] = (self.rest[i] & 15 | self.scales[i] >> 6 << 4) as i8;
            into.sub_mins[i + 4] = self.rest[i] >> 4 | self.mins[i] >> 6 << 4;
        }
    }
}
