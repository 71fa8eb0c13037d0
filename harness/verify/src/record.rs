//! Runs the engine over a sequence, watching every hook.

use std::ops::Range;

use anyhow::Result;
use tokscope_engine::{Engine, EngineOptions, Error, Feed, KvType, Logits, Node, Rounding};
use tokscope_trace::{Precision, Sequence, Trace};

/// The metadata key under which a trace names its KV cache.
pub const KV_TYPE_KEY: &str = "kv_type";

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

/// Calls `visit` with each node, the first token of the step, and the rows, which it may change.
pub fn replay(
    engine: &mut Engine,
    sequence: &Sequence,
    steps: &[Range<usize>],
    mut visit: impl FnMut(&Node, usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    engine.model().check_reach(sequence.reach().max(sequence.len()))?;
    // A reference may run past the context length, and so may its check.
    let mut cache = engine.new_cache().with_limit(sequence.len()).reaching(sequence.reach());
    for step in steps {
        let feed = Feed::new(&mut cache, &sequence.tokens[step.clone()]);
        let feed = feed.positions(&sequence.positions[step.clone()]).logits(Logits::All);
        let outcome = engine.step_with_taps(&mut [feed], &["*"], |mut tap| {
            Ok(visit(tap.node(), step.start, tap.values_mut())?)
        });
        match outcome {
            // The error is the caller's own, and says all.
            Err(Error::Hook { cause, .. }) => return Err(anyhow::Error::from_boxed(cause)),
            outcome => outcome?,
        };
    }
    Ok(())
}

pub(crate) fn in_exact_mode(options: &EngineOptions) -> EngineOptions {
    let mut options = options.clone();
    options.exact = true;
    options
}

/// The precision to put on this engine's traces.
pub fn precision_of(engine: &Engine) -> Precision {
    let nodes = engine.model().graph().nodes();
    let uses = |rounding| nodes.iter().any(|node| engine.rounding_at(node) == rounding);
    if uses(Rounding::Int8Input) {
        Precision::Int8
    } else if uses(Rounding::Int16) || uses(Rounding::Int16Cache(engine.options().kv_type)) {
        Precision::Int16
    } else if uses(Rounding::Cache(KvType::F16)) {
        Precision::F16Cache
    } else {
        Precision::F32
    }
}

/// What this engine's traces say of their origin. `title` names the model.
pub fn metadata_of(engine: &Engine, title: &str) -> Result<[(&'static str, String); 7]> {
    Ok([
        ("producer", "tokscope".into()),
        ("producer_version", env!("CARGO_PKG_VERSION").into()),
        ("kernels", engine.options().kernels.name().into()),
        ("device", engine.options().device.to_string()),
        (KV_TYPE_KEY, engine.options().kv_type.to_string()),
        ("model", title.into()),
        ("config", serde_json::to_string(engine.model().config())?),
    ])
}

/// The type of the KV cache of a trace's producer if that was compressed, and otherwise f32.
pub(crate) fn compressed_cache(trace: &Trace) -> Result<KvType> {
    let named = trace.metadata().get(KV_TYPE_KEY).map(|name| name.parse::<KvType>()).transpose();
    let named = named.map_err(|problem| anyhow::anyhow!("{}: {problem}", trace.name))?;
    Ok(named.filter(|it| it.is_compressed()).unwrap_or(KvType::F32))
}
