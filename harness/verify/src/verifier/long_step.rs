//! A GPU's kernels take other paths in a long step with several sequences: more tiles, more pages
//! than attention has workgroups, grouped experts, a second slab. Few traces reach those, so the
//! kernel check has a run of its own for them.

use anyhow::Result;
use itertools::Itertools;
use tokscope_engine::internal::Op;
use tokscope_engine::{Device, Engine, Error, Feed, Graph, Logits, Node, NodeId, Tensor};
use tokscope_trace::{Sequence, Trace, TraceWriter};

use super::probes;
use crate::record::precision_of;

/// Into a tenth page, and past a slab of 512 rows.
const TOKENS: usize = 580;
/// A first step gives both sequences a past, so that a kernel can mistake one's for the other's.
const OPENING: usize = 3;

/// The first node of each kernel: by operation, type of weights, and whether it has a window.
pub fn representatives(engine: &Engine) -> Vec<NodeId> {
    let nodes = engine.model().graph().nodes().iter();
    let on_gpu = nodes.filter(|node| !node.is_for_logits && engine.device_at(node) != Device::Cpu);
    let kernel = |node: &&Node| {
        let window = if let Op::Attention(it) = node.op { it.window } else { None };
        (node.kind(), node.weights.first().map(Tensor::dtype), window)
    };
    on_gpu.unique_by(kernel).map(|node| node.id).collect()
}

/// The nodes from the first input of the `chosen` to the last of them.
pub fn around<'a>(graph: &'a Graph, chosen: &[NodeId]) -> &'a [Node] {
    let first = chosen.iter().flat_map(|&node| &graph[node].inputs).min();
    first
        .zip(chosen.last())
        .map_or(&[], |(first, last)| &graph.nodes()[first.index()..=last.index()])
}

/// These neighbouring hooks, in the second of two sequences. The rest of the long step is not run.
/// `None` if the GPU has too little memory, or the model too little context.
pub fn record(engine: &mut Engine, recorded: &[Node]) -> Result<Option<Trace>> {
    let config = &engine.model().config().clone();
    let Some(last) = recorded.last() else { return Ok(None) };
    let logits = if last.is_for_logits { Logits::All } else { Logits::None };
    let names = Vec::from_iter(recorded.iter().map(|node| node.name.as_str()));

    let len = if config.context_is_capped { TOKENS.min(config.context_length) } else { TOKENS };
    let sequence = Sequence::new(probes::tokens(config).into_iter().cycle().take(len).collect());
    let others = Vec::from_iter(sequence.tokens.iter().rev().take(2 * OPENING).copied());
    if len <= others.len() {
        return Ok(None);
    }
    let mut writer = TraceWriter::scratch(&sequence, precision_of(engine))?;
    let mut caches = [(); 2].map(|()| engine.new_cache().with_limit(len).reaching(len));
    let [(other_opening, other_rest), (opening, rest)] =
        [&others, &sequence.tokens].map(|tokens| tokens.split_at(OPENING));
    for (other, own, is_last) in [(other_opening, opening, false), (other_rest, rest, true)] {
        let [other_cache, own_cache] = &mut caches;
        let feeds = &mut [Feed::new(other_cache, other), Feed::new(own_cache, own).logits(logits)];
        let mut is_whole = false;
        let outcome = engine.step_with_taps(feeds, &names, |tap| {
            let (node, theirs) = (tap.node(), tap.rows().partition_point(|row| row.feed == 0));
            writer.append_named(&node.name, node.width, &tap.values()[theirs * node.width..])?;
            is_whole = is_last && node.id == last.id;
            if is_whole { Err("that is all".into()) } else { Ok(()) }
        });
        match outcome.map(drop) {
            Err(Error::Hook { .. }) if is_whole => {}
            Err(Error::Device(_)) if engine.check_device().is_ok() => return Ok(None),
            outcome => outcome?,
        }
    }
    writer.into_trace("the fast path").map(Some)
}
