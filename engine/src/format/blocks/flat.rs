//! Formats of 32 weights and one scale.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::{Block, GROUP, Half, Scales, Scheme, Unpacked};

/// Weight `i` is in the low nibble of byte `i`, and weight `i + 16` in the high one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Nibbles([u8; 16]);

impl Nibbles {
    pub fn of(codes: &[u8]) -> Self {
        Self(from_fn(|i| codes[i] & 15 | codes[i + 16] << 4))
    }

    #[inline]
    pub fn unpack(&self, codes: &mut [u8]) {
        codes[..16].copy_from_slice(&self.0.map(|byte| byte & 15));
        codes[16..GROUP].copy_from_slice(&self.0.map(|byte| byte >> 4));
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FiveBits {
    /// Bit `i` is the top bit of weight `i`.
    top_bits: [u8; 4],
    nibbles: Nibbles,
}

impl FiveBits {
    fn of(codes: &[u8]) -> Self {
        let top_bits = (0..GROUP).fold(0, |bits, i| bits | u32::from(codes[i] >> 4) << i);
        Self { top_bits: top_bits.to_le_bytes(), nibbles: Nibbles::of(codes) }
    }

    #[inline]
    fn unpack(&self, codes: &mut [u8]) {
        self.nibbles.unpack(codes);
        for (codes, bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(self.top_bits) {
            *codes = (u64::from_le_bytes(*codes) | FIFTH_BITS[usize::from(bits)]).to_le_bytes();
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WholeBytes([u8; GROUP]);

impl WholeBytes {
    fn of(codes: &[u8]) -> Self {
        Self(from_fn(|i| codes[i]))
    }

    #[inline]
    fn unpack(&self, codes: &mut [u8]) {
        codes[..GROUP].copy_from_slice(&self.0);
    }
}

/// These formats add an offset where the others take a minimum off.
fn negated([low, high]: Half) -> Half {
    [low, high ^ 0x80]
}

macro_rules! formats {
    ($($name:ident: $bytes:literal, $scheme:expr, $codes:ident $(, $offset:ident)?;)*) => {$(
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            scale: Half,
            $($offset: Half,)?
            codes: $codes,
        }

        const _: () = assert!(size_of::<$name>() == $bytes);

        impl Block for $name {
            const SCHEME: Scheme = $scheme;

            #[inline]
            fn unpack(&self, into: &mut Unpacked) {
                into.scale = self.scale;
                $(into.min_scale = negated(self.$offset);)?
                self.codes.unpack(&mut into.codes);
            }

            fn pack(from: &Unpacked) -> Self {
                let codes = $codes::of(&from.codes);
                Self { scale: from.scale, $($offset: negated(from.min_scale),)? codes }
            }
        }
    )*};
}

formats! {
    Q4_0: 18, Scheme::centred(4, Scales::Flat), Nibbles;
    Q4_1: 20, Scheme::with_min(4, Scales::Flat), Nibbles, offset;
    Q5_0: 22, Scheme::centred(5, Scales::Flat), FiveBits;
    Q5_1: 24, Scheme::with_min(5, Scales::Flat), FiveBits, offset;
    Q8_0: 34, Scheme::centred(8, Scales::Flat), WholeBytes;
    Iq4Nl: 18, Scheme::with_codebook(Scales::Flat), Nibbles;
}
