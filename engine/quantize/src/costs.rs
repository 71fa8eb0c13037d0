//! Measures what each of a file's matrices costs in KL divergence.

use std::collections::BTreeMap;

use tokscope_base::{Error, Result};
use tokscope_engine::internal::FileTensor;
use tokscope_engine::{DType, Model, Node};

use crate::divergence::{Probe, work_of};
use crate::layout::Layout;
use crate::progress::{Meter, Phase, Progress};
use crate::text::check_windows;

/// The original's logprobs are kept for every token, in at most so many bytes.
const MOST_LOGPROB_BYTES: usize = 2 << 30;

/// One of a file's matrices, and what it costs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorCost {
    /// Its name in GGUF.
    pub name: String,
    /// Its type.
    pub dtype: DType,
    /// Its size in the file.
    pub bytes: usize,
    /// The mean KL divergence from the original, were this the only tensor that differs. For a stack
    /// of several operations' matrices, it is the sum of theirs.
    pub kl: f64,
}

/// Puts each of `model`'s matrices into `base` alone, and measures the divergence on some windows.
///
/// That takes about half a forward pass for each matrix.
pub fn tensor_costs(
    model: &Model,
    base: &Model,
    windows: &[Vec<u32>],
    mut progress: impl FnMut(Progress),
) -> Result<Vec<TensorCost>> {
    let count: usize = windows.iter().map(Vec::len).sum();
    let most = MOST_LOGPROB_BYTES / (size_of::<f32>() * base.config().vocab_size);
    if !(1..=most).contains(&count) || windows.iter().any(Vec::is_empty) {
        return Err(Error::Argument(format!(
            "found {count} tokens, expected 1 to {most} and no empty window; take fewer or shorter \
             windows"
        )));
    }
    check_windows(base, windows)?;
    check_shapes(model, base)?;
    let tensors = FileTensor::all_of(model);
    let layout = Layout::new(model.graph(), &tensors);
    let nodes = model.graph().nodes().iter().filter(|node| !node.is_tied);
    let nodes: Vec<_> = nodes.filter_map(|node| Some((node, layout.slot(node, 0)?))).collect();
    let mut meter = Meter::new(&mut progress);
    meter.start(Phase::Measuring, nodes.iter().map(|(node, _)| work_of(base, node)).sum());
    let mut probe = Probe::new(base, windows)?;
    let mut costs = BTreeMap::new();
    for (node, slot) in nodes {
        let (tensor, dtype) = (&tensors[slot.tensor], node.weights[0].dtype());
        let (name, bytes) = (tensor.name.clone(), tensor.bytes_as(dtype));
        let cost = costs.entry(slot.tensor).or_insert(TensorCost { name, dtype, bytes, kl: 0.0 });
        cost.kl += probe.cost_of(node, &node.weights)?;
        meter.advance(work_of(base, node));
    }
    Ok(costs.into_values().collect())
}

fn check_shapes(model: &Model, base: &Model) -> Result<()> {
    let [ours, theirs] = [model, base].map(|it| it.config().vocab_size);
    if ours != theirs {
        return Err(Error::Argument(format!(
            "the model has {ours} tokens and the base has {theirs}, so their embeddings cannot be \
             swapped; take as the base an F16 file from the same converter"
        )));
    }
    let outline = |node: &Node| {
        let shapes: Vec<_> = node.weights.iter().map(|it| (it.rows(), it.columns())).collect();
        (node.name.clone(), node.is_tied, shapes)
    };
    let mut pairs = model.graph().nodes().iter().zip(base.graph().nodes());
    pairs.find(|(ours, theirs)| outline(ours) != outline(theirs)).map_or(Ok(()), |(node, _)| {
        Err(Error::Argument(format!(
            "{node} has another shape or other ties in the base; name the model that this file \
             was made from"
        )))
    })
}
