//! Runs the engine over a sequence, watching every hook.

use std::ops::Range;

use anyhow::Result;
use tokscope_engine::{Engine, Feed, Hook, KvType, Logits, Rounding};

use super::{Precision, Sequence};

/// Tokens in a step when nobody asked for another size. It bounds the memory for logits.
pub const DEFAULT_CHUNK: usize = 48;

/// `len` tokens in steps of `chunk`, except that the last `decoded` go one at a time.
pub fn steps(len: usize, chunk: usize, decoded: usize) -> Vec<Range<usize>> {
    let prefilled = len - decoded.min(len);
    let chunks = (0..prefilled)
        .step_by(chunk)
        .map(|start| start..prefilled.min(start.saturating_add(chunk)));
    chunks.chain((prefilled..len).map(|token| token..token + 1)).collect()
}

/// Calls `visit` with each hook, the first token of the step, and the rows, which it may change.
pub fn replay(
    engine: &mut Engine,
    sequence: &Sequence,
    steps: &[Range<usize>],
    mut visit: impl FnMut(Hook, usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    // A reference may run past the context length, and so may its check.
    let mut cache = engine.new_cache().with_limit(sequence.len()).reaching(sequence.reach());
    for step in steps {
        let feed = Feed::new(&mut cache, &sequence.tokens[step.clone()]);
        let feed = feed.positions(&sequence.positions[step.clone()]).logits(Logits::All);
        let mut outcome = Ok(());
        engine.step_with_hooks(&mut [feed], |hook, rows| {
            if outcome.is_ok() {
                outcome = visit(hook, step.start, rows);
            }
        })?;
        outcome?;
    }
    Ok(())
}

/// The precision to put on this engine's traces.
pub fn precision_of(engine: &Engine) -> Precision {
    let hooks = engine.model().config().hooks();
    let uses = |rounding| hooks.iter().any(|&hook| engine.rounding(hook) == rounding);
    if uses(Rounding::Int8Input) {
        Precision::Int8
    } else if uses(Rounding::Cache(KvType::F16)) {
        Precision::F16Cache
    } else {
        Precision::F32
    }
}
