//! What each tensor costs in KL divergence: in a file that exists, and in each type that it could get.

use std::collections::BTreeMap;

use rayon::prelude::*;
use tokscope_base::{Error, Result};
use tokscope_engine::internal::{Conversion, FileTensor};
use tokscope_engine::{DType, Model, Node, Quant, Tensor};

use crate::calibrate::hessian_for;
use crate::divergence::Probe;
use crate::fit::Fit;
use crate::hessian::{Hessian, Moments};
use crate::layout::Layout;
use crate::progress::{Meter, Progress, Stage};
use crate::stream::{Stream, matmul_groups, not_finite, runner_for};
use crate::text::{Calibration, check_tokens};

/// The type at which a tensor's divergence is measured. Every row that can be quantized fits it.
const MEASURED: DType = DType::Q4_0;
/// The windows, and the tokens of each, that give the divergences and that give the Hessians.
const PROBE: (usize, usize) = (6, 64);
const STATISTICS: (usize, usize) = (16, 192);
/// Rows of a matrix that are rounded to every type, to compare the types.
const SAMPLE_ROWS: usize = 32;
/// The original's logprobs are kept for every token.
const MOST_PROBE_TOKENS: usize = 8192;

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
    let tokens = windows.iter().flatten();
    let count = tokens.clone().count();
    if !(1..=MOST_PROBE_TOKENS).contains(&count) || windows.iter().any(Vec::is_empty) {
        return Err(Error::Argument(format!(
            "found {count} tokens, expected 1 to {MOST_PROBE_TOKENS} and no empty window; take \
             fewer or shorter windows"
        )));
    }
    check_tokens(base, tokens)?;
    check_shapes(model, base)?;
    let tensors = Conversion::new(model, Quant::F32)?.tensors;
    let layout = Layout::new(model.graph(), &tensors);
    let nodes = model.graph().nodes().iter().filter(|node| !node.is_tied);
    let nodes: Vec<_> = nodes.filter_map(|node| Some((node, layout.slot(node, 0)?))).collect();
    let mut meter = Meter::new(&mut progress);
    meter.start(Stage::Measuring, nodes.iter().map(|(node, _)| work_of(base, node)).sum());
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

/// The nodes that run again when this one is replaced.
fn work_of(model: &Model, node: &Node) -> usize {
    let nodes = model.graph().nodes().len();
    if node.is_tied { nodes } else { nodes - node.id.index() }
}

/// For each type that a tensor's rows allow, its predicted divergence.
pub type Costs = BTreeMap<DType, f64>;

/// The types that a tensor can have. Of the floats, there is only the smallest that loses nothing.
pub fn types_for(tensor: &FileTensor) -> Vec<DType> {
    let fits =
        |it: &DType| it.scheme().is_some() && tensor.columns().is_multiple_of(it.block_len());
    let float =
        if tensor.parts[0].tensor.dtype() == DType::BF16 { DType::BF16 } else { DType::F16 };
    DType::ALL.into_iter().filter(fits).chain([float]).collect()
}

/// The costs of each of the file's matrices, by its index.
///
/// Each is calibrated to one type, and its divergence is measured. In another type, that is taken to
/// grow with the mean square error of the matrix's output.
pub fn predict(
    model: &Model,
    text: &Calibration,
    tensors: &[FileTensor],
    meter: &mut Meter<'_>,
) -> Result<BTreeMap<usize, Costs>> {
    let graph = model.graph();
    let layout = Layout::new(graph, tensors);
    let embedding = (!graph.logits().is_tied).then_some(&graph.nodes()[..1]);
    let groups: Vec<_> = embedding.into_iter().chain(matmul_groups(graph)).collect();
    meter.start(Stage::Measuring, groups.concat().iter().map(|node| work_of(model, node)).sum());
    let mut probe = Probe::new(model, &text.sample(PROBE.0, PROBE.1))?;
    let mut stream = Stream::new(&text.sample(STATISTICS.0, STATISTICS.1));
    let mut runner = runner_for(model)?;
    let mut all = BTreeMap::<usize, Costs>::new();
    for group in groups {
        let (first, columns) = (&group[0], group[0].weights[0].columns());
        stream.go_to(&mut runner, graph.nodes(), first.id.index());
        let slots = group.iter().filter_map(|node| Some((node, layout.slot(node, 0)?.tensor)));
        let mut trials: Vec<_> =
            slots.map(|(node, it)| Trial::new(node, it, &tensors[it])).collect();
        for expert in
            (0..first.weights.len()).filter(|_| columns.is_multiple_of(MEASURED.block_len()))
        {
            let has_input = first.op.is_matmul();
            let inputs =
                if has_input { stream.inputs_of(graph, first, expert) } else { Vec::new() };
            let hessian = hessian_for(
                group,
                Moments::new(&inputs, columns).ok_or_else(|| not_finite(first))?,
            );
            trials.iter_mut().try_for_each(|trial| trial.add(expert, &hessian, inputs.len()))?;
        }
        for Trial { node, tensor, weights, losses } in trials {
            let measured = losses.get(&MEASURED).copied().filter(|loss| loss.is_normal());
            let kl_per_loss =
                measured.map(|loss| Ok::<_, Error>(probe.cost_of(node, &weights)? / loss));
            let kl_per_loss = kl_per_loss.transpose()?.unwrap_or(0.0);
            for (dtype, loss) in losses {
                // A matrix is copied to the type that it has already.
                let loss = if dtype == node.weights[0].dtype() { 0.0 } else { loss };
                *all.entry(tensor).or_default().entry(dtype).or_default() += kl_per_loss * loss;
            }
        }
        meter.advance(group.iter().map(|node| work_of(model, node)).sum());
    }
    Ok(all)
}

/// A node's matrices in the measured type, and their output's error in each type.
struct Trial<'a> {
    node: &'a Node,
    tensor: usize,
    weights: Vec<Tensor>,
    losses: BTreeMap<DType, f64>,
}

impl<'a> Trial<'a> {
    fn new(node: &'a Node, index: usize, tensor: &FileTensor) -> Self {
        let losses = types_for(tensor).into_iter().map(|dtype| (dtype, 0.0)).collect();
        Self { node, tensor: index, weights: Vec::new(), losses }
    }

    fn add(&mut self, expert: usize, hessian: &Hessian, tokens: usize) -> Result<()> {
        let (matrix, fit) = (&self.node.weights[expert], Fit::uncorrected(hessian));
        let rows: Vec<_> =
            (0..matrix.rows()).step_by(matrix.rows().div_ceil(SAMPLE_ROWS)).collect();
        self.losses.par_iter_mut().filter(|(dtype, _)| dtype.scheme().is_some()).try_for_each(
            |(dtype, loss)| {
                let rounded = fit.rows(matrix, &rows, *dtype)?;
                *loss += rounded.iter().map(|row| f64::from(row.loss)).sum::<f64>()
                    * tokens.max(1) as f64;
                Ok::<_, Error>(())
            },
        )?;
        self.weights.push(fit.matrix(matrix, MEASURED)?);
        Ok(())
    }
}
