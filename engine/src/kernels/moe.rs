//! A mixture of experts: choosing them, and the matmuls with their matrices. Tokens are grouped by
//! expert, so that a matrix is read once for all its tokens, and never if it has none.

use super::Compute;
use super::buffer::Buffer;
use super::isa::Isa;
use super::matmul::{self, Batch, QuantizedInput};
use crate::format::tensor::Tensor;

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

/// A hook may have replaced an expert's number by any value.
pub(crate) fn expert_of(number: f32, count: usize) -> usize {
    (number as usize).min(count - 1)
}

/// The softmax of one token's scores at the chosen experts: over those alone if it `normalises`.
pub(crate) fn routing_weights(
    isa: &dyn Isa,
    scores: &[f32],
    chosen: &[f32],
    normalises: bool,
    out: &mut [f32],
) {
    let gather = |from: &[f32], out: &mut [f32]| {
        out.iter_mut()
            .zip(chosen)
            .for_each(|(out, &number)| *out = from[expert_of(number, from.len())]);
    };
    let total = if normalises {
        gather(scores, out);
        let (_, total) = isa.exponentiate(out);
        total
    } else {
        let mut all = scores.to_vec();
        let (_, total) = isa.exponentiate(&mut all);
        gather(&all, out);
        total
    };
    out.iter_mut().for_each(|weight| *weight /= total);
}
