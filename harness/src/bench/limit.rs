//! The speed that a cell would have if only memory, or only arithmetic, took time.

use serde::{Deserialize, Serialize};
use tokscope_engine::measure::Ceilings;
use tokscope_engine::{Model, Point};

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
    for hook in config.hooks().into_iter().filter(|hook| hook.point().is_product()) {
        let Some(matrix) = model.weight(hook) else { continue };
        let in_f32 = cell.method.exact || matrix.dtype().block_len() == 1;
        let peak = if in_f32 { ceilings.f32_macs_per_s } else { ceilings.int8_macs_per_s };
        let uses = match hook.point() {
            Point::Logits => passes,
            point if point.is_per_expert() => tokens * config.width(Point::Experts) as f64,
            _ => tokens,
        };
        bytes += uses.min(passes * model.weights(hook).count() as f64) * matrix.size_bytes() as f64;
        arithmetic += uses * (matrix.rows() * matrix.columns()) as f64 / peak;
    }
    let past = cell.depth as f64 + (tokens + 1.0) / 2.0;
    bytes += passes
        * (past * config.kv_bytes_per_token(cell.kv_type) as f64 + config.state_bytes() as f64);
    let past = past * config.attention_layers() as f64;
    arithmetic += tokens * past * (2 * config.width(Point::Q)) as f64 / ceilings.f32_macs_per_s;
    match bytes / ceilings.read_bytes_per_s {
        reading if reading > arithmetic => (tokens / reading, Resource::Bandwidth),
        _ => (tokens / arithmetic, Resource::Arithmetic),
    }
}
