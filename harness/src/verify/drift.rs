//! How far a free run from the tokens strays from a trace. It shows effects, and decides nothing.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;
use tokscope_engine::{Engine, Hook};

use crate::trace::Trace;
use crate::trace::record::{DEFAULT_CHUNK, replay, steps};
use crate::verdict::score::Gap;

/// The worst row's error at each of the trace's hooks.
pub type Drift = BTreeMap<Hook, f64>;

pub fn of_engine(engine: &mut Engine, trace: &Trace) -> Result<Drift> {
    let mut drift = Drift::new();
    replay(
        engine,
        &trace.sequence,
        &steps(trace.sequence.len(), DEFAULT_CHUNK, 0),
        |hook, first, rows| {
            if let Some(table) = trace.hooks.get(&hook) {
                let errors = (first..)
                    .zip(rows.chunks(table.width))
                    .map(|(token, row)| Gap::between(&table.row(token), row).error());
                let worst = drift.entry(hook).or_default();
                *worst = errors.fold(*worst, f64::max);
            }
            Ok(())
        },
    )?;
    Ok(drift)
}

/// `run` holds every hook.
pub fn of_run(run: &Trace, trace: &Trace) -> Drift {
    let worst = |hook: &Hook| {
        let error = |token| {
            Gap::between(&trace.hooks[hook].row(token), &run.hooks[hook].row(token)).error()
        };
        (0..trace.sequence.len()).map(error).fold(0.0, f64::max)
    };
    trace.hooks.par_iter().map(|(hook, _)| (*hook, worst(hook))).collect()
}
