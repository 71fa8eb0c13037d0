//! Which type each tensor gets in a quantized file. The choices are llama.cpp's, so that a file
//! with the same label has the same size and quality from either tool.

use tokscope_base::Error;

use super::Model;
use crate::format::blocks::DType;
use crate::graph::{Node, Op};

/// A recipe for a whole file, such as `Q4_K_M`. Most mix several [`DType`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, missing_docs)]
#[non_exhaustive]
pub enum Quant {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K_S,
    Q3_K_M,
    Q3_K_L,
    Q4_K_S,
    Q4_K_M,
    Q5_K_S,
    Q5_K_M,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
}

/// Each recipe, its number in `general.file_type`, and the type of most of its matrices.
const RECIPES: [(Quant, usize, DType); 19] = [
    (Quant::F32, 0, DType::F32),
    (Quant::F16, 1, DType::F16),
    (Quant::BF16, 32, DType::BF16),
    (Quant::Q4_0, 2, DType::Q4_0),
    (Quant::Q4_1, 3, DType::Q4_1),
    (Quant::Q5_0, 8, DType::Q5_0),
    (Quant::Q5_1, 9, DType::Q5_1),
    (Quant::Q8_0, 7, DType::Q8_0),
    (Quant::Q2_K, 10, DType::Q2_K),
    (Quant::Q3_K_S, 11, DType::Q3_K),
    (Quant::Q3_K_M, 12, DType::Q3_K),
    (Quant::Q3_K_L, 13, DType::Q3_K),
    (Quant::Q4_K_S, 14, DType::Q4_K),
    (Quant::Q4_K_M, 15, DType::Q4_K),
    (Quant::Q5_K_S, 16, DType::Q5_K),
    (Quant::Q5_K_M, 17, DType::Q5_K),
    (Quant::Q6_K, 18, DType::Q6_K),
    (Quant::IQ4_NL, 25, DType::IQ4_NL),
    (Quant::IQ4_XS, 30, DType::IQ4_XS),
];

impl Quant {
    /// Every recipe that can be written.
    pub fn all() -> impl Iterator<Item = Self> {
        RECIPES.iter().map(|(quant, ..)| *quant)
    }

    fn row(self) -> (Quant, usize, DType) {
        *RECIPES.iter().find(|(quant, ..)| *quant == self).expect("every recipe has a row")
    }

    pub(super) fn file_type(self) -> usize {
        self.row().1
    }

    pub(super) fn from_file_type(file_type: usize) -> Option<Self> {
        Self::all().find(|quant| quant.file_type() == file_type)
    }

    /// The type for the matrices of a node that [`may_be_quantized`].
    pub(super) fn dtype_for(self, model: &Model, node: &Node, has_imatrix: bool) -> DType {
        let base = self.row().2;
        let graph = model.graph();
        let is_embedding = node.id == graph.token_embedding().id;
        if base.is_float() {
            return base;
        }
        if node.role() == "layer_proj" {
            return DType::F16;
        }
        let is_output = node.id == graph.logits().id || (is_embedding && graph.logits().is_tied);
        let wanted = match is_output {
            true if base != DType::Q8_0 => DType::Q6_K,
            _ => self.finer(model, node, has_imatrix).unwrap_or(base),
        };
        fitting(wanted, node.weights[0].columns())
    }

