//! The engine's settings that a sweep can vary, each declared once.
//!
//! The flag, the key in plans, the expansion into cells, the cell ids, the field in results and CSV,
//! and the labels in tables and plots all follow from an entry in [`AXES`].

use anyhow::{Context, Result};
use tokscope_engine::{Device, EngineOptions, KvType};

use crate::cluster::MOST_RANKS;
use crate::compute;

/// Values are text, in the spelling that `parse` gives them.
pub struct Axis {
    /// The field in results, and the column in CSV.
    pub name: &'static str,
    /// The key of its list in a plan.
    pub plan_key: &'static str,
    /// The long flag of `bench`, with what `--help` shows for it.
    pub flag: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// Heads its column, and follows a value in a label, as in "tq4 cache".
    pub noun: &'static str,
    /// Checks what the user wrote, and gives its one spelling.
    pub parse: fn(&str) -> Result<String>,
    /// The value that needs no flag. Labels leave it out, and so do the ids of cells.
    pub default: fn(exact: bool) -> &'static str,
    /// Sets it for a run. An error here refuses the plan.
    pub apply: fn(&str, &mut EngineOptions) -> Result<()>,
    /// Whether it costs accuracy, so that even an unquantized model's KL divergence is measured.
    pub is_lossy: fn(&str) -> bool,
    /// llama-bench's flags for a value other than the default, or `None` if it has no such setting.
    pub peer_flags: fn(&str) -> Option<Vec<&str>>,
    pub table: AxisTable,
}

/// The report's table that compares an axis's values. Axes with one title share it.
pub struct AxisTable {
    pub title: &'static str,
    pub note: &'static str,
    pub shows_cache_size: bool,
}

/// Cells run in this order, with the last axis changing fastest.
pub const AXES: &[Axis] = &[
    DEVICE,
    PIPELINE,
    TENSOR,
    KV_TYPE,
    #[cfg(test)]
    PANELS,
];

pub const DEVICE: Axis = Axis {
    name: "device",
    plan_key: "devices",
    flag: "device",
    value_name: "cpu,gpu",
    help: "Devices: cpu, gpu, or gpu:N as `tokscope devices` lists them [default: cpu]",
    noun: "device",
    parse: |text| Ok(text.parse::<Device>()?.to_string()),
    default: |_| "cpu",
    apply: |value, options| {
        options.device = value.parse()?;
        Ok(())
    },
    is_lossy: |_| false,
    peer_flags: |_| None,
    table: AxisTable {
        title: "CPU and GPU",
        note: "The device is the CPU where none is named. KL is always measured on the CPU.",
        shows_cache_size: false,
    },
};

/// This and the next need other ranks, which the cell itself sets to work.
pub const PIPELINE: Axis = Axis {
    name: "pipeline_parallel",
    plan_key: "pipeline_parallel",
    flag: "pipeline-parallel",
    value_name: "1,2",
    help: "Stages of a pipeline, under mpirun with enough ranks for the largest [default: 1]",
    noun: "stages",
    parse: rank_count,
    default: |_| "1",
    apply: |_, _| Ok(()),
    is_lossy: |_| false,
    peer_flags: |_| None,
    table: AxisTable {
        title: "Layouts of ranks",
        note: "One process runs where no stages or tensor ranks are named. Threads are each rank's.",
        shows_cache_size: false,
    },
};

pub const TENSOR: Axis = Axis {
    name: "tensor_parallel",
    plan_key: "tensor_parallel",
    flag: "tensor-parallel",
    help: "Ranks that share each layer, under mpirun. A pair that the job has too few ranks for is left out [default: 1]",
    noun: "tensor ranks",
    ..PIPELINE
};

fn rank_count(text: &str) -> Result<String> {
    let count = text.parse().ok().filter(|count| (1..=MOST_RANKS).contains(count));
    Ok(count.with_context(|| format!("expected a number from 1 to {MOST_RANKS}"))?.to_string())
}

pub const KV_TYPE: Axis = Axis {
    name: "kv_type",
    plan_key: "kv_types",
    flag: "kv-type",
    value_name: "f16,tq4",
    help: "Types of KV cache: f32, f16, q8_0, tq1 to tq4, tq1-ip to tq4-ip [default: f16]",
    noun: "cache",
    parse: |text| Ok(text.parse::<KvType>()?.to_string()),
    default: |exact| if exact { "f32" } else { "f16" },
    apply: |value, options| {
        options.kv_type = compute::kv_type(Some(value.parse()?), options.exact)?;
        Ok(())
    },
    is_lossy: |value| value.parse().is_ok_and(KvType::is_compressed),
    peer_flags: |value| (value == "q8_0").then(|| vec!["-ctk", value, "-ctv", value]),
    table: AxisTable {
        title: "Types of KV cache",
        note: "The cache is f16 where none is named. KL is the mean divergence from the unquantized \
               model with an f16 cache, on a short sample text, so it includes the weights' own loss.",
        shows_cache_size: true,
    },
};

/// A second axis, with which the unit tests show that a declaration is all that one needs.
#[cfg(test)]
const PANELS: Axis = Axis {
    name: "panel_store",
    plan_key: "panel_stores",
    flag: "panel-store",
    value_name: "kept,unkept",
    help: "Whether repacked weights are kept on disk [default: kept]",
    noun: "panels",
    parse: |text| {
        anyhow::ensure!(["kept", "unkept"].contains(&text), "expected kept or unkept");
        Ok(text.into())
    },
    default: |_| "kept",
    apply: |value, options| {
        options.cache_dir.take_if(|_| value == "unkept");
        Ok(())
    },
    is_lossy: |_| false,
    peer_flags: |_| None,
    table: AxisTable { title: "Repacked weights", note: "", shows_cache_size: false },
};
