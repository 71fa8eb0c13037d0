//! Where a page keeps what, and how that is written and read.
//!
//! For each layer and head, a page holds the keys as `[channel][token]` and then the values as
//! `[token][channel]`, so that both matmuls of attention run along rows. Compressed, each is a
//! sequence of parts: the tokens' scales, then the codes as [`KvDequantization`] reads them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::codec::{Codec, Coded, Part};
use super::integers::{self, IntegerGemms};
use super::{KvType, PAGE_TOKENS};
use crate::format::tensor::Rows;
use crate::kernels::buffer::Buffer;
use crate::kernels::int16::Int16Kernels;
use crate::kernels::isa::{Gemm, Isa, KvDequantization, Strided, TILE_TOKENS};
use crate::kernels::prefetch::prefetch_all;
use crate::kernels::tile::Tile;

pub(super) const SCALE_WORDS: usize = PAGE_TOKENS / 2;

/// The keys and values of one token in one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KvShape {
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl KvShape {
    /// Room for an entry of f32 values for each `rate` tokens. It has no keys.
    pub fn of_entries(channels: usize, rate: usize) -> Self {
        Self { heads: 1, key_dim: 0, value_dim: channels.div_ceil(rate) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Keys,
    Values,
}

pub(crate) struct Layout {
    pub kv_type: KvType,
    layers: Vec<Layer>,
    page_words: usize,
}

struct Layer {
    shape: KvShape,
    /// The word of a page at which its first head starts.
    start: usize,
    /// This and the next are indexed by [`Side`]. Floats have no codec.
    codecs: [Option<Arc<Codec>>; 2],
    /// Words in one head.
    lens: [usize; 2],
}

impl Part {
    /// The rows and the columns of its codes.
    fn grid(&self, side: Side) -> [usize; 2] {
        let len = self.channels.len();
        if side == Side::Keys { [len, PAGE_TOKENS] } else { [PAGE_TOKENS, len] }
    }

    pub(super) fn words(&self, side: Side) -> usize {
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
    static DEQUANTIZED: RefCell<Buffer> = RefCell::default();
}

impl Layout {
    pub fn new(shapes: impl IntoIterator<Item = KvShape>, kv_type: KvType) -> Self {
        let mut known_codecs = HashMap::new();
        let mut layout = Self { kv_type, layers: Vec::new(), page_words: 0 };
        for shape in shapes {
            let dims = [shape.key_dim, shape.value_dim];
            let kv_type = if shape.key_dim == 0 { KvType::F32 } else { kv_type };
            let codecs = dims.map(|dim| {
                let known = known_codecs.entry((kv_type, dim));
                known.or_insert_with(|| kv_type.codec(dim).map(Arc::new)).clone()
            });
            let lens = [Side::Keys, Side::Values].map(|side| match &codecs[side as usize] {
                Some(codec) => codec.parts.iter().map(|part| part.words(side)).sum(),
                None => {
                    PAGE_TOKENS * dims[side as usize] / if kv_type == KvType::F16 { 2 } else { 1 }
                }
            });
            layout.layers.push(Layer { shape, start: layout.page_words, codecs, lens });
            layout.page_words += shape.heads * (lens[0] + lens[1]);
        }
        layout
    }

    pub fn page_bytes(&self) -> usize {
        self.page_words * size_of::<u32>()
    }

    pub fn shapes(&self) -> impl Iterator<Item = KvShape> {
        self.layers.iter().map(|layer| layer.shape)
    }

    /// The codecs of a layer's keys and values, if attention has to run in their coded space.
    pub fn rotating_codecs(&self, layer: usize) -> Option<[&Codec; 2]> {
        let [keys, values] = &self.layers[layer].codecs;
        Some([keys.as_deref().filter(|codec| codec.rotates())?, values.as_deref()?])
    }

    /// `None` if attention multiplies this layer's keys and values in f32.
    pub fn integer_gemms<'a>(
        &'a self,
        kernels: &'a dyn Int16Kernels,
        layer: usize,
    ) -> Option<IntegerGemms<'a>> {
        let Layer { shape, codecs: [keys, values], .. } = &self.layers[layer];
        let gemms = IntegerGemms { kernels, keys: keys.as_deref()?, values: values.as_deref()? };
        integers::suits(self.kv_type, *shape).then_some(gemms)
    }

    pub(super) fn shape(&self, layer: usize) -> KvShape {
        self.layers[layer].shape
    }

    /// Where in a page one head's keys and values lie.
    pub(super) fn places(&self, layer: usize, head: usize) -> [Range<usize>; 2] {
        let Layer { start, lens: [keys, values], .. } = self.layers[layer];
        let start = start + head * (keys + values);
        [start..start + keys, start + keys..start + keys + values]
    }

    /// The writers of a layer's keys and of its values.
    pub(super) fn writers(&self, layer: usize) -> [Writer<'_>; 2] {
        self.layers[layer].codecs.each_ref().map(|codec| match codec {
            Some(codec) => Writer::Codes(codec, codec.blank()),
            None if self.kv_type == KvType::F16 => Writer::Halves(Vec::new()),
            None => Writer::Floats,
        })
    }

    /// `out += queries × keys`, for the first tokens of a page. `upcoming` is prefetched meanwhile.
    pub fn gemm_keys(
        &self,
        isa: &dyn Isa,
        layer: usize,
        queries: Strided<'_, f32>,
        keys: &[u32],
        upcoming: &[u32],
        out: Tile<'_>,
    ) {
        let right = Strided { values: keys, stride: PAGE_TOKENS };
        self.gemm(
            isa,
            layer,
            Side::Keys,
            0,
            Gemm { left: queries, right, depth: queries.stride, upcoming, out },
        );
    }

    /// `out += weights × values`, for some tokens of a page.
    pub fn gemm_values(
        &self,
        isa: &dyn Isa,
        layer: usize,
        weights: Strided<'_, f32>,
        (values, tokens): (&[u32], Range<usize>),
        upcoming: &[u32],
        out: Tile<'_>,
    ) {
        let right = Strided { values, stride: out.columns() };
        self.gemm(
            isa,
            layer,
            Side::Values,
            tokens.start,
            Gemm { left: weights, right, depth: tokens.len(), upcoming, out },
        );
    }

    /// `gemm.right` is one side of a head, whose rows count from `first_row`.
    fn gemm(&self, isa: &dyn Isa, layer: usize, side: Side, first_row: usize, gemm: Gemm<'_, u32>) {
        let Some(codec) = &self.layers[layer].codecs[side as usize] else {
            return match self.kv_type {
                KvType::F16 => isa.gemm_f16(recast(gemm, first_row)),
                _ => isa.gemm_f32(recast(gemm, first_row)),
            };
        };
        let Gemm { left, right, depth, upcoming, out } = gemm;
        prefetch_all(upcoming);
        with_dequantized(isa, codec, side, right, first_row..first_row + depth, |values| {
            let right = Strided { values, stride: right.stride };
            isa.gemm_f32(Gemm { left, right, depth, upcoming: values, out });
        });
    }

    /// `out = queries × valuesᵀ`, for the first tokens of a page: latent attention's scores.
    pub fn score_values(
        &self,
        isa: &dyn Isa,
        layer: usize,
        queries: Strided<'_, f32>,
        values: &[u32],
        mut out: Tile<'_>,
    ) {
        let (dim, tokens) = (queries.stride, 0..out.columns());
        let mut each_tile = |run: &dyn Fn(&[f32], Tile<'_>)| {
            let tiles = queries.values.chunks(TILE_TOKENS * dim);
            tiles.for_each(|queries| run(queries, out.take_rows(TILE_TOKENS)));
        };
        let mut in_f32 = |values: &[f32]| {
            each_tile(&|queries, out| isa.matmul_f32(Rows::of(values, dim), queries, out));
        };
        match &self.layers[layer].codecs[Side::Values as usize] {
            Some(codec) => {
                let words = Strided { values, stride: dim };
                with_dequantized(isa, codec, Side::Values, words, tokens, in_f32);
            }
            None if self.kv_type == KvType::F32 => in_f32(cast_slice(values)),
            None => {
                let rows = Rows::of::<f16>(cast_slice(values), dim);
                each_tile(&|queries, out| isa.matmul_f16(rows, queries, out));
            }
        }
    }
}

/// Calls `run` with some rows of one side of a head, as floats.
fn with_dequantized(
    isa: &dyn Isa,
    codec: &Codec,
    side: Side,
    Strided { values: mut words, stride }: Strided<'_, u32>,
    rows: Range<usize>,
    run: impl FnOnce(&[f32]),
) {
    DEQUANTIZED.with_borrow_mut(|dequantized| {
        let mut free = Tile::new(dequantized.sized(rows.len() * stride), stride);
        for part in &codec.parts {
            let own = words.split_off(..part.words(side)).expect("it has every part");
            let (scales, codes) = own.split_at(SCALE_WORDS);
            let len = part.channels.len();
            let scales_rows = side == Side::Values;
            isa.dequantize_kv(KvDequantization {
                words: codes,
                bits: part.bits,
                levels: &part.levels,
                scales: cast_slice(scales).try_into().expect("there is one for each token"),
                scales_rows,
                first_row: rows.start,
                out: if scales_rows { free.take_columns(len) } else { free.take_rows(len) },
            });
        }
        run(dequantized);
    });
}

fn recast<T: bytemuck::Pod>(gemm: Gemm<'_, u32>, first_row: usize) -> Gemm<'_, T> {
    let Gemm { left, right: Strided { values, stride }, depth, upcoming, out } = gemm;
    let right = Strided { values: &cast_slice(values)[first_row * stride..], stride };
    Gemm { left, right, depth, upcoming: cast_slice(upcoming), out }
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
                halves.resize(key.len(), f16::ZERO);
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
