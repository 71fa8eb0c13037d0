//! Attention's matmuls straight on the codes of a q8_0 or tq4 page, with int16 dot products.

use std::cell::RefCell;

use bytemuck::cast_slice;

use super::KvType;
use super::codec::{Codec, Part};
use super::layout::{KvShape, SCALE_WORDS, Side};
use crate::kernels::buffer::Buffer;
use crate::kernels::int16::{Int16Kernels, KvCodes};
use crate::kernels::isa::Strided;
use crate::kernels::tile::Tile;

/// The longest head whose sums of products fit an `i32`.
const LONGEST_HEAD: usize = 512;

thread_local! {
    static SCRATCH: RefCell<Buffer> = RefCell::default();
}

/// Whether the int16 kernels take such a cache.
pub(crate) fn suits(kv_type: KvType, shape: KvShape) -> bool {
    let fits = |dim: usize| dim.is_multiple_of(16) && dim <= LONGEST_HEAD;
    let has_kernels = matches!(kv_type, KvType::Q8_0 | KvType::Tq4);
    has_kernels && fits(shape.key_dim) && fits(shape.value_dim)
}

/// How to multiply by one layer's codes.
#[derive(Clone, Copy)]
pub(crate) struct IntegerGemms<'a> {
    pub(super) kernels: &'a dyn Int16Kernels,
    pub(super) keys: &'a Codec,
    pub(super) values: &'a Codec,
}

impl IntegerGemms<'_> {
    /// Fills `out` with all queries' codes, and then their scales.
    pub fn quantize_queries(self, queries: &[f32], out: &mut Buffer) {
        let count = queries.len() / self.keys.width();
        let (pairs, scales) = out.sized(queries.len() / 2 + count).split_at_mut(queries.len() / 2);
        self.kernels.quantize_queries(queries, self.keys.rotates(), pairs, scales);
    }

    /// `out += queries × keys`, for the first tokens of a page. `keys` are its own and a later page's.
    pub fn add_scores(self, quantized: &[f32], mut keys: [&[u32]; 2], mut out: Tile<'_>) {
        let stride = self.keys.width() / 2;
        let (pairs, scales) = quantized.split_at(out.rows() * stride);
        SCRATCH.with_borrow_mut(|scratch| {
            for part in &self.keys.parts {
                let queries = Strided { values: &pairs[part.channels.start / 2..], stride };
                let codes = part.take_codes(Side::Keys, &mut keys);
                self.kernels.add_scores(queries, scales, codes, scratch, out.borrowed());
            }
        });
    }

    /// `out += weights × values`, for the first `tokens` of a page. A negative weight hides a token.
    pub fn add_values(
        self,
        weights: Strided<'_, f32>,
        tokens: usize,
        mut values: [&[u32]; 2],
        mut out: Tile<'_>,
    ) {
        SCRATCH.with_borrow_mut(|scratch| {
            for part in &self.values.parts {
                let codes = part.take_codes(Side::Values, &mut values);
                let out = out.take_columns(part.channels.len());
                self.kernels.add_values(weights, tokens, codes, scratch, out);
            }
        });
    }
}

impl Part {
    fn take_codes<'a>(&self, side: Side, heads: &mut [&'a [u32]; 2]) -> KvCodes<'a> {
        let len = self.words(side);
        let [own, upcoming] =
            heads.each_mut().map(|it| it.split_off(..len).expect("it has every part"));
        let (scales, words) = own.split_at(SCALE_WORDS);
        let scales = cast_slice(scales).try_into().expect("there is one for each token");
        let levels = (self.bits < 8).then_some(self.byte_levels);
        let unit = if self.bits < 8 { self.levels[15] / 127.0 } else { 1.0 };
        KvCodes { words, scales, levels, unit, upcoming }
    }
}
