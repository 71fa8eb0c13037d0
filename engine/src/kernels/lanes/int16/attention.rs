//! Attention's matmuls on a page of byte or nibble codes, with int16 queries and weights.
//!
//! A word of codes is widened into pairs in the order that takes the fewest operations, and the
//! other side is quantized in the same order.

use super::Pairs;
use super::gemm::Gemm;
use crate::kernels::buffer::{Aligned, Buffer};
use crate::kernels::int16::{KvCodes, TINY};
use crate::kernels::isa::Strided;
use crate::kernels::kv::PAGE_TOKENS;
use crate::kernels::prefetch::prefetch_all;
use crate::kernels::tile::Tile;

/// For each byte of eight int16 codes, where it comes from.
const BYTE_ORDER: [u8; 16] = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15];
const NIBBLE_ORDER: [u8; 16] = [0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15];

/// Quantizes each row with one scale, which is not finite if any of its values is not.
#[inline(always)]
pub fn quantize_rows<L: Pairs>(
    lanes: L,
    rows: &[f32],
    nibbles: bool,
    pairs: &mut [f32],
    scales: &mut [f32],
) {
    let len = rows.len() / scales.len();
    // In loops of their own, the rows' reductions and divisions overlap.
    for (row, amax) in rows.chunks_exact(len).zip(&mut *scales) {
        // Compared as integers, NaN is the largest magnitude, so it is passed on.
        *amax = f32::from_bits(row.iter().fold(0, |amax, value| value.abs().to_bits().max(amax)));
    }
    let order = if nibbles { NIBBLE_ORDER } else { BYTE_ORDER };
    for ((row, pairs), scale) in
        rows.chunks_exact(len).zip(pairs.chunks_exact_mut(len / 2)).zip(scales)
    {
        let amax = *scale;
        let factor = lanes.splat(if amax < TINY { 0.0 } else { f32::from(i16::MAX) / amax });
        *scale = if amax < TINY { 0.0 } else { amax / f32::from(i16::MAX) };
        for (values, pairs) in row.chunks_exact(L::COUNT).zip(pairs.chunks_exact_mut(L::COUNT / 2))
        {
            lanes.store_rounded(lanes.mul(lanes.load(values), factor), order, pairs);
        }
    }
}

#[inline(always)]
fn pairs_in_a_word(codes: KvCodes<'_>) -> usize {
    if codes.levels.is_some() { 4 } else { 2 }
}

/// Fills `pairs` with rows of `columns`, each row of words making two or four.
#[inline(always)]
fn widen<L: Pairs>(lanes: L, codes: KvCodes<'_>, columns: usize, pairs: &mut [f32]) {
    let words: &[f32] = bytemuck::cast_slice(codes.words);
    let rows = pairs.chunks_exact_mut(pairs_in_a_word(codes) * columns);
    let (upcoming_scales, upcoming) = codes.upcoming.split_at(PAGE_TOKENS / 2);
    prefetch_all(upcoming_scales);
    for ((words, pairs), upcoming) in
        words.chunks_exact(columns).zip(rows).zip(upcoming.chunks_exact(columns))
    {
        prefetch_all(upcoming);
        let (first, rest) = pairs.split_at_mut(columns);
        let (second, rest) = rest.split_at_mut(columns);
        let outputs = first.chunks_exact_mut(L::COUNT).zip(second.chunks_exact_mut(L::COUNT));
        let vectors = words.chunks_exact(L::COUNT).zip(outputs);
        let Some(levels) = codes.levels else {
            for (words, outputs) in vectors {
                store_widened(lanes, lanes.load(words), outputs);
            }
            continue;
        };
        let (third, fourth) = rest.split_at_mut(columns);
        let later = third.chunks_exact_mut(L::COUNT).zip(fourth.chunks_exact_mut(L::COUNT));
        for ((words, outputs), later) in vectors.zip(later) {
            let [low, high] = lanes.look_up_nibbles(lanes.load(words), levels);
            store_widened(lanes, low, outputs);
            store_widened(lanes, high, later);
        }
    }
}

#[inline(always)]
fn store_widened<L: Pairs>(lanes: L, bytes: L::Vector, (first, second): (&mut [f32], &mut [f32])) {
    let [even, odd] = lanes.widen_bytes(bytes);
    lanes.store(even, first);
    lanes.store(odd, second);
}

#[inline(always)]
fn token_scales<L: Pairs>(lanes: L, codes: KvCodes<'_>) -> Aligned<[f32; PAGE_TOKENS]> {
    let mut scales = Aligned([0.0; PAGE_TOKENS]);
    for (halves, out) in
        codes.scales.chunks_exact(L::COUNT).zip(scales.0.chunks_exact_mut(L::COUNT))
    {
        // SAFETY: the chunk holds `COUNT` values.
        let scale = unsafe { lanes.load_f16(halves.as_ptr()) };
        lanes.store(lanes.mul(scale, lanes.splat(codes.unit)), out);
    }
    scales
}

#[inline(always)]
pub fn add_scores<L: Pairs>(
    lanes: L,
    queries: Strided<'_, f32>,
    scales: &[f32],
    keys: KvCodes<'_>,
    scratch: &mut Buffer,
    mut out: Tile<'_>,
) {
    let right = scratch.sized(keys.words.len() * pairs_in_a_word(keys));
    widen(lanes, keys, PAGE_TOKENS, right);
    let gemm = Gemm {
        left: queries,
        right: Strided { values: right, stride: PAGE_TOKENS },
        depth: right.len() / PAGE_TOKENS,
        row_scales: scales,
        column_scales: &token_scales(lanes, keys).0,
    };
    gemm.add_to(lanes, &mut out);
}

#[inline(always)]
pub fn add_values<L: Pairs>(
    lanes: L,
    weights: Strided<'_, f32>,
    tokens: usize,
    values: KvCodes<'_>,
    scratch: &mut Buffer,
    mut out: Tile<'_>,
) {
    const PAIRS: usize = PAGE_TOKENS / 2;
    let (queries, channels, depth) = (out.rows(), out.columns(), tokens.next_multiple_of(8) / 2);
    let all = scratch.sized((depth + 1) * channels + queries * (PAGE_TOKENS + PAIRS + 1));
    let (right, rest) = all.split_at_mut(depth * channels);
    let (ones, rest) = rest.split_at_mut(channels);
    let (scaled, rest) = rest.split_at_mut(queries * PAGE_TOKENS);
    let (left, row_scales) = rest.split_at_mut(queries * PAIRS);
    ones.fill(1.0);
    let scales = token_scales(lanes, values);
    for (query, scaled) in scaled.chunks_exact_mut(PAGE_TOKENS).enumerate() {
        let weights = &weights.values[query * weights.stride..][..PAGE_TOKENS];
        for token in (0..PAGE_TOKENS).step_by(L::COUNT) {
            let weights = lanes.load(&weights[token..]);
            let products = lanes.mul(weights, lanes.load(&scales.0[token..]));
            lanes.store(lanes.zero_below(products, weights, 0.0), &mut scaled[token..]);
        }
    }
    quantize_rows(lanes, scaled, values.levels.is_some(), left, row_scales);
    widen(lanes, values, channels, right);
    let gemm = Gemm {
        left: Strided { values: left, stride: PAIRS },
        right: Strided { values: right, stride: channels },
        depth,
        row_scales,
        column_scales: ones,
    };
    gemm.add_to(lanes, &mut out);
}
