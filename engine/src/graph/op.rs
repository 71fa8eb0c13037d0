//! The operations that a graph is made of, and what they remember between steps.
//!
//! The matches that compile, compute and classify an [`Op`] have no catch-all arm, so a new
//! operation does not compile until the back end and the verifier handle it.

use std::sync::Arc;

use super::Rope;
use super::settings::{
    Attention, Compression, Factor, Function, Indexer, Matrices, Placement, Routing, Rule,
    Sinkhorn, SparseAttention, Stretch,
};

/// What a node computes. Inputs are listed in the order of [`Node::inputs`](super::Node::inputs).
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// Each token's row of the weights, times `scale`.
    Embedding { scale: f32 },
    /// Each position's row of the weights.
    PositionEmbedding,
    /// Each `span` channels are normalised alone. Any weights are repeated along the row.
    RmsNorm { epsilon: f32, span: usize },
    /// The same for a whole row, with the mean taken off first and a bias added last.
    LayerNorm { epsilon: f32 },
    /// `weights × input + bias`, and then `cap × tanh(that / cap)`.
    Matmul { soft_cap: Option<f32> },
    /// Each head of the input times a matrix of its own.
    HeadMatmul,
    /// Rotates each head by its token's position.
    Rope { rope: Arc<Rope>, head_dim: usize, placement: Placement },
    /// Causal attention of queries, keys and values.
    Attention(Attention),
    /// `function(input)`.
    Activation(Function),
    /// `function(gate) × up`.
    GatedActivation(Function),
    /// `silu(min(gate, limit)) × clamp(up, −limit, limit)`.
    ClampedSwiglu { limit: f32 },
    /// The sum of its inputs.
    Add,
    /// The input times one number.
    Scale(Factor),
    /// Stretches of its inputs' rows, one after another.
    Gather(Arc<[Stretch]>),
    /// A causal convolution of each channel alone, its bias, and the function.
    Conv(Function),
    /// Mamba's selective scan of the input, the time step, B, C and the gate.
    Scan,
    /// Each head keeps a matrix. A token lets it decay, adds keys times values to it, and reads it
    /// with queries.
    LinearAttention(Matrices, Rule),
    /// The numbers of the best experts, in rising order. Of equal ones, the earlier wins.
    TopK(Routing),
    /// The numbers of the experts that a table lists for each token.
    ExpertLookup,
    /// The chosen experts' scores as weights, each times any parameter `scale` of its expert.
    ExpertWeights { routing: Routing, normalises: bool },
    /// The input times each chosen expert's matrix, side by side. The input has one row for all of
    /// a token's experts, or one for each.
    ExpertMatmul,
    /// The sum of the experts' outputs, each times its weight.
    ExpertSum,
    /// A hyper-connection's weights: for reading each residual stream, and unless that is all, for
    /// writing to each, and a doubly stochastic matrix that mixes them.
    StreamWeights(Sinkhorn),
    /// The sum of the streams, by the weights for reading.
    ReadStreams,
    /// The streams mixed by those weights, with a share of a block's output added to each.
    WriteStreams,
    /// A softmax of the gates pools each group of tokens into one entry, in the row of its last
    /// token. Other rows are zero.
    Compress(Compression),
    /// The numbers of the entries that score best against the queries, rising, and then −1s.
    SelectEntries(Indexer),
    /// Attention of queries over a window of rows, and over any entries: all, or the selected ones.
    SparseAttention(SparseAttention),
}

impl Op {
    /// See [`Node::kind`](super::Node::kind).
    pub fn name(&self) -> &'static str {
        self.description().0
    }

    /// Whether its weights are matrices that multiply its first input.
    pub fn is_matmul(&self) -> bool {
        self.description().1 == Class::Matmul
    }

    /// Whether it normalises its input, with an epsilon.
    pub fn is_norm(&self) -> bool {
        self.description().1 == Class::Norm
    }

    /// Whether its output is a list of whole numbers, which rounding does not move.
    pub fn is_choice(&self) -> bool {
        self.description().1 == Class::Choice
    }

    fn description(&self) -> (&'static str, Class) {
        use Class::*;
        match self {
            Self::Embedding { .. } => ("embedding", Other),
            Self::PositionEmbedding => ("position_embedding", Other),
            Self::RmsNorm { .. } => ("rms_norm", Norm),
            Self::LayerNorm { .. } => ("layer_norm", Norm),
            Self::Matmul { .. } => ("matmul", Matmul),
            Self::HeadMatmul => ("head_matmul", Matmul),
            Self::Rope { .. } => ("rope", Other),
            Self::Attention(_) => ("attention", Other),
            Self::Activation(_) => ("activation", Other),
            Self::GatedActivation(_) => ("gated_activation", Other),
            Self::ClampedSwiglu { .. } => ("clamped_swiglu", Other),
            Self::Add => ("add", Other),
            Self::Scale(_) => ("scale", Other),
            Self::Gather(_) => ("gather", Other),
            Self::Conv(_) => ("conv", Other),
            Self::Scan => ("scan", Other),
            Self::LinearAttention(_, Rule::GatedDelta) => ("gated_delta", Other),
            Self::LinearAttention(_, Rule::Mamba2 { .. }) => ("mamba2_scan", Other),
            Self::LinearAttention(_, Rule::Mamba3(_)) => ("mamba3_scan", Other),
            Self::TopK(_) => ("top_k", Choice),
            Self::ExpertLookup => ("expert_lookup", Choice),
            Self::ExpertWeights { .. } => ("expert_weights", Other),
            Self::ExpertMatmul => ("expert_matmul", Matmul),
            Self::ExpertSum => ("expert_sum", Other),
            Self::StreamWeights(_) => ("stream_weights", Other),
            Self::ReadStreams => ("read_streams", Other),
            Self::WriteStreams => ("write_streams", Other),
            Self::Compress(_) => ("compress", Other),
            Self::SelectEntries(_) => ("select_entries", Choice),
            Self::SparseAttention(_) => ("sparse_attention", Other),
        }
    }

    /// Whether a file may give it a bias, of the width of its output.
    pub(crate) fn takes_bias(&self) -> bool {
        matches!(self, Self::Matmul { .. } | Self::LayerNorm { .. } | Self::Conv(_) | Self::Scan)
    }
}

#[derive(PartialEq)]
enum Class {
    Matmul,
    Norm,
    Choice,
    Other,
}

/// What a node keeps of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum State {
    /// Each token's keys and values. Only the last `window` are read. Nodes that read the same keys
    /// and values share them.
    Kv { heads: usize, key_dim: usize, value_dim: usize, window: Option<usize> },
    /// The inputs of the last `history` tokens.
    Conv { channels: usize, history: usize },
    /// `size` values for each channel, which every token overwrites.
    Recurrent { channels: usize, size: usize },
    /// Those of linear attention.
    Matrices(Matrices),
    /// An entry for each `rate` tokens, and the rows of the last `history`.
    Entries { channels: usize, rate: usize, history: usize },
}
