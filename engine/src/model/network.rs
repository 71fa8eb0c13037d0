//! A model's weights, arranged as the forward pass uses them.

use super::config::Config;
use super::hook::{Hook, Point};
use crate::error::Result;
use crate::kernels::recurrence::{Convolution, Decay};
use crate::kernels::tensor::Tensor;

/// A tensor, named after the hook whose operation uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot {
    pub hook: Hook,
    pub is_bias: bool,
    /// 0 where there are no experts.
    pub expert: usize,
}

pub(crate) fn weight_of(hook: Hook) -> Slot {
    Slot { hook, is_bias: false, expert: 0 }
}

pub(crate) fn bias_of(hook: Hook) -> Slot {
    Slot { hook, is_bias: true, expert: 0 }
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

/// The weights of a norm that only some models have.
pub(crate) type ExtraNorm = Option<Vec<f32>>;

pub(crate) struct Attention {
    /// Its place among the layers with attention.
    pub rank: usize,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub query_norm: ExtraNorm,
    pub key_norm: ExtraNorm,
    pub output: Linear,
    pub output_norm: ExtraNorm,
}

pub(crate) struct Selective {
    /// Its place among the state-space layers.
    pub rank: usize,
    pub input: Linear,
    pub gate: Linear,
    pub convolution: Convolution,
    /// For the low-rank time step, B and C.
    pub selectors: [Linear; 3],
    pub selector_norms: [ExtraNorm; 3],
    pub step: Linear,
    pub decay: Decay,
    pub output: Linear,
}

pub(crate) struct Dense {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub output_norm: ExtraNorm,
}

/// Each list has a matrix for every expert.
pub(crate) struct Mixture {
    pub router: Linear,
    pub gate: Vec<Tensor>,
    pub up: Vec<Tensor>,
    pub down: Vec<Tensor>,
}

pub(crate) enum Operator {
    Attention(Box<Attention>),
    Selective(Box<Selective>),
    Dense(Box<Dense>),
    Mixture(Box<Mixture>),
}

/// Normalises the residual stream, transforms it, and adds the result to it. A layer has one or two.
pub(crate) struct Block {
    pub layer: usize,
    pub norm: (Point, Vec<f32>),
    pub operator: Operator,
    pub sum: Point,
}

pub(crate) struct Network {
    pub config: Config,
    pub embedding: Tensor,
    pub blocks: Vec<Block>,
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
        let mut blocks = Vec::new();
        for layer in 0..config.layers {
            blocks.push(parts.mixer(layer)?);
            if config.has(Point::FfnNorm.at(layer)) {
                blocks.push(parts.feed_forward(layer)?);
            }
        }
        let final_norm = parts.vector(weight_of(Hook::FINAL_NORM))?;
        let output = match parts.source.has(weight_of(Hook::LOGITS)) {
            true => parts.linear(Hook::LOGITS, Point::FinalNorm)?,
            false => Linear { weights: embedding.clone(), bias: None },
        };
        let tensors = parts.tensors;
        Ok(Self { config, embedding, blocks, final_norm, output, tensors })
    }

    pub fn tensor(&self, slot: Slot) -> Option<&Tensor> {
        let index = self.tensors.binary_search_by_key(&slot, |(slot, _)| *slot).ok()?;
        Some(&self.tensors[index].1)
    }

    /// The matrices that the pass multiplies, in that order.
    pub fn matrices(&self) -> Vec<&Tensor> {
        let in_layers = self.tensors.iter().filter(|(Slot { hook, is_bias, .. }, _)| {
            hook.layer().is_some() && hook.point().is_product() && !is_bias
        });
        in_layers.map(|(_, matrix)| matrix).chain([&self.output.weights]).collect()
    }
}

struct Assembler<'a> {
    config: &'a Config,
    source: &'a mut dyn TensorSource,
    tensors: Vec<(Slot, Tensor)>,
}

