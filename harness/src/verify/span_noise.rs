//! Limits for traces that skip hooks.
//!
//! No formula says how much a run of operations magnifies rounding, so it is measured: the engine
//! runs again with noise of the producer's size added at every hook.

use std::collections::BTreeMap;

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::{Engine, Hook, Model, Point};

use super::graph::{self, Span};
use super::oracle::tolerance::{F32_UNIT, Tolerance, summation};
use crate::statistics::median;
use crate::trace::record::{DEFAULT_CHUNK, replay, steps};
use crate::trace::{Precision, Trace};
use crate::verdict::score::Gap;

const DRAWS: usize = 3;
/// Covers the spread between one draw of the noise and another.
const MARGIN: f64 = 5.0;

/// For each hook that ends a span, the distance by which each token's row may be off.
pub fn allowances(
    exact: &mut Engine,
    trace: &Trace,
    isolated: &Trace,
    precision: Precision,
    tolerance: Tolerance,
) -> Result<BTreeMap<Hook, Vec<f64>>> {
    let (model, len) = (exact.model().clone(), trace.sequence.len());
    let ends = trace
        .hooks()
        .filter(|&hook| !Span::ending_at(hook, model.config(), trace).hidden.is_empty());
    let mut largest: BTreeMap<Hook, Vec<Option<Gap>>> =
        ends.map(|hook| (hook, vec![None; len])).collect();
    let mut noise = Noise {
        random: Pcg64::seed_from_u64(0),
        tolerance,
        int8_blocks: int8_blocks(&model, precision),
    };
    for _ in 0..if largest.is_empty() { 0 } else { DRAWS } {
        replay(exact, &trace.sequence, &steps(len, DEFAULT_CHUNK, 0), |hook, first, rows| {
            for (token, row) in (first..).zip(rows.chunks_mut(model.config().width(hook.point()))) {
                if let Some(gaps) = largest.get_mut(&hook) {
                    let gap = Gap::between(&isolated.hooks[&hook].row(token), row);
                    gaps[token] =
                        gaps[token].filter(|old| old.distance > gap.distance).or(Some(gap));
                }
                if let Some(table) = trace.hooks.get(&hook) {
                    table.read(token, row);
                }
                noise.add(hook, token, trace.sequence.positions[token], row);
            }
            Ok(())
        })?;
    }
    let allowance = |gaps: Vec<Option<Gap>>| {
        let gaps: Vec<Gap> = gaps.into_iter().flatten().collect();
        // A token's few draws may all have been lucky.
        let typical =
            median(&gaps.iter().map(|gap| gap.error()).collect::<Vec<_>>()).unwrap_or(0.0);
        gaps.iter().map(|gap| MARGIN * gap.distance.max(typical / gap.share(1.0))).collect()
    };
    Ok(largest.into_iter().map(|(hook, gaps)| (hook, allowance(gaps))).collect())
}

/// The hooks that the producer rounds to int8, with the longest block that it may use.
fn int8_blocks(model: &Model, precision: Precision) -> BTreeMap<Hook, usize> {
    let mut blocks = BTreeMap::new();
    for hook in model.config().hooks().into_iter().filter(|_| precision.rounds_to_int8()) {
        let matrix = model.weight(hook).filter(|weights| weights.rows() > 1);
        if let (Some(matrix), [input]) = (matrix, &graph::inputs(model.config(), hook)[..]) {
            let block = blocks.entry(*input).or_insert(32);
            *block = matrix.dtype().block_len().max(*block);
        }
    }
    blocks
}

struct Noise {
    random: Pcg64,
    tolerance: Tolerance,
    int8_blocks: BTreeMap<Hook, usize>,
}

impl Noise {
    fn add(&mut self, hook: Hook, token: usize, position: u32, row: &mut [f32]) {
        let Tolerance { unit, attention_unit, attention_sum_unit, .. } = self.tolerance;
        let size = summation(row.len(), F32_UNIT) / 4.0
            + match hook.point() {
                Point::QRope | Point::KRope => attention_unit + f64::from(position) * F32_UNIT,
                Point::V => attention_unit,
                Point::Attn => attention_unit + summation(token + 1, attention_sum_unit) / 2.0,
                _ => unit,
            };
        // Scaling a whole key stands for rounding the scores against it.
        let whole =
            if hook.point() == Point::KRope { self.either_way(attention_unit as f32) } else { 0.0 };
        for value in row.iter_mut() {
            *value *= 1.0 + whole + self.either_way(size as f32);
        }
        let Some(&block) = self.int8_blocks.get(&hook) else { return };
        for block in row.chunks_mut(block) {
            let step = block.iter().fold(0.0, |peak: f32, value| peak.max(value.abs())) / 127.0;
            for value in block {
                // A value below half a step rounds to zero, and so errs by its own size.
                *value += self.either_way(value.abs().min(0.3 * step));
            }
        }
    }

    fn either_way(&mut self, size: f32) -> f32 {
        if self.random.random() { size } else { -size }
    }
}
