//! Fits a file's matrices in the order in which they run, each on the outputs of those that are
//! quantized already.

use tokscope_base::Result;
use tokscope_engine::Model;
use tokscope_engine::internal::{GgufOutput, Op};

use crate::correction::Correction;
use crate::fit::Fit;
use crate::hessian::{Hessian, Moments};
use crate::layout::{Layout, weights_in};
use crate::progress::{Meter, Phase};
use crate::stream::{Stream, matmul_groups, not_finite, runner_for};
use crate::text::Calibration;

pub fn calibrate(
    model: &Model,
    text: &Calibration,
    output: &mut GgufOutput,
    meter: &mut Meter<'_>,
) -> Result<()> {
    let graph = model.graph();
    let layout = Layout::new(graph, output.tensors());
    let embedding = graph.token_embedding();
    let runner = runner_for(model)?;
    let mut nodes = graph.nodes().to_vec();
    let mut original = Stream::new(&text.windows);
    let mut quantized = original.clone();
    meter.start(Phase::Calibrating, matmul_groups(graph).map(weights_in).sum());

    // It is the one matrix with no input. If it is tied, it waits for the output's.
    if !graph.logits().is_tied
        && let Some(slot) = layout.to_fit(embedding, 0)
    {
        let table = &embedding.weights[0];
        let fitted =
            Fit::uncorrected(&Hessian::identity(table.columns())).matrix(table, slot.dtype)?;
        output.put(slot.tensor, slot.part, &fitted)?;
        nodes[0].weights[0] = fitted;
    }
    let mut passed = 0;
    for group in matmul_groups(graph) {
        let first = &group[0];
        quantized.go_to(&runner, &nodes, first.id.index());
        // Quantized weights are needed only until the stream has passed them.
        nodes[passed..first.id.index()].iter_mut().for_each(|node| node.weights.clear());
        passed = first.id.index();
        for expert in 0..first.weights.len() {
            let slots: Vec<_> = group
                .iter()
                .filter_map(|node| Some((node, layout.to_fit(node, expert)?)))
                .collect();
            if slots.is_empty() {
                continue;
            }
            let inputs = quantized.inputs_of(graph, first, expert);
            let moments = Moments::new(&inputs, first.weights[0].columns())
                .ok_or_else(|| not_finite(first))?;
            // The two streams may choose different experts, and correcting a tied output matrix
            // would spoil it as the embedding.
            let correction = (matches!(first.op, Op::Matmul { .. }) && !first.is_tied).then(|| {
                Correction::fit(graph, group, &mut original, &quantized, &runner, &moments)
            });
            let fit = Fit {
                hessian: &moments.into_hessian(first.is_tied),
                correction: correction.as_ref(),
            };
            for (node, slot) in slots {
                let fitted = fit.matrix(&node.weights[expert], slot.dtype)?;
                output.put(slot.tensor, slot.part, &fitted)?;
                nodes[node.id.index()].weights[expert] = fitted;
            }
        }
        meter.advance(weights_in(group));
    }
    Ok(())
}
