//! A GPU fuses neighbouring operations unless a tap lies between them, and the other checks tap
//! every one. Fused, they must give the same bits.

use anyhow::Result;
use tokscope_engine::{Engine, Feed, Logits, Node, NodeId};
use tokscope_trace::Trace;

use crate::record::DEFAULT_CHUNK;
use crate::verdict::{Check, Failure};

/// Whether these rows are those that `run` has from token `first` on.
pub fn has_same_bits(run: &Trace, node: &Node, first: usize, rows: &[f32]) -> bool {
    let bits = bytemuck::cast_slice::<f32, u32>;
    let table = &run[&node.name];
    (first..).zip(rows.chunks(node.width)).all(|(token, row)| bits(&table.row(token)) == bits(row))
}

/// `prefill` was recorded in steps of [`DEFAULT_CHUNK`]. A difference is traced by bisection to a
/// hook that has it, while the one before does not.
pub fn check(engine: &mut Engine, prefill: &Trace) -> Result<Option<(NodeId, Failure)>> {
    let model = engine.model().clone();
    let nodes = model.graph().nodes();
    let Some(mut difference) = first_difference(engine, prefill, model.graph().logits())? else {
        return Ok(None);
    };
    let (mut low, mut high) = (0, nodes.len() - 1);
    while low < high {
        let middle = (low + high) / 2;
        match first_difference(engine, prefill, &nodes[middle])? {
            Some(found) => (high, difference) = (middle, found),
            None => low = middle + 1,
        }
    }
    let failure = Failure {
        check: Some(Check::Kernel),
        detail: "it changes when the operations before it are fused, as they are without taps; \
                 look for a missing barrier among them"
            .into(),
        ..Failure::new(&nodes[high].name, difference.token, difference.error, 0.0)
    };
    Ok(Some((nodes[high].id, failure)))
}

struct Difference {
    token: usize,
    /// As a share of the row's length.
    error: f64,
}

/// In the first step, with a tap at this node alone.
fn first_difference(
    engine: &mut Engine,
    prefill: &Trace,
    node: &Node,
) -> Result<Option<Difference>> {
    let sequence = &prefill.sequence;
    let len = sequence.len().min(DEFAULT_CHUNK);
    let mut cache = engine.new_cache().with_limit(len).reaching(sequence.reach());
    let feed = Feed::new(&mut cache, &sequence.tokens[..len]);
    let feed = feed.positions(&sequence.positions[..len]).logits(Logits::All);
    let mut found = None;
    engine.step_with_taps(&mut [feed], &[&node.name], |tap| {
        let mut rows = tap.values().chunks(node.width).enumerate();
        found = rows.find(|(token, row)| !has_same_bits(prefill, node, *token, row)).map(
            |(token, row)| {
                let expected = prefill[&node.name].row(token);
                let length = |values: &mut dyn Iterator<Item = f32>| {
                    values.map(f64::from).fold(0.0, f64::hypot)
                };
                let apart = length(&mut row.iter().zip(&*expected).map(|(a, b)| a - b));
                Difference {
                    token,
                    error: (apart / length(&mut expected.iter().copied())).min(f64::MAX),
                }
            },
        );
        Ok(())
    })?;
    Ok(found)
}
