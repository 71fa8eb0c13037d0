//! Kernels for 64-bit ARM. The three sets differ only in how they multiply int8 values, and give
//! the same bits.
//!
//! They are tested under emulation. No physical board has run them.
#![allow(unsafe_code)]

mod decode;
mod dot;
mod order;
mod panels;
mod plain;
mod quantize;
mod scales;
mod vector;
mod weights;

use std::arch::is_aarch64_feature_detected;

use super::isa::{Int8Group, Isa};
use super::lanes::panels::matmul;
use super::lanes::rows::rowwise_kernels;
use super::lanes::vector_kernels;
use super::tile::Tile;
use crate::format::blocks::{Block, DType, with_block};
use dot::{DotProduct, Dotprod, I8mm};
use panels::Prefill;
use plain::Plain;
use vector::Quad;

/// The second field's instructions were detected.
pub(super) struct Neon(Quad, Level);

#[derive(Clone, Copy)]
enum Level {
    Plain,
    Dotprod,
    I8mm,
}

impl Neon {
    pub fn plain() -> Option<&'static dyn Isa> {
        Some(&Self(Quad, Level::Plain))
    }

    pub fn dotprod() -> Option<&'static dyn Isa> {
        is_aarch64_feature_detected!("dotprod").then_some(&Self(Quad, Level::Dotprod))
    }

    pub fn i8mm() -> Option<&'static dyn Isa> {
        Self::dotprod()?;
        is_aarch64_feature_detected!("i8mm").then_some(&Self(Quad, Level::I8mm))
    }
}

rowwise_kernels!(Neon, "neon", Quad);

impl Isa for Neon {
    fn name(&self) -> &'static str {
        match self.1 {
            Level::Plain => "neon",
            Level::Dotprod => "dotprod",
            Level::I8mm => "i8mm",
        }
    }

    vector_kernels!("neon", Quad);

    fn quantize_activations(&self, values: &[f32], out: &mut [Int8Group], stride: usize) {
        // SAFETY: every 64-bit ARM CPU has NEON.
        unsafe { quantize::quantize_activations(values, out, stride) }
    }

    fn matmul_panels(&self, dtype: DType, panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
        // SAFETY: the level was detected.
        unsafe {
            with_block!(dtype, B => match self.1 {
                Level::Plain => matmul_plain::<B>(panels, input, out),
                Level::Dotprod => matmul_dotprod::<B>(panels, input, out),
                Level::I8mm => matmul_i8mm::<B>(panels, input, out),
            }, _ => unreachable!());
        }
    }

    fn spin_int8(&self, rounds: usize) -> usize {
        // SAFETY: the level was detected.
        unsafe {
            match self.1 {
                Level::Plain => dot::spin_plain(rounds),
                Level::Dotprod => dot::spin_dotprod(rounds),
                Level::I8mm => dot::spin_i8mm(rounds),
            }
        }
    }
}

#[inline(never)]
fn matmul_plain<B: Block>(panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
    matmul_with::<B>(Plain, panels, input, out);
}

#[inline(never)]
#[target_feature(enable = "neon,dotprod")]
fn matmul_dotprod<B: Block>(panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
    matmul_with::<B>(Dotprod::new(), panels, input, out);
}

#[inline(never)]
#[target_feature(enable = "neon,dotprod,i8mm")]
fn matmul_i8mm<B: Block>(panels: &[u8], input: &[Int8Group], out: Tile<'_>) {
    matmul_with::<B>(I8mm::new(), panels, input, out);
}

#[inline(always)]
fn matmul_with<B: Block>(
    isa: impl DotProduct,
    panels: &[u8],
    input: &[Int8Group],
    mut out: Tile<'_>,
) {
    match out.rows() {
        1 => decode::matvec::<B>(isa, panels, input, out.row(0)),
        _ => matmul::<_, B, 1>(Prefill(isa), panels, input, out),
    }
}
