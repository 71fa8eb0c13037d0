//! Kernels for x86-64 CPUs with AVX2, FMA and F16C.
#![allow(unsafe_code)]

mod elementwise;
mod floats;
mod mix;
mod panels;
mod vector;

use half::{bf16, f16};

use super::isa::{Int8Group, Isa, Mix};
use super::tile::Tile;
use crate::blocks::{DType, with_block};

pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<&'static dyn Isa> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(&Self(()))
    }
}

impl Isa for Avx2 {
    fn name(&self) -> &'static str {
        "avx2"
    }

    fn round_to_int8(&self, values: &[f32], out: &mut [Int8Group], stride: usize) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { elementwise::round_to_int8(values, out, stride) }
    }

    fn multiply_panels(&self, dtype: DType, panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe {
            with_block!(dtype, B => panels::multiply::<B>(panels, input, out), _ => unreachable!());
        }
    }

    fn multiply_floats(&self, dtype: DType, rows: &[&[u8]], input: &[f32], out: Tile<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe {
            match dtype {
                DType::F32 => floats::multiply::<f32>(rows, input, out),
                DType::F16 => floats::multiply::<f16>(rows, input, out),
                DType::BF16 => floats::multiply::<bf16>(rows, input, out),
                _ => unreachable!(),
            }
        }
    }

    fn mix_f32(&self, mix: Mix<'_, f32>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { mix::mix(mix) }
    }

    fn mix_f16(&self, mix: Mix<'_, f16>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { mix::mix(mix) }
    }

    fn exponentiate(&self, scores: &mut [f32]) -> (f32, f32) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { elementwise::exponentiate(scores) }
    }

    fn rms_norm(&self, input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { elementwise::rms_norm(input, weight, epsilon, out) }
    }

    fn swiglu(&self, gate: &[f32], up: &[f32], out: &mut [f32]) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { elementwise::swiglu(gate, up, out) }
    }
}
