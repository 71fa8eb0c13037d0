//! The list of families.

use super::Architecture;

/// Declares each family's file and its variant of [`Family`].
macro_rules! families {
    ($($(#[$doc:meta])* $variant:ident: $file:ident,)*) => {
        $(mod $file;)*

        /// Models that share an architecture in GGUF.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        #[serde(rename_all = "lowercase")]
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub enum Family {
            $($(#[$doc])* $variant,)*
        }

        impl Family {
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn architecture(self) -> &'static Architecture {
                match self {
                    $(Self::$variant => &$file::ARCHITECTURE,)*
                }
            }
        }
    };
}

families! {
    /// Llama 1 to 3 and their descendants, and Mistral and Mixtral.
    Llama: llama,
    Qwen2: qwen2,
    Qwen3: qwen3,
    /// Phi-3 and Phi-4.
    Phi3: phi3,
    Gemma: gemma,
    Gemma2: gemma2,
    Gemma3: gemma3,
    Qwen3Moe: qwen3_moe,
    Mamba: mamba,
    Jamba: jamba,
    SmolLm3: smollm3,
    Gpt2: gpt2,
    GptNeoX: gpt_neox,
    /// Qwen3.5 without experts.
    Qwen35: qwen35,
    Qwen35Moe: qwen35_moe,
    Qwen3Next: qwen3_next,
    Gemma4: gemma4,
    Lfm2: lfm2,
    Lfm2Moe: lfm2_moe,
    /// Ministral 3 and Devstral 2.
    Mistral3: mistral3,
    Mamba2: mamba2,
    /// Granite with neither experts nor Mamba layers.
    Granite: granite,
    GraniteMoe: granite_moe,
    GraniteHybrid: granite_hybrid,
    #[serde(rename = "nemotron_h")]
    NemotronH: nemotron_h,
    #[serde(rename = "nemotron_h_moe")]
    NemotronHMoe: nemotron_h_moe,
    /// DeepSeek V2, V3 and R1.
    DeepSeek2: deepseek2,
    DeepSeek4: deepseek4,
    Mamba3: mamba3,
}
