//! The ways in which decoders misread a block.

use tokscope_engine::DType;

use crate::verifier::oracle::projection::Misreading;

pub(super) fn misreadings(dtype: DType) -> Vec<(&'static str, Misreading)> {
    fn top_bits(block: &mut [u8], change: fn(u32) -> u32) {
        let bits = change(u32::from_le_bytes([block[2], block[3], block[4], block[5]]));
        block[2..6].copy_from_slice(&bits.to_le_bytes());
    }
    fn swap_nibbles(bytes: &mut [u8]) {
        bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    }
    fn nibbles_as_neighbours(bytes: &mut [u8]) {
        let code = |i: usize| bytes[i / 2] >> (i % 2 * 4) & 15;
        let reordered: [u8; 16] = std::array::from_fn(|i| code(i) | code(i + 16) << 4);
        bytes.copy_from_slice(&reordered);
    }
    const SWAPPED: &str = "the two nibbles of each byte of weights are swapped";
    const NEIGHBOURS: &str = "the two nibbles of a byte are taken for neighbouring weights";
    const OFF_BY_ONE: &str = "the high bit of each Q5_0 weight is read one place off";
    const K_OFF_BY_ONE: &str = "the high bit of each Q5_K weight is read one place off";
    const NO_OFFSET: &str = "the offset of each block of weights is left out";
    match dtype {
        DType::Q4_0 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[2..])),
            (NEIGHBOURS, |block| nibbles_as_neighbours(&mut block[2..])),
        ],
        DType::Q5_0 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[6..])),
            (OFF_BY_ONE, |block| top_bits(block, |bits| bits >> 1)),
            (OFF_BY_ONE, |block| top_bits(block, |bits| bits << 1)),
            ("the high bit of each Q5_0 weight is lost", |block| top_bits(block, |_| 0)),
        ],
        DType::Q4_K => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[16..])),
            ("the Q4_K scales are unpacked without their top two bits", |block| {
                block[4..12].iter_mut().for_each(|byte| *byte &= 63)
            }),
            (
                "the Q4_K scales, but not the minimums, are unpacked without their top two bits",
                |block| block[4..8].iter_mut().for_each(|byte| *byte &= 63),
            ),
            ("the Q4_K minimums are left out", |block| block[2..4].fill(0)),
        ],
        DType::Q4_1 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[4..])),
            (NO_OFFSET, |block| block[2..4].fill(0)),
        ],
        DType::Q5_1 => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[8..])),
            (NO_OFFSET, |block| block[2..4].fill(0)),
            ("the high bit of each Q5_1 weight is lost", |block| block[4..8].fill(0)),
        ],
        DType::IQ4_NL => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[2..])),
            (NEIGHBOURS, |block| nibbles_as_neighbours(&mut block[2..])),
        ],
        DType::IQ4_XS => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[8..])),
            ("the IQ4_XS scales are unpacked without their top two bits", |block| {
                block[2..4].fill(0)
            }),
        ],
        DType::Q2_K => vec![
            ("the Q2_K scales and minimums are swapped", |block| swap_nibbles(&mut block[..16])),
            ("the Q2_K minimums are left out", |block| block[82..].fill(0)),
        ],
        DType::Q3_K => vec![
            ("the high bit of each Q3_K weight is inverted", |block| {
                block[..32].iter_mut().for_each(|byte| *byte = !*byte)
            }),
            ("the Q3_K scales are unpacked without their top two bits", |block| {
                block[104..108].fill(0)
            }),
            ("the Q3_K scales are unpacked with their nibbles swapped", |block| {
                swap_nibbles(&mut block[96..104])
            }),
            ("the Q3_K scales are unpacked as if a byte held neighbours", |block| {
                let nibble = |i: usize| block[96 + i / 2] >> (i % 2 * 4) & 15;
                let reordered: [u8; 8] = std::array::from_fn(|i| nibble(i) | nibble(i + 8) << 4);
                block[96..104].copy_from_slice(&reordered);
            }),
        ],
        DType::Q5_K => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[48..])),
            (K_OFF_BY_ONE, |block| block[16..48].iter_mut().for_each(|byte| *byte >>= 1)),
            (K_OFF_BY_ONE, |block| block[16..48].iter_mut().for_each(|byte| *byte <<= 1)),
            ("the high bit of each Q5_K weight is lost", |block| block[16..48].fill(0)),
            ("the Q5_K minimums are left out", |block| block[2..4].fill(0)),
        ],
        DType::Q6_K => vec![
            (SWAPPED, |block| swap_nibbles(&mut block[..128])),
            ("the top two bits of each Q6_K weight are lost", |block| block[128..192].fill(0)),
        ],
        _ => Vec::new(),
    }
}
