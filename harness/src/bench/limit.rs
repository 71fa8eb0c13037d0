//! The speed that a cell would have if only memory, or only arithmetic, took time.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokscope_engine::internal::{Op, rounding_at};
use tokscope_engine::measure::Ceilings;
use tokscope_engine::{EngineOptions, Kernels, Model, Rounding};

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
    (phase, tokens, depth): (Phase, usize, usize),
    options: &EngineOptions,
    ceilings: &Ceilings,
) -> (f64, Resource) {
    let config = model.config();
    let keys_seen = |window: Option<usize>| {
        let seen = (1..=tokens).map(|at| (depth + at).min(window.unwrap_or(usize::MAX)));
        seen.sum::<usize>() as f64 / tokens as f64
    };
    let tokens = tokens as f64;
    let passes = if phase == Phase::Prefill { 1.0 } else { tokens };
    let mut bytes = 0.0;
    let mut arithmetic = 0.0;
    // Values that the cache holds for one token, and that one pass reads from it.
    let (mut stored, mut read) = (0.0_f64, 0.0);
    let graph = model.graph();
    let for_logits = graph.first_for_logits_only();
    let int16 = ceilings.int16_macs_per_s;
    for node in graph.nodes() {
        let peak = match (rounding_at(node, options, int16.is_some()), int16) {
            (Rounding::Int8Input, _) => ceilings.int8_macs_per_s,
            (Rounding::Int16 | Rounding::Int16Cache(_), Some(peak)) => peak,
            _ => ceilings.f32_macs_per_s,
        };
        let rows = if node.id.index() >= for_logits { passes } else { tokens };
        if let Op::Attention(attention) = node.op {
            let past = keys_seen(attention.window);
            let head = (attention.key_dim + attention.value_dim) as f64;
            arithmetic += rows * past * attention.heads as f64 * head / peak;
            stored += attention.kv_heads as f64 * head;
            read += past * attention.kv_heads as f64 * head;
        }
        let Some(matrix) = node.weights.first().filter(|_| node.op.is_matmul()) else { continue };
        // With experts, a token's row holds the outputs of several matrices.
        let uses = rows * (node.width / matrix.rows()) as f64;
        bytes += uses.min(passes * node.weights.len() as f64) * matrix.multiplied_bytes() as f64;
        arithmetic += uses * (matrix.rows() * matrix.columns()) as f64 / peak;
    }
    let bytes_per_value = config.kv_bytes_per_token(options.kv_type) as f64 / stored.max(1.0);
    bytes += passes * (read * bytes_per_value + config.state_bytes() as f64);
    match bytes / ceilings.read_bytes_per_s {
        reading if reading > arithmetic => (tokens / reading, Resource::Bandwidth),
        _ => (tokens / arithmetic, Resource::Arithmetic),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokscope_engine::KvType;

    use super::*;

    #[test]
    fn a_prefill_counts_only_the_work_that_is_done_and_at_its_own_rate() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/gpt-neox");
        let model = Model::open(path).unwrap();
        // Two layers of width 32, with 96 in the feed-forward network.
        let (qkv, rest) = (3.0 * 32.0 * 32.0, 32.0 * 32.0 + 2.0 * 32.0 * 96.0);
        let logits = 32.0 * model.config().vocab_size as f64;
        let matmuls = 9.0 * (2.0 * qkv + rest) + rest + logits;
        let attention = 2.0 * (1..=9).map(|keys| f64::from(keys * 2 * 32)).sum::<f64>();
        for (kv_type, int16, rate) in [
            (KvType::F16, Some(4.0), 1.0),
            (KvType::Q8_0, None, 1.0),
            (KvType::Q8_0, Some(4.0), 4.0),
        ] {
            let ceilings = json!({
                "read_bytes_per_s": 1e9, "f32_macs_per_s": 1, "int8_macs_per_s": 8, "int16_macs_per_s": int16
            });
            let ceilings = serde_json::from_value(ceilings).unwrap();
            let mut options = EngineOptions::default();
            options.kv_type = kv_type;
            let (speed, _) = of(&model, (Phase::Prefill, 9, 0), &options, &ceilings);
            approx::assert_relative_eq!(9.0 / speed, matmuls + attention / rate, epsilon = 1e-6);
        }
    }

    #[test]
    fn a_depth_past_the_sliding_window_costs_nothing() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/mistral");
        let model = Model::open(path).unwrap();
        for read in [1.0, 1e12] {
            let ceilings =
                json!({ "read_bytes_per_s": read, "f32_macs_per_s": 1e3, "int8_macs_per_s": 1e3 });
            let ceilings = serde_json::from_value(ceilings).unwrap();
            let [empty, deep, deeper] = [0, 100, 1000].map(|depth| {
                of(&model, (Phase::Decode, 2, depth), &EngineOptions::default(), &ceilings).0
            });
            assert!(empty > deep);
            approx::assert_relative_eq!(deep, deeper);
        }
    }
}
