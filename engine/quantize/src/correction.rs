//! Lets a matrix make up for the matrices that were quantized before it.
//!
//! The same text goes through the original and through the quantized layers. Part of the gap between
//! the two can be predicted from a matrix's input, and that part is added to its weights.

use ndarray::{Array2, ArrayView2, Axis};
use tokscope_engine::internal::{Op, StageRunner};
use tokscope_engine::{Graph, Node};

use crate::hessian::Moments;
use crate::stream::Stream;

/// No token's gap counts for more than this many times the median. Those of attention sinks are
/// hundreds of times as large, and would decide the fit.
const LARGEST_GAP: f32 = 3.0;

/// What to add to the weights of a group of matmuls.
pub enum Correction {
    /// This, to a single matmul.
    OfOutput(Array2<f32>),
    /// Each one's weights times this. It is the smaller matrix where the outputs are wide.
    OfInput(Array2<f32>),
}

impl Correction {
    /// `quantized` stands before the group, and `original` no further.
    pub fn fit(
        graph: &Graph,
        group: &[Node],
        original: &mut Stream,
        quantized: &Stream,
        runner: &StageRunner,
        moments: &Moments<'_>,
    ) -> Self {
        let (nodes, first) = (graph.nodes(), &group[0]);
        let next = nodes.get(first.id.index() + 1);
        // A matmul that adds to the residual stream can also mend the stream's own drift.
        let sum = next.filter(|it| it.op == Op::Add && it.inputs.contains(&first.id));
        let is_narrow = group.len() == 1 && first.width < first.weights[0].columns();
        let Some(output) = sum.or(is_narrow.then_some(first)) else {
            original.go_to(runner, nodes, first.id.index());
            let gaps = gaps(&graph[first.inputs[0]], original, quantized);
            return Self::OfInput(moments.regress(gaps.view()));
        };
        let mut uncorrected = quantized.clone();
        for stream in [&mut *original, &mut uncorrected] {
            stream.go_to(runner, nodes, output.id.index() + 1);
        }
        Self::OfOutput(moments.regress(gaps(output, original, &uncorrected).view()))
    }

    /// For the rows of these numbers, which hold `weights`.
    pub fn of_rows(&self, rows: &[usize], weights: ArrayView2<f32>) -> Array2<f32> {
        match self {
            Self::OfOutput(change) => change.select(Axis(0), rows),
            Self::OfInput(gap) => weights.dot(gap),
        }
    }
}

/// What the original has more at a hook, with a row for each token.
fn gaps(hook: &Node, original: &Stream, quantized: &Stream) -> Array2<f32> {
    let [ours, theirs] = [quantized, original].map(|it| it.rows(hook.id, hook.width).flatten());
    let values: Vec<_> = theirs.zip(ours).map(|(theirs, ours)| theirs - ours).collect();
    let shape = (values.len() / hook.width, hook.width);
    let mut gaps = Array2::from_shape_vec(shape, values).expect("hooks have whole rows");
    let lengths: Vec<_> = gaps.outer_iter().map(|gap| gap.dot(&gap).sqrt()).collect();
    let median = *lengths.clone().select_nth_unstable_by(lengths.len() / 2, f32::total_cmp).1;
    for (mut gap, length) in gaps.outer_iter_mut().zip(lengths) {
        if length > LARGEST_GAP * median {
            gap *= LARGEST_GAP * median / length;
        }
    }
    gaps
}
