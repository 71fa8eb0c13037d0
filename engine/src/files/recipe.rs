//! Which type each tensor gets in a quantized file. The choices are llama.cpp's, so that a file
//! with the same label has the same size and quality from either tool.

use super::Model;
use crate::blocks::DType;
use crate::error::Error;
use crate::model::hook::{Hook, Point};
use crate::model::network::{Slot, weight_of};

/// A recipe for a whole file, such as `Q4_K_M`. Most mix several [`DType`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, missing_docs)]
#[non_exhaustive]
pub enum Quant {
    F32,
    F16,
    BF16,
    Q4_0,
    Q5_0,
    Q8_0,
    Q4_K_M,
    Q6_K,
}

/// Each recipe, its number in `general.file_type`, and the type of most of its matrices.
const RECIPES: [(Quant, usize, DType); 8] = [
    (Quant::F32, 0, DType::F32),
    (Quant::F16, 1, DType::F16),
    (Quant::BF16, 32, DType::BF16),
    (Quant::Q4_0, 2, DType::Q4_0),
    (Quant::Q5_0, 8, DType::Q5_0),
    (Quant::Q8_0, 7, DType::Q8_0),
    (Quant::Q4_K_M, 15, DType::Q4_K),
    (Quant::Q6_K, 18, DType::Q6_K),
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

    /// The type for one of `model`'s matrices.
    pub(super) fn dtype_for(self, model: &Model, slot: Slot, columns: usize) -> DType {
        let base = self.row().2;
        if base.is_float() {
            return base;
        }
        let tied = model.network().tensor(weight_of(Hook::LOGITS)).is_none();
        let layers = model.config().layers;
        let wanted = match (slot.hook.point(), slot.hook.layer()) {
            (Point::Embed, _) if !tied => base,
            (Point::Embed | Point::Logits, _) if base != DType::Q8_0 => DType::Q6_K,
            (Point::V | Point::FfnOut, Some(layer))
                if self == Self::Q4_K_M && is_sensitive(layer, layers) =>
            {
                DType::Q6_K
            }
            _ => base,
        };
        let smaller_blocks = match wanted {
            DType::Q4_K => DType::Q5_0,
            DType::Q6_K => DType::Q8_0,
            other => other,
        };
        let fits = |dtype: &DType| columns.is_multiple_of(dtype.block_len());
        [wanted, smaller_blocks].into_iter().find(fits).unwrap_or(DType::F16)
    }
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
        Self::all().find(|quant| quant.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known: Vec<_> = Self::all().map(|quant| quant.to_string()).collect();
            Error::Argument(format!(
                "cannot quantize to `{name}`; choose from: {}",
                known.join(", ")
            ))
        })
    }
}
