//! The forward pass. There is one: traced or timed, exact or fast, prefill or decode.

mod attention;
mod feed_forward;
mod state_space;

use super::feed::Feed;
use super::hook::Hook;
use super::network::{Block, ExtraNorm, Linear, Network, Operator};
use super::rope::Rotations;
use crate::kernels::Compute;
use crate::kernels::buffer::Buffer;
use crate::kernels::matmul::{self, Batch, RoundedInput};
use crate::kernels::routed::Routes;

/// The buffers of a pass, allocated once. Each holds one row for every token of the batch.
#[derive(Default)]
pub(crate) struct Activations {
    residual: Buffer,
    normed: Buffer,
    /// Queries, keys and values; the low-rank time step, B and C; or the router's scores, its
    /// choice and their weights.
    trio: [Buffer; 3],
    gate: Buffer,
    up: Buffer,
    /// The input of a block's last projection.
    inner: Buffer,
    block_output: Buffer,
    pub logits: Buffer,
}

/// What the operations reuse from pass to pass besides their outputs.
#[derive(Default)]
pub(crate) struct Scratch {
    rounded: RoundedInput,
    routes: Routes,
    /// For the layers without a window, and for those with one.
    rotations: [Rotations; 2],
}

pub(crate) struct Pass<'a> {
    pub network: &'a Network,
    pub compute: Compute<'a>,
    pub scratch: &'a mut Scratch,
    pub hooks: &'a mut dyn FnMut(Hook, &mut [f32]),
}

impl Pass<'_> {
    /// The feeds have been validated.
    pub fn run(mut self, feeds: &mut [Feed<'_>], state: &mut Activations) {
        let network = self.network;
        for feed in feeds.iter_mut() {
            feed.cache.append(feed.tokens, feed.positions);
        }
        let rows = feeds.iter().flat_map(|feed| {
            feed.cache.positions[feed.slots()]
                .iter()
                .map(|&position| (position, feed.cache.is_long))
        });
        let windowed = network.config.window.as_ref().map(|window| &window.rope);
        let ropes = [&network.config.rope].into_iter().chain(windowed).filter(|it| !it.is_none());
        for (rope, rotations) in ropes.zip(&mut self.scratch.rotations) {
            rotations.prepare(rope, rows.clone());
        }

        self.embed(feeds, &mut state.residual);
        for Block { layer, norm, operator, sum } in &network.blocks {
            self.norm(norm.0.at(*layer), &norm.1, &state.residual, &mut state.normed);
            match operator {
                Operator::Attention(weights) => self.attention(*layer, weights, feeds, state),
                Operator::Selective(weights) => self.state_space(*layer, weights, feeds, state),
                Operator::Dense(weights) => self.dense(*layer, weights, state),
                Operator::Mixture(weights) => self.mixture(*layer, weights, state),
            }
            self.add_to_residual(sum.at(*layer), state);
        }
        self.output(feeds, state);
    }

    fn embed(&mut self, feeds: &[Feed<'_>], residual: &mut Buffer) {
        let (embedding, exact) = (&self.network.embedding, self.compute.exact);
        let tokens: Vec<u32> = feeds.iter().flat_map(|feed| feed.tokens).copied().collect();
        let residual = residual.sized(tokens.len() * embedding.columns());
        self.compute.for_rows(residual, embedding.columns(), |row, out| match exact {
            true => embedding.read_row(tokens[row] as usize, out),
            false => embedding.read_resident_row(tokens[row] as usize, out),
        });
        let scale = self.network.config.embedding_scale();
        if scale != 1.0 {
            residual.iter_mut().for_each(|value| *value *= scale);
        }
        (self.hooks)(Hook::EMBED, residual);
    }

    /// Runs the end of the model on just the rows whose logits are wanted.
    fn output(&mut self, feeds: &[Feed<'_>], state: &mut Activations) {
        let (network, width) = (self.network, self.network.config.hidden_size);
        let (mut end, mut kept) = (0, 0);
        for feed in feeds {
            let wanted = feed.rows_with_logits() * width;
            end += feed.tokens.len() * width;
            state.residual.copy_within(end - wanted..end, kept);
            kept += wanted;
        }
        if kept == 0 {
            state.logits.sized(0);
            return;
        }
        self.norm(
            Hook::FINAL_NORM,
            &network.final_norm,
            &state.residual[..kept],
            &mut state.normed,
        );
        self.project(&state.normed, [(Hook::LOGITS, &network.output, &mut state.logits)]);
    }

    /// Each stretch of the weights' length is normalised alone: a token's row, or one head.
    fn norm(&mut self, hook: Hook, weight: &[f32], input: &[f32], out: &mut Buffer) {
        let (isa, epsilon, width) =
            (self.compute.isa, self.network.config.norm_epsilon, weight.len());
        self.compute.for_rows(out.sized(input.len()), width, |row, out| {
            isa.rms_norm(&input[row * width..][..width], weight, epsilon, out);
        });
        (self.hooks)(hook, out);
    }

    /// A norm that only some models have, in place.
    fn extra_norm(
        &mut self,
        hook: Hook,
        weight: &ExtraNorm,
        rows: &mut Buffer,
        spare: &mut Buffer,
    ) {
        if let Some(weight) = weight {
            self.norm(hook, weight, rows, spare);
            std::mem::swap(rows, spare);
        }
    }

    /// Projections of one input run as one job, which rounds the input once.
    fn project<const N: usize>(
        &mut self,
        input: &[f32],
        mut outputs: [(Hook, &Linear, &mut Buffer); N],
    ) {
        let products = outputs.each_mut().map(|(_, Linear { weights, .. }, out)| {
            (weights, out.sized(input.len() / weights.columns() * weights.rows()))
        });
        matmul::multiply(self.compute, &mut self.scratch.rounded, &mut [Batch { input, products }]);
        for (hook, linear, out) in outputs {
            if let Some(bias) = &linear.bias {
                self.compute.for_rows(out, bias.len(), |_, out| add(out, bias));
            }
            if let Some(cap) = self.network.config.logit_cap.filter(|_| hook == Hook::LOGITS) {
                let isa = self.compute.isa;
                self.compute.for_rows(out, linear.weights.rows(), |_, out| isa.soft_cap(out, cap));
            }
            (self.hooks)(hook, out);
        }
    }

    fn add_to_residual(&mut self, hook: Hook, state: &mut Activations) {
        let (change, width) = (&state.block_output[..], self.network.config.hidden_size);
        self.compute
            .for_rows(&mut state.residual, width, |row, out| add(out, &change[row * width..]));
        (self.hooks)(hook, &mut state.residual);
    }
}

fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}
