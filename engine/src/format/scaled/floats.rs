//! Matrices of FP8, FP4 or plain bytes, which keep their name and have a tensor of scales beside it.

use tokscope_base::Result;

use super::Scaled;
use super::method::{ByteCodes, Method};
use super::packing::{Codes, Streams, Zeros};
use super::parts::{self, type_name, wrong};
use crate::format::blocks::DType;
use crate::format::stored::{StoredTensor, StoredTensors};

/// MX formats have a scale for each 32 columns, whatever the settings say of other matrices.
const MX_BLOCK: [usize; 2] = [1, 32];

/// The type of a tensor's codes, if it is such a matrix.
pub(super) fn dtype_of(tensor: &StoredTensor, method: &Method) -> Option<DType> {
    let dtype = match (tensor.dtype.as_ref().err()?.as_str(), method.bytes) {
        ("F8_E4M3", _) => DType::F8_E4M3,
        ("F8_E5M2", _) => DType::F8_E5M2,
        ("F4", _) | ("I8", Some(ByteCodes::Fp4Pairs)) => DType::F4_E2M1,
        ("I8", Some(ByteCodes::Integers)) => DType::INT8,
        _ => return None,
    };
    Some(dtype).filter(|_| !super::is_part(&tensor.name))
}

/// The matrix and its shape.
pub(super) fn read(
    weight: &StoredTensor,
    dtype: DType,
    tensors: &mut StoredTensors,
    method: &Method,
) -> Result<(Scaled, Vec<usize>)> {
    let name = &weight.name;
    let mut names = vec![format!("{name}_scale_inv"), format!("{name}_scale")];
    // DeepSeek-V4's name, which elsewhere may be that of a norm's weights.
    let short = name.strip_suffix(".weight").map(|module| format!("{module}.scale"));
    names.extend(short.filter(|name| tensors.get(name).is_some()));
    let scale = parts::take(tensors, weight, &names)?;
    let mut shape = weight.shape.clone();
    let is_split = type_name(weight) == "F4" && shape.last().is_some_and(|len| len % 2 == 1);
    if shape.len() < 2 || shape.contains(&0) || is_split {
        return Err(wrong(weight, format_args!("has shape {shape:?}, expected a matrix")));
    }
    let (columns, rows) = shape.split_last_mut().expect("it is a matrix");
    let rows: usize = rows.iter().product();
    *columns = weight.data.len() / rows * 8 / dtype.bits();
    let columns = *columns;
    let blocks = if dtype == DType::F4_E2M1 { &[MX_BLOCK] } else { &method.blocks[..] };
    let (scales, group_len) = parts::grid(&scale, &shape, blocks)?;
    let streams = Streams::in_rows(weight.data.clone(), dtype.bits(), rows);
    let (codes, zeros) = match dtype {
        DType::INT8 => (Codes::Signed(streams), Some(Zeros::All(128))),
        _ => (Codes::Unsigned(streams), None),
    };
    tensors.remove_if_zero(&format!("{name}_zero_point"));
    Ok((Scaled::new(dtype, [rows, columns], codes, scales, zeros, group_len), shape))
}
