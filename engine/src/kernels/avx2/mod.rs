//! Kernels for x86-64 CPUs with AVX2, FMA and F16C.
#![allow(unsafe_code)]

mod int16;
mod panels;
mod quantize;
mod vector;
mod weights;

use std::sync::LazyLock;

use super::int16::Int16Kernels;
use super::isa::{Int8Group, Isa};
use super::lanes::int16::int16_kernels;
use super::lanes::rows::rowwise_kernels;
use super::lanes::{vector_kernels, with_features};
use super::tile::Tile;
use crate::format::blocks::{DType, with_block};
pub(super) use vector::Ymm;

pub(super) struct Avx2(Ymm);

impl Avx2 {
    pub fn detect() -> Option<&'static dyn Isa> {
        static SET: LazyLock<Option<Avx2>> = LazyLock::new(|| Ymm::detect().map(Avx2));
        Some(SET.as_ref()?)
    }
}

rowwise_kernels!(Avx2, "avx2,fma,f16c", Ymm);
int16_kernels!(Avx2, "avx2,fma,f16c", Ymm);

impl Isa for Avx2 {
    fn name(&self) -> &'static str {
        "avx2"
    }

    fn int16(&self) -> Option<&dyn Int16Kernels> {
        Some(self)
    }

    vector_kernels!("avx2,fma,f16c", Ymm);

    with_features! { "avx2,fma,f16c", lanes: Ymm;
        fn quantize_activations(values: &[f32], out: &mut [Int8Group], stride: usize) {
            quantize::quantize_activations(values, out, stride);
        }

        fn matmul_panels(dtype: DType, panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
            with_block!(dtype, B => panels::matmul::<B>(lanes, panels, input, out), _ => unreachable!());
        }

        fn spin_int8(rounds: usize) -> usize {
            panels::spin(rounds)
        }
    }
}
