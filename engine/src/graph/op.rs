//! The operations that a graph is made of, and what they remember between steps.
//!
//! The matches that compile, compute and classify an [`Op`] have no catch-all arm, so a new
//! operation does not compile until the back end and the verifier handle it.

use std::sync::Arc;

use super::Rope;

/// What a node computes. Inputs are listed in the order of [`Node::inputs`](super::Node::inputs).
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// Each token's row of the weights, times `scale`.
    Embedding { scale: f32 },
    /// Each position's row of the weights.
    PositionEmbedding,
    /// Each stretch of the weights' length is normalised alone: a whole row, or one head.
    RmsNorm { epsilon: f32 },
    /// The same with the mean taken off first, and a bias added last.
    LayerNorm { epsilon: f32 },
    /// `weights × input + bias`, and then `cap × tanh(that / cap)`.
    Matmul { soft_cap: Option<f32> },
    /// Rotates each head by its token's position.
    Rope { rope: Arc<Rope>, head_dim: usize },
    /// Causal attention of queries, keys and values.
    Attention(Attention),
    /// `function(input)`.
    Activation(Function),
    /// `function(gate) × up`.
    GatedActivation(Function),
    /// The sum of its inputs.
    Add,
    /// A causal convolution of each channel alone, its bias, and SiLU.
    Conv,
    /// Mamba's selective scan of the input, the time step, B, C and the gate.
    Scan,
    /// The places of the greatest scores, in rising order. Of equal scores, the earlier wins.
    TopK,
    /// The softmax of the scores at the chosen experts: over those alone if it `normalises`.
    ExpertWeights { normalises: bool },
    /// The input times each chosen expert's matrix, side by side. The input has one row for all of
    /// a token's experts, or one for each.
    ExpertMatmul,
    /// The sum of the experts' outputs, each times its weight.
    ExpertSum,
}

impl Op {
    /// See [`Node::kind`](super::Node::kind).
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embedding { .. } => "embedding",
            Self::PositionEmbedding => "position_embedding",
            Self::RmsNorm { .. } => "rms_norm",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Matmul { .. } => "matmul",
            Self::Rope { .. } => "rope",
            Self::Attention(_) => "attention",
            Self::Activation(_) => "activation",
            Self::GatedActivation(_) => "gated_activation",
            Self::Add => "add",
            Self::Conv => "conv",
            Self::Scan => "scan",
            Self::TopK => "top_k",
            Self::ExpertWeights { .. } => "expert_weights",
            Self::ExpertMatmul => "expert_matmul",
            Self::ExpertSum => "expert_sum",
        }
    }

    /// Whether its weights are matrices that multiply its first input.
    pub fn is_matmul(&self) -> bool {
        self.class() == Class::Matmul
    }

    /// Whether it normalises its input, with an epsilon.
    pub fn is_norm(&self) -> bool {
        self.class() == Class::Norm
    }

    fn class(&self) -> Class {
        match self {
            Self::Matmul { .. } | Self::ExpertMatmul => Class::Matmul,
            Self::RmsNorm { .. } | Self::LayerNorm { .. } => Class::Norm,
            Self::Embedding { .. }
            | Self::PositionEmbedding
            | Self::Rope { .. }
            | Self::Attention(_)
            | Self::Activation(_)
            | Self::GatedActivation(_)
            | Self::Add
            | Self::Conv
            | Self::Scan
            | Self::TopK
            | Self::ExpertWeights { .. }
            | Self::ExpertSum => Class::Other,
        }
    }

    /// Whether it reads a token's id or place, or remembers the token, and so cannot run on a few
    /// rows picked out of a step.
    pub(super) fn needs_every_token(&self) -> bool {
        match self {
            Self::Embedding { .. }
            | Self::PositionEmbedding
            | Self::Rope { .. }
            | Self::Attention(_)
            | Self::Conv
            | Self::Scan => true,
            Self::RmsNorm { .. }
            | Self::LayerNorm { .. }
            | Self::Matmul { .. }
            | Self::Activation(_)
            | Self::GatedActivation(_)
            | Self::Add
            | Self::TopK
            | Self::ExpertWeights { .. }
            | Self::ExpertMatmul
            | Self::ExpertSum => false,
        }
    }

    /// Whether a file may give it a bias, of the width of its output.
    pub(crate) fn takes_bias(&self) -> bool {
        match self {
            Self::Matmul { .. } | Self::LayerNorm { .. } | Self::Conv | Self::Scan => true,
            Self::Embedding { .. }
            | Self::PositionEmbedding
            | Self::RmsNorm { .. }
            | Self::Rope { .. }
            | Self::Attention(_)
            | Self::Activation(_)
            | Self::GatedActivation(_)
            | Self::Add
            | Self::TopK
            | Self::ExpertWeights { .. }
            | Self::ExpertMatmul
            | Self::ExpertSum => false,
        }
    }
}

#[derive(PartialEq)]
enum Class {
    Matmul,
    Norm,
    Other,
}

/// The settings of one layer's attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Key-value heads. They divide the query heads.
    pub kv_heads: usize,
    /// Channels in a head of the queries and keys.
    pub key_dim: usize,
    /// Channels in a head of the values and the output.
    pub value_dim: usize,
    /// Multiplies `q · k`.
    pub scale: f32,
    /// A token sees this many, itself included.
    pub window: Option<usize>,
    /// Scores become `cap × tanh(score / cap)`.
    pub score_cap: Option<f32>,
}

/// An activation function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    /// `x × sigmoid(x)`.
    #[default]
    Silu,
    /// GELU in its tanh form.
    GeluTanh,
    /// GELU as it is defined, by the error function.
    GeluErf,
}

/// What a node keeps of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum State {
    /// Each token's keys and values. Only the last `window` are read.
    Kv { heads: usize, key_dim: usize, value_dim: usize, window: Option<usize> },
    /// The inputs of the last `history` tokens.
    Conv { channels: usize, history: usize },
    /// `size` values for each channel, which every token overwrites.
    Recurrent { channels: usize, size: usize },
}
