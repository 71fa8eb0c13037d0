//! Where a page keeps what, and how that is written and read.
//!
//! For each layer and head, a page holds the keys as `[channel][token]` and then the values as
//! `[token][channel]`, so that both products of attention run along rows. Compressed, each is a
//! run of parts: the tokens' scales, then the codes as [`Expansion`] reads them.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::codec::{Codec, Coded, Part};
use super::{KvType, PAGE_TOKENS};
use crate::kernels::buffer::Buffer;
use crate::kernels::fetch::{LINE_BYTES, prefetch};
use crate::kernels::isa::{Expansion, Isa, Mix, Strided};
use crate::kernels::tile::Tile;

const SCALE_WORDS: usize = PAGE_TOKENS / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Keys,
    Values,
}

pub(crate) struct Layout {
    pub shape: KvShape,
    pub kv_type: KvType,
    pub codec: Option<Codec>,
    /// Words in one head's keys, and in its values.
    lens: [usize; 2],
}

impl Part {
    /// The rows and the columns of its codes.
    fn grid(&self, side: Side) -> [usize; 2] {
        let len = self.channels.len();
        if side == Side::Keys { [len, PAGE_TOKENS] } else { [PAGE_TOKENS, len] }
    }

    fn words(&self, side: Side) -> usize {
        let [rows, columns] = self.grid(side);
        SCALE_WORDS + (rows * self.bits).div_ceil(32) * columns
    }

    #[inline(always)]
    fn put(&self, code: u8, row: usize, column: &mut [u32], stride: usize) {
        let (word, shift) = (row * self.bits / 32, row * self.bits % 32);
        let (mask, code) = (((1u64 << self.bits) - 1) << shift, u64::from(code) << shift);
        let low = &mut column[word * stride];
        *low = *low & !mask as u32 | code as u32;
        if mask >> 32 != 0 {
            let high = &mut column[(word + 1) * stride];
            *high = *high & !(mask >> 32) as u32 | (code >> 32) as u32;
        }
    }
}

thread_local! {
    static EXPANDED: RefCell<Buffer> = RefCell::default();
}

impl Layout {
    pub fn new(shape: KvShape, kv_type: KvType) -> Self {
        let codec = (shape.layers > 0).then(|| kv_type.codec(shape.head_dim)).flatten();
        let lens = [Side::Keys, Side::Values].map(|side| match &codec {
            Some(codec) => codec.parts.iter().map(|part| part.words(side)).sum(),
            None => PAGE_TOKENS * shape.head_dim / if kv_type == KvType::F16 { 2 } else { 1 },
        });
        Self { shape, kv_type, codec, lens }
    }

    pub fn page_bytes(&self) -> usize {
        self.places(self.shape.layers, 0)[0].start * size_of::<u32>()
    }

    /// Of one head's keys and values.
    pub(super) fn places(&self, layer: usize, head: usize) -> [Range<usize>; 2] {
        let [keys, values] = self.lens;
        let start = (layer * self.shape.heads + head) * (keys + values);
        [start..start + keys, start + keys..start + keys + values]
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        match &self.codec {
            Some(codec) => Writer::Codes(codec, codec.blank()),
            None if self.kv_type == KvType::F16 => {
                Writer::Halves(vec![f16::ZERO; self.shape.head_dim])
            }
            None => Writer::Floats,
        }
    }

    /// `out += queries × keys`, for the first tokens of a page. `upcoming` is fetched meanwhile.
    pub fn mix_keys(
        &self,
        isa: &dyn Isa,
        queries: Strided<'_, f32>,
        keys: &[u32],
        upcoming: &[u32],
        out: Tile<'_>,
    ) {
        let right = Strided { values: keys, stride: PAGE_TOKENS };
        self.mix(
            isa,
            Side::Keys,
            0,
            Mix { left: queries, right, depth: queries.stride, upcoming, out },
        );
    }

    /// `out += weights × values`, for some tokens of a page.
    pub fn mix_values(
        &self,
        isa: &dyn Isa,
        weights: Strided<'_, f32>,
        (values, tokens): (&[u32], Range<usize>),
        upcoming: &[u32],
        out: Tile<'_>,
    ) {
        let right = Strided { values, stride: out.columns() };
        self.mix(
            isa,
            Side::Values,
            tokens.start,
            Mix { left: weights, right, depth: tokens.len(), upcoming, out },
        );
    }

