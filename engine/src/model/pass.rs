//! The forward pass. There is one: traced or timed, exact or fast, prefill or decode.

use super::cache::KvCache;
use super::family::Activation;
use super::hook::{Hook, Point};
use super::network::{Attention, FeedForward, Linear, Network};
use super::rope::Rotations;
use crate::kernels::Compute;
use crate::kernels::attention::{self, Heads, Sequence};
use crate::kernels::buffer::Buffer;
use crate::kernels::kv::with_pages;
use crate::kernels::matmul::{self, RoundedInput};

/// Which tokens of a [`Feed`] get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the tokens only fill the cache.
    None,
    /// The last, which is all that generation needs.
    Last,
    /// Every token.
    All,
}

/// The next tokens of one sequence. A step takes one feed for each sequence in the batch.
#[derive(Debug)]
pub struct Feed<'a> {
    pub(crate) cache: &'a mut KvCache,
    pub(crate) tokens: &'a [u32],
    pub(crate) positions: Option<&'a [u32]>,
    logits: Logits,
}

impl<'a> Feed<'a> {
    /// Appends `tokens` to `cache`, asking for the last one's logits.
    pub fn new(cache: &'a mut KvCache, tokens: &'a [u32]) -> Self {
        Self { cache, tokens, positions: None, logits: Logits::Last }
    }

    /// Chooses which tokens get logits.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// Gives each token a position for the rotary embedding, in place of its index in the cache.
    pub fn positions(self, positions: &'a [u32]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Where the tokens go in the cache, once it has grown for them.
    fn slots(&self) -> std::ops::Range<usize> {
        self.cache.len() - self.tokens.len()..self.cache.len()
    }

    fn rows_with_logits(&self) -> usize {
        match self.logits {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All => self.tokens.len(),
        }
    }
}

/// The buffers of a pass, allocated once. Each holds one row for every token of the batch.
#[derive(Default)]
pub(crate) struct Activations {
    residual: Buffer,
    normed: Buffer,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    gate: Buffer,
    up: Buffer,
    /// The heads' outputs or the gated activations: the input of a block's last projection.
    inner: Buffer,
    block_output: Buffer,
    pub logits: Buffer,
}

/// What the operations reuse from pass to pass besides their outputs.
#[derive(Default)]
pub(crate) struct Scratch {
    rounded: RoundedInput,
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
        for (rope, rotations) in
            [&network.config.rope].into_iter().chain(windowed).zip(&mut self.scratch.rotations)
        {
            rotations.prepare(rope, rows.clone());
        }

        self.embed(feeds, &mut state.residual);
        for (index, layer) in network.layers.iter().enumerate() {
            self.attention(index, &layer.attention, feeds, state);
            self.add_to_residual(Point::ResidMid.at(index), state);
            self.feed_forward(index, &layer.feed_forward, state);
            self.add_to_residual(Point::ResidPost.at(index), state);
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

    fn attention(
        &mut self,
        layer: usize,
        weights: &Attention,
        feeds: &mut [Feed<'_>],
        state: &mut Activations,
    ) {
        let config = &self.network.config;
        self.norm(Point::AttnNorm.at(layer), &weights.norm, &state.residual, &mut state.normed);
        self.project(
            &state.normed,
            [
                (Point::Q.at(layer), &weights.query, &mut state.queries),
                (Point::K.at(layer), &weights.key, &mut state.keys),
                (Point::V.at(layer), &weights.value, &mut state.values),
            ],
        );
        let (window, spare) = (config.window_at(layer), &mut state.normed);
        self.extra_norm(Point::QNorm.at(layer), &weights.query_norm, &mut state.queries, spare);
        self.extra_norm(Point::KNorm.at(layer), &weights.key_norm, &mut state.keys, spare);
        self.rotate(Point::QRope.at(layer), window.is_some(), &mut state.queries);
        self.rotate(Point::KRope.at(layer), window.is_some(), &mut state.keys);

        let mut start = 0;
        for feed in feeds.iter_mut() {
            let (first, rows) =
                (feed.slots().start, start..start + feed.tokens.len() * config.width(Point::K));
            let (keys, values) = (&state.keys[rows.clone()], &state.values[rows.clone()]);
            with_pages!(&mut feed.cache.store, pages => pages.store(layer, first, keys, values));
            start = rows.end;
        }
        let sequences: Vec<_> = feeds
            .iter()
            .map(|feed| Sequence { store: &feed.cache.store, slots: feed.slots() })
            .collect();
        let heads = Heads {
            query: config.heads,
            key_value: config.kv_heads,
            dim: config.head_dim,
            scale: config.attention_scale,
            window: window.map_or(usize::MAX, |window| window.tokens),
            score_cap: config.score_cap,
        };
        let mixed = state.inner.sized(state.queries.len());
        attention::attend(self.compute, heads, layer, &sequences, &state.queries, mixed);
        (self.hooks)(Point::Attn.at(layer), mixed);

        let out = &mut state.block_output;
        self.project(mixed, [(Point::AttnOut.at(layer), &weights.output, out)]);
        self.extra_norm(Point::AttnOutNorm.at(layer), &weights.output_norm, out, &mut state.normed);
    }

    fn feed_forward(&mut self, layer: usize, weights: &FeedForward, state: &mut Activations) {
        self.norm(Point::FfnNorm.at(layer), &weights.norm, &state.residual, &mut state.normed);
        self.project(
            &state.normed,
            [
                (Point::FfnGate.at(layer), &weights.gate, &mut state.gate),
                (Point::FfnUp.at(layer), &weights.up, &mut state.up),
            ],
        );
        let (isa, width) = (self.compute.isa, self.network.config.ffn_size);
        let (gate, up, activation) =
            (&state.gate[..], &state.up[..], self.network.config.family.activation());
        let gated = state.inner.sized(gate.len());
        self.compute.for_rows(gated, width, |row, out| {
            let (gate, up) = (&gate[row * width..][..width], &up[row * width..][..width]);
            match activation {
                Activation::Silu => isa.swiglu(gate, up, out),
                Activation::Gelu => isa.geglu(gate, up, out),
            }
        });
        (self.hooks)(Point::FfnAct.at(layer), gated);

        let out = &mut state.block_output;
        self.project(gated, [(Point::FfnOut.at(layer), &weights.down, out)]);
        self.extra_norm(Point::FfnOutNorm.at(layer), &weights.output_norm, out, &mut state.normed);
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
        weight: &Option<Vec<f32>>,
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
        matmul::multiply(self.compute, input, &mut self.scratch.rounded, products);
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

    fn rotate(&mut self, hook: Hook, has_window: bool, rows: &mut [f32]) {
        let (rotations, config) =
            (&self.scratch.rotations[usize::from(has_window)], &self.network.config);
        let width = config.width(hook.point());
        self.compute
            .for_rows(rows, width, |row, heads| rotations.apply(row, heads, config.head_dim));
        (self.hooks)(hook, rows);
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
