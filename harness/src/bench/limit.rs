//! The speed that a cell would have if only memory, or only arithmetic, took time.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokscope_engine::internal::Op;
use tokscope_engine::measure::Ceilings;
use tokscope_engine::{EngineOptions, Kernels, Model};

use super::cell::Cell;
use super::measurement::Phase;
use crate::board::job::Job;
use crate::board::{Deadlines, LONGEST_QUESTION};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Bandwidth,
    Arithmetic,
}

/// With the best kernel set, whichever the sweep uses: the limits are the machine's.
#[derive(Serialize, Deserialize)]
pub struct MeasureCeilings {
    pub threads: usize,
}

impl Job for MeasureCeilings {
    const NAME: &str = "ceilings";
    type Reply = Ceilings;

    fn run(self) -> Result<Ceilings> {
        Ok(Ceilings::measure(Kernels::default(), self.threads)?)
    }

    fn time_limit(&self) -> Duration {
        LONGEST_QUESTION
    }

    fn deadline(&self, deadlines: Deadlines) -> Duration {
        deadlines.question()
    }
}

/// Tokens a second, and what sets them.
pub fn of(
    model: &Model,
    cell: &Cell,
    options: &EngineOptions,
    ceilings: &Ceilings,
) -> (f64, Resource) {
    let config = model.config();
    let tokens = cell.tokens as f64;
    let passes = if cell.phase == Phase::Prefill { 1.0 } else { tokens };
    let mut bytes = 0.0;
    let mut arithmetic = 0.0;
    let past = cell.depth as f64 + (tokens + 1.0) / 2.0;
    let graph = model.graph();
    for node in graph.nodes() {
        if let Op::Attention(attention) = node.op {
            let per_slot = attention.heads * (attention.key_dim + attention.value_dim);
            arithmetic += tokens * past * per_slot as f64 / ceilings.f32_macs_per_s;
        }
        let Some(matrix) = node.weights.first().filter(|_| node.op.is_matmul()) else { continue };
        let in_f32 = cell.method.exact || matrix.dtype().block_len() == 1;
        let peak = if in_f32 { ceilings.f32_macs_per_s } else { ceilings.int8_macs_per_s };
        let rows = if node.is_for_logits { passes } else { tokens };
        // With experts, a token's row holds the outputs of several matrices.
        let uses = rows * (node.width / matrix.rows()) as f64;
        bytes += uses.min(passes * node.weights.len() as f64) * matrix.size_bytes() as f64;
        arithmetic += uses * (matrix.rows() * matrix.columns()) as f64 / peak;
    }
    bytes += passes
        * (past * config.kv_bytes_per_token(options.kv_type) as f64 + config.state_bytes() as f64);
    match bytes / ceilings.read_bytes_per_s {
        reading if reading > arithmetic => (tokens / reading, Resource::Bandwidth),
        _ => (tokens / arithmetic, Resource::Arithmetic),
    }
}
