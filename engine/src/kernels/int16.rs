//! What a kernel set provides if its int16 dot products outrun its f32 arithmetic.
//!
//! They serve F16 and BF16 weights, which are rounded as they are read, and attention on a q8_0 or
//! tq4 cache. Integer sums are exact, so their order is free.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86-64 has the kernels"))]

use half::f16;

use super::buffer::Buffer;
use super::isa::{PanelProduct, Strided};
use super::kv::PAGE_TOKENS;
use super::tile::Tile;
use crate::format::blocks::DType;
use crate::format::tensor::{Rows, Tensor};

/// Columns that share a scale, in weights and in activations.
pub(crate) const BLOCK: usize = 64;
/// The Euclidean lengths of a block's codes. Their product bounds its sum, which so fits an `i32`.
pub(crate) const INPUT_LENGTH: f32 = 32767.0;
pub(crate) const WEIGHT_LENGTH: f64 = 65000.0;
/// Values below this become zero, so that no scale is subnormal and no inverse overflows.
pub(crate) const TINY: f32 = 1e-30;
/// A matrix with rows no longer than this is fast as it is, and keeps f32.
const LONGEST_F32_ROW: usize = 512;

/// Whether the kernels take these weights. A slice is rounded as its whole matrix is.
pub(crate) fn suits(weights: &Tensor) -> bool {
    let is_half = matches!(weights.dtype(), DType::F16 | DType::BF16);
    is_half
        && weights.whole_columns > LONGEST_F32_ROW
        && weights.whole_columns.is_multiple_of(BLOCK)
}

impl Tensor {
    /// A [slice](Self::slice) that starts and ends at multiples of so many columns splits no block,
    /// whether of weights or of activations.
    #[doc(hidden)]
    pub fn block_columns(&self) -> usize {
        match self.panel_dtype().scheme() {
            Some(scheme) => scheme.len().max(self.dtype().block_len()),
            None if suits(self) => BLOCK,
            None => self.dtype().block_len(),
        }
    }
}

/// The 32-bit words that some tokens' quantized activations take, in any set's layout.
pub(crate) fn input_words(tokens: usize, columns: usize) -> usize {
    tokens.next_multiple_of(16) * (columns / 2 + columns / BLOCK)
}

/// Channels of one head in one page that share their scales.
#[derive(Clone, Copy)]
pub(crate) struct KvCodes<'a> {
    /// As [`KvDequantization`](super::isa::KvDequantization) has them.
    pub words: &'a [u32],
    /// One for each token.
    pub scales: &'a [f16; PAGE_TOKENS],
    /// What nibbles stand for, in multiples of `unit`. Bytes have none, and a unit of 1.
    pub levels: Option<[i8; 16]>,
    pub unit: f32,
    /// The scales and words that a later call will read, to be prefetched meanwhile.
    pub upcoming: &'a [u32],
}

pub(crate) trait Int16Kernels: Sync {
    /// For each block of a row, the exponent bits of the power of two that its codes are multiples of.
    fn weight_exponents(&self, dtype: DType, row: &[u8], out: &mut [u8]);

    /// Fills [`input_words`] words for [`Self::matmul`].
    fn quantize_input(&self, input: &[f32], columns: usize, out: &mut [f32]);

    /// `out[token][row] = weights[row] · input[token]`. `exponents` start at the first row.
    fn matmul(&self, dtype: DType, rows: Rows<'_>, exponents: &[u8], input: &[f32], out: Tile<'_>);

    /// Makes an int16 panel of [`gemm`](super::gemm) from one of floats, with an even number of steps.
    fn quantize_panel(&self, floats: &[f32], out: &mut [f32]);

    fn multiply_panels(&self, product: PanelProduct<'_>);

    /// Quantizes each query for [`Self::add_scores`], two codes to a word, with one scale.
    fn quantize_queries(
        &self,
        queries: &[f32],
        nibbles: bool,
        pairs: &mut [f32],
        scales: &mut [f32],
    );

    /// `out += queries × keys`, for the first tokens of a page.
    fn add_scores(
        &self,
        queries: Strided<'_, f32>,
        scales: &[f32],
        keys: KvCodes<'_>,
        scratch: &mut Buffer,
        out: Tile<'_>,
    );

    /// `out += weights × values`, for the first `tokens` of a page. A negative weight hides a token.
    fn add_values(
        &self,
        weights: Strided<'_, f32>,
        tokens: usize,
        values: KvCodes<'_>,
        scratch: &mut Buffer,
        out: Tile<'_>,
    );
}
