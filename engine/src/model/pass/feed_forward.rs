//! The feed-forward block: dense, or a mixture of experts.

use super::{Activations, Pass};
use crate::kernels::buffer::Buffer;
use crate::model::family::Activation;
use crate::model::hook::{Hook, Point};
use crate::model::network::{Dense, Mixture};

impl Pass<'_> {
    pub(super) fn dense(&mut self, layer: usize, weights: &Dense, state: &mut Activations) {
        let Activations { normed, gate, up, inner, block_output: out, .. } = state;
        self.project(
            normed,
            [
                (Point::FfnGate.at(layer), &weights.gate, gate),
                (Point::FfnUp.at(layer), &weights.up, up),
            ],
        );
        self.activate(Point::FfnAct.at(layer), gate, up, inner);
        self.project(inner, [(Point::FfnOut.at(layer), &weights.down, out)]);
        self.extra_norm(Point::FfnOutNorm.at(layer), &weights.output_norm, out, normed);
    }

    pub(super) fn mixture(&mut self, layer: usize, weights: &Mixture, state: &mut Activations) {
        self.route(layer, weights, state);
        let Activations { normed, trio: [_, _, shares], gate, up, inner, block_output, .. } = state;
        let (config, compute) = (&self.network.config, self.compute);
        let (used, hidden) = (config.width(Point::Experts), config.hidden_size);

        let (routes, rounded) = (&mut self.scratch.routes, &mut self.scratch.rounded);
        routes.multiply(compute, normed, rounded, [(&weights.gate, gate), (&weights.up, up)]);
        (self.hooks)(Point::ExpertGate.at(layer), gate);
        (self.hooks)(Point::ExpertUp.at(layer), up);
        self.activate(Point::ExpertAct.at(layer), gate, up, inner);
        let outputs = up;
        self.scratch.routes.multiply(
            compute,
            inner,
            &mut self.scratch.rounded,
            [(&weights.down, outputs)],
        );
        (self.hooks)(Point::ExpertOut.at(layer), outputs);

        let (outputs, shares) = (&outputs[..], &shares[..]);
        compute.for_rows(block_output.sized(normed.len()), hidden, |token, sums| {
            sums.fill(0.0);
            for choice in token * used..(token + 1) * used {
                for (sum, value) in sums.iter_mut().zip(&outputs[choice * hidden..]) {
                    *sum += shares[choice] * value;
                }
            }
        });
        (self.hooks)(Point::FfnOut.at(layer), block_output);
    }

    /// Chooses each token's experts and their weights.
    fn route(&mut self, layer: usize, weights: &Mixture, state: &mut Activations) {
        let (experts, isa) = (self.network.config.experts.as_ref(), self.compute.isa);
        let (experts, [scores, chosen, shares]) =
            (experts.expect("the layer has them"), &mut state.trio);
        let (count, used) = (experts.count, experts.used);
        self.project(&state.normed, [(Point::Router.at(layer), &weights.router, scores)]);

        let (rows, len) = (&scores[..], scores.len() / count * used);
        self.compute.for_rows(chosen.sized(len), used, |token, out| {
            choose(&rows[token * count..][..count], out)
        });
        (self.hooks)(Point::Experts.at(layer), chosen);
        let choices: Vec<_> =
            chosen.iter().map(|&expert| (expert as usize).min(count - 1)).collect();

        let tokens = scores.chunks_exact_mut(count).zip(choices.chunks_exact(used));
        for ((scores, choices), shares) in tokens.zip(shares.sized(len).chunks_exact_mut(used)) {
            shares.iter_mut().zip(choices).for_each(|(share, &expert)| *share = scores[expert]);
            let (_, mut total) = isa.exponentiate(shares);
            if !experts.normalises {
                total = isa.exponentiate(scores).1;
                shares.iter_mut().zip(choices).for_each(|(share, &expert)| *share = scores[expert]);
            }
            shares.iter_mut().for_each(|share| *share /= total);
        }
        (self.hooks)(Point::ExpertWeights.at(layer), shares);
        self.scratch.routes.plan(choices);
    }

    fn activate(&mut self, hook: Hook, gate: &[f32], up: &[f32], out: &mut Buffer) {
        let (isa, config) = (self.compute.isa, &self.network.config);
        let (width, activation) = (config.width(hook.point()), config.family.activation());
        self.compute.for_rows(out.sized(gate.len()), width, |row, out| {
            let (gate, up) = (&gate[row * width..][..width], &up[row * width..][..width]);
            match activation {
                Activation::Silu => isa.swiglu(gate, up, out),
                Activation::Gelu => isa.geglu(gate, up, out),
            }
        });
        (self.hooks)(hook, out);
    }
}

/// The places of the greatest scores, in rising order. Of equal scores, the earlier wins.
fn choose(scores: &[f32], out: &mut [f32]) {
    let mut experts: Vec<usize> = (0..scores.len()).collect();
    experts.select_nth_unstable_by(out.len() - 1, |&a, &b| {
        scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
    });
    experts[..out.len()].sort_unstable();
    out.iter_mut().zip(experts).for_each(|(out, expert)| *out = expert as f32);
}
