//! The speed that a cell would have if only memory, or only arithmetic, took time.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use tokscope_engine::measure::{Ceilings, GpuCeilings};
use tokscope_engine::{Device, Kernels};

use super::measurement::Phase;
use super::workload::{Arithmetic, Run, Workload};
use crate::board::job::Job;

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
    const IS_QUESTION: bool = true;
    type Reply = Ceilings;

    fn run(self) -> Result<Ceilings> {
        Ok(Ceilings::measure(Kernels::default(), self.threads)?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct MeasureGpu {
    pub device: Device,
}

impl Job for MeasureGpu {
    const NAME: &str = "gpu_ceilings";
    const IS_QUESTION: bool = true;
    type Reply = GpuCeilings;

    fn run(self) -> Result<GpuCeilings> {
        Ok(GpuCeilings::measure(self.device)?)
    }
}

/// Tokens a second, and what sets them.
pub fn of(
    workload: &Workload,
    (phase, tokens, depth): (Phase, usize, usize),
    ceilings: &Ceilings,
) -> (f64, Resource) {
    let passes = if phase == Phase::Prefill { 1 } else { tokens };
    let run = Run { tokens, depth, passes, logits: passes };
    let peak = |arithmetic| match (arithmetic, ceilings.int16_macs_per_s) {
        (Arithmetic::Int8, _) => ceilings.int8_macs_per_s,
        (Arithmetic::Int16, Some(peak)) => peak,
        _ => ceilings.f32_macs_per_s,
    };
    let matmuls = workload.matmuls.iter().map(|it| it.macs(run) / peak(it.arithmetic));
    let attention = workload.attention.iter().map(|it| it.macs(run) / peak(it.arithmetic));
    let arithmetic: f64 = matmuls.chain(attention).sum();
    match workload.bytes_read(run) / ceilings.read_bytes_per_s {
        reading if reading > arithmetic => (tokens as f64 / reading, Resource::Bandwidth),
        _ => (tokens as f64 / arithmetic, Resource::Arithmetic),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokscope_engine::{EngineOptions, KvType, Model};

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
            let (speed, _) = of(&Workload::of(&model, &options), (Phase::Prefill, 9, 0), &ceilings);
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
                of(
                    &Workload::of(&model, &EngineOptions::default()),
                    (Phase::Decode, 2, depth),
                    &ceilings,
                )
                .0
            });
            assert!(empty > deep);
            approx::assert_relative_eq!(deep, deeper);
        }
    }
}
