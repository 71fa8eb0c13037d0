//! The IQ2 and IQ3 types: blocks of 256 weights, whose magnitudes come from a codebook, eight or
//! four at a time, and whose signs are stored apart.

use std::array::from_fn;

use super::{DType, GROUP, Half, Unpacked, codebooks, half_value, to_half};

pub(super) const LEN: usize = 256;
const SUB_BLOCK: usize = 16;

/// A weight is `±scale × unit × sub_scale × magnitudes[rank]`.
pub(super) struct IqBlock {
    scale: Half,
    unit: f32,
    magnitudes: &'static [i8],
    /// Odd, and at most 31.
    sub_scales: [i8; LEN / SUB_BLOCK],
    ranks: [[u8; 8]; LEN / 8],
    /// A set bit makes its weight negative.
    signs: [u8; LEN / 8],
}

/// `None` for any other type.
pub(super) fn block_bytes(dtype: DType) -> Option<usize> {
    match dtype {
        DType::IQ2_XXS => Some(66),
        DType::IQ2_XS => Some(74),
        DType::IQ2_S => Some(82),
        DType::IQ3_XXS => Some(98),
        DType::IQ3_S => Some(110),
        _ => None,
    }
}

fn eight(entry: u16) -> [u8; 8] {
    from_fn(|at| (entry >> (2 * at) & 3) as u8)
}

fn two_fours(entries: [u16; 2]) -> [u8; 8] {
    from_fn(|at| (entries[at / 4] >> (at % 4 * 4) & 7) as u8)
}

/// The eighth sign is not stored: it makes the count of negative weights even.
fn with_parity(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

fn field(bytes: &[u8], width: usize, index: usize) -> usize {
    usize::from(bytes[index * width / 8]) >> (index * width % 8) & ((1 << width) - 1)
}

fn odd(stored: usize) -> i8 {
    2 * stored as i8 + 1
}

impl IqBlock {
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let (&scale, bytes) = bytes.split_first_chunk().expect("a block starts with its scale");
        let iq2 = |sub_scales, ranks, signs| Self {
            scale,
            unit: 0.125,
            magnitudes: &[8, 25, 43],
            sub_scales,
            ranks,
            signs,
        };
        match dtype {
            // Each 32 weights have four indices, and then a word of signs and a scale.
            DType::IQ2_XXS => iq2(
                from_fn(|i| odd(word(bytes, i | 1) as usize >> 28)),
                from_fn(|i| eight(codebooks::IQ2_XXS[usize::from(bytes[i / 4 * 8 + i % 4])])),
                from_fn(|i| with_parity(word(bytes, i / 4 * 2 + 1) >> (i % 4 * 7))),
            ),
            DType::IQ2_XS => {
                let (entries, scales) = bytes.split_at(64);
                let entry = |i: usize| u16::from_le_bytes(entries.as_chunks().0[i]);
                iq2(
                    from_fn(|i| odd(field(scales, 4, i))),
                    from_fn(|i| eight(codebooks::IQ2_XS[usize::from(entry(i) & 511)])),
                    from_fn(|i| with_parity((entry(i) >> 9).into())),
                )
            }
            DType::IQ2_S => {
                let (signs, top_bits, scales) = (&bytes[32..], &bytes[64..], &bytes[72..]);
                let index = |i: usize| usize::from(bytes[i]) | field(top_bits, 2, i) << 8;
                iq2(
                    from_fn(|i| odd(field(scales, 4, i))),
                    from_fn(|i| eight(codebooks::IQ2_S[index(i)])),
                    from_fn(|i| signs[i]),
                )
            }
            DType::IQ3_XXS => {
                let entry = |i: usize| codebooks::IQ3_XXS[usize::from(bytes[i])];
                let words = &bytes[64..];
                Self {
                    scale,
                    unit: 0.5,
                    magnitudes: &[2, 6, 10, 14, 18, 22, 26, 31],
                    sub_scales: from_fn(|i| odd(word(words, i / 2) as usize >> 28)),
                    ranks: from_fn(|i| two_fours([entry(2 * i), entry(2 * i + 1)])),
                    signs: from_fn(|i| with_parity(word(words, i / 4) >> (i % 4 * 7))),
                }
            }
            DType::IQ3_S => {
                let (top_bits, signs, scales) = (&bytes[64..], &bytes[72..], &bytes[104..]);
                let index = |i: usize| usize::from(bytes[i]) | field(top_bits, 1, i) << 8;
                let entry = |i: usize| codebooks::IQ3_S[index(i)];
                Self {
                    scale,
                    unit: 1.0,
                    magnitudes: &[1, 3, 5, 7, 9, 11, 13, 15],
                    sub_scales: from_fn(|i| odd(field(scales, 4, i / 2))),
                    ranks: from_fn(|i| two_fours([entry(2 * i), entry(2 * i + 1)])),
                    signs: from_fn(|i| signs[i]),
                }
            }
            _ => unreachable!("{dtype} has no codebook of vectors"),
        }
    }

    fn levels(&self, magnitudes: &[i8]) -> [i8; LEN] {
        from_fn(|at| {
            let magnitude = magnitudes[usize::from(self.ranks[at / 8][at % 8])];
            if self.signs[at / 8] >> (at % 8) & 1 == 0 { magnitude } else { -magnitude }
        })
    }

    /// No product is rounded, so their order does not matter.
    pub fn decode(&self, values: &mut [f32]) {
        let (scale, levels) = (half_value(self.scale) * self.unit, self.levels(self.magnitudes));
        let sub_blocks = values.chunks_exact_mut(SUB_BLOCK).zip(levels.chunks_exact(SUB_BLOCK));
        for ((values, levels), sub_scale) in sub_blocks.zip(self.sub_scales) {
            let step = scale * f32::from(sub_scale);
            values.iter_mut().zip(levels).for_each(|(value, &it)| *value = step * f32::from(it));
        }
    }

    /// For IQ3_S. Q5_K has no negative levels, so a minimum of 16 steps stands in for them.
    pub fn to_q5_k(&self) -> Unpacked {
        let sub_scales: [i8; 16] = from_fn(|i| self.sub_scales[i * GROUP % LEN / SUB_BLOCK]);
        Unpacked {
            codes: self.levels(self.magnitudes).map(|level| (level + 16) as u8),
            scale: self.scale,
            min_scale: to_half(16.0 * half_value(self.scale)),
            sub_scales,
            sub_mins: sub_scales.map(|it| it as u8),
        }
    }

    pub fn to_q6_k(&self) -> Unpacked {
        // IQ2's 43 needs a seventh bit. These steps stand for 7.9, 25.3 and 42.7.
        let (magnitudes, step): (&[i8], f32) = match self.magnitudes {
            [8, 25, 43] => (&[5, 16, 27], 1.58),
            fitting => (fitting, 1.0),
        };
        Unpacked {
            codes: self.levels(magnitudes).map(|level| (level + 32) as u8),
            scale: to_half(half_value(self.scale) * self.unit * step),
            sub_scales: self.sub_scales,
            ..Unpacked::default()
        }
    }
}