    /// `mix.right` is one side of a head, whose rows count from `first_row`.
    fn mix(&self, isa: &dyn Isa, side: Side, first_row: usize, mix: Mix<'_, u32>) {
        let Some(codec) = &self.codec else {
            return match self.kv_type {
                KvType::F16 => isa.mix_f16(recast(mix, first_row)),
                _ => isa.mix_f32(recast(mix, first_row)),
            };
        };
        let Mix { left, right: Strided { values: mut words, stride }, depth, upcoming, out } = mix;
        upcoming
            .iter()
            .step_by(LINE_BYTES / size_of::<u32>())
            .for_each(|word| prefetch(std::ptr::from_ref(word).cast()));
        EXPANDED.with_borrow_mut(|expanded| {
            let mut free = Tile::new(expanded.sized(depth * stride), stride);
            for part in &codec.parts {
                let (scales, codes) = words
                    .split_off(..part.words(side))
                    .expect("it has every part")
                    .split_at(SCALE_WORDS);
                let (len, scales_rows) = (part.channels.len(), side == Side::Values);
                isa.expand(Expansion {
                    words: codes,
                    bits: part.bits,
                    levels: &part.levels,
                    scales: cast_slice(scales).try_into().expect("there is one for each token"),
                    scales_rows,
                    first_row,
                    out: if scales_rows { free.take_columns(len) } else { free.take_rows(len) },
                });
            }
            let right = Strided { values: &expanded[..], stride };
            isa.mix_f32(Mix { left, right, depth, upcoming: expanded, out });
        });
    }
}

fn recast<T: bytemuck::Pod>(mix: Mix<'_, u32>, first_row: usize) -> Mix<'_, T> {
    let Mix { left, right: Strided { values, stride }, depth, upcoming, out } = mix;
    let right = Strided { values: &cast_slice(values)[first_row * stride..], stride };
    Mix { left, right, depth, upcoming: cast_slice(upcoming), out }
}

/// Stores heads, with room for one in its stored form.
pub(super) enum Writer<'a> {
    Floats,
    Halves(Vec<f16>),
    Codes(&'a Codec, Coded),
}

impl Writer<'_> {
    pub fn store_key(&mut self, key: &[f32], token: usize, keys: &mut [u32]) {
        fn store_column<T: bytemuck::Pod>(key: &[T], token: usize, keys: &mut [u32]) {
            let channels = cast_slice_mut::<u32, T>(keys).as_chunks_mut::<PAGE_TOKENS>().0;
            channels.iter_mut().zip(key).for_each(|(channel, value)| channel[token] = *value);
        }
        match self {
            Self::Floats => store_column(key, token, keys),
            Self::Halves(halves) => {
                halves.convert_from_f32_slice(key);
                store_column(halves, token, keys);
            }
            Self::Codes(codec, coded) => store_codes(codec, coded, Side::Keys, key, token, keys),
        }
    }

    pub fn store_value(&mut self, value: &[f32], token: usize, values: &mut [u32]) {
        let row = token * value.len()..(token + 1) * value.len();
        match self {
            Self::Floats => cast_slice_mut(values)[row].copy_from_slice(value),
            Self::Halves(_) => {
                cast_slice_mut::<u32, f16>(values)[row].convert_from_f32_slice(value)
            }
            Self::Codes(codec, coded) => {
                store_codes(codec, coded, Side::Values, value, token, values)
            }
        }
    }
}

fn store_codes(
    codec: &Codec,
    coded: &mut Coded,
    side: Side,
    head: &[f32],
    token: usize,
    mut words: &mut [u32],
) {
    codec.encode(head, coded);
    for (part, scale) in codec.parts.iter().zip(&coded.scales) {
        let own = words.split_off_mut(..part.words(side)).expect("it has every part");
        let ((scales, words), [_, stride]) = (own.split_at_mut(SCALE_WORDS), part.grid(side));
        cast_slice_mut(scales)[token] = *scale;
        for (channel, &code) in coded.codes[part.channels.clone()].iter().enumerate() {
            let (row, column) =
                if side == Side::Keys { (channel, token) } else { (token, channel) };
            part.put(code, row, &mut words[column..], stride);
        }
    }
}
