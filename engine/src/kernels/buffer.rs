//! A reusable slice of floats that starts on a cache line.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

/// A vector that straddles two takes twice as long to load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct CacheLine([f32; CacheLine::LEN]);

impl CacheLine {
    pub const LEN: usize = 16;
}

/// Starts an array on the stack on a cache line.
#[cfg(target_arch = "x86_64")]
#[repr(C, align(64))]
pub(crate) struct Aligned<T>(pub T);

/// It keeps the memory of its greatest length so far.
#[derive(Default)]
pub struct Buffer {
    lines: Vec<CacheLine>,
    len: usize,
}

impl Buffer {
    /// Sets the length, leaving the contents unspecified.
    pub fn sized(&mut self, len: usize) -> &mut [f32] {
        if self.lines.len() * CacheLine::LEN < len {
            self.lines.reserve_exact(len.div_ceil(CacheLine::LEN) - self.lines.len());
            self.lines.resize(len.div_ceil(CacheLine::LEN), CacheLine::zeroed());
        }
        self.len = len;
        self
    }

    /// Sets the length, and fills it with zeros.
    pub fn zeroed(&mut self, len: usize) -> &mut [f32] {
        self.sized(len).fill(0.0);
        self
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
