//! The GGUF container, versions 2 and 3.

pub(crate) mod reader;
pub(crate) mod value;
pub(crate) mod writer;

use crate::blocks::DType;

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

const TYPE_IDS: [(u32, DType); 9] = [
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::Q4_0),
    (6, DType::Q5_0),
    (8, DType::Q8_0),
    (12, DType::Q4_K),
    (14, DType::Q6_K),
    (15, DType::Q8_K),
    (30, DType::BF16),
];

fn dtype_from_id(id: u32) -> Result<DType, String> {
    if let Some((_, dtype)) = TYPE_IDS.iter().find(|(known, _)| *known == id) {
        return Ok(*dtype);
    }
    let name = match id {
        3 => "Q4_1",
        7 => "Q5_1",
        10 => "Q2_K",
        11 => "Q3_K",
        13 => "Q5_K",
        20 => "IQ4_NL",
        23 => "IQ4_XS",
        16..=22 | 29 => "IQ1, IQ2 or IQ3",
        _ => &format!("number {id}"),
    };
    let known: Vec<_> = TYPE_IDS.iter().map(|(_, dtype)| dtype.to_string()).collect();
    Err(format!(
        "has type {name}, expected one of {}; choose another file of this model, or make one with \
         `tokscope quantize`",
        known.join(", ")
    ))
}

fn id_of(dtype: DType) -> u32 {
    TYPE_IDS.iter().find(|(_, known)| *known == dtype).expect("every type has an id").0
}
