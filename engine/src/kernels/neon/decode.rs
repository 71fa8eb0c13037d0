//! Walks the panels for one token.
//!
//! An in-order core pays for every instruction between two groups, so this loop has no index to
//! divide or check, and no address to compute for a prefetch.

use std::arch::asm;

use bytemuck::{Zeroable, cast};

use super::dot::DotProduct;
use super::panels::add_token;
use crate::format::blocks::{Block, GROUP};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Group, Sums};
use crate::kernels::panel::PANEL_ROWS;
use crate::kernels::prefetch::{AHEAD_BYTES, LINE_BYTES};
use crate::kernels::tile::store_first;

#[inline(always)]
pub fn matvec<B: Block>(isa: impl DotProduct, panels: &[u8], input: &[Int8Group], out: &mut [f32]) {
    let scheme = B::SCHEME;
    let panel_bytes = scheme.panel_bytes(input.len() * GROUP);
    for (index, out) in out.chunks_mut(PANEL_ROWS).enumerate() {
        let blocks =
            panels[index * panel_bytes..][..panel_bytes].chunks_exact(scheme.panel_block_bytes());
        let mut sums = Sums::zeroed();
        for (block, input) in blocks.zip(input.chunks_exact(scheme.groups_per_block())) {
            let (header, groups) = block.split_at(scheme.header_bytes());
            for (group, input) in groups.chunks_exact(scheme.group_bytes()).zip(input) {
                prefetch_ahead::<B>(group);
                let (sub_scales, codes) = group.split_at(scheme.sub_scale_bytes());
                add_token::<B>(isa, Group { header, sub_scales, codes }, input, &mut sums);
            }
        }
        store_first::<PANEL_ROWS>(cast(sums), out);
    }
}

/// Asks for as many bytes as a group and its share of the header take.
#[inline(always)]
fn prefetch_ahead<B: Block>(group: &[u8]) {
    let bytes = B::SCHEME.panel_block_bytes() / B::SCHEME.groups_per_block();
    macro_rules! lines {
        ($($line:literal)*) => {$(
            if $line < bytes.div_ceil(LINE_BYTES) {
                // SAFETY: every 64-bit ARM CPU has the instruction, which never faults.
                unsafe {
                    asm!(
                        "prfm pldl1keep, [{}, #{}]",
                        in(reg) group.as_ptr().addr(), const AHEAD_BYTES + $line * LINE_BYTES,
                        options(nomem, nostack, preserves_flags),
                    );
                }
            }
        )*};
    }
    lines!(0 1 2 3 4 5 6 7 8);
}