impl Assembler<'_> {
    fn mixer(&mut self, layer: usize) -> Result<Block> {
        use Point::*;
        let norm = (AttnNorm, self.vector(weight_of(AttnNorm.at(layer)))?);
        let scanning = self.config.state_space.as_ref().map_or(&[][..], |it| &it.layers);
        let operator = match scanning.binary_search(&layer) {
            Ok(rank) => Operator::Selective(self.selective(layer, rank)?.into()),
            Err(earlier) => Operator::Attention(self.attention(layer, layer - earlier)?.into()),
        };
        let sum = if self.config.has(ResidMid.at(layer)) { ResidMid } else { ResidPost };
        Ok(Block { layer, norm, operator, sum })
    }

    fn attention(&mut self, layer: usize, rank: usize) -> Result<Attention> {
        use Point::*;
        Ok(Attention {
            rank,
            query: self.linear(Q.at(layer), AttnNorm)?,
            key: self.linear(K.at(layer), AttnNorm)?,
            value: self.linear(V.at(layer), AttnNorm)?,
            query_norm: self.extra_norm(QNorm.at(layer))?,
            key_norm: self.extra_norm(KNorm.at(layer))?,
            output: self.linear(AttnOut.at(layer), Attn)?,
            output_norm: self.extra_norm(AttnOutNorm.at(layer))?,
        })
    }

    fn selective(&mut self, layer: usize, rank: usize) -> Result<Selective> {
        use Point::*;
        let sizes = self.config.state_space.as_ref().expect("the layer is one of its");
        let (conv, scan) = (SsmConv.at(layer), SsmScan.at(layer));
        Ok(Selective {
            rank,
            input: self.linear(SsmIn.at(layer), AttnNorm)?,
            gate: self.linear(SsmGate.at(layer), AttnNorm)?,
            convolution: Convolution::new(
                &self.take(weight_of(conv), &[sizes.inner_size, sizes.conv_size])?,
                self.bias(conv)?,
            ),
            selectors: [
                self.linear(SsmDtLow.at(layer), SsmConv)?,
                self.linear(SsmB.at(layer), SsmConv)?,
                self.linear(SsmC.at(layer), SsmConv)?,
            ],
            selector_norms: [
                self.extra_norm(SsmDtNorm.at(layer))?,
                self.extra_norm(SsmBNorm.at(layer))?,
                self.extra_norm(SsmCNorm.at(layer))?,
            ],
            step: self.linear(SsmDt.at(layer), SsmDtLow)?,
            decay: Decay::new(
                &self.take(weight_of(scan), &[sizes.inner_size, sizes.state_size])?,
                self.vector(bias_of(scan))?,
            ),
            output: self.linear(SsmOut.at(layer), SsmScan)?,
        })
    }

    fn feed_forward(&mut self, layer: usize) -> Result<Block> {
        use Point::*;
        let norm = (FfnNorm, self.vector(weight_of(FfnNorm.at(layer)))?);
        let operator = match &self.config.experts {
            Some(experts) if self.config.has(Router.at(layer)) => {
                let (inner, hidden) = (experts.ffn_size, self.config.hidden_size);
                Operator::Mixture(Box::new(Mixture {
                    router: self.linear(Router.at(layer), FfnNorm)?,
                    gate: self.of_experts(ExpertGate.at(layer), [inner, hidden])?,
                    up: self.of_experts(ExpertUp.at(layer), [inner, hidden])?,
                    down: self.of_experts(ExpertOut.at(layer), [hidden, inner])?,
                }))
            }
            _ => Operator::Dense(Box::new(Dense {
                gate: self.linear(FfnGate.at(layer), FfnNorm)?,
                up: self.linear(FfnUp.at(layer), FfnNorm)?,
                down: self.linear(FfnOut.at(layer), FfnAct)?,
                output_norm: self.extra_norm(FfnOutNorm.at(layer))?,
            })),
        };
        Ok(Block { layer, norm, operator, sum: ResidPost })
    }

    fn of_experts(&mut self, hook: Hook, shape: [usize; 2]) -> Result<Vec<Tensor>> {
        let experts = 0..self.config.width(Point::Router);
        experts.map(|expert| self.take(Slot { expert, ..weight_of(hook) }, &shape)).collect()
    }

    fn extra_norm(&mut self, hook: Hook) -> Result<ExtraNorm> {
        let len = match hook.point() {
            Point::QNorm | Point::KNorm => self.config.head_dim,
            point => self.config.width(point),
        };
        self.config.has(hook).then(|| Ok(self.take(weight_of(hook), &[len])?.to_vec())).transpose()
    }

    fn linear(&mut self, hook: Hook, input: Point) -> Result<Linear> {
        let shape = [self.config.width(hook.point()), self.config.width(input)];
        Ok(Linear { weights: self.take(weight_of(hook), &shape)?, bias: self.bias(hook)? })
    }

    fn bias(&mut self, hook: Hook) -> Result<Option<Vec<f32>>> {
        self.source.has(bias_of(hook)).then(|| self.vector(bias_of(hook))).transpose()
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
