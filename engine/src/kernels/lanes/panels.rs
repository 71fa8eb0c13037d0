//! The order in which the integer kernels walk their panels, and what they prefetch.

use bytemuck::{Pod, Zeroable};

use crate::format::blocks::{Block, GROUP};
use crate::kernels::isa::{Int8Group, TILE_TOKENS};
use crate::kernels::panel::PANEL_ROWS;
use crate::kernels::prefetch::{AHEAD_BYTES, LINE_BYTES, STORE_AHEAD_ROWS, prefetch, prefetch_row};
use crate::kernels::tile::{Tile, store_first};

/// One token's outputs for one panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Sums([f32; PANEL_ROWS]);

/// Thirty-two columns of a panel.
#[derive(Clone, Copy, Default)]
pub struct Group<'a> {
    /// Of the block that the group is in.
    pub header: &'a [u8],
    pub sub_scales: &'a [u8],
    pub codes: &'a [u8],
}

/// An instruction set's int8 dot products.
pub trait Microkernel: Copy {
    /// Adds each group's dot product with each token's input to that token's sums.
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    );
}

/// Several tokens take `PANELS` panels at once.
#[inline(always)]
pub fn matmul<K: Microkernel, B: Block, const PANELS: usize>(
    kernel: K,
    panels: &[u8],
    input: &[Int8Group],
    out: Tile<'_>,
) {
    match out.rows() {
        1 => matvec::<K, B>(kernel, panels, input, out),
        _ => matmul_batch::<K, B, PANELS>(kernel, panels, input, out),
    }
}

/// One token, reading the panels in order.
#[inline(always)]
fn matvec<K: Microkernel, B: Block>(
    kernel: K,
    panels: &[u8],
    input: &[Int8Group],
    mut out: Tile<'_>,
) {
    let panel_bytes = B::SCHEME.panel_bytes(input.len() * GROUP);
    for (panel, out) in panels.chunks(panel_bytes).zip(out.row(0).chunks_mut(PANEL_ROWS)) {
        let mut sums = [[Sums::zeroed()]];
        for (index, input) in input.chunks_exact(1).enumerate() {
            let group = prefetching_group::<B>(panel, index, AHEAD_BYTES);
            kernel.add_dots::<B, 1>([group], input, &mut sums);
        }
        store_first(sums[0][0].0, out);
    }
}

/// One token, reading from several places in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn matvec_in_streams<K: Microkernel, B: Block>(
    kernel: K,
    panels: &[u8],
    input: &[Int8Group],
    mut out: Tile<'_>,
) {
    use crate::kernels::prefetch::{STREAM_AHEAD_BYTES, STREAMS};
    let panel_bytes = B::SCHEME.panel_bytes(input.len() * GROUP);
    let count = out.columns().div_ceil(PANEL_ROWS);
    let stream_len = count.div_ceil(STREAMS);
    let out = out.row(0);
    for first in 0..stream_len {
        let mut sums = [[[Sums::zeroed()]]; STREAMS];
        for (index, input) in input.chunks_exact(1).enumerate() {
            for (panel, sums) in (first..count).step_by(stream_len).zip(&mut sums) {
                let group = prefetching_group::<B>(
                    &panels[panel * panel_bytes..],
                    index,
                    STREAM_AHEAD_BYTES,
                );
                kernel.add_dots::<B, 1>([group], input, sums);
            }
        }
        for (out, sums) in out.chunks_mut(PANEL_ROWS).skip(first).step_by(stream_len).zip(sums) {
            store_first(sums[0][0].0, out);
        }
    }
}

/// Several tokens, by `PANELS` panels at once.
#[inline(always)]
pub fn matmul_batch<K: Microkernel, B: Block, const PANELS: usize>(
    kernel: K,
    panels: &[u8],
    input: &[Int8Group],
    mut out: Tile<'_>,
) {
    let tokens = out.rows();
    let panel_bytes = B::SCHEME.panel_bytes(input.len() / tokens * GROUP);
    let panels = &panels[..out.columns().div_ceil(PANEL_ROWS) * panel_bytes];
    let sums = &mut [[Sums::zeroed(); PANELS]; TILE_TOKENS][..tokens];
    let tokens_a_group = tokens.div_ceil(input.len() / tokens);
    for panels in panels.chunks(PANELS * panel_bytes) {
        let mut out = out.take_columns(PANELS * PANEL_ROWS);
        for (index, input) in input.chunks_exact(tokens).enumerate() {
            let mut groups = [Group::default(); PANELS];
            for (panel, group) in groups.iter_mut().enumerate() {
                // Past the end the last panel runs again, and the copy's results are dropped.
                let panel = &panels[(panel * panel_bytes).min(panels.len() - panel_bytes)..];
                *group = prefetching_group::<B>(panel, index, PANELS * panel_bytes);
            }
            // The outputs lie too far apart for the CPU to foresee their stores.
            for token in (index * tokens_a_group..tokens).take(tokens_a_group) {
                prefetch_row(&mut out, token);
            }
            kernel.add_dots::<B, PANELS>(groups, input, sums);
        }
        for (token, sums) in sums.iter_mut().enumerate() {
            prefetch_row(&mut out, token + STORE_AHEAD_ROWS);
            for (sums, out) in sums.iter_mut().zip(out.row(token).chunks_mut(PANEL_ROWS)) {
                store_first(std::mem::replace(sums, Sums::zeroed()).0, out);
            }
        }
    }
}

/// Finds a group of a panel, and asks for as many bytes, `ahead` of it.
#[inline(always)]
fn prefetching_group<B: Block>(panel: &[u8], index: usize, ahead: usize) -> Group<'_> {
    let scheme = B::SCHEME;
    let (block_bytes, groups) = (scheme.panel_block_bytes(), scheme.groups_per_block());
    let block = &panel[index / groups * block_bytes..][..block_bytes];
    let (header, rest) = block.split_at(scheme.header_bytes());
    let group = &rest[index % groups * scheme.group_bytes()..][..scheme.group_bytes()];
    for line in 0..(block_bytes / groups).div_ceil(LINE_BYTES) {
        prefetch(group.as_ptr().wrapping_add(ahead + line * LINE_BYTES));
    }
    let (sub_scales, codes) = group.split_at(scheme.sub_scale_bytes());
    Group { header, sub_scales, codes }
}
