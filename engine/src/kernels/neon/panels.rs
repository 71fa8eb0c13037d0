//! Quantized weights times int8 activations.
//!
//! Half a panel's group is unpacked into sixteen registers once and used for every token of the
//! tile. Its two vectors are independent chains, which an in-order core needs.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast_mut};

use super::dot::{DotProduct, Dotprod, I8mm, Plain};
use super::weights::{ROWS, Weights, correction};
use crate::format::blocks::{Block, GROUP};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Group, Microkernel, Sums};
use crate::kernels::lanes::unrolled;

#[inline(always)]
fn half_of<B: Block>(group: Group<'_>, half: usize) -> [Weights; 2] {
    [Weights::load::<B>(group, 2 * half * ROWS), Weights::load::<B>(group, (2 * half + 1) * ROWS)]
}

#[inline(always)]
fn add_sub_block<B: Block>(
    rows: &[Weights; 2],
    (half, sub_block): (usize, usize),
    dots: [int32x4_t; 2],
    input: &Int8Group,
    sums: &mut Sums,
) {
    let [first, last] = &mut cast_mut::<_, [[float32x4_t; 2]; 2]>(sums)[half];
    rows[0].add_sub_block::<B>(first, sub_block, dots[0], input);
    rows[1].add_sub_block::<B>(last, sub_block, dots[1], input);
}

#[inline(always)]
fn token_by_token<B: Block, const PANELS: usize>(
    isa: impl DotProduct,
    groups: [Group<'_>; PANELS],
    input: &[Int8Group],
    sums: &mut [[Sums; PANELS]],
) {
    for (panel, group) in groups.into_iter().enumerate() {
        unrolled!(half in [0, 1] {
            let rows = half_of::<B>(group, half);
            for (sums, input) in sums.iter_mut().zip(input) {
                unrolled!(sub_block in [0, 1] {
                    if sub_block * B::SCHEME.sub_block_len() < GROUP {
                        let dots = isa.dot::<B>(&rows, input, sub_block);
                        add_sub_block::<B>(&rows, (half, sub_block), dots, input, &mut sums[panel]);
                    }
                });
            }
        });
    }
}

impl Microkernel for Plain {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        token_by_token::<B, PANELS>(self, groups, input, sums);
    }
}

impl Microkernel for Dotprod {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        token_by_token::<B, PANELS>(self, groups, input, sums);
    }
}

/// The matrix instruction takes two tokens, so an odd one is left to the dot product.
impl Microkernel for I8mm {
    #[inline(always)]
    fn add_dots<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        let ((pairs, odd), (pair_sums, odd_sums)) = (input.as_chunks(), sums.as_chunks_mut());
        for (panel, group) in groups.into_iter().enumerate().filter(|_| !pairs.is_empty()) {
            unrolled!(half in [0, 1] {
                let rows = half_of::<B>(group, half);
                let paired = [I8mm::pair_rows(&rows[0]), I8mm::pair_rows(&rows[1])];
                for ([first_sums, last_sums], [first, last]) in pair_sums.iter_mut().zip(pairs) {
                    unrolled!(sub_block in [0, 1] {
                        if sub_block * B::SCHEME.sub_block_len() < GROUP {
                            let starts = [correction::<B>(first, sub_block), correction::<B>(last, sub_block)];
                            let mut dots = [[int32x4_t::zeroed(); 2]; 2];
                            unrolled!(vector in [0, 1] {
                                [dots[0][vector], dots[1][vector]] =
                                    self.dot_pair::<B>(&paired[vector], [first, last], sub_block, starts);
                            });
                            let place = (half, sub_block);
                            add_sub_block::<B>(&rows, place, dots[0], first, &mut first_sums[panel]);
                            add_sub_block::<B>(&rows, place, dots[1], last, &mut last_sums[panel]);
                        }
                    });
                }
            });
        }
        if !odd.is_empty() {
            token_by_token::<B, PANELS>(self.0, groups, odd, odd_sums);
        }
    }
}
