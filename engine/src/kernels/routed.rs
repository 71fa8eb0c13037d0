//! Products with experts' matrices. Tokens are grouped by expert, so that a matrix is read once
//! for all its tokens, and never if it has none.

use super::Compute;
use super::buffer::Buffer;
use super::matmul::{self, Batch, RoundedInput};
use super::tensor::Tensor;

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
    pub fn multiply<const N: usize>(
        &mut self,
        compute: Compute<'_>,
        input: &[f32],
        rounded: &mut RoundedInput,
        products: [(&[Tensor], &mut Buffer); N],
    ) {
        let Self { experts, sorted, places, sorted_input, sorted_outputs } = self;
        let (rows, columns) = (products[0].0[0].rows(), products[0].0[0].columns());
        let sharing = sorted.len() * columns / input.len();
        compute.for_rows(sorted_input.sized(sorted.len() * columns), columns, |place, out| {
            out.copy_from_slice(&input[sorted[place] / sharing * columns..][..columns]);
        });

        let mut inputs = &sorted_input[..];
        let mut outputs = sorted_outputs.each_mut().map(|out| out.sized(sorted.len() * rows));
        let batch = |choices: &[usize]| Batch::<N> {
            input: inputs.split_off(..choices.len() * columns).expect("it was sized"),
            products: std::array::from_fn(|index| {
                let out = outputs[index].split_off_mut(..choices.len() * rows);
                (&products[index].0[experts[choices[0]]], out.expect("it was sized"))
            }),
        };
        let mut batches: Vec<_> =
            sorted.chunk_by(|&a, &b| experts[a] == experts[b]).map(batch).collect();
        matmul::multiply(compute, rounded, &mut batches);

        for ((_, out), found) in products.into_iter().zip(&*sorted_outputs) {
            compute.for_rows(out.sized(found.len()), rows, |choice, out| {
                out.copy_from_slice(&found[places[choice] * rows..][..rows]);
            });
        }
    }
}
