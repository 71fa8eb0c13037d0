//! How far a free run from the tokens strays from a trace. It shows effects, and decides nothing.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;
use tokscope_engine::{Engine, Graph, Node, NodeId};
use tokscope_trace::Trace;
use tokscope_trace::table::Table;

use super::finding::Side;
use super::span::recorded;
use crate::record::{DEFAULT_CHUNK, replay, steps};
use crate::verdict::coverage::percent;
use crate::verdict::score::Gap;

/// The worst row's error at each of the trace's hooks.
pub type Drift = BTreeMap<NodeId, f64>;

fn error(run: &[f32], trace: &[f32], expected: Side) -> f64 {
    match expected {
        Side::Engine => Gap::between(run, trace).error(),
        Side::Trace => Gap::between(trace, run).error(),
    }
}

/// Where one side's vocabulary is padded further, the rest of its logits is left out.
pub fn of_engine(engine: &mut Engine, trace: &Trace, expected: Side) -> Result<Drift> {
    let mut drift = Drift::new();
    replay(
        engine,
        &trace.sequence,
        &steps(trace.sequence.len(), DEFAULT_CHUNK, 0),
        |node, first, rows| {
            if let Some(table) = trace.table(&node.name) {
                let shared = node.width.min(table.width);
                let errors = (first..).zip(rows.chunks(node.width)).map(|(token, row)| {
                    error(&row[..shared], &table.row(token)[..shared], expected)
                });
                let worst = drift.entry(node.id).or_default();
                *worst = errors.fold(*worst, f64::max);
            }
            Ok(())
        },
    )?;
    Ok(drift)
}

/// `run` holds every hook.
pub fn of_run(graph: &Graph, run: &Trace, trace: &Trace, expected: Side) -> Drift {
    let worst = |(node, table): (&Node, &Table)| {
        let error = |token| error(&run[&node.name].row(token), &table.row(token), expected);
        (node.id, (0..trace.sequence.len()).map(error).fold(0.0, f64::max))
    };
    Vec::from_iter(recorded(graph, trace)).into_par_iter().map(worst).collect()
}

/// A note if the fast path strays far further than exact mode, when all that it rounds is its cache.
pub fn of_half_cache(graph: &Graph, exact: &Drift, fast: &Drift) -> Option<String> {
    // The usual drift is a few thousandths.
    const NOTABLE: f64 = 0.1;
    let (&id, &worst) = fast.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
    (worst > NOTABLE && worst > 10.0 * exact.get(&id)?).then(|| {
        format!(
            "the f16 KV cache moves {} by {} of a row over a whole run, which is no fault; this model does better with an f32 cache",
            graph[id],
            percent(worst)
        )
    })
}
