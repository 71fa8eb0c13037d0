//! Predicts what each matrix would cost in KL divergence, in each type that it could get.
//!
//! A matrix is calibrated to one type, and its divergence is measured. In another type, that is taken
//! to grow with the mean square error of the matrix's output.

use std::collections::BTreeMap;

use rayon::prelude::*;
use tokscope_base::{Error, Result};
use tokscope_engine::internal::{FileTensor, Op};
use tokscope_engine::{DType, Model, Node, Tensor};

use crate::divergence::{Probe, work_of};
use crate::fit::Fit;
use crate::hessian::{GROUP, Hessian, Moments};
use crate::layout::Layout;
use crate::progress::{Meter, Phase};
use crate::stream::{Stream, matmul_groups, not_finite, runner_for};
use crate::text::Calibration;

/// How many windows give the divergences, and their length.
const PROBE_WINDOWS: usize = 6;
const PROBE_TOKENS: usize = 64;
/// The same for the Hessians.
const HESSIAN_WINDOWS: usize = 16;
const HESSIAN_TOKENS: usize = 192;
/// Rows of a matrix that are rounded to every type, to compare the types.
const SAMPLE_ROWS: usize = 32;

/// A number for each type that a tensor can have.
pub type ByType = BTreeMap<DType, f64>;

/// The quantized types that its rows allow, and a float of 16 bits, whose loss is taken as nothing.
pub fn types_for(tensor: &FileTensor) -> Vec<DType> {
    let fits =
        |it: &DType| it.scheme().is_some() && tensor.columns().is_multiple_of(it.block_len());
    let float =
        if tensor.parts[0].tensor.dtype() == DType::BF16 { DType::BF16 } else { DType::F16 };
    DType::ALL.into_iter().filter(fits).chain([float]).collect()
}

/// The divergences of the tensors whose indices are `wanted`, by index.
pub fn predict(
    model: &Model,
    text: &Calibration,
    tensors: &[FileTensor],
    wanted: &[usize],
    meter: &mut Meter<'_>,
) -> Result<BTreeMap<usize, ByType>> {
    let graph = model.graph();
    let layout = Layout::new(graph, tensors);
    let tensor_of =
        |node| layout.slot(node, 0).map(|it| it.tensor).filter(|it| wanted.contains(it));
    // Gemma 4 has a second table. One that is tied is measured as the output matrix.
    let tied = graph.logits().is_tied.then(|| graph.token_embedding().id);
    let is_table = |node: &&Node| matches!(node.op, Op::Embedding { .. }) && tied != Some(node.id);
    let tables = graph.nodes().iter().filter(is_table).map(std::slice::from_ref);
    let groups: Vec<_> = tables.chain(matmul_groups(graph)).collect();
    let nodes = groups.iter().copied().flatten().filter(|node| tensor_of(node).is_some());
    meter.start(Phase::Measuring, nodes.map(|node| work_of(model, node)).sum());
    let mut probe = Probe::new(model, &text.sample(PROBE_WINDOWS, PROBE_TOKENS))?;
    let mut stream = Stream::new(&text.sample(HESSIAN_WINDOWS, HESSIAN_TOKENS));
    let runner = runner_for(model)?;
    let mut all = BTreeMap::<usize, ByType>::new();
    for group in groups {
        let (first, columns) = (&group[0], group[0].weights[0].columns());
        let start = |node| tensor_of(node).map(|it| Estimate::new(node, it, &tensors[it]));
        let mut estimates: Vec<_> = group.iter().filter_map(start).collect();
        let has_choices = !estimates.is_empty() && columns.is_multiple_of(GROUP);
        if has_choices && first.op.is_matmul() {
            stream.go_to(&runner, graph.nodes(), first.id.index());
            for expert in 0..first.weights.len() {
                let inputs = stream.inputs_of(graph, first, expert);
                let moments = Moments::new(&inputs, columns).ok_or_else(|| not_finite(first))?;
                let hessian = moments.into_hessian(first.is_tied);
                estimates.iter_mut().try_for_each(|it| it.add(expert, &hessian, inputs.len()))?;
            }
        } else if has_choices {
            estimates[0].add(0, &Hessian::identity(columns), 1)?;
        }
        for estimate in estimates {
            let sums = all.entry(estimate.tensor).or_default();
            for (dtype, divergence) in estimate.divergences(&mut probe)? {
                *sums.entry(dtype).or_default() += divergence;
            }
            meter.advance(work_of(model, estimate.node));
        }
    }
    Ok(all)
}

/// A node's matrices in the type that is measured, and their output's error in each type.
struct Estimate<'a> {
    node: &'a Node,
    tensor: usize,
    measured: DType,
    weights: Vec<Tensor>,
    losses: ByType,
}

impl<'a> Estimate<'a> {
    fn new(node: &'a Node, index: usize, tensor: &FileTensor) -> Self {
        // Both fit every row that can be quantized. A matrix's own type would lose nothing.
        let measured =
            if node.weights[0].dtype() == DType::Q4_0 { DType::IQ4_NL } else { DType::Q4_0 };
        let losses = types_for(tensor).into_iter().map(|dtype| (dtype, 0.0)).collect();
        Self { node, tensor: index, measured, weights: Vec::new(), losses }
    }

    fn add(&mut self, expert: usize, hessian: &Hessian, tokens: usize) -> Result<()> {
        let (matrix, fit) = (&self.node.weights[expert], Fit::uncorrected(hessian));
        let rows: Vec<_> =
            (0..matrix.rows()).step_by(matrix.rows().div_ceil(SAMPLE_ROWS)).collect();
        let is_rounded = |dtype: DType| dtype.scheme().is_some() && dtype != matrix.dtype();
        let rounded_types = self.losses.par_iter_mut().filter(|(dtype, _)| is_rounded(**dtype));
        rounded_types.try_for_each(|(dtype, loss)| {
            let per_token: f32 = fit.rows(matrix, &rows, *dtype)?.iter().map(|row| row.loss).sum();
            *loss += f64::from(per_token) * tokens as f64;
            Ok::<_, Error>(())
        })?;
        self.weights.push(fit.matrix(matrix, self.measured)?);
        Ok(())
    }

    fn divergences(&self, probe: &mut Probe<'_>) -> Result<ByType> {
        let per_loss = match self.losses.get(&self.measured).filter(|loss| loss.is_normal()) {
            Some(loss) => probe.cost_of(self.node, &self.weights)? / loss,
            None => 0.0,
        };
        Ok(self.losses.iter().map(|(&dtype, loss)| (dtype, per_loss * loss)).collect())
    }
}
