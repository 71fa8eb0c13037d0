//! The GGUF container, versions 2 and 3.

pub(crate) mod reader;
pub(crate) mod settings;
pub(crate) mod value;
pub(crate) mod writer;

use crate::format::blocks::DType;
use crate::format::expert_table;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

const TYPE_IDS: [(u32, DType); 22] = [
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::Q4_0),
    (3, DType::Q4_1),
    (6, DType::Q5_0),
    (7, DType::Q5_1),
    (8, DType::Q8_0),
    (10, DType::Q2_K),
    (11, DType::Q3_K),
    (12, DType::Q4_K),
    (13, DType::Q5_K),
    (14, DType::Q6_K),
    (15, DType::Q8_K),
    (16, DType::IQ2_XXS),
    (17, DType::IQ2_XS),
    (18, DType::IQ3_XXS),
    (20, DType::IQ4_NL),
    (21, DType::IQ3_S),
    (22, DType::IQ2_S),
    (23, DType::IQ4_XS),
    (30, DType::BF16),
    (39, DType::MXFP4),
];

/// The type that a tensor is read as.
pub(crate) fn dtype_of(name: &str, id: u32) -> Result<DType, String> {
    match id == expert_table::GGUF_TYPE && expert_table::is_named(name) {
        true => Ok(DType::F32),
        false => dtype_from_id(id).map_err(|problem| format!("tensor {name:?} {problem}")),
    }
}

pub(crate) fn dtype_from_id(id: u32) -> Result<DType, String> {
    if let Some((_, dtype)) = TYPE_IDS.iter().find(|(known, _)| *known == id) {
        return Ok(*dtype);
    }
    let name = match id {
        19 | 29 => "IQ1",
        31..=33 => "Q4_0 repacked for ARM",
        34 | 35 => "TQ1 or TQ2",
        40 => "NVFP4",
        _ => &format!("number {id}"),
    };
    let known: Vec<_> = TYPE_IDS.iter().map(|(_, dtype)| dtype.to_string()).collect();
    Err(format!(
        "has type {name}, expected one of {}; choose another file of this model, or quantize the \
         original",
        known.join(", ")
    ))
}

pub(crate) fn id_of(dtype: DType) -> u32 {
    TYPE_IDS.iter().find(|(_, known)| *known == dtype).expect("no checkpoint's codes are written").0
}