    /// The type of a matrix that gets more bits than the rest.
    fn finer(self, model: &Model, node: &Node, has_imatrix: bool) -> Option<DType> {
        use Matrix::*;
        use Quant::*;
        enum Matrix {
            K,
            V,
            AttnOut,
            FfnOut,
        }
        let matrix = match node.role() {
            "k" => K,
            "v" | "ssm_v" => V,
            "attn_out" => AttnOut,
            "ffn_out" | "mlp_out" | "expert_out" | "shared_out" => FfnOut,
            _ => return None,
        };
        let config = model.config();
        let (layer, layers) = match matrix {
            // Only the layers that have one count.
            V => {
                let all =
                    model.graph().nodes().iter().filter(|it| matches!(it.role(), "v" | "ssm_v"));
                (all.clone().filter(|it| it.id < node.id).count(), all.count())
            }
            _ => (node.layer?, config.layers),
        };
        let shares_values = config.heads >= 4 * config.kv_heads;
        // Beside Mixtral's eight experts, attention is small.
        let has_eight = config.experts.as_ref().is_some_and(|experts| experts.count == 8);
        Some(match (self, matrix) {
            (_, K | V) if has_eight => DType::Q8_0,
            (Q3_K_L, AttnOut) if has_eight => return None,
            (Q2_K | Q3_K_S | Q3_K_M | Q4_K_S | Q4_K_M | IQ4_NL | IQ4_XS, AttnOut) if has_eight => {
                DType::Q5_K
            }
            (Q2_K, V) if shares_values => DType::Q4_K,
            (Q2_K, V | AttnOut | FfnOut) => DType::Q3_K,
            (Q3_K_M, V) if layer < 2 => DType::Q5_K,
            (Q3_K_M, FfnOut) if layer < layers / 16 => DType::Q5_K,
            (Q3_K_M, V | AttnOut | FfnOut) => DType::Q4_K,
            (Q3_K_L, V | AttnOut | FfnOut) => DType::Q5_K,
            (Q4_K_S, V) if layer < 4 => DType::Q5_K,
            (IQ4_NL | IQ4_XS, V) if shares_values => DType::Q5_K,
            (Q4_0, FfnOut) if has_imatrix && layer < layers / 8 => DType::Q4_1,
            (Q5_0, FfnOut) if has_imatrix && layer < layers / 8 => DType::Q5_1,
            (IQ4_NL | IQ4_XS, FfnOut) if has_imatrix => return None,
            (Q4_K_S | IQ4_NL | IQ4_XS, FfnOut) if layer < layers / 8 => DType::Q5_K,
            (Q4_K_M | Q5_K_M, V | FfnOut) if is_sensitive(layer, layers) => DType::Q6_K,
            _ => return None,
        })
    }
}

/// Whether a node's weights get a recipe's types. The others stay F32.
pub(super) fn may_be_quantized(node: &Node) -> bool {
    // A router's rounding changes its choices.
    !matches!(node.role(), "router" | "shared_score")
        && (node.op.is_matmul() || matches!(node.op, Op::Embedding { .. }))
}

/// `wanted`, or what llama.cpp takes where its blocks do not divide a row of `columns`.
pub fn fitting(wanted: DType, columns: usize) -> DType {
    let smaller_blocks = match wanted {
        DType::Q2_K | DType::Q3_K => DType::Q4_0,
        DType::Q4_K => DType::Q5_0,
        DType::Q5_K => DType::Q5_1,
        DType::Q6_K => DType::Q8_0,
        DType::IQ4_XS => DType::IQ4_NL,
        other => other,
    };
    let fits = |dtype: &DType| columns.is_multiple_of(dtype.block_len());
    [wanted, smaller_blocks].into_iter().find(fits).unwrap_or(DType::F16)
}

/// The first and last eighth of the layers, and every third one between.
fn is_sensitive(layer: usize, layers: usize) -> bool {
    let middle = layers / 8..7 * layers / 8;
    !middle.contains(&layer) || (layer - middle.start) % 3 == 2
}

impl std::fmt::Display for Quant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl std::str::FromStr for Quant {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        // Q4_K is short for Q4_K_M.
        let names = [name.to_ascii_uppercase(), name.to_ascii_uppercase() + "_M"];
        Self::all().find(|quant| names.contains(&quant.to_string())).ok_or_else(|| {
            let known: Vec<_> = Self::all().map(|quant| quant.to_string()).collect();
            Error::Argument(format!(
                "cannot quantize to `{name}`; choose from: {}",
                known.join(", ")
            ))
        })
    }
}
