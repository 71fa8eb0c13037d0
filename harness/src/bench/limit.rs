//! The speed that a cell would have if only memory, or only arithmetic, took time.

use serde::{Deserialize, Serialize};
use tokscope_engine::measure::Ceilings;
use tokscope_engine::{Hook, Model, Point};

use super::cell::Cell;
use super::results::Phase;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Bandwidth,
    Arithmetic,
}

/// Tokens a second, and what sets them.
pub fn of(model: &Model, cell: &Cell, ceilings: &Ceilings) -> (f64, Resource) {
    let (config, tokens) = (model.config(), cell.tokens as f64);
    let passes = if cell.phase == Phase::Prefill { 1.0 } else { tokens };
    let (mut bytes, mut arithmetic) = (0.0, 0.0);
    for hook in config.hooks().into_iter().filter(|&hook| hook != Hook::EMBED) {
        let Some(matrix) = model.weight(hook).filter(|matrix| matrix.rows() > 1) else { continue };
        let in_f32 = cell.method.exact || matrix.dtype().block_len() == 1;
        let peak = if in_f32 { ceilings.f32_macs_per_s } else { ceilings.int8_macs_per_s };
        let uses = if hook == Hook::LOGITS { passes } else { tokens };
        bytes += passes * matrix.size_bytes() as f64;
        arithmetic += uses * (matrix.rows() * matrix.columns()) as f64 / peak;
    }
    let past = (cell.depth as f64 + (tokens + 1.0) / 2.0) * config.layers as f64;
    bytes +=
        passes * past * (2 * config.width(Point::K) * if cell.method.exact { 4 } else { 2 }) as f64;
    arithmetic += tokens * past * (2 * config.width(Point::Q)) as f64 / ceilings.f32_macs_per_s;
    match bytes / ceilings.read_bytes_per_s {
        reading if reading > arithmetic => (tokens / reading, Resource::Bandwidth),
        _ => (tokens / arithmetic, Resource::Arithmetic),
    }
}
