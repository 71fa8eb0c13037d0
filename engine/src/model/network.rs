//! A model's weights, arranged as the forward pass uses them.

use super::config::Config;
use super::hook::{Hook, Point};
use crate::error::Result;
use crate::kernels::tensor::Tensor;

/// A tensor, named after the hook whose operation uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot {
    pub hook: Hook,
    pub is_bias: bool,
}

/// A checkpoint, from which tensors are taken with their shapes checked.
pub(crate) trait TensorSource {
    /// Whether the model has a tensor that only some have: a bias, or an untied output matrix.
    fn has(&self, slot: Slot) -> bool;

    /// `shape` is `[rows, columns]` or `[length]`.
    fn take(&mut self, slot: Slot, shape: &[usize]) -> Result<Tensor>;
}

pub(crate) struct Linear {
    pub weights: Tensor,
    pub bias: Option<Vec<f32>>,
}

pub(crate) struct Attention {
    pub norm: Vec<f32>,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub query_norm: Option<Vec<f32>>,
    pub key_norm: Option<Vec<f32>>,
    pub output: Linear,
    pub output_norm: Option<Vec<f32>>,
}

pub(crate) struct FeedForward {
    pub norm: Vec<f32>,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub output_norm: Option<Vec<f32>>,
}

pub(crate) struct Layer {
    pub attention: Attention,
    pub feed_forward: FeedForward,
}

pub(crate) struct Network {
    pub config: Config,
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub final_norm: Vec<f32>,
    pub output: Linear,
    /// Every tensor once, in the order of use.
    pub tensors: Vec<(Slot, Tensor)>,
}

impl Network {
    pub fn assemble(config: Config, source: &mut dyn TensorSource) -> Result<Self> {
        let mut parts = Assembler { config: &config, source, tensors: Vec::new() };
        let embedding =
            parts.take(weight_of(Hook::EMBED), &[config.vocab_size, config.hidden_size])?;
        let layers = (0..config.layers).map(|layer| parts.layer(layer)).collect::<Result<_>>()?;
        let final_norm = parts.norm(Hook::FINAL_NORM)?;
        let output = match parts.source.has(weight_of(Hook::LOGITS)) {
            true => parts.linear(Hook::LOGITS, Point::FinalNorm)?,
            false => Linear { weights: embedding.clone(), bias: None },
        };
        let tensors = parts.tensors;
        Ok(Self { config, embedding, layers, final_norm, output, tensors })
    }

    pub fn tensor(&self, slot: Slot) -> Option<&Tensor> {
        let index = self.tensors.binary_search_by_key(&slot, |(slot, _)| *slot).ok()?;
        Some(&self.tensors[index].1)
    }

    /// The matrices that the pass multiplies, in that order.
    pub fn matrices(&self) -> Vec<&Tensor> {
        let layers = self.layers.iter().flat_map(|Layer { attention: a, feed_forward: f }| {
            [&a.query, &a.key, &a.value, &a.output, &f.gate, &f.up, &f.down]
        });
        layers.chain([&self.output]).map(|linear| &linear.weights).collect()
    }
}

pub(crate) fn weight_of(hook: Hook) -> Slot {
    Slot { hook, is_bias: false }
}

struct Assembler<'a> {
    config: &'a Config,
    source: &'a mut dyn TensorSource,
    tensors: Vec<(Slot, Tensor)>,
}

impl Assembler<'_> {
    fn layer(&mut self, layer: usize) -> Result<Layer> {
        use Point::*;
        let attention = Attention {
            norm: self.norm(AttnNorm.at(layer))?,
            query: self.linear(Q.at(layer), AttnNorm)?,
            key: self.linear(K.at(layer), AttnNorm)?,
            value: self.linear(V.at(layer), AttnNorm)?,
            query_norm: self.extra_norm(QNorm.at(layer), self.config.head_dim)?,
            key_norm: self.extra_norm(KNorm.at(layer), self.config.head_dim)?,
            output: self.linear(AttnOut.at(layer), Attn)?,
            output_norm: self.extra_norm(AttnOutNorm.at(layer), self.config.hidden_size)?,
        };
        let feed_forward = FeedForward {
            norm: self.norm(FfnNorm.at(layer))?,
            gate: self.linear(FfnGate.at(layer), FfnNorm)?,
            up: self.linear(FfnUp.at(layer), FfnNorm)?,
            down: self.linear(FfnOut.at(layer), FfnAct)?,
            output_norm: self.extra_norm(FfnOutNorm.at(layer), self.config.hidden_size)?,
        };
        Ok(Layer { attention, feed_forward })
    }

    fn norm(&mut self, hook: Hook) -> Result<Vec<f32>> {
        self.vector(weight_of(hook))
    }

    fn extra_norm(&mut self, hook: Hook, len: usize) -> Result<Option<Vec<f32>>> {
        let is_there = self.config.has(hook.point());
        is_there.then(|| Ok(self.take(weight_of(hook), &[len])?.to_vec())).transpose()
    }

    fn linear(&mut self, hook: Hook, input: Point) -> Result<Linear> {
        let shape = [self.config.width(hook.point()), self.config.width(input)];
        let weights = self.take(weight_of(hook), &shape)?;
        let slot = Slot { hook, is_bias: true };
        let bias = self.source.has(slot).then(|| self.vector(slot)).transpose()?;
        Ok(Linear { weights, bias })
    }

    fn vector(&mut self, slot: Slot) -> Result<Vec<f32>> {
        Ok(self.take(slot, &[self.config.width(slot.hook.point())])?.to_vec())
    }

    fn take(&mut self, slot: Slot, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.source.take(slot, shape)?;
        self.tensors.push((slot, tensor.clone()));
        Ok(tensor)
    }
}
