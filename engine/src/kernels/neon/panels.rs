//! Quantized weights times int8 activations.
//!
//! Half a panel's group is unpacked into sixteen registers once and used for every token of the
//! tile. Its two vectors are independent chains, which an in-order core needs.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast_mut};

use super::products::{Dotprod, I8mm, Plain};
use super::weights::{ROWS, Weights, correction};
use crate::blocks::{Block, GROUP};
use crate::kernels::isa::Int8Group;
use crate::kernels::lanes::panels::{Dots, Group, Sums};
use crate::kernels::lanes::unrolled;

/// The integer products of eight rows with one token, over one run of a group.
pub trait Products: Copy {
    fn of_run<B: Block>(self, rows: &[Weights; 2], input: &Int8Group, run: usize)
    -> [int32x4_t; 2];
}

#[inline(always)]
fn half_of<B: Block>(group: Group<'_>, half: usize) -> [Weights; 2] {
    [Weights::load::<B>(group, 2 * half * ROWS), Weights::load::<B>(group, (2 * half + 1) * ROWS)]
}

#[inline(always)]
fn add_run<B: Block>(
    rows: &[Weights; 2],
    (half, run): (usize, usize),
    products: [int32x4_t; 2],
    input: &Int8Group,
    sums: &mut Sums,
) {
    let [first, last] = &mut cast_mut::<_, [[float32x4_t; 2]; 2]>(sums)[half];
    rows[0].add_run::<B>(first, run, products[0], input);
    rows[1].add_run::<B>(last, run, products[1], input);
}

#[inline(always)]
fn token_by_token<B: Block, const PANELS: usize>(
    products: impl Products,
    groups: [Group<'_>; PANELS],
    input: &[Int8Group],
    sums: &mut [[Sums; PANELS]],
) {
    for (panel, group) in groups.into_iter().enumerate() {
        unrolled!(half in [0, 1] {
            let rows = half_of::<B>(group, half);
            for (sums, input) in sums.iter_mut().zip(input) {
                unrolled!(run in [0, 1] {
                    if run * B::SCHEME.run_len() < GROUP {
                        let products = products.of_run::<B>(&rows, input, run);
                        add_run::<B>(&rows, (half, run), products, input, &mut sums[panel]);
                    }
                });
            }
        });
    }
}

impl Dots for Plain {
    #[inline(always)]
    fn add_products<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        token_by_token::<B, PANELS>(self, groups, input, sums);
    }
}

impl Dots for Dotprod {
    #[inline(always)]
    fn add_products<B: Block, const PANELS: usize>(
        self,
        groups: [Group<'_>; PANELS],
        input: &[Int8Group],
        sums: &mut [[Sums; PANELS]],
    ) {
        token_by_token::<B, PANELS>(self, groups, input, sums);
    }
}

/// The matrix instruction takes two tokens, so an odd one is left to the dot product.
impl Dots for I8mm {
    #[inline(always)]
    fn add_products<B: Block, const PANELS: usize>(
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
                    unrolled!(run in [0, 1] {
                        if run * B::SCHEME.run_len() < GROUP {
                            let starts = [correction::<B>(first, run), correction::<B>(last, run)];
                            let mut products = [[int32x4_t::zeroed(); 2]; 2];
                            unrolled!(vector in [0, 1] {
                                [products[0][vector], products[1][vector]] =
                                    self.of_pair::<B>(&paired[vector], [first, last], run, starts);
                            });
                            let place = (half, run);
                            add_run::<B>(&rows, place, products[0], first, &mut first_sums[panel]);
                            add_run::<B>(&rows, place, products[1], last, &mut last_sums[panel]);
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
