//! Takes the tensors that make up one quantized matrix, with their types and shapes checked.

use itertools::Itertools;
use tokscope_base::{Error, Result};

use super::method::WHOLE;
use super::packing::{ScaleType, Scales};
use crate::format::blocks::DType;
use crate::format::stored::{StoredTensor, StoredTensors};

const FIX: &str =
    "check that the download is complete and that `quantization_config` is this model's";

pub(super) fn wrong(tensor: &StoredTensor, problem: impl std::fmt::Display) -> Error {
    Error::file(&tensor.file, format!("tensor {:.200?} {problem}; {FIX}", tensor.name))
}

pub(super) fn type_name(tensor: &StoredTensor) -> String {
    tensor.dtype.as_ref().map_or_else(String::clone, DType::to_string)
}

/// The first there is of `names`, which `owner` cannot be decoded without.
pub(super) fn take(
    tensors: &mut StoredTensors,
    owner: &StoredTensor,
    names: &[String],
) -> Result<StoredTensor> {
    names.iter().find_map(|name| tensors.remove(name)).ok_or_else(|| {
        let names = names.iter().map(|name| format!("{name:.200?}")).join(" or ");
        wrong(
            owner,
            format_args!("has type {} and needs {names}, which is missing", type_name(owner)),
        )
    })
}

/// The shape of a matrix of 32-bit words.
pub(super) fn words(tensor: &StoredTensor) -> Result<[usize; 2]> {
    match (&*type_name(tensor), &tensor.shape[..]) {
        ("I32", &[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX]) => Ok([rows, columns]),
        (dtype, shape) => {
            Err(wrong(tensor, format_args!("is {dtype} {shape:?}, expected a matrix of I32")))
        }
    }
}

pub(super) fn expect_shape(tensor: &StoredTensor, expected: &[usize]) -> Result<()> {
    match &tensor.shape {
        shape if shape == expected => Ok(()),
        shape => Err(wrong(tensor, format_args!("has shape {shape:?}, expected {expected:?}"))),
    }
}

/// The values of a vector of `len` integers.
pub(super) fn integers(tensor: &StoredTensor, len: usize) -> Result<Vec<i64>> {
    expect_shape(tensor, &[len])?;
    match &*type_name(tensor) {
        "I32" => {
            Ok(tensor.data.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it).into()).collect())
        }
        "I64" => Ok(tensor.data.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)).collect()),
        other => Err(wrong(tensor, format_args!("has type {other}, expected I32 or I64"))),
    }
}

/// Each column's group, unless they are in order.
pub(super) fn groups(
    g_idx: Option<StoredTensor>,
    columns: usize,
    group_len: usize,
) -> Result<Option<Vec<u32>>> {
    let Some(tensor) = g_idx else { return Ok(None) };
    let groups = integers(&tensor, columns)?;
    if groups.iter().enumerate().all(|(column, &group)| group == (column / group_len) as i64) {
        return Ok(None);
    }
    let count = columns.div_ceil(group_len);
    let checked = |&group: &i64| {
        u32::try_from(group).ok().filter(|&it| (it as usize) < count).ok_or_else(|| {
            wrong(&tensor, format_args!("holds group {group}, expected 0 to {}", count - 1))
        })
    };
    groups.iter().map(checked).collect::<Result<_>>().map(Some)
}

/// The type of a tensor of scales, which are all finite.
pub(super) fn scale_type(tensor: &StoredTensor) -> Result<ScaleType> {
    let dtype = match &*type_name(tensor) {
        "F32" => ScaleType::F32,
        "F16" => ScaleType::F16,
        "BF16" => ScaleType::BF16,
        "F8_E8M0" | "U8" => ScaleType::E8M0,
        other => {
            let problem = format!("has type {other}, expected scales in F32, F16, BF16 or F8_E8M0");
            return Err(wrong(tensor, problem));
        }
    };
    let data = &tensor.data[..];
    let mut scales = (0..tensor.shape.iter().product()).map(|index| dtype.read(data, index));
    if let Some(scale) = scales.find(|scale| !scale.is_finite()) {
        return Err(wrong(tensor, format_args!("holds the scale {scale}, expected finite ones")));
    }
    tensor.data.release();
    Ok(dtype)
}

/// Scales that are laid out like their weights, and the columns that share one. `shape` is that of
/// the weights, and `blocks` are those that the settings allow.
pub(super) fn grid(
    tensor: &StoredTensor,
    shape: &[usize],
    blocks: &[[usize; 2]],
) -> Result<(Scales, usize)> {
    let (stack, &[rows, columns]) = shape.split_last_chunk().expect("it is a matrix");
    let is_single = tensor.shape.iter().all(|&len| len == 1);
    let found = match tensor.shape.strip_prefix(stack) {
        _ if is_single => Some([1, 1]),
        Some([]) => Some([1, 1]),
        Some(&[down]) => Some([down, 1]),
        Some(&[down, across]) => Some([down, across]),
        _ => None,
    };
    // The shape alone does not give the block: two scales cover 192 columns as 96 and 96, or as 128
    // and 64.
    let grid_of = |block: &[usize; 2]| [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    let blocks = blocks.iter().chain(&[[1, WHOLE], [WHOLE, WHOLE]]);
    let blocks = blocks.map(|block| [block[0].min(rows), block[1].min(columns)]).unique();
    let Ok([block_rows, group_len]) =
        blocks.clone().filter(|it| Some(grid_of(it)) == found).exactly_one()
    else {
        let expected =
            blocks.map(|it| format!("{:?} for blocks of {it:?}", grid_of(&it))).join(" or ");
        let problem =
            format!("has shape {:?}, but weights of {shape:?} take {expected}", tensor.shape);
        return Err(wrong(tensor, problem));
    };
    let [down, across] = grid_of(&[block_rows, group_len]);
    let scales = Scales {
        data: tensor.data.clone(),
        dtype: scale_type(tensor)?,
        matrix_rows: rows,
        block_rows,
        strides: [if is_single { 0 } else { down * across }, across, 1],
    };
    Ok((scales, group_len))
}
