//! Noise of the size of a producer's rounding, to be added to each hook's rows.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::internal::Op;
use tokscope_engine::{DType, Graph, Node, NodeId};
use tokscope_trace::Precision;

use super::oracle::tolerance::{F32_UNIT, Tolerance, summation};

pub struct Noise {
    random: Pcg64,
    tolerance: Tolerance,
    /// The nodes whose outputs the producer quantizes to int8, with the longest block that it may use.
    int8_blocks: BTreeMap<NodeId, usize>,
    /// The nodes whose outputs are rounded to TF32 or FP8 for a matmul, with that error's usual size.
    narrowed: BTreeMap<NodeId, f64>,
    /// The inputs of attention, and whether each is its keys.
    attention_inputs: BTreeMap<NodeId, bool>,
}

impl Noise {
    pub fn new(graph: &Graph, precision: Precision, tolerance: Tolerance) -> Self {
        let mut int8_blocks = BTreeMap::new();
        let mut attention_inputs = BTreeMap::new();
        let mut narrowed = BTreeMap::new();
        for node in graph.nodes() {
            match precision {
                // Truncation, of the weights too.
                Precision::Tf32 if node.op.is_matmul() => {
                    narrowed.insert(node.inputs[0], 2f64.powi(-10))
                }
                // Of the weights too, in steps that a block's largest values set.
                Precision::Int16
                    if node.op.is_matmul() && node.weights[0].dtype() != DType::F32 =>
                {
                    narrowed.insert(node.inputs[0], 2f64.powi(-12))
                }
                Precision::Fp8 if node.op.is_matmul() => {
                    narrowed.insert(node.inputs[0], 0.42 * 2f64.powi(-4))
                }
                _ => None,
            };
            if node.op.is_matmul() && precision.rounds_to_int8() {
                let block = int8_blocks.entry(node.inputs[0]).or_insert(32);
                *block = node.weights[0].dtype().block_len().max(*block);
            }
            let are_keys: &[bool] = match node.op {
                Op::Attention(_) => &[false, true, false],
                Op::SparseAttention(_) => &[false, true, true],
                Op::SelectEntries(_) => &[false, true],
                _ => &[],
            };
            attention_inputs.extend(node.inputs.iter().copied().zip(are_keys.iter().copied()));
        }
        Self { random: Pcg64::seed_from_u64(0), tolerance, int8_blocks, narrowed, attention_inputs }
    }

    pub fn seeded(self, seed: u64) -> Self {
        Self { random: Pcg64::seed_from_u64(seed), ..self }
    }

    pub fn add(&mut self, node: &Node, token: usize, position: u32, row: &mut [f32]) {
        let Tolerance { unit, attention_unit, attention_sum_unit, matmul_sum_unit, .. } =
            self.tolerance;
        let is_keys = self.attention_inputs.get(&node.id).copied();
        let mut size = summation(row.len(), F32_UNIT) / 4.0;
        size += match node.op {
            Op::Attention(_) | Op::SparseAttention(_) => {
                attention_unit + summation(token + 1, attention_sum_unit) / 2.0
            }
            _ if is_keys.is_some() => attention_unit,
            _ => unit,
        };
        size += self.narrowed.get(&node.id).unwrap_or(&0.0);
        if node.op.is_matmul() && matmul_sum_unit > F32_UNIT {
            size += summation(node.weights[0].columns(), matmul_sum_unit) / 2.0;
        }
        if matches!(node.op, Op::Rope { .. }) {
            size += f64::from(position) * F32_UNIT;
        }
        // Scaling a whole key stands for rounding the scores against it.
        let whole =
            if is_keys == Some(true) { self.either_way(attention_unit as f32) } else { 0.0 };
        for value in row.iter_mut() {
            *value *= 1.0 + whole + self.either_way(size as f32);
        }
        let Some(&block) = self.int8_blocks.get(&node.id) else { return };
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
