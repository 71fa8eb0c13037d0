//! Quantized weights times int8 activations.

use std::arch::aarch64::*;
use std::hint::black_box;
use std::slice::from_ref;

use bytemuck::{Zeroable, cast, cast_mut};

use super::dot::DotProduct;
use super::scales::RowScales;
use super::weights::{Levels, ROWS, levels};
use crate::format::blocks::{Block, GROUP};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Group, Microkernel, Sums};
use crate::kernels::lanes::unrolled;

/// An array of `$each` for the one or two sub-blocks of a group of `B`.
macro_rules! for_sub_blocks {
    ($sub_block:ident => $each:expr) => {{
        let mut results = [Zeroable::zeroed(); 2];
        unrolled!($sub_block in [0, 1] {
            if $sub_block * B::SCHEME.sub_block_len() < GROUP {
                results[$sub_block] = $each;
            }
        });
        results
    }};
}

/// Adds a group's dot products with one token to its sums. Here and in `add_pairs`, both
/// sub-blocks' integer work comes first, which gives the float work more independent chains.
#[inline(always)]
pub fn add_token<B: Block>(
    isa: impl DotProduct,
    group: Group<'_>,
    token: &Int8Group,
    sums: &mut Sums,
) {
    let dots = for_sub_blocks!(sub_block => isa.one_token::<B>(group.codes, token, sub_block));
    for_sub_blocks!(sub_block => {
        let scales = RowScales::<4>::load::<B>(group, 0, sub_block);
        *sums = cast(scales.add::<B>(dots[sub_block], from_ref(token), sub_block, cast(*sums)));
    });
}

/// Half a panel's group is unpacked into sixteen registers once, and used for every pair of tokens.
#[inline(always)]
fn add_pairs<D: DotProduct, B: Block, const PANELS: usize>(
    isa: D,
    group: Group<'_>,
    (panel, half): (usize, usize),
    pairs: &[[Int8Group; 2]],
    sums: &mut [[[Sums; PANELS]; 2]],
) {
    let first_row = 2 * half * ROWS;
    let scales =
        for_sub_blocks!(sub_block => RowScales::<2>::load::<B>(group, first_row, sub_block));
    let mut rows = [Levels::zeroed(); 2];
    unrolled!(sixteen in [0, 1] {
        let [first, last] = levels::<B>(&group.codes[4 * first_row..], sixteen);
        rows[sixteen] = [D::arrange(first), D::arrange(last)];
    });
    for (sums, tokens) in sums.iter_mut().zip(pairs) {
        let dots = for_sub_blocks!(sub_block => isa.two_tokens::<B>(&rows, tokens, sub_block));
        let [first, last] = sums
            .each_mut()
            .map(|sums| &mut cast_mut::<_, [[float32x4_t; 2]; 2]>(&mut sums[panel])[half]);
        for_sub_blocks!(sub_block => {
            let old = cast([*first, *last]);
            let new = scales[sub_block].add::<B>(dots[sub_block], tokens, sub_block, old);
            [*first, *last] = cast(new);
        });
    }
}

/// Takes tokens in pairs, and one by one those that are left.
#[derive(Clone, Copy)]
pub struct Prefill<D>(pub D);

impl<D: DotProduct> Microkernel for Prefill<D> {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        let paired = if input.len() < D::FEWEST_PAIRED { 0 } else { input.len() / 2 * 2 };
        let (pairs, singles) = input.split_at(paired);
        let (pair_sums, single_sums) = sums.split_at_mut(paired);
        let (pairs, pair_sums) = (pairs.as_chunks().0, pair_sums.as_chunks_mut().0);
        for (panel, group) in groups.into_iter().enumerate() {
            for (token, sums) in singles.iter().zip(&mut *single_sums) {
                // Otherwise the compiler unpacks once for all, into more than the registers hold.
                let codes = &black_box(group.codes)[..group.codes.len()];
                add_token::<B>(self.0, Group { codes, ..group }, token, &mut sums[panel]);
            }
            if paired > 0 {
                unrolled!(half in [0, 1] {
                    add_pairs::<D, B, PANELS>(self.0, group, (panel, half), pairs, pair_sums);
                });
            }
        }
    }
}
