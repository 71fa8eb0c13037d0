//! Emulates a matmul whose sums are kept in a narrow format.

use itertools::iproduct;
use ndarray::s;
use tokscope_trace::Precision;

use super::case::{Case, Sample};
use super::hypothesis::{Fit, Freedom};
use crate::verifier::oracle::projection::{Projection, matrix_rows};
use crate::verifier::oracle::rounding::Rounding;
use crate::verifier::oracle::{Rows, Site};
use crate::wording::SET_PRECISION;

/// Emulation goes term by term, so it is done for these tokens and output channels only.
const TOKENS: usize = 4;
const CHANNELS: usize = 24;

/// The share of values that must come out the same. A sum that lies on a tie may round either way.
const REPRODUCED: f64 = 0.9;

/// Rounding alone, in whichever format, leaves a row closer than this.
const LARGEST_ERROR: f64 = 0.25;

/// Which values are rounded besides the running sum.
#[derive(Clone, Copy, PartialEq)]
enum Also {
    Nothing,
    Blocks,
    Operands,
    OperandsAndBlocks,
}

pub(super) fn of_matmul(site: &Site<'_>, case: &Case<'_>, right: &Projection<'_>) -> Option<Fit> {
    let Sample { tokens, healthy, observed } = &case.failing;
    if case.score.largest_error() > LARGEST_ERROR || right.cap.is_some() {
        return None;
    }
    let (count, channels) = (tokens.len().min(TOKENS), case.width().min(CHANNELS));
    let (input, weights) =
        (site.input(0, &tokens[..count]), matrix_rows(right.weights, 0..channels, None));
    let (healthy, observed) =
        (healthy.slice(s![..count, ..channels]), observed.slice(s![..count, ..channels]));
    let blocks = [1, 2, 4, 8, 16, 32, 64, 128, 256].into_iter().filter(|&it| it < input.ncols());
    let variants = [Also::Nothing, Also::Blocks, Also::Operands, Also::OperandsAndBlocks];
    let mut emulations = iproduct!([Rounding::F16, Rounding::BF16], blocks, variants);
    let (rounding, block, _) = emulations.find(|&(rounding, block, also)| {
        let is_same = |(row, channel): (usize, usize), value: f64| {
            let found = observed[(row, channel)];
            let slack = 1e-6 * (found.abs() + healthy[(row, channel)].abs());
            (value - found).abs() <= slack || rounding.value(value) == found
        };
        let sums = summed(&input, &weights, rounding, block, also);
        let bias = |channel: usize| right.bias.as_ref().map_or(0.0, |bias| bias[channel]);
        let same = sums.indexed_iter().filter(|&(at, sum)| is_same(at, sum + bias(at.1))).count();
        let same_anyway = healthy.indexed_iter().filter(|&(at, &value)| is_same(at, value)).count();
        same as f64 >= REPRODUCED * sums.len() as f64 && 4 * same_anyway < 3 * same
    })?;
    let mut text = match block {
        1 => format!("the sum's accumulator is rounded to {rounding} after every term"),
        _ => format!("the sum's accumulator is rounded to {rounding} after every {block} terms"),
    };
    if rounding == Rounding::F16 && block >= 8 {
        text += &format!("; if that is meant, {SET_PRECISION} {}", Precision::F16Accumulate);
    }
    Some(Fit { text, freedom: Freedom::Pattern, is_partial: true, load: 0.0 })
}

fn summed(input: &Rows, weights: &Rows, rounding: Rounding, block: usize, also: Also) -> Rows {
    let round_if = |is_rounded: bool, value| if is_rounded { rounding.value(value) } else { value };
    let [input, weights] = [input, weights].map(|rows| {
        rows.mapv(|value| round_if(matches!(also, Also::Operands | Also::OperandsAndBlocks), value))
    });
    let rounds_blocks = matches!(also, Also::Blocks | Also::OperandsAndBlocks);
    Rows::from_shape_fn((input.nrows(), weights.nrows()), |(token, channel)| {
        let [input, weights] = [input.row(token), weights.row(channel)]
            .map(|row| row.to_slice().expect("rows are contiguous").chunks(block));
        input.zip(weights).fold(0.0, |sum, (input, weights)| {
            let part = input.iter().zip(weights).map(|(x, weight)| x * weight).sum();
            rounding.value(sum + round_if(rounds_blocks, part))
        })
    })
}
