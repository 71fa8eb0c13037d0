//! Time per operation, read off the clock at each hook.

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokscope_engine::{Engine, Feed, KvCache, Logits, Point};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub name: String,
    /// For one token, over all layers.
    pub seconds: f64,
}

/// Projections of one input run as one job, so they have one time.
fn operation_ending_at(point: Point) -> &'static str {
    use Point::*;
    match point {
        _ if point.is_norm() => "norms",
        Q | K | V => "q, k, v",
        QRope | KRope => "rope",
        ResidMid | ResidPost => "residual sums",
        FfnGate | FfnUp => "ffn_gate, ffn_up",
        SsmIn | SsmGate => "ssm_in, ssm_gate",
        SsmDtLow | SsmB | SsmC => "ssm_dt_low, ssm_b, ssm_c",
        Router | Experts | ExpertWeights => "routing",
        ExpertGate | ExpertUp => "expert_gate, expert_up",
        other => other.name(),
    }
}

/// Feeds `tokens` as [`Engine::forward`] would, `step` at a call.
pub fn measure(
    engine: &mut Engine,
    cache: &mut KvCache,
    tokens: &[u32],
    step: usize,
) -> Result<Vec<Operation>> {
    let (mut by_point, mut last) = (Vec::<(Point, f64)>::new(), Instant::now());
    for call in tokens.chunks(step) {
        let mut chunks = call.chunks(engine.prefill_chunk()).peekable();
        while let Some(chunk) = chunks.next() {
            let logits = if chunks.peek().is_some() { Logits::None } else { Logits::Last };
            engine.step_with_hooks(&mut [Feed::new(cache, chunk).logits(logits)], |hook, _| {
                let started = std::mem::replace(&mut last, Instant::now());
                let seconds = (last - started).as_secs_f64();
                match by_point.iter_mut().find(|(point, _)| *point == hook.point()) {
                    Some((_, total)) => *total += seconds,
                    None => by_point.push((hook.point(), seconds)),
                }
            })?;
        }
    }
    let mut operations = Vec::<Operation>::new();
    for (point, total) in by_point {
        let (name, seconds) = (operation_ending_at(point), total / tokens.len() as f64);
        match operations.iter_mut().find(|operation| operation.name == name) {
            Some(operation) => operation.seconds += seconds,
            None => operations.push(Operation { name: name.into(), seconds }),
        }
    }
    Ok(operations)
}
