//! How far a free run from the tokens strays from a trace. It shows effects, and decides nothing.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;
use tokscope_engine::{Engine, Hook};

use super::finding::Side;
use crate::trace::Trace;
use crate::trace::record::{DEFAULT_CHUNK, replay, steps};
use crate::verdict::score::Gap;

/// The worst row's error at each of the trace's hooks.
pub type Drift = BTreeMap<Hook, f64>;

fn error(run: &[f32], trace: &[f32], expected: Side) -> f64 {
    match expected {
        Side::Engine => Gap::between(run, trace).error(),
        Side::Trace => Gap::between(trace, run).error(),
    }
}

/// Where one side's vocabulary is padded further, the rest of its logits is left out.
pub fn of_engine(engine: &mut Engine, trace: &Trace, expected: Side) -> Result<Drift> {
    let (mut drift, config) = (Drift::new(), engine.model().config().clone());
    replay(
        engine,
        &trace.sequence,
        &steps(trace.sequence.len(), DEFAULT_CHUNK, 0),
        |hook, first, rows| {
            if let Some(table) = trace.hooks.get(&hook) {
                let width = config.width(hook.point());
                let shared = width.min(table.width);
                let errors = (first..).zip(rows.chunks(width)).map(|(token, row)| {
                    error(&row[..shared], &table.row(token)[..shared], expected)
                });
                let worst = drift.entry(hook).or_default();
                *worst = errors.fold(*worst, f64::max);
            }
            Ok(())
        },
    )?;
    Ok(drift)
}

/// `run` holds every hook.
pub fn of_run(run: &Trace, trace: &Trace, expected: Side) -> Drift {
    let worst = |hook: &Hook| {
        let error =
            |token| error(&run.hooks[hook].row(token), &trace.hooks[hook].row(token), expected);
        (0..trace.sequence.len()).map(error).fold(0.0, f64::max)
    };
    trace.hooks.par_iter().map(|(hook, _)| (*hook, worst(hook))).collect()
}
