//! Mamba's block: a causal convolution, and a scan whose parameters depend on the input.

use super::{Activations, Pass};
use crate::kernels::recurrence::{Memory, Selection};
use crate::model::feed::Feed;
use crate::model::hook::Point;
use crate::model::network::Selective;

impl Pass<'_> {
    pub(super) fn state_space(
        &mut self,
        layer: usize,
        weights: &Selective,
        feeds: &mut [Feed<'_>],
        state: &mut Activations,
    ) {
        use Point::*;
        let Activations { normed, trio, gate, up: input, inner, block_output, .. } = state;
        let mut memories: Vec<Memory<'_>> = feeds
            .iter_mut()
            .map(|feed| feed.cache.states.layer(weights.rank, feed.tokens.len()))
            .collect();
        self.project(
            normed,
            [(SsmIn.at(layer), &weights.input, inner), (SsmGate.at(layer), &weights.gate, gate)],
        );
        weights.convolution.apply(self.compute, &mut memories, inner, input.sized(inner.len()));
        (self.hooks)(SsmConv.at(layer), input);

        let ([low, b, c], [to_low, to_b, to_c]) = (&mut *trio, &weights.selectors);
        self.project(
            input,
            [
                (SsmDtLow.at(layer), to_low, low),
                (SsmB.at(layer), to_b, b),
                (SsmC.at(layer), to_c, c),
            ],
        );
        let norms = [SsmDtNorm, SsmBNorm, SsmCNorm].into_iter().zip(&weights.selector_norms);
        for ((point, weight), rows) in norms.zip(&mut *trio) {
            self.extra_norm(point.at(layer), weight, rows, normed);
        }
        let ([low, b, c], steps) = (trio, normed);
        self.project(low, [(SsmDt.at(layer), &weights.step, steps)]);

        weights.decay.scan(
            self.compute,
            &mut memories,
            Selection { input, steps, gate, b, c },
            inner,
        );
        (self.hooks)(SsmScan.at(layer), inner);
        self.project(inner, [(SsmOut.at(layer), &weights.output, block_output)]);
    }
}
