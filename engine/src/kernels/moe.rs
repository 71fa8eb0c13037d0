//! A mixture of experts: choosing them, and the matmuls with their matrices. Tokens are grouped by
//! expert, so that a matrix is read once for all its tokens, and never if it has none.

use super::Compute;
use super::buffer::Buffer;
use super::isa::Isa;
use super::matmul::{self, Batch, QuantizedInput};
use super::rowwise::{sigmoid, softplus};
use crate::format::tensor::Tensor;
use crate::graph::{Routing, Scoring};

/// A *choice* is one token's use of one expert. They are numbered token by token.
#[derive(Default)]
pub(crate) struct Routes {
    /// Each choice's expert.
    experts: Vec<usize>,
    /// The choices, sorted by expert.
    sorted: Vec<usize>,
    /// Where each choice is among those.
    places: Vec<usize>,
    sorted_input: Buffer,
    sorted_outputs: [Buffer; 2],
}

impl Routes {
    pub fn plan(&mut self, experts: Vec<usize>) {
        self.sorted = (0..experts.len()).collect();
        self.sorted.sort_by_key(|&choice| experts[choice]);
        self.places.resize(experts.len(), 0);
        self.sorted.iter().enumerate().for_each(|(place, &choice)| self.places[choice] = place);
        self.experts = experts;
    }

    /// `input` has a row for each token or for each choice. Each output gets one for each choice.
    pub fn matmul<const N: usize>(
        &mut self,
        compute: Compute<'_>,
        input: &[f32],
        quantized: &mut QuantizedInput,
        matmuls: [(&[Tensor], &mut Buffer); N],
    ) {
        let Self { experts, sorted, places, sorted_input, sorted_outputs } = self;
        let weights = matmuls.each_ref().map(|(by_expert, _)| *by_expert);
        let rows = weights[0][0].rows();
        let columns = weights[0][0].columns();
        let sharing = sorted.len() * columns / input.len();
        compute.for_rows(sorted_input.sized(sorted.len() * columns), columns, |place, out| {
            out.copy_from_slice(&input[sorted[place] / sharing * columns..][..columns]);
        });

        let mut inputs = &sorted_input[..];
        let mut outputs = sorted_outputs.each_mut().map(|out| out.sized(sorted.len() * rows));
        let batch = |choices: &[usize]| Batch::<N> {
            input: inputs.split_off(..choices.len() * columns).expect("it was sized"),
            matmuls: std::array::from_fn(|index| {
                let out = outputs[index].split_off_mut(..choices.len() * rows);
                (&weights[index][experts[choices[0]]], out.expect("it was sized"))
            }),
        };
        let mut batches: Vec<_> =
            sorted.chunk_by(|&a, &b| experts[a] == experts[b]).map(batch).collect();
        matmul::matmul(compute, quantized, &mut batches);

        for ((_, out), found) in matmuls.into_iter().zip(&*sorted_outputs) {
            compute.for_rows(out.sized(found.len()), rows, |choice, out| {
                out.copy_from_slice(&found[places[choice] * rows..][..rows]);
            });
        }
    }
}

/// The places of the greatest scores, in rising order. Of equal scores, the earlier wins.
pub(crate) fn top_k(scores: &[f32], out: &mut [f32]) {
    let mut experts: Vec<usize> = (0..scores.len()).collect();
    experts.select_nth_unstable_by(out.len() - 1, |&a, &b| {
        scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
    });
    experts[..out.len()].sort_unstable();
    out.iter_mut().zip(experts).for_each(|(out, expert)| *out = expert as f32);
}

/// A router's output as a score. A softmax is left to the caller, and keeps the order.
fn score(scoring: Scoring, output: f32) -> f32 {
    match scoring {
        Scoring::Softmax => output,
        Scoring::Sigmoid => sigmoid(output),
        Scoring::SqrtSoftplus => softplus(output).sqrt(),
    }
}

/// One token's experts, from its router's outputs. `bias` may be empty.
pub(crate) fn choose(routing: Routing, bias: &[f32], outputs: &[f32], out: &mut [f32]) {
    let mut merits: Vec<_> = outputs.iter().map(|&it| score(routing.scoring, it)).collect();
    merits.iter_mut().zip(bias).for_each(|(merit, bias)| *merit += bias);
    if routing.groups_used < routing.groups {
        let size = merits.len() / routing.groups;
        let merit = |group: &[f32]| {
            let [best, second] = group.iter().fold([f32::MIN; 2], |[best, second], &merit| {
                [best.max(merit), second.max(best.min(merit))]
            });
            if routing.scoring == Scoring::Softmax { best } else { best + second }
        };
        let mut kept = vec![0.0; routing.groups_used];
        top_k(&Vec::from_iter(merits.chunks(size).map(merit)), &mut kept);
        let groups = merits.chunks_mut(size).enumerate();
        for (_, group) in groups.filter(|(index, _)| !kept.contains(&(*index as f32))) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    top_k(&merits, out);
}

/// A hook may have replaced an expert's number by any value.
pub(crate) fn expert_of(number: f32, count: usize) -> usize {
    (number as usize).min(count - 1)
}

/// One token's scores at the chosen experts, scaled to add up to 1 if it `normalises`.
pub(crate) fn routing_weights(
    isa: &dyn Isa,
    scores: &[f32],
    chosen: &[f32],
    routing: Routing,
    normalises: bool,
    out: &mut [f32],
) {
    let gather = |from: &[f32], out: &mut [f32]| {
        out.iter_mut()
            .zip(chosen)
            .for_each(|(out, &number)| *out = from[expert_of(number, from.len())]);
    };
    let total = if routing.scoring != Scoring::Softmax {
        gather(scores, out);
        out.iter_mut().for_each(|weight| *weight = score(routing.scoring, *weight));
        if normalises { out.iter().sum::<f32>() + routing.epsilon } else { 1.0 }
    } else if normalises {
        gather(scores, out);
        let (_, total) = isa.exponentiate(out);
        total
    } else {
        let mut all = scores.to_vec();
        let (_, total) = isa.exponentiate(&mut all);
        gather(&all, out);
        total
    };
    out.iter_mut().for_each(|weight| *weight = *weight / total * routing.scale);
}
