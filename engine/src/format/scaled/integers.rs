//! Matrices of integers packed in 32-bit words: GPTQ, AWQ and compressed-tensors' `pack-quantized`.

use itertools::Itertools;
use tokscope_base::Result;

use super::Scaled;
use super::method::{Method, QWeight};
use super::packing::{Codes, Scales, Streams, Zeros};
use super::parts::{self, expect_shape, take, type_name, words, wrong};
use crate::format::blocks::DType;
use crate::format::stored::{StoredTensor, StoredTensors};

fn dtype_of(bits: usize) -> DType {
    match bits {
        2 => DType::INT2,
        3 => DType::INT3,
        4 => DType::INT4,
        _ => DType::INT8,
    }
}

fn words_for(len: usize, bits: usize) -> usize {
    len.saturating_mul(bits).div_ceil(32)
}

/// GPTQ's or AWQ's. All their tensors have the input channel first.
pub(super) fn read_qweight(
    module: &str,
    qweight: &StoredTensor,
    tensors: &mut StoredTensors,
    method: &Method,
) -> Result<Scaled> {
    let Some(packing) = method.qweight else {
        return Err(wrong(qweight, "is GPTQ's or AWQ's, but no settings say which"));
    };
    let bits = method.bits[0];
    let [rows, columns] = match words(qweight)? {
        [columns, words] if packing == QWeight::Awq => [words * 8, columns],
        [words, rows] => [rows, words * 32 / bits],
    };
    let group_len = method.blocks[0][1].min(columns);
    let count = columns.div_ceil(group_len);

    let scales = take(tensors, qweight, &[format!("{module}.scales")])?;
    expect_shape(&scales, &[count, rows])?;
    let dtype = parts::scale_type(&scales)?;
    let strides = [0, 1, rows];
    let scales = Scales { data: scales.data, dtype, matrix_rows: rows, block_rows: 1, strides };

    let zeros = take(tensors, qweight, &[format!("{module}.qzeros")])?;
    words(&zeros)?;
    expect_shape(&zeros, &[count, words_for(rows, bits)])?;
    let zeros = Streams::in_rows(zeros.data, bits, count);

    let data = qweight.data.clone();
    let (codes, zeros) = match packing {
        QWeight::Awq => (Codes::Awq(Streams::in_rows(data, bits, columns)), Zeros::Awq(zeros)),
        QWeight::GptqV1 => {
            (Codes::Unsigned(Streams::in_columns(data, bits, rows)), Zeros::LessOne(zeros))
        }
        QWeight::GptqV2 => {
            (Codes::Unsigned(Streams::in_columns(data, bits, rows)), Zeros::Plain(zeros))
        }
    };
    let g_idx = tensors.remove(&format!("{module}.g_idx"));
    if g_idx.is_none() && method.needs_g_idx {
        return Err(wrong(qweight, "needs a `g_idx`, since `desc_act` is true, and it is missing"));
    }
    Ok(Scaled {
        groups: parts::groups(g_idx, columns, group_len)?,
        ..Scaled::new(dtype_of(bits), [rows, columns], codes, scales, Some(zeros), group_len)
    })
}

/// compressed-tensors'. Its codes and zero points are signed, and stored with half their range added.
pub(super) fn read_packed(
    module: &str,
    packed: &StoredTensor,
    tensors: &mut StoredTensors,
    method: &Method,
) -> Result<Scaled> {
    let name = |part: &str| format!("{module}.weight_{part}");
    let [rows, row_words] = words(packed)?;
    let shape = parts::integers(&take(tensors, packed, &[name("shape")])?, 2)?;
    let columns = usize::try_from(shape[1]).unwrap_or(0);
    let fitting = method.bits.iter().unique().filter(|&&it| words_for(columns, it) == row_words);
    let Some(&bits) = fitting.exactly_one().ok().filter(|_| shape[0] == rows as i64) else {
        let problem = format!(
            "has shape {:?}, which is not that of {shape:?} weights with `num_bits` in {:?}",
            packed.shape, method.bits
        );
        return Err(wrong(packed, problem));
    };
    let scale = take(tensors, packed, &[name("scale")])?;
    let (scales, group_len) = parts::grid(&scale, &[rows, columns], &method.blocks)?;
    let count = columns.div_ceil(group_len);

    // Older versions saved a symmetric matrix's zero points unpacked.
    if tensors.get(&name("zero_point")).is_some_and(|it| type_name(it) != "I32") {
        tensors.remove_if_zero(&name("zero_point"));
    }
    let zeros = match tensors.remove(&name("zero_point")) {
        None if method.needs_zero_points => {
            return Err(wrong(
                packed,
                "is not `symmetric`, but its `weight_zero_point` is missing",
            ));
        }
        None => Zeros::All(1 << (bits - 1)),
        Some(zeros) => {
            words(&zeros)?;
            expect_shape(&zeros, &[words_for(rows, bits), count])?;
            Zeros::Plain(Streams::in_columns(zeros.data, bits, count))
        }
    };
    // They also saved a `g_idx` of −1 where there was no order.
    let g_idx =
        tensors.remove(&name("g_idx")).filter(|it| it.data.iter().any(|&byte| byte != 0xff));
    if g_idx.is_none() && method.needs_g_idx {
        return Err(wrong(
            packed,
            "has an `actorder` of groups, but its `weight_g_idx` is missing",
        ));
    }
    let codes = Codes::Unsigned(Streams::in_rows(packed.data.clone(), bits, rows));
    Ok(Scaled {
        groups: parts::groups(g_idx, columns, group_len)?,
        ..Scaled::new(dtype_of(bits), [rows, columns], codes, scales, Some(zeros), group_len)
    })
}
