//! How the producer of a trace rounds.

/// The arithmetic of the engine that made a trace, which decides how closely it can be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Judged like f32, which both tokscope and parts of transformers compute in.
    F64,
    /// Everything in f32.
    F32,
    /// Values in f16, sums in f32.
    F16,
    /// Values in bf16, sums in f32.
    BF16,
    /// f32, but the inputs of matmuls are rounded to int8, and attention to f16.
    Int8,
    /// f32, but keys and values are rounded to f16: tokscope's fast path on F32 weights.
    F16Cache,
    /// llama.cpp's CPU back end: input rounding by weight type, and attention summed in f16.
    LlamaCpp,
    /// f32, but both operands of every matmul are cut to TF32's 10 bits, as on NVIDIA's GPUs.
    Tf32,
    /// Values in f16, and the sums of matmuls too.
    F16Accumulate,
    /// Values in bf16 or finer, but the inputs of matmuls are scaled and rounded to FP8 (e4m3).
    Fp8,
    /// f32, but both operands of a matmul may be rounded to int16, and attention to f16.
    Int16,
}

const NAMES: [(Precision, &str); 11] = [
    (Precision::F64, "f64"),
    (Precision::F32, "f32"),
    (Precision::F16, "f16"),
    (Precision::BF16, "bf16"),
    (Precision::Int8, "int8"),
    (Precision::F16Cache, "f16-cache"),
    (Precision::LlamaCpp, "llama.cpp"),
    (Precision::Tf32, "tf32"),
    (Precision::F16Accumulate, "f16-accumulate"),
    (Precision::Fp8, "fp8"),
    (Precision::Int16, "int16"),
];

impl Precision {
    /// The largest relative error of rounding one value between operations.
    #[doc(hidden)]
    pub fn unit(self) -> f64 {
        match self {
            Self::F16 | Self::F16Accumulate => 2f64.powi(-11),
            Self::BF16 | Self::Fp8 => 2f64.powi(-8),
            _ => 2f64.powi(-24),
        }
    }

    #[doc(hidden)]
    pub fn rounds_to_int8(self) -> bool {
        matches!(self, Self::Int8 | Self::LlamaCpp)
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(NAMES.iter().find(|(precision, _)| precision == self).expect("each has a name").1)
    }
}

impl std::str::FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let short = |name: &str| name.to_lowercase().replace("float", "f").replace("fp", "f");
        let given = short(name);
        let found =
            NAMES.iter().find(|(_, known)| short(known) == given.trim_start_matches("torch."));
        found.map(|(precision, _)| *precision).ok_or_else(|| {
            format!(
                "the precision {name:?} is unknown; give one of {}",
                NAMES.map(|(_, name)| name).join(", ")
            )
        })
    }
}
