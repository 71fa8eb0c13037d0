//! Reads a folder of NumPy `.npy` files in place.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use safetensors::Dtype;
use tokscope_engine::internal::Bytes;

use super::table::RawTensor;

/// NumPy itself refuses a header of more than 10,000 bytes.
const LONGEST_HEADER: usize = 1 << 16;

/// Each array's name, without `.npy`, and its contents or why they cannot be read.
pub(super) fn read_folder(folder: &Path) -> Result<Vec<(String, Result<RawTensor>)>> {
    let mut arrays = Vec::new();
    for entry in folder.read_dir().with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".npy")) {
            let read = || {
                parse(name, &Bytes::map(&path)?)
                    .map_err(|problem| anyhow!("{}: {problem}", path.display()))
            };
            arrays.push((name.to_owned(), read()));
        }
    }
    arrays.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(arrays)
}

fn parse(name: &str, bytes: &Bytes) -> Result<RawTensor, String> {
    let damaged = || "found no whole .npy header; write the file again with numpy.save".to_owned();
    let (header, start) = split_header(bytes).ok_or_else(damaged)?;
    let field = |key: &str| Some(header.split_once(key)?.1.split_once(':')?.1.trim_start());
    let kind =
        field("descr").and_then(|rest| rest.split(['\'', '"']).nth(1)).ok_or_else(damaged)?;
    let dtype = match kind {
        "<f8" => Dtype::F64,
        "<f4" => Dtype::F32,
        "<f2" => Dtype::F16,
        "<i8" => Dtype::I64,
        "<u8" => Dtype::U64,
        "<i4" => Dtype::I32,
        "<u4" => Dtype::U32,
        "<i2" => Dtype::I16,
        "<u2" => Dtype::U16,
        "|i1" | "<i1" => Dtype::I8,
        "|u1" | "<u1" => Dtype::U8,
        _ => {
            return Err(format!(
                "the type is {kind:?}, expected little-endian floats or integers; save it as float32"
            ));
        }
    };
    let sizes = field("shape")
        .and_then(|rest| Some(rest.strip_prefix('(')?.split_once(')')?.0))
        .ok_or_else(damaged)?;
    let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
    super::reader::check_rank(sizes.clone().count()).map_err(|it| format!("the array {it}"))?;
    let shape: Vec<usize> =
        sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| damaged())?;
    if field("fortran_order").ok_or_else(damaged)?.starts_with("True")
        && shape.iter().filter(|&&size| size > 1).count() > 1
    {
        return Err("the array is in Fortran order; save numpy.ascontiguousarray of it".into());
    }
    let needed = shape.iter().fold(dtype.bitsize() / 8, |len, &size| len.saturating_mul(size));
    let found = bytes.len() - start;
    let data = bytes.slice(start, needed).filter(|_| needed == found);
    let data = data.ok_or_else(|| format!("found {found} bytes of data, but the shape {shape:?} needs {needed}; it is cut short or damaged, so write it again"))?;
    Ok(RawTensor { name: name.into(), dtype, shape, data })
}

/// The header's text, and where the data starts.
fn split_header(bytes: &[u8]) -> Option<(&str, usize)> {
    let (start, len) = match bytes.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return None,
    };
    let header = bytes.get(start..)?.get(..len).filter(|_| len <= LONGEST_HEADER)?;
    Some((str::from_utf8(header).ok()?, start + len))
}
