//! What a family's name says about its forward pass. Everything else is in the configuration.

/// Models that share an architecture in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Family {
    /// Llama 1 to 3 and their descendants, and Mistral and Mixtral.
    Llama,
    Qwen2,
    Qwen3,
    /// Phi-3 and Phi-4.
    Phi3,
    Gemma,
    Gemma2,
    Gemma3,
    Qwen3Moe,
    Mamba,
    Jamba,
}

/// The function that the gate of a feed-forward block goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Activation {
    Silu,
    /// GELU in its tanh form.
    Gelu,
}

impl Family {
    pub(crate) const ALL: [Self; 10] = {
        use Family::*;
        [Llama, Qwen2, Qwen3, Phi3, Gemma, Gemma2, Gemma3, Qwen3Moe, Mamba, Jamba]
    };

    /// The value of `general.architecture` in GGUF.
    pub fn name(self) -> String {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Phi3 => "phi3",
            Self::Gemma => "gemma",
            Self::Gemma2 => "gemma2",
            Self::Gemma3 => "gemma3",
            Self::Qwen3Moe => "qwen3moe",
            Self::Mamba => "mamba",
            Self::Jamba => "jamba",
        }
        .into()
    }

    /// Of the feed-forward blocks.
    pub fn activation(self) -> Activation {
        if self.is_gemma() { Activation::Gelu } else { Activation::Silu }
    }

    /// Whether GGUF files, and llama.cpp's activations, interleave the halves of Q's and K's heads.
    pub fn interleaves_heads(self) -> bool {
        self == Self::Llama
    }

    /// These scale their embedding, and their checkpoints store each norm's weights less 1.
    pub(crate) fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma | Self::Gemma2 | Self::Gemma3)
    }

    /// Whether each head of Q and K has a norm.
    pub(crate) fn norms_heads(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Gemma3)
    }

    /// Whether a block's output has a norm before it joins the residual stream.
    pub(crate) fn norms_outputs(self) -> bool {
        matches!(self, Self::Gemma2 | Self::Gemma3)
    }

    /// Whether some layers, or all, are state-space layers. Attention then has no rotary embedding.
    pub(crate) fn is_recurrent(self) -> bool {
        matches!(self, Self::Mamba | Self::Jamba)
    }

    /// Whether files stack Q, K and V in one matrix, and gate and up in another.
    pub(crate) fn fuses_projections(self) -> bool {
        self == Self::Phi3
    }
}
