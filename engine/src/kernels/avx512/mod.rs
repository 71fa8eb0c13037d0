//! Kernels for x86-64 CPUs with AVX-512 and its VNNI dot product.
#![allow(unsafe_code)]

mod int16;
mod panels;
mod quantize;
mod vector;

use std::sync::LazyLock;

use super::int16::Int16Kernels;
use super::isa::{Int8Group, Isa};
use super::lanes::int16::int16_kernels;
use super::lanes::rows::rowwise_kernels;
use super::lanes::{vector_kernels, with_features};
use super::tile::Tile;
use crate::format::blocks::{DType, with_block};
use vector::Zmm;

pub(super) struct Avx512(Zmm);

impl Avx512 {
    pub fn detect() -> Option<&'static dyn Isa> {
        static SET: LazyLock<Option<Avx512>> = LazyLock::new(|| Zmm::detect().map(Avx512));
        Some(SET.as_ref()?)
    }
}

rowwise_kernels!(Avx512, "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni", Zmm);
int16_kernels!(Avx512, "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni", Zmm);

impl Isa for Avx512 {
    fn name(&self) -> &'static str {
        "avx512"
    }

    fn int16(&self) -> Option<&dyn Int16Kernels> {
        Some(self)
    }

    vector_kernels!("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni", Zmm);

    with_features! { "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni", lanes: Zmm;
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
