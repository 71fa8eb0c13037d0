//! Describes a kernel's text: constants for its shapes, and the names of files from `shaders/`.

use itertools::Itertools;

use crate::format::blocks::CODEBOOK;
use crate::graph::{Function, Scoring};
use crate::kernels::kv::PAGE_TOKENS;
use crate::kernels::rowwise::{GELU, TAIL, TAIL_END, TAIL_STRETCH};

/// The activations that one kernel can read and write.
pub(crate) const MOST_VALUES: usize = 64;
/// Routing keeps a token's scores in a workgroup's memory.
pub(crate) const MOST_EXPERTS: usize = 1024;
/// A grid is no larger on any device, in any dimension.
pub(crate) const MOST_WORKGROUPS: usize = 65_535;
/// The workgroups that share one token's attention.
pub(crate) const SPLITS: usize = 8;

/// A value as WGSL spells it.
pub(crate) trait Literal {
    fn wgsl(&self) -> String;
}

impl Literal for usize {
    fn wgsl(&self) -> String {
        format!("{}u", (*self).min(u32::MAX as usize))
    }
}

impl Literal for bool {
    fn wgsl(&self) -> String {
        self.to_string()
    }
}

impl Literal for f32 {
    /// WGSL has no infinity.
    fn wgsl(&self) -> String {
        format!("{:e}f", self.clamp(-3e38, 3e38))
    }
}

impl<const N: usize> Literal for [f32; N] {
    fn wgsl(&self) -> String {
        format!("array({})", self.iter().map(f32::wgsl).join(", "))
    }
}

impl Literal for Function {
    fn wgsl(&self) -> String {
        (*self as usize).wgsl()
    }
}

impl Literal for Scoring {
    fn wgsl(&self) -> String {
        (*self as usize).wgsl()
    }
}

/// An expression.
impl Literal for String {
    fn wgsl(&self) -> String {
        self.clone()
    }
}

/// One kernel for one shape. Layers that are alike have equal sources, and share a pipeline.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    pub(super) files: Vec<&'static str>,
    pub(super) text: String,
}

impl Source {
    pub fn with(mut self, name: &str, value: impl Literal) -> Self {
        self.text += &format!("const {name} = {};\n", value.wgsl());
        self
    }

    pub fn with_code(mut self, code: &str) -> Self {
        self.text += code;
        self
    }

    pub fn with_file(mut self, name: &'static str) -> Self {
        if !self.files.contains(&name) {
            self.files.push(name);
        }
        self
    }

    pub fn joined(self, other: &Self) -> Self {
        other.files.iter().fold(self.with_code(&other.text), |all, name| all.with_file(name))
    }

    pub fn name(&self) -> String {
        self.files.iter().map(|name| format!("{name}.wgsl")).join(", ")
    }

    /// After the files and constants that every kernel has.
    pub(super) fn with_prelude(&self) -> Self {
        Self::default()
            .with_file("common")
            .with_file("math")
            .with("MOST_VALUES", MOST_VALUES)
            .with("MOST_EXPERTS", MOST_EXPERTS)
            .with("PAGE", PAGE_TOKENS)
            .with("SPLITS", SPLITS)
            .with("CODEBOOK", CODEBOOK.map(f32::from))
            .with("GELU", GELU)
            .with("TAIL", TAIL)
            .with("TAIL_END", TAIL_END)
            .with("TAIL_STRETCH", TAIL_STRETCH)
            .with("SILU", Function::Silu)
            .with("GELU_TANH", Function::GeluTanh)
            .with("GELU_ERF", Function::GeluErf)
            .with("SIGMOID", Function::Sigmoid)
            .with("RELU_SQUARED", Function::ReluSquared)
            .with("SCORES_BY_SOFTMAX", Scoring::Softmax)
            .with("SCORES_BY_SIGMOID", Scoring::Sigmoid)
            .with("SCORES_BY_SQRT_SOFTPLUS", Scoring::SqrtSoftplus)
            .joined(self)
    }
}
